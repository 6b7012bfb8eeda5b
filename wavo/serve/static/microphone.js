// Records the microphone. It sends a "block" event for each block of 16-bit samples, and "close" at its end.

export class Microphone extends EventTarget {
  isClosed = false;

  static async open() {
    if (!navigator.mediaDevices) {
      throw new Error("Browsers offer the microphone only to pages on localhost or HTTPS.");
    }
    const context = new AudioContext();
    try {
      await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
      // The model reads plain audio better than what these filters leave of it.
      const audio = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
      return new Microphone(await navigator.mediaDevices.getUserMedia({ audio }), context);
    } catch (error) {
      context.close();
      const refused = "The microphone was refused. Allow it in the browser's address bar, and try again.";
      throw new Error(error.name === "NotAllowedError" ? refused : `The microphone cannot be opened: ${error.message}`);
    }
  }

  constructor(media, context) {
    super();
    const options = { numberOfOutputs: 0, channelCount: 1, channelCountMode: "explicit" };
    this.track = media.getAudioTracks()[0];
    this.track.onended = () => this.close(); // it was unplugged, or its permission was withdrawn
    this.context = context;
    this.rate = context.sampleRate;
    this.capture = new AudioWorkletNode(context, "capture", options);
    this.capture.port.onmessage = ({ data }) => this.dispatchEvent(new MessageEvent("block", { data }));
    context.createMediaStreamSource(media).connect(this.capture);
  }

  close() {
    if (this.isClosed) return;
    this.isClosed = true;
    this.capture.port.onmessage = null;
    this.track.stop();
    this.context.close();
    this.dispatchEvent(new Event("close"));
  }
}
