"""Weights on the CPU: expanded to floats for BLAS, or left in the mapped file when memory is short."""

import numpy as np

from wavo.nn.weights import F32, Floats, Weight

_BLOCK_VALUES = 1 << 17  # decoded at a time: they stay in a core's cache
_FEW_ROWS = 32


class Matrix:
    """Several weights stacked, as one [columns, width] matrix."""

    def __init__(self, weights: tuple[Weight, ...], expand: bool) -> None:
        self.weights = weights
        self.columns = sum(weight.rows for weight in weights)
        self.floats: Floats | None = None
        if len(weights) == 1 and weights[0].type == F32 and weights[0].blocks.ctypes.data % 4 == 0:
            self.floats = weights[0].blocks.view(np.float32)
        elif expand:
            self.floats = np.empty((self.columns, weights[0].width), np.float32)
            for columns, block in self._blocks():
                block.floats(out=self.floats[columns])

    @property
    def nbytes(self) -> int:
        return sum(weight.blocks.nbytes for weight in self.weights) if self.floats is None else self.floats.nbytes

    def multiply(self, x: Floats) -> Floats:
        if self.floats is not None:
            if 1 < len(x) <= _FEW_ROWS:  # BLAS is up to twice as fast this way round
                return np.ascontiguousarray((self.floats @ x.T).T)
            return x @ self.floats.T
        out = np.empty((len(x), self.columns), np.float32)
        for columns, block in self._blocks():
            out[:, columns] = x @ block.floats().T
        return out

    def _blocks(self) -> list[tuple[slice, Weight]]:
        blocks, column = [], 0
        for weight in self.weights:
            rows = max(1, _BLOCK_VALUES // weight.width)
            for start in range(0, weight.rows, rows):
                block = weight[start : start + rows]
                blocks.append((slice(column, column + block.rows), block))
                column += block.rows
        return blocks
