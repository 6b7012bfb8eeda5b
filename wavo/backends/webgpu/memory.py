"""Where a back end's tensors lie: weights uploaded once, caches, and the arena of scratch buffers."""

import weakref
from collections.abc import Mapping

import numpy as np

from wavo.backends.webgpu.device import Buffer, Device
from wavo.backends.webgpu.shader import Constants
from wavo.backends.webgpu.weights import Shard, Vector
from wavo.graph.backend import Memory
from wavo.graph.ops import Cache

SLOT_BLOCK = 16  # an attention cache interleaves its slots in blocks of this many; see shaders/parts/slots.wgsl
_GROWTH = 3  # the factor between a cache's successive sizes


def in_whole_blocks(slots: int) -> int:
    return -(-slots // SLOT_BLOCK) * SLOT_BLOCK


def stored_type(cache: Cache) -> np.dtype[np.floating]:
    return np.dtype(np.float16 if cache.is_compact else np.float32)


def cache_layout(cache: Cache) -> Constants:  # STORED is the WGSL type that holds four of its values
    return {"SLOT_BLOCK": SLOT_BLOCK, "COMPACT": cache.is_compact, "STORED": "vec2u" if cache.is_compact else "vec4f"}


class Buffers:
    """A device's buffers. The arena is many buffers, not one, as no dispatch may read and write the same buffer."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.arena: dict[int, Buffer] = {}
        self.caches: weakref.WeakKeyDictionary[Cache, Buffer] = weakref.WeakKeyDictionary()
        self._constants: weakref.WeakKeyDictionary[Shard | Vector, Buffer] = weakref.WeakKeyDictionary()

    def apart(self) -> "Buffers":
        """Returns buffers that share these weights, but have caches and an arena of their own."""
        other = Buffers(self._device)
        other._constants = self._constants
        return other

    def constant(self, resource: Shard | Vector) -> Buffer:
        if resource not in self._constants:
            if isinstance(resource, Shard):
                self._constants[resource] = self._device.upload(resource.nbytes, resource.chunks())
            else:
                self._constants[resource] = self._device.upload(resource.values.nbytes, [resource.values])
        return self._constants[resource]

    def grown(self, buffer: Buffer | None, size: int) -> Buffer:
        """The buffer if it is large enough; else an empty one, larger by half at least."""
        if buffer is not None and buffer.size >= size:
            return buffer
        roomy = min(buffer.size * 3 // 2, self._device.largest_buffer) if buffer is not None else 0
        self._device.generation += 1  # tells programs to bind their buffers again
        return self._device.buffer(max(size, roomy))

    def reserve_cache(self, cache: Cache, slots: int, most: int = 0) -> None:
        """Makes room in a cache. It grows towards `most` slots in a few large steps, as small ones fragment memory."""
        while most // _GROWTH >= max(slots, 1):  # find the least of most, most / 3, most / 9 … that is enough
            most //= _GROWTH
        slots = max(slots, most)
        old = self.caches.get(cache)
        new = self.grown(old, in_whole_blocks(slots) * cache.width * stored_type(cache).itemsize)
        if old is not None and new is not old:
            self._device.copy(old, new)
        self.caches[cache] = new

    def reserve_arena(self, sizes: Mapping[int, int]) -> None:
        for index, size in sizes.items():
            self.arena[index] = self.grown(self.arena.get(index), size)

    def memory(self) -> Memory:
        groups = (self._constants.values(), self.caches.values(), self.arena.values())
        return Memory(*(sum(buffer.size for buffer in buffers) for buffers in groups))

    def clear(self) -> None:
        self._constants.clear()
        self.caches.clear()
        self.arena.clear()
