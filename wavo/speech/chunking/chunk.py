"""A stretch of a recording, with each VAD frame's loudness and probability of speech."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wavo.audio.samples import SAMPLE_RATE
from wavo.graph.weights import Floats
from wavo.models.silero import VAD_FRAME
from wavo.speech.chunking.vad import CERTAIN, PROBABLE


def vad_frames(seconds: float) -> int:
    return round(seconds * SAMPLE_RATE / VAD_FRAME)


CLEAR_SPEECH = vad_frames(0.6)  # VAD frames; if this much speech gives no words, the decoding has failed
_CERTAIN_SPEECH = 3  # VAD frames; a word gets as many, but a sneeze, a gust or music seldom does
_PAUSE = vad_frames(0.3)  # VAD frames of a short pause; `quietest` averages over as many on each side
_PAUSE_WINDOW = np.hanning(2 * _PAUSE + 1)
_QUIET_DECIBELS = 60  # in `quietest`, all that is this far below the loudest VAD frame counts as equally quiet
_VOICE_DECIBELS = 20  # and certain speech counts as this much louder than it is
_SHORTEST_HALF = vad_frames(1.0)
_WORD_SECONDS = 1.0  # a shorter chunk may be a single word
_DITHER = 3 / 32768  # three steps of 16-bit audio
_DITHER_DECIBELS = 20 * math.log10(_DITHER)


@dataclass(frozen=True)
class Chunk:
    offset: int  # samples before it in the recording
    samples: Floats
    voice: Floats  # the probability of speech in each VAD frame; zeros or empty if the VAD did not run
    decibels: Floats  # the loudness of each whole VAD frame; empty in a single pass, which cuts nothing
    speaker: str | None = None  # its channel's number, if the channels are split
    overlap: int = 0  # VAD frames at its end with which the next chunk begins

    @property
    def start(self) -> float:
        return self.offset / SAMPLE_RATE

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    @property
    def end(self) -> float:
        return (self.offset + len(self.samples)) / SAMPLE_RATE

    @property
    def own_end(self) -> float:
        """The end without the overlap, which is where the next chunk may begin."""
        return self.start + (len(self.voice) - self.overlap) * VAD_FRAME / SAMPLE_RATE if self.overlap else self.end

    @property
    def is_silent(self) -> bool:
        """Whether the chunk is digital silence, with at most dither."""
        # The second test implies the first, which only spares most chunks a pass over their samples.
        return self.decibels.max(initial=-math.inf) < _DITHER_DECIBELS and float(np.ptp(self.samples)) < _DITHER

    @property
    def is_speech(self) -> NDArray[np.bool_]:
        return self.voice > PROBABLE

    @functools.cached_property
    def speech_seconds(self) -> float:
        return int(self.is_speech.sum()) * VAD_FRAME / SAMPLE_RATE

    @property
    def has_certain_speech(self) -> bool:
        return bool((self.voice > CERTAIN).sum() >= _CERTAIN_SPEECH)

    @property
    def has_clear_speech(self) -> bool:
        return bool((self.voice > CERTAIN).sum() >= CLEAR_SPEECH)

    @property
    def is_cropped_word(self) -> bool:
        """Whether it seems to be one word, cropped tightly: it is very short, and ends in speech or had no VAD."""
        return self.seconds < _WORD_SECONDS and (not self.voice.any() or self.voice[-_PAUSE // 2 :].max() > PROBABLE)

    def part(self, first: int, stop: int | None = None) -> Chunk:
        """The chunk of VAD frames [first, stop)."""
        samples = self.samples[first * VAD_FRAME : None if stop is None else stop * VAD_FRAME]
        offset = self.offset + min(first * VAD_FRAME, len(self.samples))
        voice = self.voice[first:stop]
        overlap = min(self.overlap, len(voice)) if stop is None else 0
        return Chunk(offset, samples, voice, self.decibels[first:stop], self.speaker, overlap)

    def no_speech_probabilities(self, spans: Sequence[tuple[float, float]]) -> list[float]:
        """For each span, in seconds of the chunk, the probability that it has no speech; 0 if the VAD did not run."""
        voice = self.voice.tolist()  # NumPy is slower for the few VAD frames of a word
        highest = [max(voice[max(vad_frames(start) - 1, 0) : vad_frames(end) + 1], default=0.0) for start, end in spans]
        return [round(1 - each, 4) if each else 0.0 for each in highest]  # exactly 0 means that the VAD did not run

    def level(self) -> float:
        return level_of(self.decibels)

    def quietest(self, first: int, stop: int) -> int:
        """The VAD frame in [first, stop) that lies deepest in a pause."""
        decibels = self.decibels[: stop + _PAUSE]
        cost = np.maximum(decibels, decibels.max() - _QUIET_DECIBELS) + _VOICE_DECIBELS * self.voice[: len(decibels)]
        around = np.convolve(with_edges(cost, _PAUSE), _PAUSE_WINDOW, "valid")
        return first + int(around[first:stop].argmin())

    def halves(self) -> list[Chunk]:
        """The two parts on either side of the best pause near the middle; or the whole chunk, if it is too short."""
        count = len(self.voice)
        edge = max(_SHORTEST_HALF, count // 4)
        if count <= 2 * edge:
            return [self]
        cut = self.quietest(edge, count - edge)
        return [self.part(0, cut), self.part(cut)]


def level_of(decibels: Floats) -> float:
    """The 90th percentile of the VAD frames' loudness. In speech, that is the level of the vowels."""
    return float(np.sort(decibels)[len(decibels) * 9 // 10]) if len(decibels) else -math.inf


def with_edges(values: Floats, count: int) -> Floats:
    """Pads each end with `count` copies of its value. `np.pad` takes ten times as long."""
    return np.concatenate([values[:1].repeat(count), values, values[-1:].repeat(count)])


def stretches(flags: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """The start and stop of each run of true values."""
    padded = np.concatenate([[False], flags, [False]])
    edges = (padded[1:] != padded[:-1]).nonzero()[0].tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
