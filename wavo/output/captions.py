"""Divides speech into captions, and wraps their lines. A caption is a cue's text, before the cue is timed."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from wavo.languages import runs_right_to_left, space_of
from wavo.output.breaks import break_strength, mark_strength
from wavo.output.segment import Segment, Word, language_of, timed_words

SHORTEST_MS, LONGEST_MS = 834, 7000  # how long a cue may be on the screen; the shortest is 5/6 s
CHARACTERS_PER_SECOND = 17  # the reading speed
_SILENCE_SECONDS = 1.0  # a longer pause ends a caption, unless that is a bad place for a break, as after "the"
_HESITATION_SECONDS = 2.0  # a longer pause always ends a caption
_MOST_WORDS = 100  # more than anyone says in a cue's time; it bounds the search where the times are wrong
_STRANDED_COLUMNS = 18  # less text than this looks lost without the rest of its phrase

# Costs, in the unit of `break_strength`: a break has a strength of about 1 at a comma, and 2 after a sentence.
_CUE_COST = 3.6  # of each cue, less the weighted strength of the break that ends it
_CUE_BREAK_WEIGHT = 1.5  # a bad break is worse between cues than between lines, which are seen together
_MAX_STRENGTH = 2.3  # the most that counts; with more, cues would be free, and every short sentence would get one
_LINE_COST = 1.0  # of each line break within a cue, less its strength
_UNEVENNESS_COST = 4.0  # of a cue whose lines differ in length
_STRANDING_COST = 2.0  # of a break that is a word or two from a stronger one
_SPLIT_WORD_COST = 8.0  # of a break where there is no space
_SPLIT_IDIOM_COST = 1.0  # of a break after the first word of a phrase such as "one by one"
_SHORT_TEXT_COST = 2.0  # of a cue with no text; it is half that at 5 columns, and falls on from there
_FLASH_COST = 5.0  # of a cue that is a little too brief; the briefest cost four times that
_RUSH_COST = 0.5  # for each second that the reader lacks


@dataclass(frozen=True)
class Layout:
    language: str  # of segments that state none
    width: int  # the most columns in a line
    line_count: int  # the most lines in a cue
    label: Callable[[str | None], str]  # from a speaker to what begins each of their cues


@dataclass(frozen=True)
class Caption:
    start: int  # of the speech, in milliseconds
    end: int
    lines: list[str]
    speaker: str | None
    is_right_to_left: bool


def from_segments(segments: Sequence[Segment], layout: Layout) -> Iterator[Caption]:
    turns = itertools.groupby(segments, key=lambda segment: (segment.speaker, language_of(segment, layout.language)))
    for (speaker, language), turn in turns:
        words = [word for segment in turn for word in timed_words(segment, language)]
        label = layout.label(speaker)
        for run, next_start in _between_silences(words, language):
            for edges in _best_division(run, next_start, replace(layout, language=language), display_width(label)):
                lines = ["".join(word.word for word in run[a:b]).strip() for a, b in itertools.pairwise(edges)]
                start = round(1000 * run[edges[0]].start)
                end = round(1000 * max(word.end for word in run[edges[0] : edges[-1]]))
                is_right_to_left = runs_right_to_left("".join(lines), language)
                yield Caption(start, end, [label + lines[0], *lines[1:]], speaker, is_right_to_left)


def _between_silences(words: list[Word], language: str) -> Iterator[tuple[list[Word], float]]:
    """Yields each run of words between long pauses, with the next run's start, or its own end if it is the last."""
    first = 0
    for stop, (before, after) in enumerate(itertools.pairwise(words), 1):
        pause = after.start - before.end
        if pause > _SILENCE_SECONDS and (pause > _HESITATION_SECONDS or break_strength(before, after, language) >= 0):
            yield words[first:stop], after.start
            first = stop
    if words:
        yield words[first:], words[-1].end  # another speaker may follow at once


def _best_division(words: list[Word], next_start: float, layout: Layout, indent: int) -> list[tuple[int, ...]]:
    """The cheapest division into captions, each as the indices at which its lines begin and end.

    Cues and lines are chosen together, since a cue's words may leave no good place for its line break.
    `indent` is the columns that the speaker's label takes from each caption's first line.
    """
    strengths = _break_strengths(words, layout)
    # A cue pays the excess (the strength above 1) of each break within it, but only half if a line ends there.
    excesses = [max(strength - 1, 0) for strength in strengths]
    excess_sums = list(itertools.accumulate(excesses))
    line_costs = [
        _LINE_COST - min(strength, 1) - excess / 2 for strength, excess in zip(strengths, excesses, strict=True)
    ]
    cue_costs = [_CUE_COST - _CUE_BREAK_WEIGHT * min(strength, _MAX_STRENGTH) for strength in strengths]
    wrapper = _LineWrapper([word.word for word in words], line_costs, layout.width, layout.line_count)
    times = [*(word.start for word in words), next_start]
    # Dynamic programming: best[i] is the lowest cost of words[:i], and the last caption of that division.
    best: list[tuple[float, tuple[int, ...]]] = [(math.inf, ())] * len(times)
    best[0] = (0.0, ())
    for first in range(len(words)):
        for stop, (cost, stops) in wrapper.wrappings(first, _latest_stop(words, first), indent).items():
            cost += best[first][0] + cue_costs[stop] + excess_sums[stop - 1] - excess_sums[first]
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
    stop = first + 1  # the index after the last word that a caption from `first` has time for
    limit = min(first + _MOST_WORDS, len(words))
    deadline = words[first].start + LONGEST_MS / 1000
    while stop < limit and words[stop].end <= deadline:
        stop += 1
    return stop


def _reading_cost(columns: int, seconds: float) -> float:
    """The cost of a caption that has very little text, or that the next caption replaces too soon."""
    cost = _SHORT_TEXT_COST * 5 / (columns + 5)
    if 1000 * seconds < SHORTEST_MS:
        cost += _FLASH_COST * (4 - 3 * 1000 * max(seconds, 0) / SHORTEST_MS)
    lack = columns / CHARACTERS_PER_SECOND - seconds  # seconds
    return cost + _RUSH_COST * lack if lack > 0 else cost


def _break_strengths(words: list[Word], layout: Layout) -> list[float]:
    """The strength of a break before each word, and after the last."""
    texts = [word.word for word in words]
    marks = [mark_strength(text, layout.language, following) for text, following in itertools.pairwise([*texts, ""])]
    widths = [display_width(word.word) for word in words]
    behind = _last_marks(widths, [2.0, *marks[:-1]], layout.width)  # the run's edges count as the ends of sentences
    ahead = _last_marks(widths[::-1], [2.0, *marks[-2::-1]], layout.width)[::-1]  # the same, for the next punctuation
    strengths = [0.0]
    for index, (before, after) in enumerate(itertools.pairwise(words)):
        strength = break_strength(before, after, layout.language)
        for mark, nearness in (behind[index], ahead[index + 1]):
            strength -= _STRANDING_COST * nearness * max(mark - marks[index], 0)
        if space_of(layout.language) and not (after.word.startswith(" ") or before.word.endswith(" ")):
            strength -= _SPLIT_WORD_COST  # Whisper gives "1,000" and "so-called" as two words each
        if not marks[index] and index + 2 < len(words) and before.word == words[index + 2].word:
            strength -= _SPLIT_IDIOM_COST
        strengths.append(strength)
    return [*strengths, 2.0]


def _last_marks(widths: list[int], marks: list[float], line_width: int) -> list[tuple[float, float]]:
    """For each word, the strength of the last punctuation before it, and that mark's nearness to the word's end."""
    # In narrow lines, text counts as stranded only if it fills less than 0.4 of one.
    reach = min(0.4 * line_width, _STRANDED_COLUMNS)  # columns over which nearness falls from 1 to 0
    found = []
    last_mark, columns = 0.0, 0
    for width, mark in zip(widths, marks, strict=True):  # `mark` is the punctuation just before this word, or 0
        if mark:
            last_mark = mark
            columns = 0
        columns += width
        found.append((last_mark, max(1 - columns / reach, 0)))
    return found


class _Wrapping(NamedTuple):
    cost: float
    stops: tuple[int, ...]  # for each line, the index after its last word


def display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth  # slow to import

    return max(int(wcswidth(text)), 0)


class _LineWrapper:
    """Wraps any range of the given words into lines. `break_costs[i]` is the cost of ending a line before word i."""

    def __init__(self, texts: Sequence[str], break_costs: Sequence[float], width: int, line_count: int) -> None:
        self._break_costs = break_costs
        self._width = width
        self._line_count = line_count
        # In columns, as if all were on one line: ends[i] is where word i - 1 ends, and starts[i] where word i begins.
        self.ends = list(itertools.accumulate(map(display_width, texts), initial=0))
        self.starts = [end + text.startswith(" ") for end, text in zip(self.ends, texts, strict=False)]

    def wrappings(self, first: int, limit: int, indent: int) -> dict[int, _Wrapping]:
        """Returns the best wrapping of words[first:stop] for each stop up to `limit`. What fits a line is not split."""
        ends = self.ends
        width = self._width
        left = self.starts[first] - indent  # the column at which the first line begins
        one_line = self._line_stop(first, left, limit)  # the last stop that fits one line
        best = {stop: _Wrapping(0.0, (stop,)) for stop in range(first + 1, one_line + 1)}
        weight = _UNEVENNESS_COST / width**2  # for each line's length squared: even lines have the smallest sum
        # The wrappings with one line fewer than `count`, by their stop, to which another line may be added.
        partial = {stop: (weight * (ends[stop] - left) ** 2, stops) for stop, (_, stops) in best.items()}
        for count in range(2, self._line_count + 1):
            longer: dict[int, tuple[float, tuple[int, ...]]] = {}
            for cut, (partial_cost, stops) in partial.items():
                if cut == limit:
                    continue
                start = self.starts[cut]
                cost_so_far = partial_cost + self._break_costs[cut]
                for stop in range(max(cut, one_line) + 1, self._line_stop(cut, start, limit) + 1):
                    cost = cost_so_far + weight * (ends[stop] - start) ** 2
                    if stop not in longer or cost < longer[stop][0]:
                        longer[stop] = cost, (*stops, stop)
            partial = {}
            for stop, (cost, stops) in longer.items():
                net_cost = cost - weight * (ends[stop] - left) ** 2 / count  # so that equal lines cost nothing
                if stop not in best or net_cost < best[stop].cost:
                    best[stop] = _Wrapping(net_cost, stops)
                    partial[stop] = (cost, stops)
            if not partial:
                break
        return best

    def _line_stop(self, first: int, left: int, limit: int) -> int:
        """The index after the last word that fits a line from `first`. A word that is too wide gets its own line."""
        # The search begins at `first + 2`, so that the result is at least `first + 1`: one word.
        return bisect.bisect_right(self.ends, left + self._width, first + 2, limit + 1) - 1
