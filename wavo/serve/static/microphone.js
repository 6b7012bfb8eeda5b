// Records the microphone. It keeps all the audio, whatever becomes of the server.

export class Microphone {
  blocks = [];
  onBlock = () => {};

  static async open() {
    if (!navigator.mediaDevices) {
      throw new Error("Browsers offer the microphone only to pages on localhost or HTTPS.");
    }
    const context = new AudioContext();
    await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
    // The model reads plain audio better than what these filters leave of it.
    const audio = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
    const media = await navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
      context.close();
      throw new Error(`The microphone cannot be opened: ${error.message}`);
    });
    return new Microphone(media, context);
  }

  constructor(media, context) {
    const options = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    this.track = media.getAudioTracks()[0];
    this.context = context;
    this.rate = context.sampleRate;
    this.capture = new AudioWorkletNode(context, "capture", options);
    this.capture.port.onmessage = ({ data }) => {
      this.blocks.push(data);
      this.onBlock();
    };
    context.createMediaStreamSource(media).connect(this.capture);
  }

  close() {
    this.capture.port.onmessage = null;
    this.track.stop();
    if (this.context.state !== "closed") this.context.close();
  }

  wav() {
    const bytes = this.blocks.reduce((sum, block) => sum + block.byteLength, 0);
    const words = (...values) => new Uint32Array(values);
    const halves = (...values) => new Uint16Array(values);
    const format = ["fmt ", words(16), halves(1, 1), words(this.rate, 2 * this.rate), halves(2, 16)];
    const parts = ["RIFF", words(36 + bytes), "WAVE", ...format, "data", words(bytes), ...this.blocks];
    return new Blob(parts, { type: "audio/wav" });
  }
}
