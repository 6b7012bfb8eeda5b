"""Stitches the words of overlapping chunks into one sequence.

The model ends a sentence wherever its audio ends, and garbles a word that is cut. So chunks overlap, and the text
passes from one to the next at a word that both have decoded, well inside both.
"""

from collections.abc import Sequence
from dataclasses import replace

from wavo.speech.words.timed import TimedWord, with_closing_of

_SAME_WORD_SECONDS = 0.35  # by which two chunks may differ on the middle of one word


def stitch(old: Sequence[TimedWord], new: Sequence[TimedWord], start: float, end: float) -> list[TimedWord]:
    """The old words and then the new, without repeats. Their chunks overlap from `start` to `end`."""
    if not (old and new and start < end):
        return [*old, *new]
    if old[-1].language != new[0].language:  # the old chunk heard too little of the new language to know it
        return [*(word for word in old if word.middle < start), *new]
    centre = (start + end) / 2
    # For speed, only the few words in or near the overlap are compared.
    old_middles, new_middles = [word.middle for word in old], [word.middle for word in new]
    earliest = min(new_middles) - _SAME_WORD_SECONDS
    latest = max(old_middles) + _SAME_WORD_SECONDS
    old_near = [(index, time) for index, time in enumerate(old_middles) if time > earliest]
    new_near = [(index, time) for index, time in enumerate(new_middles) if time < latest]
    matches = [
        (abs(old_time - centre) + abs(old_time - new_time), old_index, new_index)
        for old_index, old_time in old_near
        for new_index, new_time in new_near
        if abs(old_time - new_time) < _SAME_WORD_SECONDS and old[old_index].letters == new[new_index].letters
    ]
    if matches:  # the best is near the centre of the overlap, and has much the same time in both chunks
        _, old_index, new_index = min(matches)
        return [*old[:old_index], _merged(old[old_index], new[new_index]), *new[new_index + 1 :]]
    handover = min(max(centre, new[0].start), old[-1].end)  # the centre, unless only one chunk has words there
    kept = [word for word in old if word.middle < handover]
    # The new words take over where the kept ones end, if that is before the handover, so that none between is lost.
    return [*kept, *(word for word in new if not kept or word.middle >= min(handover, kept[-1].end))]


def _merged(old: TimedWord, new: TimedWord) -> TimedWord:
    """The word with its case from the old chunk, which has what precedes it, and its punctuation from the new."""
    # It starts as in the old chunk and ends as in the new. Their times may differ, so the start is capped at the end.
    return replace(new, text=with_closing_of(new.text, old.text), start=min(old.start, new.end))
