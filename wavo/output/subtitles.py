"""Times captions as subtitle cues, by the broadcast rules: brief, but long enough to be read."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from wavo.languages import runs_right_to_left
from wavo.output import captions
from wavo.output.captions import CHARACTERS_PER_SECOND, LONGEST_MS, SHORTEST_MS, Caption, Layout, display_width
from wavo.output.segment import Segment, language_of

# The last two cues are held back, since a cue's end depends on the two after it: the cue may be extended until the
# second one starts, and the second one starts early if the third leaves it too little time.
_UNSETTLED_COUNT = 2


@dataclass(frozen=True)
class Cue:
    start: int  # milliseconds
    end: int
    lines: list[str]
    speaker: str | None
    is_right_to_left: bool


class Subtitles:
    """Turns segments into cues as they come. Cues overlap only where two speakers talk at once."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._waiting: list[Caption] = []  # those whose cues `add` has not returned yet
        self._settled_end = 0  # the end of the last cue that `add` returned, in milliseconds

    def add(self, segments: Sequence[Segment]) -> list[Cue]:
        """Adds segments, and returns the cues that later speech can no longer change, if there is only one speaker."""
        self._waiting += captions.from_segments(segments, self.layout)
        if len({caption.speaker for caption in self._waiting}) > 1:
            self._waiting.sort(key=lambda caption: caption.start)
            return []  # any number of cues may overlap, so from now on all are left for `unsettled`
        settled = self.unsettled(math.inf)[:-_UNSETTLED_COUNT]
        if settled:
            self._waiting = self._waiting[len(settled) :]
            self._settled_end = settled[-1].end
        return settled

    def unsettled(self, recording_end: float) -> list[Cue]:
        """Returns the remaining cues, timed as if nothing more is said. `recording_end` is in seconds."""
        waiting = self._waiting
        successors = _successors(waiting)
        deadlines = [  # the latest end of each cue, in milliseconds: its successor's start, or the recording's end
            max(1000 * recording_end, caption.end) if later is None else waiting[later].start
            for caption, later in zip(waiting, successors, strict=True)
        ]
        # Every cue gets its minimum time before any is extended, since an extension could make the next one too brief.
        brief = _brief_cues(waiting, deadlines, self._settled_end)
        cues = [
            _extended_for_reading(cue, deadline if later is None else min(deadline, brief[later].start))
            for cue, deadline, later in zip(brief, deadlines, successors, strict=True)
        ]
        return sorted(cues, key=lambda cue: cue.start)


def as_they_were(segments: Sequence[Segment], layout: Layout) -> Iterator[Cue]:
    """Yields the cues of a transcript that was read from subtitles. Only a new or reworded segment is laid out."""
    for segment in segments:
        start, end = round(1000 * segment.start), round(1000 * segment.end)
        if segment.lines and "".join("".join(segment.lines).split()) == "".join(segment.text.split()):
            first, *rest = segment.lines
            is_right_to_left = runs_right_to_left(segment.text, language_of(segment, layout.language))
            yield Cue(start, end, [layout.label(segment.speaker) + first, *rest], segment.speaker, is_right_to_left)
        elif pieces := list(captions.from_segments([segment], layout)):
            starts = [start, *(piece.start for piece in pieces[1:])]
            for piece, begins, ends in zip(pieces, starts, [*starts[1:], end], strict=True):
                yield Cue(begins, ends, piece.lines, piece.speaker, piece.is_right_to_left)


def _successors(waiting: list[Caption]) -> list[int | None]:
    """For each caption, the index of the one that replaces it: its speaker's next, or one that starts after it ends."""
    starts = [caption.start for caption in waiting]  # in order, if there are several speakers
    nexts: dict[str | None, int] = {}
    successors: list[int | None] = []
    for index, caption in reversed(list(enumerate(waiting))):
        # A cue lasts at least 1 ms, so another speaker who starts at the same moment never replaces it.
        after_end = bisect.bisect_left(starts, max(caption.end, caption.start + 1), index + 1)
        successor = min(nexts.get(caption.speaker, len(waiting)), after_end)
        successors.append(successor if successor < len(waiting) else None)
        nexts[caption.speaker] = index
    return successors[::-1]


def _brief_cues(waiting: list[Caption], deadlines: list[float], earliest: int) -> list[Cue]:
    """Returns cues that last as long as their speech, within the limits on duration. None starts before `earliest`."""
    cues = []
    speaker_ends: dict[str | None, int] = {}
    pause_start = earliest
    for caption, deadline in zip(waiting, deadlines, strict=True):
        start = max(caption.start, speaker_ends.get(caption.speaker, earliest))
        end = max(caption.end, start + SHORTEST_MS)
        end = max(round(min(end, deadline, start + LONGEST_MS)), start + 1)
        start = min(start, max(end - SHORTEST_MS, pause_start))  # a cue that is too brief starts early, in the pause
        cues.append(Cue(start, end, caption.lines, caption.speaker, caption.is_right_to_left))
        speaker_ends[caption.speaker] = end
        pause_start = max(pause_start, end)
    return cues


def _extended_for_reading(cue: Cue, deadline: float) -> Cue:
    """Returns the cue, extended until it can be read. A wide character says more than a letter, and counts as two."""
    text = " ".join(cue.lines)
    # The length is the greater where there are combining marks, which have no width but must still be read.
    reading_ms = math.ceil(1000 * max(len(text), display_width(text)) / CHARACTERS_PER_SECOND)
    return replace(cue, end=max(cue.end, round(min(cue.start + min(reading_ms, LONGEST_MS), deadline))))
