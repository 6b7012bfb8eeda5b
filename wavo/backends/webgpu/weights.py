"""Lays weights out for the device: matrices in their own tensor types, and each chain's vectors in one buffer."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from wavo.backends.webgpu.shader import Constants
from wavo.graph import ops
from wavo.graph.weights import MXFP4, Q8_0, Bytes, Floats, TensorType, Weight

_CHUNK_BYTES = 8 << 20  # copied at a time, so that the host never holds a second model
_MAX_ROWS = 1 << 18  # in one shard, which keeps a dispatch under WebGPU's limit of 65,535 workgroups across
_LOAD_BYTES = 16  # what a shader reads at once from a planar type
# A planar type is uploaded as all its quantised values (its codes), and then all its scales.
_PLANAR = {Q8_0: 16, MXFP4: 32}  # the values in one load
# A position's rotation is the product of one entry from each level of the RoPE table. Every layer has a copy of the
# table, so it is kept small with more levels than `ops.Rotary.table` has.
_ROPE_LEVELS = 4
_ROPE_STEPS = round(ops.MAX_POSITIONS ** (1 / _ROPE_LEVELS))  # entries in each level
_EMPTY = np.zeros(0, np.float32)


@dataclass(frozen=True, eq=False)
class Shard:
    """Rows of a matrix that have one type and fit one buffer. A product takes one dispatch for each shard."""

    first_row: int  # its place in the whole matrix
    parts: tuple[Weight, ...]
    interleaved: bool  # the rows of two parts alternate: a value, then its gate

    @property
    def type(self) -> TensorType:
        return self.parts[0].type

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def nbytes(self) -> int:
        return self.rows * _row_bytes(self.parts[0])

    @property
    def runs(self) -> int:
        """The runs in one row. A run is the values that a shader loads at once: four, unless the type is planar."""
        return self.parts[0].width // _PLANAR.get(self.type, 4)

    @property
    def constants(self) -> Constants:
        """The constants for the type's file in `shaders/weights`, and for `shaders/parts/product.wgsl`."""
        if self.type not in _PLANAR:
            return {"TYPE": self.type.name, "RUN_QUADS": 1}
        return {
            "TYPE": self.type.name,
            "RUN_QUADS": _PLANAR[self.type] // 4,
            "HAS_RUNS": True,
            "SCALES": self.rows * self.runs,  # where the scales begin, counted in loads
        }

    def chunks(self) -> Iterator[Bytes]:
        """Yields the shard's bytes, a few megabytes at a time."""
        if self.type not in _PLANAR:
            for together in self._slices():
                yield np.hstack([_whole_words(part) for part in together])
            return
        scales = []
        scale_bytes = self.type.block_bytes % _LOAD_BYTES  # a block is its scale, then whole loads of codes
        for together in self._slices():
            blocks = np.hstack([part.blocks for part in together]).reshape(-1, self.type.block_bytes)
            scales.append(blocks[:, :scale_bytes].flatten())
            yield blocks[:, scale_bytes:]
        yield np.concatenate([*scales, np.zeros(-self.nbytes % 4, np.uint8)])  # padded to a whole 32-bit word

    def _slices(self) -> Iterator[list[Weight]]:
        step = max(1, _CHUNK_BYTES // _row_bytes(self.parts[0]))
        groups = [self.parts] if self.interleaved else [(part,) for part in self.parts]
        for together in groups:
            for start in range(0, together[0].rows, step):
                slices = [part[start : start + step] for part in together]
                yield slices
                for uploaded in slices:
                    uploaded.release_pages()


class Shards:
    """Splits matrices into shards. Tapes that have the same weights share their shards."""

    def __init__(self, largest_buffer: int) -> None:
        self._largest_buffer = largest_buffer
        self._split: dict[tuple[tuple[Weight, ...], bool], list[Shard]] = {}

    def split(self, weights: tuple[Weight, ...], is_gated: bool = False) -> list[Shard]:
        if (weights, is_gated) not in self._split:
            self._split[weights, is_gated] = _split(weights, is_gated, self._largest_buffer)
        return self._split[weights, is_gated]


def _split(weights: tuple[Weight, ...], is_gated: bool, largest_buffer: int) -> list[Shard]:
    if is_gated and weights[0].type != weights[1].type:  # one thread decodes both, so they need one type
        weights = tuple(Weight.from_floats(weight.floats()) for weight in weights)
    shards: list[Shard] = []
    for _, alike in itertools.groupby(weights, lambda weight: weight.type):
        parts = tuple(alike)
        most = max(4, min(largest_buffer // _row_bytes(parts[0]), _MAX_ROWS) // 4 * 4)  # rows; a thread takes 4
        if sum(part.rows for part in parts) <= most:
            groups = [parts]
        elif is_gated:
            groups = [tuple(part[at : at + most // 2] for part in parts) for at in range(0, parts[0].rows, most // 2)]
        else:
            groups = [(part[at : at + most],) for part in parts for at in range(0, part.rows, most)]
        for group in groups:
            shards.append(Shard(sum(shard.rows for shard in shards), group, is_gated))
    return shards


def _padding(tensor_type: TensorType) -> int:  # the bytes that bring a block to whole 32-bit words
    return -tensor_type.block_bytes % 4 if tensor_type.is_quantised and tensor_type not in _PLANAR else 0


def _row_bytes(weight: Weight) -> int:
    return weight.width // weight.type.block_values * (weight.type.block_bytes + _padding(weight.type))


def _whole_words(weight: Weight) -> Bytes:
    """Pads each block to whole words, with two bytes after its f16 scale: last in Q6_K, first in other types."""
    if not _padding(weight.type):
        return weight.blocks
    blocks = weight.blocks.reshape(-1, weight.type.block_bytes)
    cut = weight.type.block_bytes if weight.type.name == "Q6_K" else 2
    padded = np.zeros((len(blocks), weight.type.block_bytes + 2), np.uint8)
    padded[:, :cut] = blocks[:, :cut]
    padded[:, cut + 2 :] = blocks[:, cut:]
    return padded.reshape(weight.rows, -1)


@dataclass(frozen=True, eq=False)
class Vector:
    """Floats that are uploaded once."""

    values: Floats


class Vectors:
    """Packs a chain's norm, bias and RoPE table into one buffer, since a shader may bind only eight buffers."""

    def __init__(self) -> None:
        self._packed: dict[object, tuple[Vector, Constants]] = {}
        self._of_filters: dict[ops.Filters, Vector] = {}

    def kernel_and_bias(self, filters: ops.Filters) -> Vector:
        if filters not in self._of_filters:
            self._of_filters[filters] = Vector(np.concatenate([filters.kernel.ravel(), filters.bias]))
        return self._of_filters[filters]

    def pack(
        self, norm: ops.Norm | None, linear: ops.Linear | None, rotary: ops.Rotary | None
    ) -> tuple[Vector, Constants]:
        """The buffer, and the constants that tell `shaders/parts/vectors.wgsl` and its users what is in it."""
        owners = norm, linear, rotary  # chains that have the same parts share a buffer
        if owners not in self._packed:
            weight = norm.weight_and_bias if norm else _EMPTY
            bias = _bias(linear) if linear else _EMPTY
            values = np.concatenate([weight, bias, _rope_table(rotary) if rotary else _EMPTY])
            constants = {
                "VECTORS": values.size > 0,
                "BIAS": bias.size > 0,
                "FIRST_BIAS": weight.size // 4,  # offsets are in quads: groups of four values
                "FIRST_TURN": (weight.size + bias.size) // 4,  # where the RoPE table begins
                "ROTARY_QUADS": rotary.head_size // 4 if rotary else 0,
                "ROPE_STEPS": _ROPE_STEPS,
                "TURN_LEVELS": _ROPE_LEVELS,
            }
            self._packed[owners] = Vector(values), constants
        return self._packed[owners]


def _bias(linear: ops.Linear) -> Floats:
    """Returns the bias as threads hold it: padded to whole quads, and with each value beside its gate."""
    if linear.bias is None:
        return _EMPTY
    bias = linear.bias.reshape(2, -1).T.ravel() if linear.gate else linear.bias
    return np.pad(bias, (0, -bias.size % 4))


def _rope_table(rotary: ops.Rotary) -> Floats:
    """Returns the RoPE table for all of a head's pairs, so that a kernel need not know which of them rotate."""
    frequencies = np.pad(rotary.frequencies, (0, rotary.head_size // 2 - len(rotary.frequencies)))
    return ops.Rotary(rotary.head_size, frequencies).rotations(_ROPE_STEPS, _ROPE_LEVELS).ravel()
