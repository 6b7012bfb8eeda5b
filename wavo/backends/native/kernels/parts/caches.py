"""A cache's layout, and the kernel that stores rows in a compact cache.

The layout is [heads, slots, one head's values], so that attention reads each head as one stream. The values are floats;
in a compact cache, they are 16-bit integers followed by their scale.
"""

from dataclasses import dataclass, replace

from wavo.backends.native.kernels.parts.functions import rounded
from wavo.backends.native.kernels.parts.records import Table
from wavo.backends.native.language.arrays import Bytes, Floats
from wavo.backends.native.language.control import Kernel, Task, loop, strips, vectors_of
from wavo.backends.native.language.values import Index, Type, Value, minimum
from wavo.graph.ops import Heads

SPARE_SLOTS = 16  # padding after each head's last slot, since kernels read several keys at once, past the last
TASK_ROWS = 32  # rows that one task of `StoreCompact` rounds and stores


def slot_bytes(head_size: int, is_compact: bool) -> int:
    return 2 * head_size + 4 if is_compact else 4 * head_size


def first_slot(cache: Floats, slots: Value, head_size: int, column: Index) -> Floats:
    """A column's address in slot 0 of a cache of floats. Each later slot is `head_size` further on."""
    return cache + (column // head_size * head_size * slots + column % head_size)


@dataclass(frozen=True)
class Slot:
    """One head's key or value in one slot."""

    start: Bytes  # the slot's address; adding to a `Slot` moves it by whole slots
    size: int  # the head size
    is_compact: bool

    def __add__(self, slots: Index) -> "Slot":
        return replace(self, start=self.start + slots * slot_bytes(self.size, self.is_compact))

    def unscaled(self, at: Index, lanes: int) -> Value:  # loads values as floats, without a compact slot's scale
        if self.is_compact:
            return self.start.load(2 * at, Type("i16", lanes)).to("float")
        return self.start.load(4 * at, Type("float", lanes))

    def scaled(self, x: Value) -> Value:  # applies that scale, to the values or to a dot product with them
        return x * self.start.load(2 * self.size, Type("float")) if self.is_compact else x

    def prefetch(self, bytes_ahead: int = 0) -> None:
        for line in range(0, slot_bytes(self.size, self.is_compact), 64):  # 64 bytes are a line of the CPU's cache
            self.start.prefetch(bytes_ahead + line)

    def as_floats(self, count: Value, scratch: Floats) -> Floats:
        """The `count` slots from this one on, as [count, size] floats. Compact slots are expanded into `scratch`."""
        if not self.is_compact:
            return self.start.view(Floats)
        for index in loop(0, count):
            for at, lanes in strips(self.size):
                scratch[index * self.size + at] = (self + index).scaled((self + index).unscaled(at, lanes))
        return scratch


def keys_and_values(cache: Bytes, slots: Value, heads: Heads, is_compact: bool, head: Value) -> tuple[Slot, Slot]:
    """Slot 0 of the keys, and slot 0 of the values, that a query head attends to."""
    keys = Slot(cache, heads.size, is_compact) + head // (heads.count // heads.kv_count) * slots
    return keys, keys + heads.kv_count * slots  # the heads of values follow all the heads of keys


@dataclass(frozen=True)
class StoreCompact(Kernel):
    width: int
    head_size: int

    def write(self, task: Task, count: Value, table: Table, source: Floats, cache: Bytes, slots: Value) -> None:
        parts = vectors_of(self.head_size)
        first = task.number * TASK_ROWS
        for row in loop(first, minimum(first + TASK_ROWS, count)):
            for head in loop(0, self.width // self.head_size):
                values = source + (row * self.width + head * self.head_size)
                integers, scale = rounded([values.vector(at, lanes) for at, lanes in parts])
                slot = Slot(cache, self.head_size, is_compact=True) + (head * slots + table.get(row, "slot"))
                for (at, _), vector in zip(parts, integers, strict=True):
                    slot.start[2 * at] = vector
                slot.start[2 * self.head_size] = scale
