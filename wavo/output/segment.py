"""Words and segments, and keeping a segment's words in line with a text or times that somebody has changed."""

import difflib
import itertools
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

from wavo.errors import UsageError
from wavo.languages import UNDETERMINED, belong_together, marks_words, space_of

LATEST_SECONDS = 10**9  # far beyond any recording
_SLACK_SECONDS = 0.05  # how far a word may extend outside a segment that nobody has retimed
_LETTERS_PER_LINE = 40  # new text up to a subtitle line's length is always fitted into the time that it replaces
_MOST_LETTERS_PER_SECOND = 50  # if longer new text would be faster than this, the whole segment is timed anew


@dataclass(frozen=True)
class Word:
    word: str  # with the space before it, if the language has one, so that words concatenate
    start: float
    end: float
    probability: float


@dataclass(frozen=True)
class Segment:
    """A sentence or a phrase."""

    start: float
    end: float
    text: str
    _: KW_ONLY
    tokens: list[int] = field(default_factory=list)
    avg_logprob: float = 0.0
    truncated: bool = False  # the model looped or gave up here, and words may be missing
    words: list[Word] = field(default_factory=list)  # empty unless word times were asked for
    speaker: str | None = None  # "1", "2" and so on, where channels were transcribed separately
    no_speech_prob: float = 0.0  # as the voice detector judges it; 0 if that was not used
    language: str = field(default=UNDETERMINED, compare=False)  # of its text; if undetermined, its transcript's


@dataclass(frozen=True, kw_only=True)
class Event(Segment):
    """A live phrase: as transcribed so far, or, if `final`, as it will stay."""

    final: bool


def checked(segment: Segment) -> Segment:
    """The segment, unless a caller has given it times or a speaker that no format can hold."""
    name = f"the segment {segment.text!r:.40}"
    if not 0 <= segment.start <= segment.end <= LATEST_SECONDS:
        raise UsageError(f"{name} must have 0 <= start <= end, not {segment.start} and {segment.end}")
    if not isinstance(segment.speaker, str | None):
        raise UsageError(f"{name} must have a string as its speaker, not {segment.speaker!r:.40}")
    return segment


def is_reworded(segment: Segment) -> bool:
    return bool(segment.words) and "".join(word.word for word in segment.words).split() != segment.text.split()


def language_of(segment: Segment, transcript_language: str) -> str:
    return transcript_language if segment.language == UNDETERMINED else segment.language


def reconciled(segment: Segment, language: str) -> Segment:
    """The segment, with words that spell its text and lie within its times. `language` is its transcript's."""
    segment = replace(segment, language=language_of(segment, language))
    if is_reworded(segment):  # its tokens spell the old text, so they are dropped
        return replace(segment, tokens=[], words=_clamped(_new_words(segment), segment))
    if _any_outside(segment.words, segment):
        return replace(segment, words=_clamped(_fitted(segment.words, segment), segment))
    return segment


def _new_words(segment: Segment) -> list[Word]:
    """Times the words of an edited text. Unchanged words keep their times; new ones share the time that they fill."""
    texts = split_text(space_of(segment.language) + " ".join(segment.text.split()), segment.language)
    old = [  # split as the new text is, since another program's words may be longer than ours
        part
        for word in segment.words
        for part in spread(split_text(word.word, segment.language), word.start, word.end, word.probability)
    ]
    matcher = difflib.SequenceMatcher(None, [_bare(word.word) for word in old], list(map(_bare, texts)), autojunk=False)
    unchanged = [word for first, _, count in matcher.get_matching_blocks() for word in old[first : first + count]]
    # Whether the segment was retimed is judged by the words that remain, if any: deleted ones may well lie outside it.
    if _any_outside(unchanged or old, segment):
        old = _fitted(old, segment)

    words: list[Word] = []
    for change, old_first, old_stop, first, stop in matcher.get_opcodes():
        was = old[old_first:old_stop]  # the timed words that this stretch had
        now = texts[first:stop]  # the texts that it has after the edit
        if change == "equal":
            words += [replace(word, word=text) for word, text in zip(was, now, strict=True)]
        elif len(was) == len(now):
            words += [Word(text, word.start, word.end, probability=1.0) for word, text in zip(was, now, strict=True)]
        else:
            pause_start = old[old_first - 1].end if old_first else segment.start
            pause_end = old[old_stop].start if old_stop < len(old) else segment.end
            start, end = (pause_start, pause_end) if len(now) > len(was) else (was[0].start, was[-1].end)
            if len("".join(now)) > max(_LETTERS_PER_LINE, _MOST_LETTERS_PER_SECOND * (end - start)):
                return spread(texts, segment.start, segment.end)  # otherwise their cues would flash by unread
            words += spread(now, min(start, end), end)  # a pause ends before it starts if its neighbours overlap
    return words


def _bare(word: str) -> str:
    return "".join(filter(str.isalnum, word.casefold()))  # words match whatever their case and punctuation


def _any_outside(words: list[Word], segment: Segment) -> bool:
    return any(word.start < segment.start - _SLACK_SECONDS or word.end > segment.end + _SLACK_SECONDS for word in words)


def _fitted(words: list[Word], segment: Segment) -> list[Word]:
    """Returns the words, moved and stretched together to fill the segment."""
    start, end = min(word.start for word in words), max(word.end for word in words)
    scale = (segment.end - segment.start) / max(end - start, 0.001)

    def moved(time: float) -> float:
        return segment.start + (time - start) * scale

    return [replace(word, start=moved(word.start), end=moved(word.end)) for word in words]


def _clamped(words: list[Word], segment: Segment) -> list[Word]:
    def inside(time: float) -> float:
        return round(min(max(time, segment.start), segment.end), 3)

    return [replace(word, start=inside(word.start), end=inside(word.end)) for word in words]


def split_text(text: str, language: str) -> list[str]:
    """Splits text into words, each with its leading space. In unspaced scripts, a word is a character and its marks."""
    if marks_words(language):
        return re.findall(r"\s*\S+", text)
    words: list[str] = []
    for character in re.findall(r"\s*\S", text):
        if words and not character[0].isspace() and belong_together(words[-1][-1], character):
            words[-1] += character
        else:
            words.append(character)
    return words


def spread(texts: Sequence[str], start: float, end: float, probability: float = 1.0) -> list[Word]:
    """Returns words that share the time from `start` to `end` in proportion to their lengths."""
    edges = list(itertools.accumulate(map(len, texts), initial=0))
    times = [start + (end - start) * edge / max(edges[-1], 1) for edge in edges]
    return [Word(text, *span, probability) for text, span in zip(texts, itertools.pairwise(times), strict=True)]
