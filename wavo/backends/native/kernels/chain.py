"""The kernel of `ops.Chain`. A task prepares a block of rows, multiplies it by panels of weights, and finishes it."""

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

_LINE_FLOATS = 16  # floats in a cache line


class _Outputs(NamedTuple):
    """The operands of the epilogue for one block of rows. Rows are counted from `first`."""

    table: Table
    first: Value
    residual: Floats
    rope_factors: Floats  # scratch, which `Epilogue.prepare_rope` fills
    cache: Floats
    cache_slots: Value
    out: Floats


class _Place(NamedTuple):
    """The addressing that a column's results share, whatever their row."""

    column: Value
    start: Floats  # the column's address in row 0 of the output, or in slot 0 of the cache
    rope_index: Value  # the column's index among a row's RoPE factors


@dataclass(frozen=True)
class Epilogue:
    """The last stages of a chain, applied to results while they are in registers: activation, residual, RoPE, store."""

    columns: int  # of the result; the last `cache_width` go to the cache, and the others to the output
    lanes: int  # columns finished at a time; no vector crosses the edge of a weight or a head, so none needs a mask
    activation: Activation | None
    has_residual: bool
    cache_width: int  # 0 without a store
    cache_head: int  # the cache's head size
    rotary_head: int  # RoPE's head size; 0 without RoPE
    rotated: int  # the number of values at the front of each head that RoPE rotates

    @property
    def width(self) -> int:  # of the output
        return self.columns - self.cache_width

    @property
    def rope_floats(self) -> int:
        """The number of a row's RoPE factors: cosines for a head and for one unrotated vector, then as many sines."""
        return 2 * (self.rotary_head + self.lanes) if self.rotary_head else 0

    def prepare_rope(self, outputs: _Outputs, rows: Value, rope_table: Floats) -> None:
        if not self.rotary_head:
            return
        for row in loop(0, rows):
            position = outputs.table.get(outputs.first + row, "position")  # negative when a full context shifts keys
            cosines = outputs.rope_factors + row * self.rope_floats
            sines = cosines + self.rope_floats // 2
            fine = rope_table + abs(position) % ROPE_STEPS * self.rotated  # the table has two levels of angles
            coarse = rope_table + (ROPE_STEPS + abs(position) // ROPE_STEPS) * self.rotated
            for at, lanes in strips(self.rotated):  # a negative position turns the other way, so flips the sines
                cos_a, sin_a = _cosines_and_sines(fine.vector(at, lanes))  # the position's angle is a + b
                cos_b, sin_b = _cosines_and_sines(coarse.vector(at, lanes))
                signs = constants([-1, 1] * (lanes // 2), "float") * select(position < 0, -1.0, 1.0)
                cosines[at] = cos_a * cos_b - sin_a * sin_b
                sines[at] = (sin_a * cos_b + cos_a * sin_b) * signs
            for at, lanes in strips(self.rope_floats // 2 - self.rotated):  # unrotated values get an angle of 0
                cosines[self.rotated + at] = constant(1, Type("float", lanes))
                sines[self.rotated + at] = constant(0, Type("float", lanes))

    def place(self, outputs: _Outputs, column: Value) -> _Place:
        start = outputs.out + column
        rope_index = constant(0)
        if self.cache_width:
            in_cache = caches.first_slot(outputs.cache, outputs.cache_slots, self.cache_head, column - self.width)
            start = Floats(select(column < self.width, start.pointer, in_cache.pointer))
        if self.rotary_head:
            is_value = column >= self.columns - self.cache_width // 2  # a row is [queries | keys | values]
            rope_index = select(is_value, self.rotary_head, column % self.rotary_head)  # values are not rotated
        return _Place(column, start, rope_index)

    def finish(self, outputs: _Outputs, row: Value, place: _Place, y: Value) -> None:
        index = outputs.first + row
        if self.activation:
            scale = self.activation.scale
            y = FUNCTIONS[self.activation.function](y * (1 / scale)) * scale
        if self.has_residual:
            y += outputs.residual.vector(index * self.columns + place.column, self.lanes)
        if self.rotary_head:
            rope_factors = outputs.rope_factors + (row * self.rope_floats + place.rope_index)
            partners = y.shuffled(lane ^ 1 for lane in range(self.lanes))  # swaps the two values of each pair
            cosines = rope_factors.vector(0, self.lanes)
            sines = rope_factors.vector(self.rope_floats // 2, self.lanes)
            y = multiply_add(y, cosines, partners * sines)
        self._destination(outputs, index, place)[0] = y

    def prefetch(self, outputs: _Outputs, row: Value, place: _Place) -> None:
        """Prefetches what `finish` will touch. A tile's rows lie too far apart for the hardware prefetcher."""
        index = outputs.first + row
        self._destination(outputs, index, place).prefetch(0)
        if self.has_residual:
            outputs.residual.prefetch(index * self.columns + place.column)

    def _destination(self, outputs: _Outputs, index: Value, place: _Place) -> Floats:
        offset = index * self.width
        if self.cache_width:
            offset = select(place.column < self.width, offset, outputs.table.get(index, "slot") * self.cache_head)
        return place.start + offset


def _cosines_and_sines(angles: Value) -> tuple[Value, Value]:
    """Splits alternating cosines and sines into two vectors: each cosine twice, and each sine twice."""
    lanes = range(angles.type.lanes)
    return angles.shuffled(lane & -2 for lane in lanes), angles.shuffled(lane | 1 for lane in lanes)


class Panel(NamedTuple):
    """An entry in a linear layer's table of panels. With a gate, each panel of values precedes its gate panel."""

    product: Value  # the address of the `Product` routine for the panel's tensor type
    address: Value
    first_column: Value
    columns: Value  # fewer than a whole panel's at the end of a weight


@dataclass(frozen=True)
class Chain(Kernel):
    inputs: Inputs
    epilogue: Epilogue
    has_linear: bool
    has_bias: bool
    gate: Function | None  # if given, the result is a first weight's output × gate(a second weight's output)

    def scratch_bytes(self, target: Target) -> int:  # the last term holds a row of floats until `Prepare` rounds it
        return self._rows_at(target) + self.inputs.block_rows(target) * self.inputs.row_bytes + 4 * self.inputs.width

    def write(
        self,
        task: Task,
        count: Value,  # rows in all
        block_rows: Value,
        block_tasks: Value,  # tasks for each block of rows, which share out the panels
        table: Table,
        prepare: Value,  # the address of the `Prepare` routine, which gathers and normalises
        source: Floats,
        source_slots: Value,  # slots for each head, if the source is a cache
        norm_weight: Floats,
        panels: Words,  # a table of `Panel`s
        panel_count: Value,  # with a gate, a panel of values and its gate panel count as one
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
        rope_factors = totals + self._total_floats(target())
        outputs = _Outputs(table, first, residual, rope_factors, cache, cache_slots, out)
        with when((task.previous < 0) | block.differs(task.previous // block_tasks)):  # else it is still in scratch
            call(prepare, table, source, source_slots, norm_weight, first, rows, prepared)
            self.epilogue.prepare_rope(outputs, rows, rope_table)

        if self.has_linear:
            for index in loop(panel_count * part // block_tasks, panel_count * (part + 1) // block_tasks):
                self._multiply(read_panels(panels, index, 2 if self.gate else 1), prepared, rows, totals, bias, outputs)
        else:
            self._finish_without_linear(prepared, rows, outputs)

    def _multiply(
        self, panels: list[Panel], prepared: Bytes, rows: Value, totals: Floats, bias: Floats, outputs: _Outputs
    ) -> None:
        """Multiplies the rows by one panel, or by a panel of values and its gate panel, and runs the epilogue."""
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

    def _finish_without_linear(self, prepared: Bytes, rows: Value, outputs: _Outputs) -> None:
        epilogue = self.epilogue
        for row in loop(0, rows):
            x = (prepared + row * self.inputs.row_bytes).view(Floats)
            for column in loop(0, epilogue.columns, epilogue.lanes):
                epilogue.finish(outputs, row, epilogue.place(outputs, column), x.vector(column, epilogue.lanes))

    def _total_floats(self, target: Target) -> int:  # room for a tile of values and a tile of gates
        return 2 * target.tile_rows * target.panel

    def _rows_at(self, target: Target) -> int:
        """The prepared rows' offset in scratch. They follow a tile's totals and the block's RoPE factors."""
        floats = self._total_floats(target) + self.inputs.block_rows(target) * self.epilogue.rope_floats
        return -(-4 * floats // 64) * 64  # in bytes, rounded up to whole cache lines


def read_panels(panels: Words, index: Value, sides: int) -> list[Panel]:  # `sides` is 2 with a gate, and else 1
    fields = len(Panel._fields)
    entries = [panels + (sides * index + side) * fields for side in range(sides)]
    return [Panel(*(entry[field] for field in range(fields))) for entry in entries]
