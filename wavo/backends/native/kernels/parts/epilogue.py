"""The last stages of a chain, on results that are still in the registers: activation, residual, rotation, store."""

from dataclasses import dataclass
from typing import NamedTuple

from wavo.backends.native.kernels.parts import caches
from wavo.backends.native.kernels.parts.functions import FUNCTIONS
from wavo.backends.native.kernels.parts.rows import Table
from wavo.backends.native.language import (
    Floats,
    Type,
    Value,
    constant,
    constants,
    loop,
    multiply_add,
    select,
    strips,
)
from wavo.graph.ops import TURN_STEPS, Activation


class Outputs(NamedTuple):
    """What a block of rows writes to. Rows are counted from `first`."""

    table: Table
    first: Value
    residual: Floats
    turns: Floats  # scratch
    cache: Floats
    cache_slots: Value
    out: Floats


class Place(NamedTuple):
    """What a column's results have in common, whatever the row."""

    column: Value
    start: Floats  # where it goes in row 0 of the output, or in slot 0 of the cache
    turn: Value  # its index among a row's rotary factors


@dataclass(frozen=True)
class Epilogue:
    columns: int
    lanes: int  # finished at a time; no vector crosses the edge of a weight or a head, so none needs a mask
    activation: Activation | None
    has_residual: bool
    cache_width: int  # 0 without a store
    cache_head: int
    rotary_head: int  # 0 without a rotary
    turned: int  # values at the front of each head

    @property
    def width(self) -> int:
        return self.columns - self.cache_width

    @property
    def turn_floats(self) -> int:
        """For one row: cosines for a head and for a vector that stays as it is, then their sines."""
        return 2 * (self.rotary_head + self.lanes) if self.rotary_head else 0

    def prepare_turns(self, outputs: Outputs, rows: Value, turn_table: Floats) -> None:
        if not self.rotary_head:
            return
        for row in loop(0, rows):
            position = outputs.table.get(outputs.first + row, "position")
            cosines = outputs.turns + row * self.turn_floats
            sines = cosines + self.turn_floats // 2
            fine = turn_table + abs(position) % TURN_STEPS * self.turned
            coarse = turn_table + (TURN_STEPS + abs(position) // TURN_STEPS) * self.turned
            for at, lanes in strips(self.turned):
                (cos_a, sin_a), (cos_b, sin_b) = (_doubled(angles.vector(at, lanes)) for angles in (fine, coarse))
                signs = constants([-1, 1] * (lanes // 2), "float") * select(position < 0, -1.0, 1.0)
                cosines[at] = cos_a * cos_b - sin_a * sin_b
                sines[at] = (sin_a * cos_b + cos_a * sin_b) * signs
            for at, lanes in strips(self.turn_floats // 2 - self.turned):
                cosines[self.turned + at] = constant(1, Type("float", lanes))
                sines[self.turned + at] = constant(0, Type("float", lanes))

    def place(self, outputs: Outputs, column: Value) -> Place:
        start, turn = outputs.out + column, constant(0)
        if self.cache_width:
            in_cache = caches.first_slot(outputs.cache, outputs.cache_slots, self.cache_head, column - self.width)
            start = Floats(select(column < self.width, start.pointer, in_cache.pointer))
        if self.rotary_head:
            is_value = column >= self.columns - self.cache_width // 2
            turn = select(is_value, self.rotary_head, column % self.rotary_head)
        return Place(column, start, turn)

    def finish(self, outputs: Outputs, row: Value, place: Place, y: Value) -> None:
        index = outputs.first + row
        if self.activation:
            scale = self.activation.scale
            y = FUNCTIONS[self.activation.function](y * (1 / scale)) * scale
        if self.has_residual:
            y += outputs.residual.vector(index * self.columns + place.column, self.lanes)
        if self.rotary_head:
            turns = outputs.turns + (row * self.turn_floats + place.turn)
            partners = y.shuffled(lane ^ 1 for lane in range(self.lanes))
            y = multiply_add(y, turns.vector(0, self.lanes), partners * turns.vector(self.turn_floats // 2, self.lanes))
        self._destination(outputs, index, place)[0] = y

    def prefetch(self, outputs: Outputs, row: Value, place: Place) -> None:
        """What `finish` will touch. A tile's rows lie far apart, so the processor cannot foresee them."""
        index = outputs.first + row
        self._destination(outputs, index, place).prefetch(0)
        if self.has_residual:
            outputs.residual.prefetch(index * self.columns + place.column)

    def _destination(self, outputs: Outputs, index: Value, place: Place) -> Floats:
        offset = index * self.width
        if self.cache_width:
            offset = select(place.column < self.width, offset, outputs.table.get(index, "slot") * self.cache_head)
        return place.start + offset


def _doubled(angles: Value) -> tuple[Value, Value]:
    """From cosines and sines in turn: each cosine twice, and each sine twice."""
    lanes = range(angles.type.lanes)
    return angles.shuffled(lane & -2 for lane in lanes), angles.shuffled(lane | 1 for lane in lanes)
