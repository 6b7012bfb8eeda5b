// Find and replace within one transcript. Case is ignored.

const UNSPACED = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar}]/u;
const LETTER = String.raw`[\p{L}\p{N}\p{M}]`;

export class Search {
  current = null; // the match that is shown
  replaced = []; // by the last replacement: each line, with its segment before and its text after

  constructor(form, editor) {
    this.fields = form.elements;
    this.editor = editor;
    form.oninput = ({ target }) => target !== this.fields.replacement && this.show(0);
    form.onsubmit = (event) => {
      event.preventDefault();
      this.next(this.current?.line, this.current?.to);
    };
    this.fields.one.onclick = () => this.replaceOne();
    this.fields.all.onclick = () => this.replaceAll();
    this.fields.undo.onclick = () => this.undo();
  }

  matches() {
    const sought = this.fields.sought.value.trim();
    const literal = sought.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&").replace(/\s+/g, " ");
    const isWhole = this.fields.whole.checked && !UNSPACED.test(sought);
    const pattern = new RegExp(isWhole ? `(?<!${LETTER})${literal}(?!${LETTER})` : literal, "giu");
    const matchesIn = (line) => [...line.segment.text.matchAll(pattern)].map((found) => ({ line, ...rangeOf(found) }));
    return sought ? this.editor.lines.flatMap(matchesIn) : [];
  }

  show(number, matches = this.matches()) {
    for (const { span } of this.current?.line.words ?? []) span.classList.remove("found");
    this.current = matches[number];
    const none = this.fields.sought.value.trim() ? "Not found" : "";
    this.fields.count.value = this.current ? `${number + 1} of ${matches.length}` : none;
    const { line, from, to } = this.current ?? {};
    for (const word of line?.words ?? []) word.span.classList.toggle("found", word.from < to && from < word.to);
    line?.element.scrollIntoView({ block: "center" });
  }

  // Shows the first match from this place on, or else the very first.
  next(line, from) {
    const matches = this.matches();
    const isLater = (match) => !line || match.line.index > line.index || (match.line === line && match.from >= from);
    this.show(Math.max(matches.findIndex(isLater), 0), matches);
  }

  replaceOne() {
    const match = this.matches().find(({ line, from }) => line === this.current?.line && from === this.current.from);
    if (match) this.replace([match]);
    this.next(match?.line, match?.from + this.fields.replacement.value.length);
  }

  replaceAll() {
    const matches = this.matches();
    this.replace(matches);
    this.fields.count.value = `${matches.length} replaced`;
  }

  replace(matches) {
    const lines = [...new Set(matches.map(({ line }) => line))];
    const before = lines.map((line) => line.segment);
    const texts = new Map(lines.map((line) => [line, line.segment.text]));
    for (const { line, from, to } of matches.toReversed()) { // so that the places of the others stay right
      texts.set(line, texts.get(line).slice(0, from) + this.fields.replacement.value + texts.get(line).slice(to));
    }
    texts.forEach((text, line) => line.setText(text));
    this.replaced = lines.map((line, at) => ({ line, before: before[at], after: line.segment.text }));
    this.changed(lines);
  }

  undo() {
    const untouched = this.replaced.filter(({ line, after }) => line.segment.text === after);
    for (const { line, before } of untouched) line.segment = { ...before, speaker: line.segment.speaker };
    this.replaced = [];
    this.changed(untouched.map(({ line }) => line));
    this.show(0);
  }

  changed(lines) {
    lines.forEach((line) => line.show());
    this.editor.keep(lines);
    this.editor.retime(lines);
    this.fields.undo.hidden = !this.replaced.length;
  }
}

function rangeOf(found) {
  return { from: found.index, to: found.index + found[0].length };
}
