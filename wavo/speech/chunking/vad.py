"""Voice activity detection (VAD) on a stream, at any level and DC offset. It always runs on the CPU."""

import functools
import itertools
import math
import os

import numpy as np
from numpy.typing import NDArray

from wavo.backends.cpu import open_cpu
from wavo.graph.ops import Cache, Level, Store, Tensor, gather, record
from wavo.graph.rows import Rows, frozen, plain, table
from wavo.graph.weights import Floats
from wavo.models.silero import CONTEXT, FIRST_STATE, VAD_FRAME, WINDOW, Silero, probabilities_of

# Thresholds on the probability of speech. A sound must pass PROBABLE to count, and then lasts while above POSSIBLE.
POSSIBLE, PROBABLE, CERTAIN = 0.25, 0.5, 0.95

_TARGET_RMS = 0.1  # the gain brings the recent peak of the RMS to this
_LEAST_RMS = 3e-4  # the floor of the tracked peak, which limits the gain
# The gain of negative samples. This distortion restores the fundamental, which Silero needs and a telephone cuts off.
_LOPSIDED = 0.55
_RELEASE = 0.07  # the fall of the peak's logarithm in a VAD frame: 19 dB a second, so that a quiet reply is found
# Silero adapts to what is not speech. That lets it reject music, but after long quiet it misses a word or two. So it
# starts afresh just before a sound that stands out from such quiet. Lengths are in VAD frames.
_LONG_QUIET = 64
_ONSET_DECIBELS = 10  # above all of the background
_BACKGROUND, _RISE = 32, 4  # the background is this long, and ends this long before the sound
_RUN_UP = 10  # what a fresh start hears before the sound
_FIRST_PEAK = np.full((1, 1), math.log(_LEAST_RMS), np.float32)
_ONE_ROW = frozen(table(1))


class VoiceDetector:
    """Silero, with its input levelled by the recent peak. Unlevelled, it misses quiet speech that models decode."""

    def __init__(self) -> None:
        self._recent: Floats | None = None  # the last samples of earlier calls: a run-up, and its context
        # Of the last VAD frames. They begin infinite, so that nothing is an onset until a whole background is heard.
        self._decibels = np.full(_BACKGROUND + _RISE, np.inf, np.float32)
        self._peak = _FIRST_PEAK  # the logarithm of the recent peak RMS
        self._state = FIRST_STATE  # of Silero's LSTM
        self._quiet = 0  # VAD frames since the last that may have been speech, or since a fresh start

    def probabilities(self, samples: Floats) -> Floats:
        """Each VAD frame's probability of speech. Only a stream's last call may end inside a VAD frame."""
        kept = CONTEXT + _RUN_UP * VAD_FRAME
        recent = np.full(kept, samples[0]) if self._recent is None else self._recent
        padded = np.concatenate([recent, samples, np.full(-len(samples) % VAD_FRAME, samples[-1])])
        self._recent = padded[-kept:].copy()

        def with_context(first: int, stop: int) -> Floats:  # the samples of VAD frames [first, stop)
            return padded[kept - CONTEXT + first * VAD_FRAME : kept + stop * VAD_FRAME]

        is_onset = self._onsets(decibels_of(padded[kept:]))
        parts = []
        # Each onset begins a new run, since whether to start afresh there depends on the probabilities before it.
        for first, stop in itertools.pairwise([0, *(1 + np.flatnonzero(is_onset[1:])).tolist(), len(is_onset)]):
            if is_onset[first] and self._quiet >= _LONG_QUIET:
                self._peak = _FIRST_PEAK
                self._state = FIRST_STATE
                self._run(with_context(first - _RUN_UP, first))
                self._quiet = 0
            parts.append(self._run(with_context(first, stop)))
        return np.concatenate(parts)

    def _onsets(self, decibels: Floats) -> NDArray[np.bool_]:
        """For each new VAD frame, whether it is far louder than its background."""
        levels = np.concatenate([self._decibels, decibels])
        self._decibels = levels[len(decibels) :]
        backgrounds = levels[np.add.outer(np.arange(len(decibels)), np.arange(_BACKGROUND))].max(axis=1)
        is_onset: NDArray[np.bool_] = decibels > backgrounds + _ONSET_DECIBELS
        return is_onset

    def _run(self, samples: Floats) -> Floats:
        idle = _idle_networks(os.getpid())
        try:
            network = idle.pop()
        except IndexError:
            network = _Network()
        probabilities, self._peak, self._state = network.run(samples, self._peak, self._state)
        idle.append(network)
        sounds = np.flatnonzero(probabilities > POSSIBLE)
        self._quiet = len(probabilities) - 1 - int(sounds[-1]) if len(sounds) else self._quiet + len(probabilities)
        return probabilities


def decibels_of(samples: Floats) -> Floats:
    """The loudness of each whole VAD frame."""
    grid = samples[: len(samples) // VAD_FRAME * VAD_FRAME].reshape(-1, VAD_FRAME)
    mean = np.einsum("ij->i", grid) / VAD_FRAME
    variance = np.vecdot(grid, grid) / VAD_FRAME - np.square(mean)  # `np.var` would copy the samples
    decibels: Floats = 10 * np.log10(np.maximum(variance, 0) + 1e-12)
    return decibels


def voice_in(stretch: Floats) -> Floats:
    """Each VAD frame's probability of speech, from a new detector that no earlier audio has influenced."""
    return VoiceDetector().probabilities(stretch)


class _Network:
    """The compiled levelling and Silero. It holds no state between runs, and serves one thread at a time."""

    def __init__(self) -> None:
        self._samples = Tensor(Rows(dense=True), CONTEXT)
        tape = self._samples.tape
        self._peak_cache = Cache(width=1)
        self._peak = Tensor(Rows(), width=1, tape=tape)
        Store(self._peak_cache)(self._peak)  # `Level` updates the peak in the cache, and `gather` reads it back
        windows = Tensor(Rows(dense=True), WINDOW, tape)
        record(Level(windows, self._samples, self._peak_cache, VAD_FRAME, _LOPSIDED, _RELEASE, _LEAST_RMS, _TARGET_RMS))
        self._silero = Silero(windows)
        outputs = [self._silero.logits, self._silero.final, gather(self._peak_cache, 1, self._peak.rows, tape)]
        backend = open_cpu(threads=1)
        backend.reserve(self._peak_cache, slots=1)
        self._program = backend.compile(tape, outputs)

    def run(self, samples: Floats, peak: Floats, state: Floats) -> tuple[Floats, Floats, Floats]:
        """Returns the probabilities, and the new peak and LSTM state. The first CONTEXT `samples` are earlier ones."""
        rows = samples.reshape(-1, CONTEXT)
        tables = self._silero.tables(len(samples) // VAD_FRAME)
        tables |= {self._samples.rows: plain(len(rows)), self._peak.rows: _ONE_ROW}
        inputs = {self._samples: rows, self._peak: peak, self._silero.initial: state}
        logits, state, peak = self._program.run(tables, inputs)
        return probabilities_of(logits), peak, state


@functools.cache
def _idle_networks(process: int) -> list[_Network]:
    """The pool of networks that are not in use. It is keyed by process, so that a forked child has its own."""
    return []
