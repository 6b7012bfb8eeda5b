"""Joins one speaker's chunks into sentences.

The model ends a sentence wherever its audio ends, and garbles a word that is cut. So chunks overlap, and the text
passes from one to the next at a word that both have read, well inside both.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from wavo.languages import UNDETERMINED
from wavo.output.transcript import Segment
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.recognize.plans import with_capitals
from wavo.speech.words import segments
from wavo.speech.words.timed import TimedWord, in_sequence

_SAME_WORD_SECONDS = 0.35  # by which two readings may differ on its middle
_CLOSING = re.compile(r"\W*$")


class Stitcher:
    def __init__(self, speaker: str | None) -> None:
        self._speaker, self._language = speaker, UNDETERMINED
        self._words: list[TimedWord] = []  # of sentences that the next chunk may change
        self._heard_until = 0.0
        self._last_word: TimedWord | None = None  # that was given out

    @property
    def held_from(self) -> float:
        """No segment that it still holds begins before this."""
        return self._words[0].start if self._words else math.inf

    def add(self, hypothesis: Hypothesis) -> list[Segment]:
        """Gives the segments that no later chunk can change."""
        chunk, self._language = hypothesis.chunk, hypothesis.language
        self._words = _spliced(self._words, hypothesis.words, chunk.start, self._heard_until)
        self._heard_until = max(self._heard_until, chunk.end)
        if hypothesis.truncated and not hypothesis.words:  # an empty segment marks the gap
            before = self.finish()
            start = min(max(chunk.start, self._last_word.end if self._last_word else 0.0), chunk.own_end)
            return [*before, replace(segments.whole(hypothesis), start=start, end=chunk.own_end)]
        return self._sentences(chunk.own_end if chunk.overlap or chunk.end < self._heard_until else math.inf)

    def finish(self) -> list[Segment]:
        return self._sentences(math.inf)

    def _sentences(self, until: float) -> list[Segment]:
        """Those before the last that begins by this time."""
        last = self._last_word
        words = with_capitals(in_sequence([last, *self._words])[1:], last.text) if last else with_capitals(self._words)
        sentences = list(segments.sentences(words, self._language))
        if until < math.inf:
            sentences = [sentence for sentence in sentences if sentence[0].start < until][:-1]
        count = sum(map(len, sentences))
        self._words, self._last_word = words[count:], words[count - 1] if count else last
        return [segments.of_words(sentence, self._speaker, self._language) for sentence in sentences]


def _spliced(old: Sequence[TimedWord], new: Sequence[TimedWord], start: float, end: float) -> list[TimedWord]:
    """Both have heard what lies between `start` and `end`."""
    if not (old and new and start < end):
        return [*old, *new]
    centre = (start + end) / 2
    # Few words of either lie in the overlap.
    old_middles, new_middles = list(map(_middle, old)), list(map(_middle, new))
    earliest, latest = min(new_middles) - _SAME_WORD_SECONDS, max(old_middles) + _SAME_WORD_SECONDS
    theirs_near = [(other, theirs) for other, theirs in enumerate(new_middles) if theirs < latest]
    matches = [
        (abs(ours - centre) + abs(ours - theirs), index, other)
        for index, ours in enumerate(old_middles)
        if ours > earliest
        for other, theirs in theirs_near
        if abs(ours - theirs) < _SAME_WORD_SECONDS and old[index].letters == new[other].letters
    ]
    if matches:
        _, index, other = min(matches)
        return [*old[:index], _bridge(old[index], new[other]), *new[other + 1 :]]
    turn = min(max(centre, new[0].start), old[-1].end)  # where only one has words, they are kept
    kept = [word for word in old if _middle(word) < turn]
    return [*kept, *(word for word in new if not kept or _middle(word) >= min(turn, kept[-1].end))]


def _bridge(ours: TimedWord, theirs: TimedWord) -> TimedWord:
    """The first reading knows what came before the word, and so its case. The second knows which mark follows."""
    closing = theirs.text[len(_CLOSING.sub("", theirs.text, count=1)) :]
    return replace(theirs, text=_CLOSING.sub("", ours.text, count=1) + closing, start=min(ours.start, theirs.end))


def _middle(word: TimedWord) -> float:
    return (word.start + word.end) / 2
