// Runs on the audio thread, and passes on the microphone's samples as 16-bit blocks of a twentieth of a second.

registerProcessor(
  "capture",
  class extends AudioWorkletProcessor {
    block = new Int16Array(Math.round(sampleRate / 20));
    length = 0;

    process([[samples = []]]) {
      for (const sample of samples) {
        this.block[this.length++] = 32767 * Math.max(-1, Math.min(sample, 1));
        if (this.length === this.block.length) {
          this.port.postMessage(this.block);
          this.length = 0;
        }
      }
      return true;
    }
  },
);
