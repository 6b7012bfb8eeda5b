// A transcript's lines: their speakers, their doubtful words, and keeping each change.

import { Line, element, tidy } from "./line.js";
import { render } from "./server.js";

const COLOURS = 6; // for speakers, in the style sheet
const CONTEXT_SECONDS = 1; // that are played before a doubtful word

export class Editor {
  lines = [];
  speakers = new Set();
  undoable = []; // for each change, its lines, with the fields that their segments had before
  redoable = [];
  doubt = null; // the line and time of the last one visited

  constructor(card) {
    this.card = card;
    this.player = card.player;
    this.list = card.part(".segments");
    this.names = new Map(card.record.names); // as typed, by speaker
  }

  // With the speakers' names, as in a download.
  get segments() {
    const named = (segment) => ({ ...segment, speaker: this.typedName(segment.speaker) || segment.speaker });
    return this.lines.map((line) => named(line.segment));
  }

  typedName(speaker) {
    return tidy(this.names.get(speaker) ?? "");
  }

  nameOf(speaker) {
    return this.typedName(speaker) || plainName(speaker);
  }

  colourOf(speaker) {
    return [...this.speakers].indexOf(speaker) % COLOURS;
  }

  show(segments) {
    const added = segments.map((segment) => this.lineOf(segment));
    for (const line of added) {
      line.index = this.lines.push(line) - 1;
      this.list.append(line.element);
    }
    return added;
  }

  add(segments) {
    this.keep(this.show(segments));
  }

  lineOf(segment) {
    this.addSpeaker(segment.speaker);
    return new Line(segment, this);
  }

  keep(lines) {
    this.card.keepSegments(lines.map(({ index, segment }) => [index, segment]));
  }

  remember(change) {
    this.undoable.push(change);
    this.redoable = [];
  }

  undo(from = this.undoable, to = this.redoable) {
    this.lines.find((line) => line.field)?.close();
    const change = from.pop();
    if (!change) return;
    to.push(change.map(({ line, fields }) => ({ line, fields: picked(line.segment, Object.keys(fields)) })));
    for (const { line, fields } of change) line.segment = { ...line.segment, ...fields };
    this.changed(change.map(({ line }) => line));
    change[0].line.element.scrollIntoView({ block: "nearest" });
  }

  redo() {
    this.undo(this.redoable, this.undoable);
  }

  changed(lines) {
    lines.forEach((line) => line.show());
    this.keep(lines);
    this.retime(lines);
  }

  // The server shares out the old words' times among the new. Until it has, they are spaced evenly.
  async retime(lines) {
    const stale = lines.filter((line) => !line.isTimed && line.segment.text && line.segment.words.length);
    if (!stale.length) return;
    const sent = stale.map((line) => line.segment);
    const request = render({ language: this.card.record.about.language, segments: sent }, "json");
    const timed = await request.then(async (blob) => JSON.parse(await blob.text()).segments).catch(() => []);
    for (const [at, { words = [] }] of timed.entries()) {
      if (stale[at].segment !== sent[at]) continue; // it has been changed again
      stale[at].segment = { ...sent[at], words };
      stale[at].show();
    }
  }

  // Voices are known only at the end. A line is divided where they change, unless it has been corrected meanwhile.
  label(turns) {
    const speakerAt = (seconds) => turns[Math.max(lastFrom(turns, (turn) => turn.start, seconds), 0)].speaker;
    const earlier = this.lines;
    this.lines = earlier.flatMap((line) => {
      const runs = runsOf(line.segment.words, (word) => speakerAt(word.start));
      if (runs.length > 1 && !line.isEdited && !line.field) return this.divided(line, runs);
      const { speaker = null } = runs.toSorted((a, b) => b.words.length - a.words.length)[0] ?? {};
      this.setSpeaker(line, speaker);
      return [line];
    });
    this.lines.forEach((line, index) => (line.index = index));
    this.keep(this.lines);
  }

  divided(line, runs) {
    const parts = runs.map(({ speaker, words }) => {
      const text = words.map(({ word }) => word).join("");
      const span = { start: words[0].start, end: words.at(-1).end };
      return this.lineOf({ ...line.segment, ...span, text, tokens: [], words, speaker });
    });
    line.element.replaceWith(...parts.map((part) => part.element));
    return parts;
  }

  addSpeaker(speaker) {
    if (!speaker || this.speakers.has(speaker)) return;
    this.speakers.add(speaker);
    const value = this.names.get(speaker) ?? (plainName(speaker) === speaker ? speaker : "");
    const field = element("input", { value, placeholder: "Name", dir: "auto" });
    field.oninput = () => {
      this.names.set(speaker, field.value);
      this.lines.filter((line) => line.segment.speaker === speaker).forEach((line) => line.showSpeaker());
      this.card.change({ names: [...this.names] });
    };
    const label = element("label", { textContent: plainName(speaker) });
    label.dataset.colour = this.colourOf(speaker);
    label.append(field);
    this.card.part(".names").append(label);
    this.card.part(".names").hidden = false;
  }

  setSpeaker(line, speaker) {
    this.addSpeaker(speaker);
    line.segment = { ...line.segment, speaker };
    line.showSpeaker();
  }

  // A list is made only for the line that needs it, since thousands would be slow.
  chooseSpeaker(line) {
    let unused = 1;
    while (this.speakers.has(String(unused))) unused++;
    const list = element("select", { className: "speaker", ariaLabel: "Speaker of this line" });
    for (const speaker of this.speakers) list.add(new Option(this.nameOf(speaker), speaker));
    list.add(new Option("Somebody else", unused));
    list.value = line.segment.speaker;
    list.onchange = () => {
      this.remember([{ line, fields: { speaker: line.segment.speaker } }]);
      this.setSpeaker(line, list.value);
      this.keep([line]);
    };
    list.onblur = () => {
      list.onblur = null; // removing it blurs it again
      list.replaceWith(line.speaker);
    };
    line.speaker.replaceWith(list);
    list.focus();
    list.showPicker?.();
  }

  follow(seconds) {
    const line = this.lines[lastFrom(this.lines, ({ segment }) => segment.start, seconds)];
    const span = line?.words.findLast(({ start }) => start <= seconds)?.span;
    const isFollowing = this.playing && isInView(this.playing) && !this.list.querySelector("textarea");
    this.playing?.classList.remove("playing");
    span?.classList.add("playing");
    if (span && isFollowing && !isInView(span)) span.scrollIntoView({ block: "center" });
    this.playing = span;
  }

  // Opens the next doubtful word for correction, and plays it. It goes on from the line that is open, if any.
  nextDoubt() {
    const open = this.lines.find((line) => line.field);
    const last = open && open !== this.doubt?.line ? { line: open, start: -1 } : this.doubt;
    open?.close();
    const words = this.lines.flatMap((line) => line.words.map((word) => ({ line, ...word })));
    const doubts = words.filter((word) => word.isDoubtful);
    const isLater = ({ line, start }) => (line === last?.line ? start > last.start : line.index > last?.line.index);
    this.doubt = doubts.find(isLater) ?? doubts[0];
    if (!this.doubt) return this.card.showProblem("No word is doubtful.");
    const { line, start } = this.doubt;
    line.editWord(this.doubt);
    line.element.scrollIntoView({ block: "center" });
    if (this.player.wav) this.player.play(start - CONTEXT_SECONDS);
  }
}

function plainName(speaker) {
  return /^\d+$/.test(speaker) ? `Speaker ${speaker}` : speaker;
}

function picked(object, keys) {
  return Object.fromEntries(keys.map((key) => [key, object[key]]));
}

function isInView(span) {
  const { top, bottom } = span.getBoundingClientRect();
  return top > 0 && bottom < innerHeight;
}

// The index of the last item that starts by `seconds`, or -1.
function lastFrom(items, startOf, seconds) {
  let low = 0;
  for (let high = items.length; low < high; ) {
    const middle = (low + high) >> 1;
    if (startOf(items[middle]) <= seconds) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

function runsOf(words, speakerOf) {
  const runs = [];
  for (const word of words) {
    if (runs.at(-1)?.speaker !== speakerOf(word)) runs.push({ speaker: speakerOf(word), words: [] });
    runs.at(-1).words.push(word);
  }
  return runs;
}
