// One segment: its time, speaker and words, and the field that corrects it. All text is set as text, never as HTML.

import { clock } from "./player.js";

const DOUBTFUL = 0.5; // a word's probability

export function element(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

export function tidy(text) {
  return text.replace(/\s+/g, " ").trim();
}

export class Line {
  field = null; // while it is being corrected
  isEdited = false;

  constructor(segment, editor) {
    this.segment = { ...segment, text: tidy(segment.text), words: segment.words ?? [] };
    this.editor = editor;
    this.element = document.querySelector("#line").content.firstElementChild.cloneNode(true);
    [this.time, this.speaker, this.text, this.correct] = this.element.children;
    this.time.textContent = clock(segment.start);
    this.time.ariaLabel = `Play from ${clock(segment.start)}`;
    this.element.onclick = (event) => this.onClick(event);
    this.element.onkeydown = (event) => (event.target === this.field ? this.onFieldKey(event) : this.onWordKey(event));
    this.correct.onpointerdown = (event) => event.preventDefault(); // or the field would close before the click
    this.show();
  }

  // Whether its timed words spell its text. After a correction they do not, until the server has timed the new ones.
  get isTimed() {
    return tidy(this.segment.words.map(({ word }) => word).join("")) === this.segment.text;
  }

  show() {
    const { text, truncated } = this.segment;
    let shownTo = 0;
    const parts = [];
    this.words = (this.isTimed ? this.segment.words : this.evenWords()).map(({ word, start, probability }) => {
      const from = text.indexOf(tidy(word), shownTo);
      const span = element("span", { className: "word", tabIndex: -1, textContent: tidy(word) });
      const isDoubtful = probability < DOUBTFUL;
      span.classList.toggle("doubtful", isDoubtful);
      if (isDoubtful) span.title = `${Math.round(100 * probability)}% sure`;
      parts.push(text.slice(shownTo, from), span);
      shownTo = from + tidy(word).length;
      return { from, to: shownTo, start, isDoubtful, span };
    });
    const remark = truncated ? " (words may be missing here)" : text ? "" : "(empty)";
    if (remark) parts.push(element("span", { className: "missing", textContent: remark }));
    this.text.replaceChildren(...parts);
    this.showSpeaker();
  }

  showSpeaker() {
    this.speaker.hidden = !this.segment.speaker;
    this.speaker.textContent = this.segment.speaker && this.editor.nameOf(this.segment.speaker);
    this.speaker.dataset.colour = this.editor.colourOf(this.segment.speaker);
  }

  evenWords() {
    const { text, start, end } = this.segment;
    const timeAt = (index) => start + ((end - start) * index) / text.length;
    return [...text.matchAll(/\S+/g)].map((found) => ({ word: found[0], start: timeAt(found.index), probability: 1 }));
  }

  // What a correction changes, as an entry of the editor's history.
  get wording() {
    const { text, words, tokens, truncated } = this.segment;
    return { line: this, fields: { text, words, tokens, truncated } };
  }

  get isBeingChanged() {
    return Boolean(this.field) && this.segment.text !== this.before.fields.text;
  }

  // The old words stay, since the new ones are timed from them.
  setText(text) {
    this.segment = { ...this.segment, text: tidy(text), tokens: [], truncated: false };
    this.isEdited = true;
  }

  // Opens the field, with these characters selected.
  edit(from = this.segment.text.length, to = from) {
    if (!this.field) {
      this.before = this.wording;
      const ariaLabel = "Text of this line: Enter keeps it, Escape undoes";
      this.field = element("textarea", { value: this.segment.text, dir: "auto", ariaLabel });
      this.field.oninput = () => this.onInput();
      this.field.onblur = () => document.activeElement !== this.field && this.close(); // another window may be in front
      this.text.replaceWith(this.field);
      this.correct.textContent = "Done";
    }
    this.field.focus({ preventScroll: true });
    this.field.setSelectionRange(from, to);
  }

  // Its punctuation is not selected, so that it stays when the word is typed over.
  editWord({ from, to }) {
    const letters = this.segment.text.slice(from, to).match(/[\p{L}\p{N}](.*[\p{L}\p{N}\p{M}])?/u);
    if (letters) this.edit(from + letters.index, from + letters.index + letters[0].length);
    else this.edit(from, to);
  }

  close() {
    const { field } = this;
    if (!field) return;
    if (this.isBeingChanged) this.editor.remember([this.before]);
    this.field = null; // first, since removing the field blurs it
    this.show();
    field.replaceWith(this.text);
    this.correct.textContent = "Edit";
    this.editor.retime([this]);
  }

  onInput() {
    this.setText(this.field.value);
    this.editor.keep([this]);
  }

  onClick({ target, detail }) {
    const word = this.words.find(({ span }) => span === target);
    if (word && detail > 1) this.editWord(word);
    else if (word && getSelection().isCollapsed) this.editor.player.play(word.start);
    else if (target === this.time) this.editor.player.play(this.segment.start);
    else if (target === this.speaker) this.editor.chooseSpeaker(this);
    else if (target === this.correct && this.field) this.correct.focus();
    else if (target === this.correct) this.edit();
  }

  onWordKey(event) {
    const stops = [this.time, ...this.words.map(({ span }) => span)];
    const at = stops.indexOf(event.target);
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (at >= 0 && step) stops[at + step]?.focus();
    else if (at > 0 && ["Enter", " "].includes(event.key)) this.editor.player.play(this.words[at - 1].start);
    else return;
    event.preventDefault();
  }

  onFieldKey(event) {
    if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    if (event.key === "Escape" && this.isBeingChanged) {
      this.segment = { ...this.segment, ...this.before.fields };
      this.editor.keep([this]);
    }
    this.correct.focus();
  }
}
