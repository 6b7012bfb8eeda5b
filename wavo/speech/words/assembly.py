"""Makes one recording's segments out of its hypotheses, and gives them out in order of time."""

import math
from collections.abc import Iterator
from dataclasses import replace

from wavo.notices import Notices
from wavo.output.transcript import Segment
from wavo.speech.options import Options
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.words import segments
from wavo.speech.words.stitching import Stitcher


class Assembly:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._stitchers: dict[str | None, Stitcher] = {}
        self._held: list[Segment] = []  # until no other speaker can have begun before them
        self.speakers: set[str | None] = set()  # who has been heard

    def add(self, hypothesis: Hypothesis, notices: Notices) -> None:
        hypothesis.note_losses(notices)
        if self._options.single_pass:
            self._held += [segments.whole(hypothesis)] if hypothesis.tokens else []
            return
        speaker = hypothesis.chunk.speaker
        self._held += self._stitchers.setdefault(speaker, Stitcher(speaker)).add(hypothesis)

    def take(self, unread_from: float) -> Iterator[Segment]:
        """Those that nothing can come before, given the time at which the first chunk still to come may begin."""
        horizon = math.inf
        if self._options.split_channels:
            self._held.sort(key=lambda segment: (segment.start, int(segment.speaker or 0)))
            horizon = min([unread_from, *(stitcher.held_from for stitcher in self._stitchers.values())])
        while self._held and self._held[0].start < horizon:
            segment = self._held.pop(0)
            self.speakers.add(segment.speaker)
            yield segment if self._options.word_timestamps else replace(segment, words=[])

    def finish(self) -> Iterator[Segment]:
        for stitcher in self._stitchers.values():
            self._held += stitcher.finish()
        return self.take(math.inf)
