"""Cuts a stream of audio into pieces that the model reads well, and drops what is surely not speech."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from wavo.models.speech import SAMPLE_RATE
from wavo.nn.weights import Floats
from wavo.speech.audio.samples import SILENCE
from wavo.speech.silero import CHUNK
from wavo.speech.voice import POSSIBLE, SURE, VoiceDetector


def chunks(seconds: float) -> int:
    return round(seconds * SAMPLE_RATE / CHUNK)


MARGIN = chunks(0.5)  # kept on each side of speech: the detector is late, and deaf to soft endings
_LONG_GAP = chunks(2.0)  # shorter pauses stay inside a piece, because context helps
_SHORTEST_REST = chunks(3.0)  # a cut leaves at least this much after it
_EARLIEST_CUT = 0.7  # as a share of the latest: long enough for context, with room to find a pause
_PAUSE = chunks(0.3)
_LEAST_SAMPLES = 895  # the bare model has no frame for fewer, and padded it would only invent a word
_DETECTED_AT_ONCE = 256 * CHUNK


@dataclass(frozen=True)
class Piece:
    offset: int  # samples before it in the recording
    samples: Floats
    voice: Floats  # the probability of speech in each chunk; zeros if nothing judged it

    @property
    def start(self) -> float:
        return self.offset / SAMPLE_RATE

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    @property
    def end(self) -> float:
        return (self.offset + len(self.samples)) / SAMPLE_RATE

    def part(self, first: int, stop: int | None = None) -> Piece:
        """Chunks [first, stop)."""
        samples = self.samples[first * CHUNK : None if stop is None else stop * CHUNK]
        return Piece(self.offset + first * CHUNK, samples, self.voice[first:stop])

    def extended(self, samples: Floats, voice: Floats) -> Piece:
        return Piece(self.offset, np.concatenate([self.samples, samples]), np.concatenate([self.voice, voice]))

    def quietest(self, first: int, stop: int) -> int:
        """The chunk in [first, stop) that lies deepest in a pause."""
        grid = np.pad(self.samples, (0, -len(self.samples) % CHUNK), "edge").reshape(-1, CHUNK)[: stop + _PAUSE]
        loudness = np.log10(grid.var(axis=1) + 1e-12)
        cost = np.maximum(loudness, loudness.max() - 6) + 2 * self.voice[: len(grid)]
        around = np.convolve(np.pad(cost, _PAUSE, "edge"), np.hanning(2 * _PAUSE + 1), "valid")
        return first + int(around[first:stop].argmin())


NOTHING = Piece(0, SILENCE, SILENCE)


class Splitter:
    def __init__(self, longest_seconds: float, vad: bool) -> None:
        self._longest = chunks(longest_seconds)
        self._detector = VoiceDetector() if vad else None
        self._unjudged = SILENCE
        self._held = NOTHING

    def push(self, samples: Floats) -> Iterator[Piece]:
        self._unjudged = np.concatenate([self._unjudged, samples])
        while len(self._unjudged) >= _DETECTED_AT_ONCE:
            self._judge(_DETECTED_AT_ONCE)
            yield from self._cut(is_last=False)

    def finish(self) -> Iterator[Piece]:
        if len(self._unjudged):
            self._judge(len(self._unjudged))
        yield from self._cut(is_last=True)

    def _judge(self, count: int) -> None:
        samples, self._unjudged = self._unjudged[:count], self._unjudged[count:]
        whole = np.pad(samples, (0, -count % CHUNK), "edge")
        voice = self._detector.probabilities(whole) if self._detector else np.zeros(len(whole) // CHUNK, np.float32)
        self._held = self._held.extended(samples, voice)

    def _cut(self, is_last: bool) -> Iterator[Piece]:
        while count := len(self._held.voice):
            span = _first_speech(self._held.voice) if self._detector else (0, count, False)
            if span is None:
                self._held = self._held.part(max(0, count - _LONG_GAP))
                return
            first, stop, has_ended = span
            held, length = self._held.part(first), stop - first
            if not (has_ended or is_last or length >= self._longest + _SHORTEST_REST):
                self._held = held
                return
            if length > self._longest:
                latest = max(min(self._longest, length - _SHORTEST_REST), self._longest // 2 + 1)
                length = held.quietest(int(latest * _EARLIEST_CUT), latest)
            if len(held.samples) >= _LEAST_SAMPLES:
                yield held.part(0, length)
            self._held = held.part(length)


def _first_speech(voice: Floats) -> tuple[int, int, bool] | None:
    """The chunks [first, stop) up to the first long gap, margins included, and whether that gap has come."""
    possible = np.flatnonzero(voice > POSSIBLE)
    for run in np.split(possible, np.flatnonzero(np.diff(possible) > _LONG_GAP) + 1):
        if (voice[run] > SURE).sum() >= 2:
            first, stop = max(0, run[0] - MARGIN), min(run[-1] + 1 + MARGIN, len(voice))
            return int(first), int(stop), bool(run[-1] + _LONG_GAP < len(voice))
    return None
