"""The native back end's memory: packed weights, caches, and the arena of scratch buffers."""

import itertools
import mmap
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from wavo.backends.native.kernels.parts.blocks import GROUP, I12, I16, I16_SPAN, Layout
from wavo.backends.native.kernels.parts.caches import SPARE_SLOTS, slot_bytes
from wavo.backends.native.targets import Target
from wavo.errors import DeviceMemoryError
from wavo.graph import ops
from wavo.graph.backend import Memory
from wavo.graph.ops import Cache
from wavo.graph.weights import Bytes, CoarselyRoundable, Floats, Roundable, Weight

_LINE = 64  # bytes in a cache line
_PACK_BYTES = 4 << 20  # bytes packed at a time, so that the file's pages and their copy are never both wholly in memory
_ROUNDED_BYTES = 1 << 19  # the same for weights that are rounded; smaller, since rounding makes copies


def allocate(size: int, is_sparse: bool = False) -> Bytes:
    """Returns zeroed bytes that begin on a cache line. Every buffer that a kernel writes comes from here.

    A sparse block takes memory only where it is written. It avoids NumPy's huge pages, which are taken up whole.
    """
    try:
        if is_sparse:
            # Anonymous memory, which ACCESS_COPY makes private rather than shared.
            return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
        block = np.zeros(size + _LINE, np.uint8)
    except (MemoryError, OSError) as error:
        raise DeviceMemoryError(f"the CPU is out of memory for {size / 1e6:.0f} MB more") from error
    return block[-block.ctypes.data % _LINE :][:size]


class Buffers:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.generation = 0  # changes whenever a buffer moves
        self.arena: dict[int, Bytes] = {}  # scratch buffers, by their numbers in the buffer plan
        self.caches: weakref.WeakKeyDictionary[Cache, Bytes] = weakref.WeakKeyDictionary()  # [heads, slots, bytes]
        self._used: weakref.WeakKeyDictionary[Cache, int] = weakref.WeakKeyDictionary()  # slots in use
        self.packed_weights: dict[tuple[Weight, Layout], Bytes] = {}

    def load(self, weights: Iterable[tuple[Weight, Layout]]) -> None:
        """Packs the weights that are not loaded yet. They share one allocation, so that it can get huge pages."""
        sizes = {key: _packed_bytes(*key, self._target) for key in weights if key not in self.packed_weights}
        starts = [0, *itertools.accumulate(-(-size // _LINE) * _LINE for size in sizes.values())]
        slab = allocate(starts[-1])
        for ((weight, layout), size), start in zip(sizes.items(), starts, strict=False):
            pack_weight(slab[start : start + size], weight, layout, self._target)
            self.packed_weights[weight, layout] = slab[start : start + size]

    def unload(self, weights: Collection[Weight]) -> None:
        for key in [key for key in self.packed_weights if key[0] in weights]:
            del self.packed_weights[key]

    def slots(self, cache: Cache) -> int:
        return self.caches[cache].shape[1] - SPARE_SLOTS if cache in self.caches else 0

    def reserve_cache(self, cache: Cache, slots: int, most: int) -> None:
        """Makes room for `slots`, and sparsely for the `most` that it may grow to: a move would hold up live audio."""
        used = self._used.get(cache, 0)
        if cache not in self.caches or slots > self.slots(cache):
            self._grow(cache, slots, most, used)
        self._used[cache] = max(used, slots)

    def _grow(self, cache: Cache, slots: int, most: int, used: int) -> None:
        slots = max(slots, most, self.slots(cache) * 5 // 4) + SPARE_SLOTS  # kernels read past the last slot
        size = cache.head_size or cache.width
        heads = cache.width // size
        is_sparse = most > 0
        grown = allocate(heads * slots * slot_bytes(size, cache.is_compact), is_sparse).reshape(heads, slots, -1)
        if cache in self.caches:
            grown[:, :used] = self.caches[cache][:, :used]
        self.generation += 1
        self.caches[cache] = grown

    def reserve_arena(self, sizes: Mapping[int, int]) -> None:
        for place, size in sizes.items():
            if place not in self.arena or len(self.arena[place]) < size:
                self.generation += 1
                before = len(self.arena.pop(place, ()))
                self.arena[place] = allocate(max(size, before * 5 // 16 * 4))  # at least 5/4 as large, in whole floats

    def memory(self) -> Memory:
        caches = [values[:, : self._used[cache]] for cache, values in self.caches.items()]
        groups = (self.packed_weights.values(), caches, self.arena.values())
        return Memory(*(sum(array.nbytes for array in arrays) for arrays in groups))

    def clear(self) -> None:
        self.generation += 1
        self.packed_weights.clear()
        self.caches.clear()
        self.arena.clear()


def weights_of(op: ops.Op, target: Target) -> list[tuple[Weight, Layout]]:
    """The op's weights and layouts. They share an input, so are multiplied as integers (`in_pairs`) only if all can."""
    weights: Sequence[Weight] = ()
    if isinstance(op, ops.Chain | ops.Experts) and op.linear:
        weights = op.linear.weights
    elif isinstance(op, ops.Embed | ops.Lstm):
        weights = [op.weight]
    if target.has_integer_products and all(isinstance(each, Roundable) and not each.width % GROUP for each in weights):
        kind = I12 if all(isinstance(each, CoarselyRoundable) for each in weights) else I16
        return [(each, Layout(kind, each.width, in_pairs=True)) for each in weights]
    in_pairs = target.has_integer_products and all(weight.type.is_quantised for weight in weights)
    return [(weight, Layout(weight.type, -(-weight.width // GROUP) * GROUP, in_pairs)) for weight in weights]


def _packed_bytes(weight: Weight, layout: Layout, target: Target) -> int:
    return -(-weight.rows // target.panel) * target.panel * layout.row_bytes


def pack_weight(zeros: Bytes, weight: Weight, layout: Layout, target: Target) -> None:
    """Writes the weight into `zeros`, as the panels that `kernels/parts/blocks.py` reads."""
    height = target.panel  # the weight's rows in a panel
    size = weight.type.block_bytes
    panels = zeros.reshape(-1, height * layout.row_bytes)
    rounded = {I16: _as_i16, I12: _as_i12}.get(layout.type)
    step_bytes = _ROUNDED_BYTES if rounded else _PACK_BYTES
    step = max(step_bytes // panels.shape[1], 1)  # panels at a time
    for first in range(0, len(panels), step):
        portion = weight[first * height : (first + step) * height]
        part = panels[first : first + step]
        if rounded:
            _interleave(rounded(portion.floats())[:, None], part[:, None], layout.unit, height)
        elif size % layout.unit:  # an odd size: each block's first byte is stored apart, so the rest form whole pairs
            source = portion.blocks.reshape(portion.rows, -1, size)
            blocks = part.reshape(len(part), -1, size * height)
            _interleave(source[..., :1], blocks[..., :height], 1, height)
            _interleave(source[..., 1:], blocks[..., height:], layout.unit, height)
        else:
            _interleave(portion.blocks[:, None], part[:, None], layout.unit, height)
        portion.release_pages()


def _as_i16(values: Floats) -> Bytes:
    """Rounds to wavo's own tensor type, I16, in which each span of I16_SPAN values is a scale and 16-bit codes."""
    spans = values.reshape(-1, I16_SPAN)
    with np.errstate(all="ignore"):  # a value that is not finite reaches the results through its scale
        # A span's magnitudes sum to under 2^16, even rounded up, so its dot product with 16-bit inputs fits 32 bits.
        scales = np.maximum(np.einsum("ij->i", np.abs(spans)) / (2**16 - I16_SPAN), 1e-30)  # never 0: a divisor
        spans /= scales[:, None]
        # In the rare span with one value as large as all the others together, that value would not fit 16 bits.
        too_large = np.flatnonzero(np.abs(spans.reshape(-1)) > 2**15 - 1) // I16_SPAN
        spans[too_large] = spans[too_large] / 2
        scales[too_large] = scales[too_large] * 2
        blocks = np.empty(len(spans), [("scale", np.float32), ("codes", np.int16, I16_SPAN)])
        blocks["scale"] = scales
        blocks["codes"] = np.rint(spans, out=spans)
    return blocks.view(np.uint8).reshape(len(values), -1)


def _as_i12(values: Floats) -> Bytes:
    """Rounds to wavo's own I12, which is about as fine as float16. `parts/tensor_types.py` has its layout."""
    groups = values.reshape(-1, GROUP)
    with np.errstate(all="ignore"):  # as in `_as_i16`
        # A group's dot product of such codes with 16-bit inputs just fits 32 bits.
        scales = np.maximum(np.abs(groups.T, order="C").max(axis=0) / (2**11 - 1), 1e-30)
        groups /= scales[:, None]
        codes = np.rint(groups, out=groups).astype(np.int16)
    blocks = np.empty(len(groups), [("scale", np.float32), ("high", np.int8, GROUP), ("low", np.uint8, GROUP // 2)])
    blocks["scale"] = scales
    blocks["high"] = codes >> 4
    nibbles = codes.astype(np.uint8) & 15
    blocks["low"] = nibbles[:, : GROUP // 2] | nibbles[:, GROUP // 2 :] << 4
    return blocks.view(np.uint8).reshape(len(values), -1)


def _interleave(source: Bytes, panels: Bytes, unit: int, height: int) -> None:
    """Copies [rows, blocks, bytes] to [panels, blocks, units × rows], which may be padded in rows and in units."""
    units = source.view(f"u{unit}")  # `unit` bytes of a row stay together
    by_row = panels.view(f"u{unit}").reshape(*panels.shape[:2], -1, height).transpose(0, 3, 1, 2)[..., : units.shape[2]]
    whole, rest = divmod(len(units), height)
    by_row[:whole] = units[: whole * height].reshape(whole, height, *units.shape[1:])
    if rest:
        by_row[whole, :rest] = units[whole * height :]
