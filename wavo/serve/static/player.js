// Plays a card's audio. That is always a WAV of what the model heard, in which every browser seeks exactly.

const LEAD_SECONDS = 0.08; // a word is heard better from just before it
const STEP_SECONDS = 3;

export function clock(seconds) {
  const hours = Math.floor(seconds / 3600);
  const minutes = Math.floor(seconds / 60) % 60;
  const twoDigits = (number) => String(Math.floor(number)).padStart(2, "0");
  return `${hours ? `${hours}:${twoDigits(minutes)}` : minutes}:${twoDigits(seconds % 60)}`;
}

export class Player {
  wav = null;

  // `onTime` gets the time of the word that is being heard, and `onMissing` is called if there is nothing to play.
  constructor(element, onTime, onMissing) {
    this.element = element;
    this.onMissing = onMissing;
    element.ontimeupdate = () => onTime(element.currentTime + LEAD_SECONDS + 0.01);
    element.onplay = () => document.querySelectorAll("audio").forEach((other) => other !== element && other.pause());
  }

  // `parts` are blobs of 16-bit mono samples.
  load(parts, rate) {
    const bytes = parts.reduce((sum, part) => sum + part.size, 0);
    const words = (...values) => new Uint32Array(values);
    const halves = (...values) => new Uint16Array(values);
    const format = ["fmt ", words(16), halves(1, 1), words(rate, 2 * rate), halves(2, 16)];
    const header = ["RIFF", words(36 + bytes), "WAVE", ...format, "data", words(bytes)];
    this.close();
    this.wav = new Blob([...header, ...parts], { type: "audio/wav" });
    this.element.src = URL.createObjectURL(this.wav);
    this.element.hidden = false;
  }

  play(seconds) {
    if (!this.wav) return this.onMissing();
    if (seconds !== undefined) this.element.currentTime = Math.max(seconds - LEAD_SECONDS, 0);
    this.element.play().catch(() => {}); // a pause that comes first rejects it
  }

  toggle() {
    if (this.element.paused) this.play();
    else this.element.pause();
  }

  stepBack() {
    this.play(this.element.currentTime + LEAD_SECONDS - STEP_SECONDS);
  }

  close() {
    this.element.pause();
    URL.revokeObjectURL(this.element.src);
  }
}
