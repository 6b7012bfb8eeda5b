"""Divides speech into captions: what each cue says, on which lines."""

import bisect
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from wavo.languages import space_of
from wavo.output.breaks import break_strength, mark_strength
from wavo.output.segment import Segment, Word, reconciled, split_text, spread

SHORTEST_MS, LONGEST_MS = 834, 7000
CHARACTERS_PER_SECOND = 17
_SILENCE_SECONDS = 1.0  # no caption spans a longer pause,
_HESITATION_SECONDS = 2.0  # unless a break there would leave a word dangling
_MOST_WORDS = 100  # more than anyone says in a cue's time; it bounds the search where the times are wrong
_STRANDED_COLUMNS = 18  # less text than this looks lost without the rest of its phrase

# Costs, in the unit of `break_strength`.
_CUE_COST = 3.6
_CUE_BREAK_WEIGHT = 1.5  # a bad break is worse between cues than between lines, which are seen together
_STRONGEST = 2.3  # beyond this, a cue would cost nothing, and every short sentence would get its own
_LINE_COST = 1.0
_STRANDING_COST = 2.0  # of a break that is a word or two from a stronger one
_SPLIT_WORD_COST = 8.0
_SPLIT_IDIOM_COST = 1.0
_SCRAP_COST = 2.0
_FLASH_COST = 5.0  # of a cue that is a little too brief; the briefest cost four times that
_RUSH_COST = 0.5  # for each second that the reader lacks


@dataclass(frozen=True)
class Layout:
    language: str
    width: int
    line_count: int
    label: Callable[[str | None], str]  # from a speaker to what begins each of their cues


@dataclass(frozen=True)
class Caption:
    start: int  # of the speech, in milliseconds
    end: int
    lines: list[str]
    speaker: str | None


def captions(segments: Sequence[Segment], layout: Layout) -> Iterator[Caption]:
    for speaker, turn in itertools.groupby(segments, key=lambda segment: segment.speaker):
        words = [word for segment in turn for word in _words_of(segment, layout.language)]
        label = layout.label(speaker)
        for run, next_start in _between_silences(words, layout.language):
            for edges in _divided(run, next_start, layout, display_width(label)):
                lines = ["".join(word.word for word in run[a:b]).strip() for a, b in itertools.pairwise(edges)]
                start, end = run[edges[0]].start, max(word.end for word in run[edges[0] : edges[-1]])
                yield Caption(round(1000 * start), round(1000 * end), [label + lines[0], *lines[1:]], speaker)


def _words_of(segment: Segment, language: str) -> list[Word]:
    """Its timed words, or else its text's, spaced evenly."""
    words = reconciled(segment, language).words
    words = words or spread(split_text(space_of(language) + segment.text, language), segment.start, segment.end)
    return [replace(word, word=re.sub(r"\s+", " ", word.word)) for word in words if word.word.strip()]


def _between_silences(words: list[Word], language: str) -> Iterator[tuple[list[Word], float]]:
    """Each run of words, and when the next begins. After the last, someone else may speak at once."""
    first = 0
    for stop, (before, after) in enumerate(itertools.pairwise(words), 1):
        pause = after.start - before.end
        if pause > _SILENCE_SECONDS and (pause > _HESITATION_SECONDS or break_strength(before, after, language) >= 0):
            yield words[first:stop], after.start
            first = stop
    if words:
        yield words[first:], words[-1].end


def _divided(words: list[Word], next_start: float, layout: Layout, indent: int) -> list[tuple[int, ...]]:
    """The cheapest division into captions, each as the indices at which its lines begin and end.

    Cues and lines are chosen together, since a cue's words may leave no good place for its line break.
    """
    strengths = _strengths(words, layout)
    # A strong break costs where it is passed over, and half as much where it only ends a line.
    excesses = [max(strength - 1, 0) for strength in strengths]
    buried = list(itertools.accumulate(excesses))
    line_costs = [
        _LINE_COST - min(strength, 1) - excess / 2 for strength, excess in zip(strengths, excesses, strict=True)
    ]
    cue_costs = [_CUE_COST - _CUE_BREAK_WEIGHT * min(strength, _STRONGEST) for strength in strengths]
    wrapper = Wrapper([word.word for word in words], line_costs, layout.width, layout.line_count)
    times = [*(word.start for word in words), next_start]
    # For the words before an index: the cost, and the last caption.
    best: list[tuple[float, tuple[int, ...]]] = [(math.inf if stop else 0.0, ()) for stop in range(len(times))]
    for first in range(len(words)):
        for stop, (cost, stops) in wrapper.wrappings(first, _latest_stop(words, first), indent).items():
            cost += best[first][0] + cue_costs[stop] + buried[stop - 1] - buried[first]
            cost += _reading_cost(wrapper.ends[stop] - wrapper.starts[first], times[stop] - times[first])
            if cost < best[stop][0]:
                best[stop] = cost, (first, *stops)
    divisions = []
    stop = len(words)
    while stop:
        divisions.append(best[stop][1])
        stop = divisions[-1][0]
    return divisions[::-1]


def _latest_stop(words: list[Word], first: int) -> int:
    stop = first + 1
    limit = min(first + _MOST_WORDS, len(words))
    deadline = words[first].start + LONGEST_MS / 1000
    while stop < limit and words[stop].end <= deadline:
        stop += 1
    return stop


def _reading_cost(columns: int, seconds: float) -> float:
    """Of a caption that is a mere scrap, or that the next one replaces too soon."""
    cost = _SCRAP_COST * 5 / (columns + 5)
    if 1000 * seconds < SHORTEST_MS:
        cost += _FLASH_COST * (4 - 3 * 1000 * max(seconds, 0) / SHORTEST_MS)
    lack = columns / CHARACTERS_PER_SECOND - seconds
    return cost + _RUSH_COST * lack if lack > 0 else cost


def _strengths(words: list[Word], layout: Layout) -> list[float]:
    """Of a break before each word, and after the last."""
    marks = [mark_strength(word.word) for word in words]
    widths = [display_width(word.word) for word in words]
    behind = _last_marks(widths, [2.0, *marks[:-1]], layout.width)
    ahead = _last_marks(widths[::-1], [2.0, *marks[-2::-1]], layout.width)[::-1]
    strengths = [0.0]
    for index, (before, after) in enumerate(itertools.pairwise(words)):
        strength = break_strength(before, after, layout.language)
        for mark, nearness in (behind[index], ahead[index + 1]):
            strength -= _STRANDING_COST * nearness * max(mark - marks[index], 0)
        if space_of(layout.language) and not (after.word.startswith(" ") or before.word.endswith(" ")):
            strength -= _SPLIT_WORD_COST  # Whisper gives "1,000" and "so-called" as two words each
        if not marks[index] and index + 2 < len(words) and before.word == words[index + 2].word:
            strength -= _SPLIT_IDIOM_COST  # "one by one", "face to face"
        strengths.append(strength)
    return [*strengths, 2.0]


def _last_marks(widths: list[int], marks: list[float], line_width: int) -> list[tuple[float, float]]:
    """For each word, the last of the marks that stand before the words, and its nearness to the word's end, 0 to 1."""
    reach = min(0.4 * line_width, _STRANDED_COLUMNS)
    found = []
    last_mark, columns = 0.0, 0
    for width, mark in zip(widths, marks, strict=True):
        if mark:
            last_mark = mark
            columns = 0
        columns += width
        found.append((last_mark, max(1 - columns / reach, 0)))
    return found


# Breaks the words of a cue into lines.

_UNEVENNESS_COST = 4.0


class Wrapping(NamedTuple):
    cost: float
    stops: tuple[int, ...]  # for each line, the index after its last word


def display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth  # slow to import

    return max(int(wcswidth(text)), 0)


class Wrapper:
    """Wraps any stretch of some words. `break_costs[index]` is that of ending a line before that word."""

    def __init__(self, texts: Sequence[str], break_costs: Sequence[float], width: int, line_count: int) -> None:
        self._break_costs = break_costs
        self._width = width
        self._line_count = line_count
        # In columns, as if all stood on one line: where the words before an index end, and where its own begins.
        self.ends = list(itertools.accumulate(map(display_width, texts), initial=0))
        self.starts = [end + text.startswith(" ") for end, text in zip(self.ends, texts, strict=False)]

    def wrappings(self, first: int, limit: int, indent: int) -> dict[int, Wrapping]:
        """The best for the words from `first` to each stop up to `limit` that fits. What fits one line gets one."""
        ends = self.ends
        width = self._width
        left = self.starts[first] - indent
        one_line = self._line_stop(first, left, limit)
        best = {stop: Wrapping(0.0, (stop,)) for stop in range(first + 1, one_line + 1)}
        # Lines of a given total are the more even, the less the sum of their squares.
        weight = _UNEVENNESS_COST / width**2
        upper = {stop: (weight * (ends[stop] - left) ** 2, stops) for stop, (_, stops) in best.items()}
        for count in range(2, self._line_count + 1):
            longer: dict[int, tuple[float, tuple[int, ...]]] = {}
            for cut, (upper_cost, stops) in upper.items():
                if cut == limit:
                    continue
                start = self.starts[cut]
                cost_so_far = upper_cost + self._break_costs[cut]
                for stop in range(max(cut, one_line) + 1, self._line_stop(cut, start, limit) + 1):
                    cost = cost_so_far + weight * (ends[stop] - start) ** 2
                    if stop not in longer or cost < longer[stop][0]:
                        longer[stop] = cost, (*stops, stop)
            upper = {}
            for stop, (cost, stops) in longer.items():
                net_cost = cost - weight * (ends[stop] - left) ** 2 / count
                if stop not in best or net_cost < best[stop].cost:
                    best[stop] = Wrapping(net_cost, stops)
                    upper[stop] = (cost, stops)
            if not upper:
                break
        return best

    def _line_stop(self, first: int, left: int, limit: int) -> int:
        """A word that is too wide gets a line to itself."""
        return bisect.bisect_right(self.ends, left + self._width, first + 2, limit + 1) - 1
