// One recording with its transcript: what it shows around the lines, its downloads, and keeping it in the browser.

import { Editor } from "./editor.js";
import { element } from "./line.js";
import { Player, clock } from "./player.js";
import { Search } from "./search.js";
import { render } from "./server.js";
import { describe, languageName, models } from "./settings.js";
import * as store from "./store.js";

const LOCAL_NOTICES = ["damaged", "repaired", "unread"]; // the others are about the whole recording
const LARGEST_ORIGINAL = 300e6; // bytes; of a larger file, only the decoded audio is kept
const PATIENCE_MS = 4000; // for the server, where the page can write the format itself
const DOUBLE_CLICK_MS = 600;
const NOT_KEPT = "This browser cannot keep the transcript. Download it before you leave.";

export class Card {
  stopping = new AbortController();
  removing = new AbortController();
  isWorking = true;
  isKept = true; // whether every change has been stored
  audio = []; // blobs of samples
  original = null; // the file that was dropped

  // The record has `id`, `title` and `settings`; `about`, which is the JSON without its segments; `rate`; the speakers'
  // `names`; `changes` and `downloaded`, which count the changes made and those in the last download; the name
  // of a recording that was `attached` to a saved transcript; and, for the microphone, `hasUnsavedAudio`.
  constructor(record, { onAgain, onAttach }) {
    this.record = { rate: 16000, names: [], changes: 0, downloaded: 0, ...record };
    this.onAgain = onAgain;
    this.element = document.querySelector("#card").content.firstElementChild.cloneNode(true);
    this.element.ariaLabel = this.part("h2").textContent = this.part("h2").title = record.title;
    this.player = new Player(this.part("audio"), (seconds) => this.editor.follow(seconds), () => this.explainSilence());
    this.editor = new Editor(this);
    new Search(this.part(".search"), this.editor);
    this.part(".stop").onclick = () => this.stopping.abort();
    this.part(".back").onclick = () => this.player.stepBack();
    this.part(".doubt").onclick = () => this.editor.nextDoubt();
    this.part(".undo").onclick = () => this.editor.undo();
    this.part(".open-search").onclick = () => this.togglePanel("search");
    this.part(".open-downloads").onclick = () => this.togglePanel("downloads");
    this.part(".downloads").onclick = ({ target }) => target.value && this.download(target.value);
    this.part(".attach").onclick = () => this.part("[type=file]").click();
    this.part("[type=file]").onchange = ({ target }) => target.files.length && onAttach(this, target.files[0]);
    this.part(".again").onclick = () => onAgain(this);
    this.part(".remove").onclick = () => this.askToRemove();
    this.showState();
  }

  // A card as it was stored.
  static restored({ record, segments, audio, original }, actions) {
    const card = new Card(record, actions);
    card.original = original;
    card.audio = audio;
    card.editor.retime(card.editor.show(segments));
    card.showNotices();
    card.end();
    return card;
  }

  part(selector) {
    return this.element.querySelector(selector);
  }

  get isDownloaded() {
    return this.record.downloaded === this.record.changes;
  }

  get lacksAudio() {
    return !this.isWorking && !this.audio.length && this.editor.lines.length > 0;
  }

  get wouldLoseWork() {
    return this.isWorking || !(this.isKept || this.isDownloaded);
  }

  // Keeping

  async put(table, rows) {
    if (!this.removing.signal.aborted) await store.put(table, this.record.id, rows);
  }

  async keep(table, rows) {
    try {
      await this.put(table, rows).catch(() => this.keepAllAgain());
    } catch {
      this.isKept = false;
      this.showProblem(NOT_KEPT);
    }
  }

  // It writes things as they are now, since a later change may have been stored meanwhile.
  async keepAllAgain() {
    await store.dropOriginals();
    const rows = this.editor.lines.map(({ index, segment }) => [index, segment]);
    await Promise.all([this.put("segments", rows), this.put("cards", [[0, this.record]])]);
  }

  keepRecord(fields) {
    this.record = { ...this.record, ...fields };
    this.keep("cards", [[0, this.record]]);
  }

  change(fields) {
    this.keepRecord({ ...fields, changes: this.record.changes + 1 });
  }

  keepSegments(rows) {
    this.keep("segments", rows);
    this.change({});
    this.showState();
  }

  keepOriginal(file) {
    this.original = file;
    this.put("originals", [[0, file.size <= LARGEST_ORIGINAL ? file : null]]).catch(() => {}); // it is seldom needed
  }

  setAudio(samples) {
    this.audio = [];
    this.addAudio(samples);
    this.player.load(this.audio, this.record.rate);
    this.showState();
  }

  addAudio(samples) {
    const number = this.audio.push(samples) - 1;
    this.put("audio", [[number, samples]]).catch(() => {
      this.showProblem("This browser has no room for the audio. After a reload, add the recording again.");
    });
  }

  // Showing

  showAudio() {
    if (this.audio.length && !this.player.wav) this.player.load(this.audio, this.record.rate);
    this.showState();
  }

  showState() {
    const { id, settings, about, attached } = this.record;
    const begun = new Date(id).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });
    const used = describe({ ...settings, model: about.model ?? settings.model });
    this.part(".details").textContent = [begun, ...used, ...(attached ? [`plays ${attached}`] : [])].join(" · ");
    this.part(".stop").hidden = this.part("progress").hidden = !this.isWorking;
    this.part(".remove").hidden = this.isWorking;
    this.part(".again").hidden = this.isWorking || !(this.original || this.player.wav);
    this.part(".attach").hidden = !(this.lacksAudio || attached);
    this.part(".attach").textContent = this.lacksAudio ? "Add its recording" : "Change its recording";
    this.part(".help").hidden = !this.editor.lines.length;
    this.part(".tools").hidden = !(this.editor.lines.length || this.player.wav);
    this.part("[value=wav]").hidden = !this.player.wav;
  }

  showStatus(text) {
    this.part(".status").textContent = text;
  }

  showProblem(text) {
    this.part(".problem").textContent = text;
  }

  showProgress(share) {
    this.part("progress").value = share;
  }

  // Shows a live phrase, which stays in view with the lines above it unless the user has turned to something else.
  showCaption({ final, ...segment }) {
    const { bottom } = this.element.getBoundingClientRect();
    const isFollowing = bottom > 0 && bottom < innerHeight + 100 && !this.part("textarea");
    this.part(".partial").textContent = final ? "" : segment.text;
    if (final) this.editor.add([segment]);
    if (isFollowing) scrollBy(0, Math.max(this.element.getBoundingClientRect().bottom - innerHeight, 0));
  }

  // It waits, or the message would move the text between the two clicks of a double click.
  explainSilence() {
    setTimeout(() => {
      if (this.lacksAudio && !this.part("textarea")) this.showProblem("Add its recording to hear it.");
    }, DOUBLE_CLICK_MS);
  }

  togglePanel(wanted) {
    for (const name of ["search", "downloads"]) {
      const panel = this.part(`.${name}`);
      panel.hidden = name !== wanted || !panel.hidden;
      this.part(`.open-${name}`).ariaExpanded = String(!panel.hidden);
    }
    this.part(`.${wanted}`).firstElementChild.focus();
  }

  complete(about) {
    this.change({ about: { ...about, source: this.record.about.source } });
    this.showNotices();
  }

  showNotices() {
    this.part(".notices").replaceChildren();
    for (const { kind, message, start, end, remedy } of this.record.about.notices ?? []) {
      const item = element("li", { textContent: message[0].toUpperCase() + message.slice(1) });
      if (LOCAL_NOTICES.includes(kind)) {
        const onclick = () => this.player.play(start);
        item.prepend(element("button", { className: "time", textContent: clock(start), onclick }));
        const lines = this.editor.lines.filter(({ segment }) => segment.start <= end && start <= segment.end);
        lines.forEach((line) => line.element.classList.add("noticed"));
      }
      const [textContent, changes] = offerFor(remedy ?? {}, this.record.settings);
      if (changes) item.append(element("button", { textContent, onclick: () => this.onAgain(this, changes) }));
      this.part(".notices").append(item);
    }
  }

  // However the work has ended.
  end() {
    const { partial, duration } = this.record.about;
    const hasText = this.editor.lines.length > 0;
    if (document.activeElement === this.part(".stop")) this.element.focus({ preventScroll: true });
    this.isWorking = false;
    this.showAudio();
    this.part(".partial").textContent = "";
    if (partial) this.showStatus(hasText ? "Stopped, and unfinished" : "Stopped");
    else this.showStatus(`${hasText ? "Done" : "No speech"}: ${clock(duration)} of audio`);
  }

  // Leaving

  async download(format) {
    const { about, changes } = this.record; // as they are now: a change while the server works is not in the download
    try {
      const blob = format === "wav" ? this.player.wav : await this.formatted(format);
      const link = element("a", { download: `${stemOf(about.source)}${about.partial ? ".partial" : ""}.${format}` });
      link.href = URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" })); // keeps its extension
      link.click();
      setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
      this.keepRecord(format === "wav" ? { hasUnsavedAudio: false } : { downloaded: changes });
      this.showProblem("");
    } catch (error) {
      this.showProblem(`${error.message} Text and JSON can be saved without it.`);
    }
  }

  formatted(format) {
    const transcript = { ...this.record.about, text: undefined, segments: this.editor.segments };
    const spoken = transcript.segments.filter(({ text }) => text);
    const lines = spoken.map(({ speaker, text }) => `${speaker ? `${this.editor.nameOf(speaker)}: ` : ""}${text}\n`);
    if (format === "txt") return lines.join("");
    if (format !== "json") return render(transcript, format);
    // wavo reads this plainer JSON too, and times its corrected words then.
    return render(transcript, format, AbortSignal.timeout(PATIENCE_MS)).catch(() => JSON.stringify(transcript));
  }

  askToRemove() {
    const isOnlyCopy = !this.isDownloaded || this.record.hasUnsavedAudio;
    if (isOnlyCopy && !confirm(`“${this.record.title}” has not been downloaded as it is now. Remove it?`)) return;
    this.remove();
    document.querySelector("#choose").focus({ preventScroll: true });
  }

  remove() {
    this.close();
    store.remove(this.record.id).catch(() => {});
  }

  // Takes it off the page, and leaves what is stored.
  close() {
    this.stopping.abort();
    this.removing.abort();
    this.player.close();
    this.element.remove();
  }
}

export function stemOf(name) {
  return name.replace(/.*[/\\]/, "").replace(/(?<=.)\.\w{1,5}$/, "");
}

// The words on a button for a notice's remedy, and the settings that it changes.
function offerFor({ track, split_channels, language }, settings) {
  if (track) return [`Read track ${track}`, { track }];
  if (split_channels) return ["Read each channel as a speaker", { split_channels, speakers: false, channel: null }];
  const detects = ({ id, languages }) => id !== settings.model && Object.keys(languages).length > 1;
  const able = models.filter(language === "auto" ? detects : ({ languages }) => language in languages);
  const model = (able.find(({ id }) => id === settings.model) ?? able[0])?.id;
  if (!model) return [];
  if (language === "auto") return [`Read it with ${model}`, { model, language: null }];
  return [`Read it as ${languageName(language)}`, { model, language }];
}
