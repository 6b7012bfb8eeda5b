"""Weights on the CPU: expanded to floats for BLAS, or left in the mapped file when memory is short."""

import numpy as np

from wavo.backends.cpu.workers import Workers, each, parts
from wavo.nn.weights import Floats, Weight

_BLOCK_VALUES = 1 << 17  # decoded at a time: they stay in a core's cache
_SHARE_BYTES = 1_800_000  # streamed in the time it takes to wake a thread


def values_in(weights: tuple[Weight, ...]) -> int:
    """When expanded. A stride of whole pages would put a column in one cache set, so such rows are padded."""
    columns = sum(weight.rows for weight in weights)
    return (columns if columns % 1024 else columns + 16) * weights[0].width


class Matrix:
    """Several weights stacked. Expanded, it is [width, columns], the order in which BLAS streams it fastest."""

    def __init__(self, weights: tuple[Weight, ...], room: Floats | None) -> None:
        self.blocks: list[tuple[slice, Weight]] = []
        self._columns = 0
        for weight in weights:
            rows = max(16, _BLOCK_VALUES // weight.width)
            for start in range(0, weight.rows, rows):
                block = weight[start : start + rows]
                self.blocks.append((slice(self._columns, self._columns + block.rows), block))
                self._columns += block.rows
        self._floats = None if room is None else room.reshape(weights[0].width, -1)[:, : self._columns]
        self.nbytes = sum(weight.blocks.nbytes for weight in weights) if room is None else room.nbytes

    def expand(self, columns: slice, block: Weight) -> None:
        """Must be called for each of `blocks` before the first product."""
        if self._floats is not None:
            self._floats[:, columns] = block.floats().T

    def multiply(self, x: Floats, workers: Workers | None) -> Floats:
        """Given workers, a product that is worth it is shared among them, by columns."""
        floats = self._floats
        # Several rows cost thrice what one does: BLAS then repacks the matrix.
        shares = min(workers.count, self.nbytes * min(len(x), 4) // _SHARE_BYTES) if workers else 1
        if floats is not None and shares < 2:
            return x.dot(floats) if floats.flags.c_contiguous else x @ floats  # dot is the quicker call, but would copy
        out = np.empty((len(x), self._columns), np.float32)
        if floats is None:
            each(workers, lambda job: np.matmul(x, job[1].floats().T, out=out[:, job[0]]), self.blocks)
        else:
            each(
                workers,
                lambda columns: np.matmul(x, floats[:, columns], out=out[:, columns]),
                parts(self._columns, shares),
            )
        return out
