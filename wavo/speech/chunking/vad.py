"""Voice detection on a stream, at any level and offset. It always runs on the CPU."""

import functools
import math
import os

import numpy as np

from wavo.backends.cpu import open_cpu
from wavo.graph.ops import Cache, Level, Store, Tensor, gather, record
from wavo.graph.rows import Rows, frozen, plain, table
from wavo.graph.weights import Floats
from wavo.models.silero import CONTEXT, FIRST_STATE, VAD_FRAME, WINDOW, Silero, probabilities_of

SURE, POSSIBLE = 0.5, 0.25  # speech begins above the first probability, and lasts while above the second
CERTAIN = 0.95

_TARGET_RMS = 0.1
_QUIETEST_RMS = 3e-4  # no sound is raised by more than brings this to the target
# Silero listens for a voice's fundamental, which a telephone cuts off. A lower gain below zero makes it anew.
_LOPSIDED = 0.55
_RELEASE = 0.07  # how fast the level's logarithm falls in a VAD frame: 19 dB a second, for a quiet reply's sake
_ONE_ROW = frozen(table(1))


class VoiceDetector:
    """Silero misses quiet speech that Moonshine still reads, so its input follows the recent peak level."""

    def __init__(self) -> None:
        self._context: Floats | None = None
        self._peak = np.full((1, 1), math.log(_QUIETEST_RMS), np.float32)
        self._state = FIRST_STATE

    def probabilities(self, samples: Floats) -> Floats:
        """Only the last samples of a stream may end inside a VAD frame."""
        context = np.full(CONTEXT, samples[0]) if self._context is None else self._context
        heard = np.concatenate([context, samples, np.full(-len(samples) % VAD_FRAME, samples[-1])])
        self._context = heard[-CONTEXT:].copy()
        idle = _idle_networks(os.getpid())
        try:
            network = idle.pop()
        except IndexError:
            network = _Network()
        probabilities, self._peak, self._state = network.run(heard, self._peak, self._state)
        idle.append(network)
        return probabilities


def voice_in(stretch: Floats) -> Floats:
    """Each VAD frame's probability, to a detector that has heard nothing else."""
    return VoiceDetector().probabilities(stretch)


class _Network:
    """It holds no state between runs, and serves one thread at a time."""

    def __init__(self) -> None:
        self._samples = Tensor(Rows(dense=True), CONTEXT)
        tape = self._samples.tape
        self._peak_cache = Cache(1)
        self._peak = Tensor(Rows(), 1, tape)
        Store(self._peak_cache)(self._peak)
        windows = Tensor(Rows(dense=True), WINDOW, tape)
        record(
            Level(windows, self._samples, self._peak_cache, VAD_FRAME, _LOPSIDED, _RELEASE, _QUIETEST_RMS, _TARGET_RMS)
        )
        self._silero = Silero(windows)
        outputs = [self._silero.logits, self._silero.final, gather(self._peak_cache, 1, self._peak.rows, tape)]
        backend = open_cpu(threads=1)
        backend.reserve(self._peak_cache, 1)
        self._program = backend.compile(tape, outputs)

    def run(self, samples: Floats, peak: Floats, state: Floats) -> tuple[Floats, Floats, Floats]:
        """From a context and whole VAD frames: their probabilities, and the peak and the LSTM's state after them."""
        rows = samples.reshape(-1, CONTEXT)
        tables = self._silero.tables(len(samples) // VAD_FRAME)
        tables |= {self._samples.rows: plain(len(rows)), self._peak.rows: _ONE_ROW}
        inputs = {self._samples: rows, self._peak: peak, self._silero.initial: state}
        logits, state, peak = self._program.run(tables, inputs)
        return probabilities_of(logits), peak, state


@functools.cache
def _idle_networks(process: int) -> list[_Network]:
    """There are as many as have ever been needed at once. A forked child makes its own."""
    return []
