"""Weights as they lie in a file: rows of blocks, in one of GGML's tensor types."""

from __future__ import annotations

import contextlib
import mmap
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
Bytes = NDArray[np.uint8]

_HUGE_PAGE = 2 << 20  # bytes; reading one byte of a mapped file may bring in so many around it


@dataclass(frozen=True)
class TensorType:
    name: str
    ggml_id: int  # the type's number in a GGUF file
    block_values: int  # values in one block, which share their scales; 1 for a float type
    block_bytes: int

    @property
    def is_quantised(self) -> bool:
        return self.block_values > 1


F32 = TensorType("F32", ggml_id=0, block_values=1, block_bytes=4)
F16 = TensorType("F16", 1, 1, 2)
BF16 = TensorType("BF16", 30, 1, 2)
Q8_0 = TensorType("Q8_0", 8, 32, 34)
MXFP4 = TensorType("MXFP4", 39, 32, 17)
TENSOR_TYPES = (
    F32,
    F16,
    BF16,
    Q8_0,
    TensorType("Q4_0", 2, 32, 18),
    TensorType("Q4_1", 3, 32, 20),
    TensorType("Q5_0", 6, 32, 22),
    TensorType("Q5_1", 7, 32, 24),
    TensorType("Q4_K", 12, 256, 144),
    TensorType("Q5_K", 13, 256, 176),
    TensorType("Q6_K", 14, 256, 210),
    MXFP4,
)


@dataclass(frozen=True, eq=False)
class Weight:
    """A [rows, width] matrix. Back ends keep one copy per object, so tied weights share the object."""

    type: TensorType
    blocks: Bytes  # [rows, bytes per row], usually a view of the mapped file

    @classmethod
    def from_floats(cls, values: NDArray[Any]) -> Weight:
        return cls(F32, np.ascontiguousarray(values, np.float32).view(np.uint8))

    @property
    def rows(self) -> int:
        return len(self.blocks)

    @property
    def width(self) -> int:
        return int(self.blocks.shape[1]) // self.type.block_bytes * self.type.block_values

    def __getitem__(self, rows: slice | NDArray[Any]) -> Weight:
        return replace(self, blocks=self.blocks[rows])

    def floats(self) -> Floats:
        out = np.empty((self.rows, self.width), np.float32)
        if self.type == F32:
            out[:] = self.blocks.view(np.float32)
        elif self.type == F16:
            out[:] = self.blocks.view(np.float16)
        elif self.type == BF16:
            np.left_shift(self.blocks.view(np.uint16), 16, out=out.view(np.uint32), dtype=np.uint32)
        elif self.type == Q8_0:
            # The usual type is decoded here: importing gguf takes longer than decoding a whole model.
            blocks = self.blocks.reshape(-1, Q8_0.block_bytes)
            values = out.reshape(-1, Q8_0.block_values)
            values[:] = blocks[:, 2:].view(np.int8)  # a block is a float16 scale, then 32 signed bytes
            values *= blocks[:, :2].view(np.float16).astype(np.float32)
        else:
            from gguf import GGMLQuantizationType, quants

            out[:] = quants.dequantize(self.blocks, GGMLQuantizationType(self.type.ggml_id))
        return out

    def release_pages(self) -> None:
        """Releases the mapped file's pages, for a weight that has been copied. If read again, they are reloaded."""
        owner: Any = self.blocks  # follow the chain of views back to what holds the memory
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
        if isinstance(owner, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            offset = self.blocks.ctypes.data - np.frombuffer(owner, np.uint8).ctypes.data
            start = offset // _HUGE_PAGE * _HUGE_PAGE
            stop = -(-(offset + self.blocks.nbytes) // _HUGE_PAGE) * _HUGE_PAGE
            with contextlib.suppress(OSError):  # locked pages cannot be released
                owner.madvise(mmap.MADV_DONTNEED, start, stop - start)


class Roundable(Weight):
    """Floats in a model whose other weights are quantised. A back end may round them to scaled 16-bit integers."""


class CoarselyRoundable(Roundable):
    """May be rounded to 12 bits: a model has so many of these that 16 would cost it memory and time."""


class Transposed(Weight):
    """A float32 weight stored as [width, rows]. Back ends slice a few rows at a time, so it is never copied whole."""

    @property
    def rows(self) -> int:
        return int(self.blocks.shape[1]) // F32.block_bytes

    @property
    def width(self) -> int:
        return len(self.blocks)

    def __getitem__(self, rows: slice | NDArray[Any]) -> Weight:
        part = Weight.from_floats(self.blocks.view(np.float32).T[rows])
        self.release_pages()
        return part

    def floats(self) -> Floats:
        return self[:].blocks.view(np.float32)
