"""Whisper's front end, as ops: a log-mel spectrogram."""

from collections.abc import Sequence

import numpy as np

from wavo.graph.ops import Activation, DynamicRange, Linear, Tensor, gather, record
from wavo.graph.rows import Rows, Table, plain, spans, strided
from wavo.graph.weights import Floats, Weight

WINDOW, HOP = 400, 160  # samples
_ROW = 80  # samples in each row of the input; a window and a hop are both whole rows
_RANGE = 8.0  # powers of ten that are kept below a chunk's greatest power
_SCALE, _SHIFT = 0.25, 1.0  # Whisper then takes each logarithm x to (x + 4) / 4


class LogMel:
    """The Fourier transform and the mel filters as matrix products. The transform costs 1% of the encoder."""

    def __init__(self, window: Floats, filters: Floats) -> None:  # `filters` is [bands, frequencies]
        angles = 2 * np.pi / WINDOW * np.outer(np.arange(WINDOW // 2 + 1), np.arange(WINDOW))
        # The sines of the first and last frequency are zero. Without them there are as many outputs as samples.
        self.fourier = Linear((Weight.from_floats(np.concatenate([np.cos(angles), np.sin(angles[1:-1])]) * window),))
        self.bands = Linear((Weight.from_floats(np.hstack([filters, filters[:, 1:-1]])),))  # takes cos² and sin² parts


class LogMelTape:
    def __init__(self, mel: LogMel) -> None:
        self._samples = Tensor(Rows(dense=True), _ROW)
        self._chunks = Rows()
        windows = gather(self._samples, WINDOW // _ROW, Rows(dense=True), self._samples.tape)
        powers = mel.bands(Activation("square")(mel.fourier(windows)))
        logarithms = Activation("log10")(powers)
        self.output = record(DynamicRange(powers.like(powers.width), logarithms, self._chunks, _RANGE, _SCALE, _SHIFT))

    def feed(self, chunks: Sequence[Floats], frames: Sequence[int]) -> tuple[dict[Rows, Table], dict[Tensor, Floats]]:
        """Returns a run's tables and inputs. Each chunk is zero-padded to its `frames`, and its ends are reflected."""
        filled = (np.pad(chunk, (0, count * HOP - len(chunk))) for chunk, count in zip(chunks, frames, strict=True))
        sources = [np.pad(chunk, WINDOW // 2, "reflect").reshape(-1, _ROW) for chunk in filled]
        source_lengths = list(map(len, sources))
        tables = {
            self._samples.rows: plain(sum(source_lengths)),
            self.output.rows: strided(frames, source_lengths, HOP // _ROW),
            self._chunks: spans(frames),
        }
        return tables, {self._samples: np.concatenate(sources, dtype=np.float32)}
