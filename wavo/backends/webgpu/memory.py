"""Where a back end's tensors lie: weights uploaded once, caches, and the arena of scratch buffers."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from wavo.backends.webgpu.device import Device
from wavo.backends.webgpu.kernels import Launch, Vector
from wavo.backends.webgpu.weights import Shard
from wavo.nn.backend import Memory
from wavo.nn.ops import Cache, Tensor


class Buffers:
    """The arena is a pool of whole buffers, since a dispatch may not both read and write one buffer."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.arena: dict[int, Any] = {}
        self.caches: weakref.WeakKeyDictionary[Cache, Any] = weakref.WeakKeyDictionary()
        self._constants: weakref.WeakKeyDictionary[Shard | Vector, Any] = weakref.WeakKeyDictionary()

    def constant(self, resource: Shard | Vector) -> Any:
        if resource not in self._constants:
            if isinstance(resource, Shard):
                self._constants[resource] = self._device.upload(resource.nbytes, resource.chunks())
            else:
                self._constants[resource] = self._device.upload(resource.values.nbytes, [resource.values])
        return self._constants[resource]

    def grown(self, buffer: Any, size: int) -> Any:
        """The buffer if it is large enough; else an empty one, larger by half at least."""
        if buffer is not None and buffer.size >= size:
            return buffer
        roomy = min(buffer.size * 3 // 2, self._device.largest_buffer) if buffer is not None else 0
        self._device.generation += 1
        return self._device.buffer(max(size, roomy))

    def reserve_cache(self, cache: Cache, slots: int) -> None:
        old = self.caches.get(cache)
        new = self.grown(old, 4 * slots * cache.width)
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


def assign_arena(launches: Sequence[Launch], outputs: Sequence[Tensor]) -> dict[Tensor, int]:
    """Gives each tensor a buffer of the pool that is free for as long as the tensor lives."""
    uses = [[item for item in launch.buffers.values() if isinstance(item, Tensor)] for launch in launches]
    written = {launch.buffers["out"] for launch in launches}
    last_use = {tensor: index for index, tensors in enumerate(uses) for tensor in tensors}
    # Inputs are written before the first dispatch, and outputs gather over the steps of a run.
    lasting = dict.fromkeys([*(tensor for tensor in last_use if tensor not in written), *outputs])
    places = {tensor: place for place, tensor in enumerate(lasting)}
    free: list[int] = []
    count = len(places)
    for index, tensors in enumerate(uses):
        for tensor in tensors:
            if tensor not in places:
                places[tensor], count = (free.pop(), count) if free else (count, count + 1)
        free += [
            places[tensor] for tensor in dict.fromkeys(tensors) if last_use[tensor] == index and tensor not in lasting
        ]
    return places
