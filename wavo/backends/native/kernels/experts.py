"""A mixture of experts: each one's products with the rows that chose it, and the sum of their results."""

from dataclasses import dataclass

from wavo.backends.native.kernels.chain import Panel, read_panels
from wavo.backends.native.kernels.parts.functions import FUNCTIONS, exp
from wavo.backends.native.kernels.prepare import Inputs
from wavo.backends.native.language.arrays import Floats, Words
from wavo.backends.native.language.control import Kernel, Task, call, loop, repeat_while, strips, when
from wavo.backends.native.language.values import (
    Type,
    Value,
    Variable,
    constant,
    constants,
    maximum,
    minimum,
    multiply_add,
    select,
    zeros,
)
from wavo.backends.native.language.writer import target
from wavo.backends.native.targets import Target
from wavo.graph.ops import Function

# A task finds the rows that chose one expert, and multiplies them by some of its panels.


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
        most = self.inputs.block_rows(target())
        row_bytes = self.inputs.row_bytes
        expert = task.number // parts
        part = task.number % parts
        each = self.width // target().panel
        places = task.scratch.view(Words)
        prepared = task.scratch + self._rows_at(target())
        totals = (places + most).view(Floats)
        row = Variable(0)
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


# Sums the results of one row's experts, by the softmax of their scores.


@dataclass(frozen=True)
class Mix(Kernel):
    experts: int
    chosen: int
    width: int

    def write(self, task: Task, source: Floats, scores: Floats, out: Floats) -> None:
        scores = scores + task.number * self.experts
        mixed = out + task.number * self.width
        best, total = Variable(scores[0]), Variable(0.0)
        for expert in loop(1, self.experts):
            best.set(maximum(best, scores[expert]))
        for at, lanes in strips(self.width):
            mixed[at] = constant(0, Type("float", lanes))
        for expert in loop(0, self.experts):
            rank = rank_of(scores, self.experts, expert)
            with when(rank < self.chosen):
                weight = exp(scores[expert] - best)
                result = source + (task.number * self.chosen + rank) * self.width
                total += weight
                for at, lanes in strips(self.width):
                    mixed[at] = multiply_add(result.vector(at, lanes), weight, mixed.vector(at, lanes))
        for at, lanes in strips(self.width):
            mixed[at] = mixed.vector(at, lanes) / total


# Where an expert stands among a row's scores.


def rank_of(scores: Floats, count: int, expert: Value) -> Value:
    """How many come before it. If some are NaN, several may share a rank, but no rank is negative."""
    own = scores[expert]
    before = Variable(zeros("i32"))
    for at, lanes in strips(count):
        others = scores.vector(at, lanes)
        is_earlier = constants(range(lanes), "i32") < (expert - at).to("i32")
        before += select(is_earlier, others >= own, others > own).to("i32", signed=False).padded()
    return before.sum().to("i64")
