"""A chain of `graph/ops.py`. A task prepares a block of rows, multiplies it by some panels, and finishes them."""

from dataclasses import dataclass
from typing import NamedTuple

from wavo.backends.native.kernels.parts.epilogue import Epilogue, Outputs
from wavo.backends.native.kernels.parts.functions import FUNCTIONS
from wavo.backends.native.kernels.parts.rows import Table
from wavo.backends.native.kernels.prepare import Inputs
from wavo.backends.native.language import Bytes, Floats, Kernel, Task, Value, Words, call, loop, minimum, target, when
from wavo.backends.native.targets import Target
from wavo.graph.ops import Function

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
        turn_table: Floats,
        cache: Floats,
        cache_slots: Value,
        out: Floats,
    ) -> None:
        block, part = task.number // block_tasks, task.number % block_tasks
        first = block * block_rows
        rows = minimum(count - first, block_rows)
        totals, prepared = task.scratch.view(Floats), task.scratch + self._rows_at(target())
        turns = totals + self._total_floats(target())
        outputs = Outputs(table, first, residual, turns, cache, cache_slots, out)
        with when((task.previous < 0) | block.differs(task.previous // block_tasks)):
            call(prepare, table, source, source_slots, norm_weight, first, rows, prepared)
            self.epilogue.prepare_turns(outputs, rows, turn_table)

        if self.has_linear:
            for index in loop(panel_count * part // block_tasks, panel_count * (part + 1) // block_tasks):
                self._multiply(read_panels(panels, index, 2 if self.gate else 1), prepared, rows, totals, bias, outputs)
        else:
            self._pass_on(prepared, rows, outputs)

    def _multiply(
        self, panels: list[Panel], prepared: Bytes, rows: Value, totals: Floats, bias: Floats, outputs: Outputs
    ) -> None:
        """By one panel; or by a panel of values and that of their gates."""
        epilogue, width, tile_rows = self.epilogue, target().panel, target().tile_rows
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
        floats = self._total_floats(target) + self.inputs.block_rows(target) * self.epilogue.turn_floats
        return -(-4 * floats // 64) * 64


def read_panels(panels: Words, index: Value, together: int) -> list[Panel]:
    fields = len(Panel._fields)
    entries = [panels + (together * index + side) * fields for side in range(together)]
    return [Panel(*(entry[field] for field in range(fields))) for entry in entries]
