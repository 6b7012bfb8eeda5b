"""Words and segments, and keeping a segment's words in line with a text or times that somebody has changed."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

from wavo.errors import UsageError
from wavo.languages import UNDETERMINED, belong_together, marks_words, space_of

LATEST_SECONDS = 10**9  # far beyond any recording
_SLACK_SECONDS = 0.05  # how far a word may extend outside a segment that nobody has retimed
_LETTERS_PER_LINE = 40  # new text up to a subtitle line's length is always fitted into the time that it replaces
_MOST_LETTERS_PER_SECOND = 50  # if longer new text would be faster than this, the whole segment is timed anew
_MOST_COMPARED = 5000  # words at once: half an hour of speech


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
    speaker: str | None = None  # "1", "2" and so on, where voices or channels were told apart; or a name
    no_speech_prob: float = 0.0  # as the voice detector judges it; 0 if that was not used
    language: str = field(default=UNDETERMINED, compare=False)  # of its text; if undetermined, its transcript's
    lines: list[str] = field(default_factory=list)  # if it was read as a subtitle's cue: its text, as that was wrapped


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


def speaker_name(speaker: str) -> str:
    return f"Speaker {speaker}" if speaker.isdecimal() else " ".join(speaker.split())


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


def timed_words(segment: Segment, language: str) -> list[Word]:
    """The segment's words, in line with its text. If it has none, its text is split into words that share its time."""
    segment = reconciled(segment, language)
    text = space_of(segment.language) + segment.text
    words = segment.words or spread(split_text(text, segment.language), segment.start, segment.end)
    return [replace(word, word=re.sub(r"\s+", " ", word.word)) for word in words if word.word.strip()]


def _new_words(segment: Segment) -> list[Word]:
    """Times the words of an edited text. Unchanged words keep their times; new ones share the time that they fill."""
    texts = split_text(space_of(segment.language) + " ".join(segment.text.split()), segment.language)
    old = [  # split as the new text is, since another program's words may be longer than ours
        part
        for word in segment.words
        for part in spread(split_text(word.word, segment.language), word.start, word.end, word.probability)
    ]
    matches = list(_matches([_bare(word.word) for word in old], list(map(_bare, texts))))
    # Whether the segment was retimed is judged by the words that remain, if any: deleted ones may well lie outside it.
    if _any_outside([old[index] for index, _ in matches] or old, segment):
        old = _fitted(old, segment)

    words: list[Word] = []
    for (old_last, last), (old_next, following) in itertools.pairwise([(-1, -1), *matches, (len(old), len(texts))]):
        was = old[old_last + 1 : old_next]  # the timed words between two that are unchanged
        now = texts[last + 1 : following]  # the texts that are there after the edit
        if len(was) == len(now):
            words += [Word(text, word.start, word.end, probability=1.0) for word, text in zip(was, now, strict=True)]
        else:
            pause_start = old[old_last].end if old_last >= 0 else segment.start
            pause_end = old[old_next].start if old_next < len(old) else segment.end
            start, end = (pause_start, pause_end) if len(now) > len(was) else (was[0].start, was[-1].end)
            if len("".join(now)) > max(_LETTERS_PER_LINE, _MOST_LETTERS_PER_SECOND * (end - start)):
                return spread(texts, segment.start, segment.end)  # otherwise their cues would flash by unread
            words += spread(now, min(start, end), end)  # a pause ends before it starts if its neighbours overlap
        if following < len(texts):
            words.append(replace(old[old_next], word=texts[following]))
    return words


def _matches(old: list[str], new: list[str]) -> Iterator[tuple[int, int]]:
    """Yields the indices in each list of a longest common subsequence. Long lists go part by part, in linear time."""
    from rapidfuzz.distance import Indel  # slow to import

    parts = max(len(old), len(new)) // _MOST_COMPARED + 1
    edges = [(len(old) * part // parts, len(new) * part // parts) for part in range(parts + 1)]
    for (old_first, first), (old_stop, stop) in itertools.pairwise(edges):
        for block in Indel.editops(old[old_first:old_stop], new[first:stop]).as_matching_blocks():
            yield from ((old_first + block.a + step, first + block.b + step) for step in range(block.size))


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
    text = text.rstrip()  # a search would try each of many spaces in turn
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
