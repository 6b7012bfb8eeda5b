"""A chain of `graph/ops.py`. A task prepares a block of rows, multiplies it by some panels, and finishes them."""

from dataclasses import dataclass
from typing import NamedTuple

from wavo.backends.native.kernels.parts import caches
from wavo.backends.native.kernels.parts.functions import FUNCTIONS
from wavo.backends.native.kernels.parts.records import Table
from wavo.backends.native.kernels.prepare import Inputs
from wavo.backends.native.language.arrays import Bytes, Floats, Words
from wavo.backends.native.language.control import Kernel, Task, call, loop, strips, when
from wavo.backends.native.language.values import Type, Value, constant, constants, minimum, multiply_add, select
from wavo.backends.native.language.writer import target
from wavo.backends.native.targets import Target
from wavo.graph.ops import ROPE_STEPS, Activation, Function

# The last stages of a chain, on results that are still in the registers: activation, residual, rotation, store.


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
    def rope_floats(self) -> int:
        """For one row: cosines for a head and for a vector that stays as it is, then their sines."""
        return 2 * (self.rotary_head + self.lanes) if self.rotary_head else 0

    def prepare_rope(self, outputs: Outputs, rows: Value, rope_table: Floats) -> None:
        if not self.rotary_head:
            return
        for row in loop(0, rows):
            position = outputs.table.get(outputs.first + row, "position")
            cosines = outputs.turns + row * self.rope_floats
            sines = cosines + self.rope_floats // 2
            fine = rope_table + abs(position) % ROPE_STEPS * self.turned
            coarse = rope_table + (ROPE_STEPS + abs(position) // ROPE_STEPS) * self.turned
            for at, lanes in strips(self.turned):
                (cos_a, sin_a), (cos_b, sin_b) = (_doubled(angles.vector(at, lanes)) for angles in (fine, coarse))
                signs = constants([-1, 1] * (lanes // 2), "float") * select(position < 0, -1.0, 1.0)
                cosines[at] = cos_a * cos_b - sin_a * sin_b
                sines[at] = (sin_a * cos_b + cos_a * sin_b) * signs
            for at, lanes in strips(self.rope_floats // 2 - self.turned):
                cosines[self.turned + at] = constant(1, Type("float", lanes))
                sines[self.turned + at] = constant(0, Type("float", lanes))

    def place(self, outputs: Outputs, column: Value) -> Place:
        start = outputs.out + column
        turn = constant(0)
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
            turns = outputs.turns + (row * self.rope_floats + place.turn)
            partners = y.shuffled(lane ^ 1 for lane in range(self.lanes))
            y = multiply_add(y, turns.vector(0, self.lanes), partners * turns.vector(self.rope_floats // 2, self.lanes))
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


_LINE_FLOATS = 16


class Panel(NamedTuple):
    """An entry in a linear layer's list. Under a gate, each panel of values is followed by that of their gates."""

    product: Value  # the routine that multiplies by its tensor type
    address: Value
    first_column: Value
    columns: Value  # fewer than a whole panel's at the end of a weight


@dataclass(frozen=True)
class Chain(Kernel):
    inputs: Inputs
    epilogue: Epilogue
    has_linear: bool
    has_bias: bool
    gate: Function | None

    def scratch_bytes(self, target: Target) -> int:
        return self._rows_at(target) + self.inputs.block_rows(target) * self.inputs.row_bytes + 4 * self.inputs.width

    def write(
        self,
        task: Task,
        count: Value,
        block_rows: Value,
        block_tasks: Value,
        table: Table,
        prepare: Value,
        source: Floats,
        source_slots: Value,
        norm_weight: Floats,
        panels: Words,
        panel_count: Value,
        bias: Floats,
        residual: Floats,
        rope_table: Floats,
        cache: Floats,
        cache_slots: Value,
        out: Floats,
    ) -> None:
        block = task.number // block_tasks
        part = task.number % block_tasks
        first = block * block_rows
        rows = minimum(count - first, block_rows)
        totals = task.scratch.view(Floats)
        prepared = task.scratch + self._rows_at(target())
        turns = totals + self._total_floats(target())
        outputs = Outputs(table, first, residual, turns, cache, cache_slots, out)
        with when((task.previous < 0) | block.differs(task.previous // block_tasks)):
            call(prepare, table, source, source_slots, norm_weight, first, rows, prepared)
            self.epilogue.prepare_rope(outputs, rows, rope_table)

        if self.has_linear:
            for index in loop(panel_count * part // block_tasks, panel_count * (part + 1) // block_tasks):
                self._multiply(read_panels(panels, index, 2 if self.gate else 1), prepared, rows, totals, bias, outputs)
        else:
            self._pass_on(prepared, rows, outputs)

    def _multiply(
        self, panels: list[Panel], prepared: Bytes, rows: Value, totals: Floats, bias: Floats, outputs: Outputs
    ) -> None:
        """By one panel; or by a panel of values and that of their gates."""
        epilogue = self.epilogue
        width = target().panel
        tile_rows = target().tile_rows
        tiles = [totals + side * tile_rows * width for side in range(len(panels))]
        for top in loop(0, rows, tile_rows):
            height = minimum(rows - top, tile_rows)
            for column in loop(0, panels[0].columns, _LINE_FLOATS):
                place = epilogue.place(outputs, panels[0].first_column + column)
                for row in loop(0, height):
                    epilogue.prefetch(outputs, top + row, place)
            for panel, tile in zip(panels, tiles, strict=True):
                call(panel.product, panel.address, prepared + top * self.inputs.row_bytes, height, tile)
            for column in loop(0, panels[0].columns, epilogue.lanes):
                place = epilogue.place(outputs, panels[0].first_column + column)
                for row in loop(0, height):
                    sums = [tile.vector(row * width + column, epilogue.lanes) for tile in tiles]
                    if self.has_bias:
                        biases = [bias.vector(panel.first_column + column, epilogue.lanes) for panel in panels]
                        sums = [total + addend for total, addend in zip(sums, biases, strict=True)]
                    y = sums[0] * FUNCTIONS[self.gate](sums[1]) if self.gate else sums[0]
                    epilogue.finish(outputs, top + row, place, y)

    def _pass_on(self, prepared: Bytes, rows: Value, outputs: Outputs) -> None:
        epilogue = self.epilogue
        for row in loop(0, rows):
            x = (prepared + row * self.inputs.row_bytes).view(Floats)
            for column in loop(0, epilogue.columns, epilogue.lanes):
                epilogue.finish(outputs, row, epilogue.place(outputs, column), x.vector(column, epilogue.lanes))

    def _total_floats(self, target: Target) -> int:
        return 2 * target.tile_rows * target.panel

    def _rows_at(self, target: Target) -> int:
        """Scratch holds a tile's totals, the block's rotary factors, and its prepared rows."""
        floats = self._total_floats(target) + self.inputs.block_rows(target) * self.epilogue.rope_floats
        return -(-4 * floats // 64) * 64


def read_panels(panels: Words, index: Value, together: int) -> list[Panel]:
    fields = len(Panel._fields)
    entries = [panels + (together * index + side) * fields for side in range(together)]
    return [Panel(*(entry[field] for field in range(fields))) for entry in entries]
