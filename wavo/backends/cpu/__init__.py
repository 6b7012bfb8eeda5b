"""The NumPy back end: the reference for every kernel, and the engine where there is no GPU."""

import itertools
import os
import weakref
from collections.abc import Sequence

import numpy as np

from wavo.backends.cpu.matrix import Matrix, values_in
from wavo.backends.cpu.program import CpuProgram
from wavo.backends.cpu.workers import Workers, each
from wavo.errors import DeviceMemoryError
from wavo.nn.backend import Memory
from wavo.nn.ops import Cache, Op, Tensor
from wavo.nn.weights import Floats, Weight


class CpuBackend:
    name = "cpu"
    steps_per_run = 1  # looking at a step costs nothing here, so none is wasted
    encoder_seconds = 20.0
    batch_bytes = 192 << 20
    largest_buffer = 1 << 40

    def __init__(self) -> None:
        self.timings: dict[str, float] | None = None
        self.matrices: dict[tuple[Weight, ...], Matrix] = {}
        self.caches: weakref.WeakKeyDictionary[Cache, Floats] = weakref.WeakKeyDictionary()
        self.workers = Workers()
        self._stop_workers = weakref.finalize(self, self.workers.close)
        self._room_for_floats = physical_memory() // 2
        # glibc hands freed blocks back to the system, to be faulted in again, until it has seen a larger one go.
        np.empty(30 << 20, np.uint8)

    def compile(self, tape: Sequence[Op], outputs: Sequence[Tensor]) -> CpuProgram:
        return CpuProgram(self, tape, outputs)

    def prepare(self, stacks: Sequence[tuple[Weight, ...]]) -> None:
        """Expands matrices to floats while they fit in half the machine's memory."""
        sizes = {}
        for weights in dict.fromkeys(stack for stack in stacks if stack not in self.matrices):
            sizes[weights] = values_in(weights) if 4 * values_in(weights) <= self._room_for_floats else 0
            self._room_for_floats -= 4 * sizes[weights]
        try:  # one allocation, which gets huge pages: a step then streams it a fifth faster
            slab = np.empty(sum(sizes.values()) + 16, np.float32)
        except MemoryError:
            slab, sizes = np.empty(16, np.float32), dict.fromkeys(sizes, 0)
        rooms = np.split(slab[-slab.ctypes.data % 64 // 4 :], list(itertools.accumulate(sizes.values())))
        new = {
            weights: Matrix(weights, room if room.size else None) for weights, room in zip(sizes, rooms, strict=False)
        }
        with np.errstate(all="ignore"):
            jobs = [(matrix, block) for matrix in new.values() for block in matrix.blocks]
            each(self.workers, lambda job: job[0].expand(*job[1]), jobs)
        self.matrices |= new

    def reserve(self, cache: Cache, slots: int) -> None:
        old = self.caches.get(cache, np.empty((cache.width, 0), np.float32))
        if slots <= old.shape[1] and cache in self.caches:
            return
        # An odd number of cache lines in a row keeps a column from falling into one cache set.
        slots = max(slots, old.shape[1] * 5 // 4) // 32 * 32 + 48
        try:
            self.caches[cache] = np.zeros((cache.width, slots), np.float32, "F" if cache.brief else "C")
        except MemoryError as error:
            raise DeviceMemoryError(f"the CPU has no memory for a cache of {slots} positions") from error
        self.caches[cache][:, : old.shape[1]] = old

    def memory(self) -> Memory:
        weights = sum(matrix.nbytes for matrix in self.matrices.values())
        return Memory(weights, sum(array.nbytes for array in self.caches.values()), arena=0)

    def close(self) -> None:
        self._stop_workers()
        self.matrices.clear()
        self.caches.clear()


def physical_memory() -> int:
    """Bytes; a cautious guess where the system does not say."""
    if not hasattr(os, "sysconf"):
        return 8 << 30
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
