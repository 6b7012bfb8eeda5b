// One segment: its time, its words, and the means to correct it. All of its text is set as text, never as HTML.

const DOUBTFUL = 0.5; // a word's probability

export function clock(seconds) {
  const [hours, minutes] = [Math.floor(seconds / 3600), Math.floor(seconds / 60) % 60];
  const twoDigits = (number) => String(Math.floor(number)).padStart(2, "0");
  return `${hours ? `${hours}:${twoDigits(minutes)}` : minutes}:${twoDigits(seconds % 60)}`;
}

export class Line {
  constructor(segment, card) {
    this.segment = segment;
    this.card = card;
    this.element = document.querySelector("#line").content.firstElementChild.cloneNode(true);
    [this.time, this.words, this.editor, this.correct] = this.element.children;

    this.time.textContent = clock(segment.start);
    this.time.ariaLabel = `Play from ${clock(segment.start)}`;
    this.time.onclick = () => card.play(segment.start);
    this.correct.onclick = () => (this.editor.hidden ? this.edit() : this.keep());
    this.correct.onpointerdown = (event) => event.preventDefault(); // or the editor would close before the click
    this.editor.onblur = () => this.keep();
    this.element.onkeydown = (event) => (event.target === this.editor ? this.editorKey(event) : this.wordKey(event));
    this.element.classList.toggle("noticed", segment.truncated);
    this.show();
  }

  show() {
    const { words, text, truncated, start, end } = this.segment;
    this.spoken = words.length || !text ? words : [{ word: text, start, end, probability: 1 }];
    this.spans = this.spoken.map((word) => this.spanOf(word));
    this.words.replaceChildren(...this.spans.flatMap((span, at) => [this.spoken[at].word.match(/^\s*/)[0], span]));
    if (truncated || !text) {
      const note = truncated ? " (words may be missing here)" : "(empty)";
      this.words.append(Object.assign(document.createElement("span"), { className: "missing", textContent: note }));
    }
  }

  spanOf(word) {
    const span = Object.assign(document.createElement("span"), { className: "word", tabIndex: -1 });
    span.textContent = word.word.trim();
    span.onclick = () => getSelection().isCollapsed && this.card.play(word.start);
    if (word.probability < DOUBTFUL) {
      span.classList.add("doubtful");
      span.title = `${Math.round(100 * word.probability)}% sure`;
    }
    return span;
  }

  spanAt(seconds) {
    return this.spans[this.spoken.findLastIndex((word) => word.start <= seconds)];
  }

  wordKey(event) {
    const stops = [this.time, ...this.spans];
    const at = stops.indexOf(event.target);
    const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
    if (at >= 0 && step) stops[at + step]?.focus();
    else if (at > 0 && ["Enter", " "].includes(event.key)) this.card.play(this.spoken[at - 1].start);
    else return;
    event.preventDefault();
  }

  editorKey(event) {
    if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    if (event.key === "Escape") this.editor.value = this.segment.text;
    this.correct.focus();
  }

  edit() {
    this.editor.value = this.segment.text;
    this.setEditing(true);
    this.editor.focus();
  }

  setEditing(isEditing) {
    [this.editor.hidden, this.words.hidden] = [!isEditing, isEditing];
    this.correct.textContent = isEditing ? "Done" : "Edit";
  }

  // The correction holds at once. The server then shares out the old words' times among the new.
  async keep() {
    if (this.editor.hidden) return;
    const text = this.editor.value.replace(/\s+/g, " ").trim();
    this.setEditing(false);
    if (text === this.segment.text) return;
    const corrected = { ...this.segment, text };
    this.segment = { ...corrected, words: [], tokens: [], truncated: false };
    this.show();
    const words = await this.card.wordsOf(corrected);
    if (this.segment.text === text) {
      this.segment.words = words;
      this.show();
    }
  }
}
