"""A log-mel spectrogram, as ops."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wavo.graph.ops import Activation, Linear, Tensor, gather
from wavo.graph.rows import Rows, Table, plain, spans, strided
from wavo.graph.weights import Floats, Weight

WINDOW, HOP = 400, 160  # samples
_ROW = 80  # samples in each row of the input; a window and a hop are both whole rows


class LogMel:
    """The Fourier transform and the mel filters as matrix products, which cost at most 1% of an encoder."""

    def __init__(self, shaping: NDArray[Any], filters: NDArray[Any], offset: float = 0.0) -> None:
        """`shaping` is the matrix that a frame is first multiplied by, such as a window on the diagonal.

        `filters` is [bands, frequencies], which sets the transform's size. `offset` is added to each power.
        """
        bands, frequencies = filters.shape
        angles = np.pi / (frequencies - 1) * np.outer(np.arange(frequencies), np.arange(WINDOW))
        basis = np.concatenate([np.cos(angles), np.sin(angles[1:-1])])  # the first and last frequency have no sine
        self.fourier = Linear((Weight.from_floats(basis @ shaping),))
        by_square = Weight.from_floats(np.hstack([filters, filters[:, 1:-1]]))  # takes the cos² and sin² parts
        self.bands = Linear((by_square,), np.full(bands, offset, np.float32))


class LogMelTape:
    def __init__(self, mel: LogMel) -> None:
        self._samples = Tensor(Rows(dense=True), _ROW)
        self.chunks = Rows()  # one row for each chunk, with its frames
        windows = gather(self._samples, WINDOW // _ROW, Rows(dense=True), self._samples.tape)
        self.output = Activation("log10")(mel.bands(Activation("square")(mel.fourier(windows))))

    def feed(self, padded: Sequence[Floats]) -> tuple[dict[Rows, Table], dict[Tensor, Floats]]:
        """Returns a run's tables and inputs. Each chunk is whole hops, with half a window of padding at each end."""
        frames = [(len(chunk) - WINDOW) // HOP for chunk in padded]
        source_lengths = [len(chunk) // _ROW for chunk in padded]
        tables = {
            self._samples.rows: plain(sum(source_lengths)),
            self.output.rows: strided(frames, source_lengths, HOP // _ROW),
            self.chunks: spans(frames),
        }
        return tables, {self._samples: np.concatenate(padded, dtype=np.float32).reshape(-1, _ROW)}
