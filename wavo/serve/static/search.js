// Find and replace within each line of one transcript. Case is ignored.

const UNSPACED = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}\p{sc=Lao}\p{sc=Khmer}\p{sc=Myanmar}]/u;
const LETTER = /[\p{L}\p{N}\p{M}]/u;

export class Search {
  current = null; // the match that is shown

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
  }

  matches() {
    const sought = this.fields.sought.value.trim();
    const literal = sought.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&").replace(/\s+/g, " ").replace(/['’]/g, "['’]");
    const isWordEdge = (edge = "") => this.fields.whole.checked && LETTER.test(edge) && !UNSPACED.test(edge);
    const before = isWordEdge(sought[0]) ? `(?<!${LETTER.source})` : "";
    const after = isWordEdge(sought.at(-1)) ? `(?!${LETTER.source})` : "";
    const pattern = new RegExp(before + literal + after, "giu");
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
    const texts = new Map(lines.map((line) => [line, line.segment.text]));
    for (const { line, from, to } of matches.toReversed()) { // so that the places of the others stay right
      const text = texts.get(line);
      texts.set(line, text.slice(0, from) + this.replacementFor(text.slice(from, to)) + text.slice(to));
    }
    if (lines.length) this.editor.remember(lines.map((line) => line.wording));
    texts.forEach((text, line) => line.setText(text));
    this.editor.changed(lines);
  }

  // If all was typed in small letters, a capital that begins a sentence stays.
  replacementFor(found) {
    const { sought, replacement } = this.fields;
    const typed = sought.value + replacement.value;
    const keepsCapital = typed === typed.toLowerCase() && found[0] !== found[0].toLowerCase();
    return keepsCapital ? replacement.value.replace(/^./u, (first) => first.toUpperCase()) : replacement.value;
  }
}

function rangeOf(found) {
  return { from: found.index, to: found.index + found[0].length };
}
