"""Stitches the words of overlapping chunks into one sequence.

The model ends a sentence wherever its audio ends, and garbles a word that is cut. So chunks overlap, and the text
passes from one to the next at a word that both have read, well inside both.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from wavo.speech.words.timed import TimedWord

_SAME_WORD_SECONDS = 0.35  # by which two readings may differ on its middle
_CLOSING = re.compile(r"\W*$")


def stitch(old: Sequence[TimedWord], new: Sequence[TimedWord], start: float, end: float) -> list[TimedWord]:
    """The old words and then the new, without repeats. Both have heard what lies between `start` and `end`."""
    if not (old and new and start < end):
        return [*old, *new]
    centre = (start + end) / 2
    # Few words of either lie in the overlap.
    old_middles, new_middles = list(map(_middle, old)), list(map(_middle, new))
    earliest = min(new_middles) - _SAME_WORD_SECONDS
    latest = max(old_middles) + _SAME_WORD_SECONDS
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
    handover = min(max(centre, new[0].start), old[-1].end)  # where only one has words, they are kept
    kept = [word for word in old if _middle(word) < handover]
    return [*kept, *(word for word in new if not kept or _middle(word) >= min(handover, kept[-1].end))]


def _bridge(ours: TimedWord, theirs: TimedWord) -> TimedWord:
    """The first reading knows what came before the word, and so its case. The second knows which mark follows."""
    closing = theirs.text[len(_CLOSING.sub("", theirs.text, count=1)) :]
    return replace(theirs, text=_CLOSING.sub("", ours.text, count=1) + closing, start=min(ours.start, theirs.end))


def _middle(word: TimedWord) -> float:
    return (word.start + word.end) / 2
