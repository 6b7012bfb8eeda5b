"""Keeps a job's batches small where somebody waits for its text, since the chunks of a batch all end together."""

import math
import time

from wavo.speech.recognize.recognizer import Recognition

_STEADY_SECONDS = 1.0  # that a chunk should take
_LEAST_BATCH = 3  # a slow model may take this many times as long as for one chunk, or it would gain nothing by batching


class Pace:
    """Limits the audio under way by the speed so far. The first chunk runs alone."""

    def __init__(self) -> None:
        self._most_seconds = 0.0  # of audio: what the device has lately got through while a chunk may wait
        self._seconds = 0.0  # under way
        self._quickest = math.inf  # the least time that a chunk has taken
        self._begun: dict[Recognition, tuple[float, float]] = {}  # when, and how much audio was then under way

    @property
    def has_room(self) -> bool:
        return not self._begun or self._seconds < self._most_seconds

    def begin(self, recognition: Recognition) -> None:
        self._seconds += recognition.chunk.seconds
        self._begun[recognition] = time.monotonic(), self._seconds

    def finish(self, recognition: Recognition) -> None:
        began, seconds_then = self._begun.pop(recognition)
        taken = max(time.monotonic() - began, 1e-3)
        self._quickest = min(self._quickest, taken)
        speed = max(seconds_then, self._seconds) / taken
        self._most_seconds = speed * max(_STEADY_SECONDS, _LEAST_BATCH * self._quickest)
        self._seconds -= recognition.chunk.seconds
