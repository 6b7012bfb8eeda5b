"""Voice activity detection (VAD) on a stream, at any level and DC offset. It always runs on the CPU."""

import functools
import math
import os

import numpy as np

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
# Silero grows deaf in long quiet, and then misses a word or two. So it starts afresh after this many quiet VAD frames.
_RESTART = 64
_FIRST_PEAK = np.full((1, 1), math.log(_LEAST_RMS), np.float32)
_ONE_ROW = frozen(table(1))


class VoiceDetector:
    """Silero, with its input levelled by the recent peak. Unlevelled, it misses quiet speech that models decode."""

    def __init__(self) -> None:
        self._context: Floats | None = None  # the last samples of the previous call, which Silero takes in too
        self._peak = _FIRST_PEAK  # the logarithm of the recent peak RMS
        self._state = FIRST_STATE  # of Silero's LSTM
        self._quiet = 0  # VAD frames since the last that may have been speech, or since the last restart

    def probabilities(self, samples: Floats) -> Floats:
        """Each VAD frame's probability of speech. Only a stream's last call may end inside a VAD frame."""
        context = np.full(CONTEXT, samples[0]) if self._context is None else self._context
        padded = np.concatenate([context, samples, np.full(-len(samples) % VAD_FRAME, samples[-1])])
        self._context = padded[-CONTEXT:].copy()
        parts: list[Floats] = []
        while len(padded) > CONTEXT:
            # What lies beyond a restart is scored again, so after one, score only as far as the next may come.
            parts.append(
                self._until_restart(padded[: CONTEXT + _RESTART * VAD_FRAME] if self._is_new and parts else padded)
            )
            padded = padded[len(parts[-1]) * VAD_FRAME :]
        return np.concatenate(parts)

    @property
    def _is_new(self) -> bool:
        return self._state is FIRST_STATE

    def _until_restart(self, samples: Floats) -> Floats:
        """The probabilities of the samples, which begin with their context, up to any point where a restart is due."""
        idle = _idle_networks(os.getpid())
        try:
            network = idle.pop()
        except IndexError:
            network = _Network()
        probabilities, self._peak, self._state = network.run(samples, self._peak, self._state)
        idle.append(network)
        sounds = np.concatenate([[-1 - self._quiet], np.flatnonzero(probabilities > POSSIBLE), [len(probabilities)]])
        quiet_after = sounds[1:] - sounds[:-1] - 1
        self._quiet = int(quiet_after[-1])
        if quiet_after.max() < _RESTART:
            return probabilities
        self._peak = _FIRST_PEAK
        self._state = FIRST_STATE
        self._quiet = 0
        return probabilities[: int(sounds[(quiet_after >= _RESTART).argmax()]) + 1 + _RESTART]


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
