"""Where the native back end's tensors lie: weights in panels, caches, and the arena of scratch buffers."""

import itertools
import mmap
import weakref
from collections.abc import Iterable, Mapping

import numpy as np

from wavo.backends.native.kernels.parts.blocks import Layout
from wavo.backends.native.kernels.parts.caches import SPARE_SLOTS, slot_bytes
from wavo.backends.native.panels import fill_panels, panel_bytes
from wavo.backends.native.targets import Target
from wavo.errors import DeviceMemoryError
from wavo.graph.backend import Memory
from wavo.graph.ops import Cache
from wavo.graph.weights import Bytes, Weight

_LINE = 64


def allocate(size: int, is_sparse: bool = False) -> Bytes:
    """Zeros that begin on a cache line. All that kernels write comes from here.

    A sparse block takes memory only where it is written. NumPy would ask for huge pages, each paid for in full.
    """
    try:
        if is_sparse:
            return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), np.uint8)
        block = np.zeros(size + _LINE, np.uint8)
    except (MemoryError, OSError) as error:
        raise DeviceMemoryError(f"the CPU is out of memory for {size / 1e6:.0f} MB more") from error
    return block[-block.ctypes.data % _LINE :][:size]


class Buffers:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.generation = 0  # changes whenever a buffer moves
        self.arena: dict[int, Bytes] = {}
        self.caches: weakref.WeakKeyDictionary[Cache, Bytes] = weakref.WeakKeyDictionary()  # [heads, slots, bytes]
        self._used: weakref.WeakKeyDictionary[Cache, int] = weakref.WeakKeyDictionary()  # slots of each
        self.panels: dict[tuple[Weight, Layout], Bytes] = {}

    def load(self, weights: Iterable[tuple[Weight, Layout]]) -> None:
        """Into one allocation, which the system can then give huge pages."""
        sizes = {key: panel_bytes(*key, self._target) for key in weights if key not in self.panels}
        starts = [0, *itertools.accumulate(-(-size // _LINE) * _LINE for size in sizes.values())]
        slab = allocate(starts[-1])
        for ((weight, layout), size), start in zip(sizes.items(), starts, strict=False):
            fill_panels(slab[start : start + size], weight, layout, self._target)
            self.panels[weight, layout] = slab[start : start + size]

    def slots(self, cache: Cache) -> int:
        return self.caches[cache].shape[1] - SPARE_SLOTS if cache in self.caches else 0

    def reserve_cache(self, cache: Cache, slots: int, most: int) -> None:
        """One that will grow gets all its addresses at once, since moving it would hold up live audio."""
        used = self._used.get(cache, 0)
        if cache not in self.caches or slots > self.slots(cache):
            self._grow(cache, slots, most, used)
        self._used[cache] = max(used, slots)

    def _grow(self, cache: Cache, slots: int, most: int, used: int) -> None:
        slots, size = max(slots, most, self.slots(cache) * 5 // 4) + SPARE_SLOTS, cache.head_size or cache.width
        heads = cache.width // size
        grown = allocate(heads * slots * slot_bytes(size, cache.is_compact), most > 0).reshape(heads, slots, -1)
        if cache in self.caches:
            grown[:, :used] = self.caches[cache][:, :used]
        self.generation += 1
        self.caches[cache] = grown

    def reserve_arena(self, sizes: Mapping[int, int]) -> None:
        for place, size in sizes.items():
            if place not in self.arena or len(self.arena[place]) < size:
                self.generation += 1
                before = len(self.arena.pop(place, ()))
                self.arena[place] = allocate(max(size, before * 5 // 16 * 4))

    def memory(self) -> Memory:
        caches = [values[:, : self._used[cache]] for cache, values in self.caches.items()]
        groups = (self.panels.values(), caches, self.arena.values())
        return Memory(*(sum(array.nbytes for array in arrays) for arrays in groups))

    def clear(self) -> None:
        self.generation += 1
        self.panels.clear()
        self.caches.clear()
        self.arena.clear()
