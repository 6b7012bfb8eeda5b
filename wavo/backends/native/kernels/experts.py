"""A task finds the rows that chose one expert, and multiplies them by some of its panels."""

from dataclasses import dataclass

from wavo.backends.native.kernels.chain import Panel, read_panels
from wavo.backends.native.kernels.parts.functions import FUNCTIONS
from wavo.backends.native.kernels.parts.ranks import rank_of
from wavo.backends.native.kernels.prepare import Inputs
from wavo.backends.native.language import (
    Floats,
    Kernel,
    Task,
    Value,
    Variable,
    Words,
    call,
    loop,
    maximum,
    minimum,
    repeat_while,
    target,
    when,
)
from wavo.backends.native.targets import Target
from wavo.graph.ops import Function


@dataclass(frozen=True)
class Experts(Kernel):
    inputs: Inputs
    experts: int
    chosen: int
    shares_input: bool
    width: int  # of a result: a whole number of panels
    gate: Function | None
    limit: float

    def scratch_bytes(self, target: Target) -> int:
        return self._rows_at(target) + self.inputs.block_rows(target) * self.inputs.row_bytes + 4 * self.inputs.width

    def write(
        self,
        task: Task,
        count: Value,
        parts: Value,
        prepare: Value,
        source: Floats,
        scores: Floats,
        panels: Words,
        bias: Floats,
        out: Floats,
    ) -> None:
        most, row_bytes = self.inputs.block_rows(target()), self.inputs.row_bytes
        expert, part, each = task.number // parts, task.number % parts, self.width // target().panel
        places, prepared = task.scratch.view(Words), task.scratch + self._rows_at(target())
        totals, row = (places + most).view(Floats), Variable(0)
        with repeat_while(lambda: row < count):
            found = Variable(0)
            with repeat_while(lambda: (row < count) & (found < most)):
                rank = rank_of(scores + row * self.experts, self.experts, expert)
                with when(rank < self.chosen):
                    places[found] = place = row * self.chosen + rank
                    call(prepare, 0, source, 0, 0, row if self.shares_input else place, 1, prepared + found * row_bytes)
                    found += 1
                row += 1
            for index in loop(each * part // parts, each * (part + 1) // parts):
                own = read_panels(panels, expert * each + index, 2 if self.gate else 1)
                for top in loop(0, found, target().tile_rows):
                    height = minimum(found - top, target().tile_rows)
                    for side, panel in enumerate(own):
                        call(panel.product, panel.address, prepared + top * row_bytes, height, self._tile(totals, side))
                    self._finish(own, totals, bias, places + top, height, out + index * target().panel)

    def _finish(
        self, panels: list[Panel], totals: Floats, bias: Floats, places: Words, height: Value, out: Floats
    ) -> None:
        for row in loop(0, height):
            for column in (0, target().lanes):
                value, *gates = (
                    self._tile(totals, side).vector(row * target().panel + column)
                    + bias.vector(panel.first_column + column)
                    for side, panel in enumerate(panels)
                )
                if self.gate:
                    clamped = maximum(minimum(value, self.limit), -self.limit)
                    value = (clamped + 1) * FUNCTIONS[self.gate](minimum(gates[0], self.limit))
                out[places[row] * self.width + column] = value

    def _tile(self, totals: Floats, side: int) -> Floats:
        return totals + side * target().tile_rows * target().panel

    def _rows_at(self, target: Target) -> int:
        """Scratch holds where each row's result goes, two tiles' totals, and the prepared rows."""
        return -(-(8 * self.inputs.block_rows(target) + 8 * target.tile_rows * target.panel) // 64) * 64
