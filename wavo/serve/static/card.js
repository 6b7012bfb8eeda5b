// One recording with its transcript. A new one never replaces it.

import { Line, clock } from "./line.js";
import { render } from "./server.js";

const LEAD_SECONDS = 0.08; // a word is heard better from just before it
const LOCAL_NOTICES = ["damaged", "repaired", "unread"]; // the others are about the whole recording

export class Card {
  lines = [];
  stopping = new AbortController();
  hasUnsavedText = false;
  hasUnsavedAudio = false;

  constructor(name, onAgain) {
    this.about = { source: name, partial: true, notices: [] };
    this.element = document.querySelector("#card").content.firstElementChild.cloneNode(true);
    this.player = this.part("audio");
    this.element.ariaLabel = this.part("h2").textContent = name;
    this.part(".stop").onclick = () => this.stopping.abort();
    this.part(".again").onclick = () => onAgain(this.audio, name);
    this.part(".remove").onclick = () => this.remove();
    this.part(".downloads").onclick = ({ target }) => target.value && this.download(target.value);
    this.player.ontimeupdate = () => this.follow();
    this.player.onerror = () => (this.player.hidden = true);
    document.querySelector("#cards").prepend(this.element);
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  get isUnsaved() {
    const isEditing = this.element.querySelector("textarea:not([hidden])") !== null;
    return this.element.isConnected && (isEditing || this.hasUnsavedText || this.hasUnsavedAudio);
  }

  setAudio(blob) {
    this.audio = blob;
    this.player.src = URL.createObjectURL(blob);
    this.player.hidden = false;
  }

  showStatus(text) {
    this.part(".status").textContent = text;
  }

  showProblem(error) {
    this.part(".problem").textContent = error?.message ?? "";
  }

  showProgress(done, total) {
    if (total) this.part("progress").value = done / total;
  }

  showPartial(text) {
    this.part(".partial").textContent = text;
  }

  add(segment) {
    this.about.language = segment.language;
    this.lines.push(new Line(segment, this));
    this.part(".segments").append(this.lines.at(-1).element);
    this.part(".downloads").hidden = this.part(".hint").hidden = false;
    this.hasUnsavedText = true;
  }

  complete({ duration, notices }) {
    this.about = { ...this.about, duration, notices, partial: false };
    for (const { kind, message, start, end } of notices) {
      const item = Object.assign(document.createElement("li"), { textContent: message });
      this.part(".notices").append(item);
      if (!LOCAL_NOTICES.includes(kind)) continue;
      const button = Object.assign(document.createElement("button"), { className: "time", textContent: clock(start) });
      button.onclick = () => this.play(start);
      item.prepend(button);
      for (const { segment, element } of this.lines) {
        if (segment.start <= end && start <= segment.end) element.classList.add("noticed");
      }
    }
  }

  // However the work has ended.
  end() {
    const hadFocus = document.activeElement === this.part(".stop");
    this.part(".stop").hidden = this.part("progress").hidden = true;
    this.part(".again").hidden = this.part(".remove").hidden = false;
    if (this.hasUnsavedAudio) this.part(".downloads").hidden = this.part("[value=wav]").hidden = false;
    if (hadFocus) this.element.focus();
    this.showPartial("");
    const unfinished = this.lines.length ? "Stopped. The transcript is unfinished." : "Stopped.";
    this.showStatus(this.about.partial ? unfinished : `Done: ${clock(this.about.duration)} of audio.`);
  }

  play(seconds) {
    if (!this.audio) return this.showProblem(new Error("It can be heard once the microphone has stopped."));
    this.showProblem(null);
    this.player.currentTime = Math.max(seconds - LEAD_SECONDS, 0);
    this.player.play().catch(() => {
      if (this.player.error) this.showProblem(new Error("This browser cannot play that kind of file."));
    });
  }

  follow() {
    const seconds = this.player.currentTime + LEAD_SECONDS + 0.01;
    this.playing?.classList.remove("playing");
    this.playing = this.lines.findLast(({ segment }) => segment.start <= seconds)?.spanAt(seconds);
    this.playing?.classList.add("playing");
  }

  async wordsOf(corrected) {
    this.hasUnsavedText = true;
    try {
      const rendered = await render({ language: this.about.language, segments: [corrected] }, "json");
      return JSON.parse(await rendered.text()).segments[0].words ?? [];
    } catch {
      return []; // the line is then timed as a whole
    }
  }

  async download(format) {
    try {
      const segments = this.lines.map((line) => line.segment);
      const blob = format === "wav" ? this.audio : await render({ ...this.about, segments }, format);
      const link = document.createElement("a");
      link.href = URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" })); // keeps its extension
      link.download = `${this.about.source.replace(/(?<=.)\.\w{1,5}$/, "")}.${format}`;
      link.click();
      setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
      this[format === "wav" ? "hasUnsavedAudio" : "hasUnsavedText"] = false;
      this.showProblem(null);
    } catch (error) {
      this.showProblem(error);
    }
  }

  remove() {
    if (this.isUnsaved && !confirm("This has not been downloaded. Remove it?")) return;
    URL.revokeObjectURL(this.player.src);
    this.element.remove();
    document.querySelector("#choose").focus();
  }
}
