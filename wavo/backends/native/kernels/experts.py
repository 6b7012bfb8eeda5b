"""A mixture of experts: each expert's products with the rows that chose it, and the weighted sum of the results."""

from dataclasses import dataclass

from wavo.backends.native.kernels.chain import Panel, read_panels
from wavo.backends.native.kernels.parts.functions import FUNCTIONS, exp, lane_numbers
from wavo.backends.native.kernels.prepare import Inputs, clear
from wavo.backends.native.language.arrays import Floats, Words
from wavo.backends.native.language.control import Kernel, Task, call, loop, repeat_while, strips, when
from wavo.backends.native.language.values import Value, Variable, maximum, minimum, multiply_add, select, zeros
from wavo.backends.native.language.writer import target
from wavo.backends.native.targets import Target
from wavo.graph.ops import Function


@dataclass(frozen=True)
class Experts(Kernel):
    inputs: Inputs
    experts: int  # in the layer
    chosen: int  # experts that each row goes through
    shares_input: bool  # whether all of a row's experts take the same input
    width: int  # of one expert's result: a whole number of panels
    gate: Function | None  # if given, each panel of values has a panel of gates; they are the two `sides`
    limit: float  # with a gate, values are clamped to ± this, and the gate's inputs are capped at it

    def scratch_bytes(self, target: Target) -> int:  # the last term is the spare row of floats that `Prepare` asks for
        return self._rows_at(target) + self.inputs.block_rows(target) * self.inputs.row_bytes + 4 * self.inputs.width

    def write(
        self,
        task: Task,
        count: Value,
        parts: Value,
        prepare: Value,  # the address of the `Prepare` routine
        source: Floats,
        scores: Floats,  # the router's logits, [rows, experts]
        panels: Words,
        bias: Floats,
        out: Floats,
    ) -> None:
        """Finds the rows that chose one expert, and multiplies them by one of `parts` shares of its panels."""
        max_rows = self.inputs.block_rows(target())
        row_bytes = self.inputs.row_bytes
        expert = task.number // parts
        part = task.number % parts
        panel_count = self.width // target().panel
        places = task.scratch.view(Words)  # for each row found, where its result goes: row × chosen + rank
        prepared = task.scratch + self._rows_at(target())
        totals = (places + max_rows).view(Floats)
        row = Variable(0)
        with repeat_while(lambda: row < count):
            found = Variable(0)
            with repeat_while(lambda: (row < count) & (found < max_rows)):
                rank = _rank_of(scores + row * self.experts, self.experts, expert)
                with when(rank < self.chosen):  # prepares 1 row; the zeros are a table, slots and a norm, all unused
                    places[found] = place = row * self.chosen + rank
                    call(prepare, 0, source, 0, 0, row if self.shares_input else place, 1, prepared + found * row_bytes)
                    found += 1
                row += 1
            for index in loop(panel_count * part // parts, panel_count * (part + 1) // parts):
                sides = read_panels(panels, expert * panel_count + index, sides=2 if self.gate else 1)
                for top in loop(0, found, target().tile_rows):
                    height = minimum(found - top, target().tile_rows)
                    for side, panel in enumerate(sides):
                        call(panel.product, panel.address, prepared + top * row_bytes, height, self._tile(totals, side))
                    self._finish(sides, totals, bias, places + top, height, out + index * target().panel)

    def _finish(
        self, panels: list[Panel], totals: Floats, bias: Floats, places: Words, height: Value, out: Floats
    ) -> None:
        for row in loop(0, height):
            for column in (0, target().lanes):  # a panel is two vectors wide
                value, *gates = (
                    self._tile(totals, side).vector(row * target().panel + column)
                    + bias.vector(panel.first_column + column)
                    for side, panel in enumerate(panels)
                )
                if self.gate:
                    clamped = maximum(minimum(value, self.limit), -self.limit)
                    value = (clamped + 1) * FUNCTIONS[self.gate](minimum(gates[0], self.limit))  # gpt-oss's formula
                out[places[row] * self.width + column] = value

    def _tile(self, totals: Floats, side: int) -> Floats:
        return totals + side * target().tile_rows * target().panel

    def _rows_at(self, target: Target) -> int:
        """The prepared rows' offset in scratch, after `places` (8 bytes a row) and two tiles of float totals."""
        return -(-(8 * self.inputs.block_rows(target) + 8 * target.tile_rows * target.panel) // 64) * 64  # aligned


@dataclass(frozen=True)
class Mix(Kernel):
    experts: int  # in the layer
    chosen: int  # experts that each row goes through
    width: int

    def write(self, task: Task, source: Floats, scores: Floats, out: Floats) -> None:
        """Sums the results of one row's experts, weighted by the softmax of their scores."""
        scores = scores + task.number * self.experts
        mixed = out + task.number * self.width
        best = Variable(scores[0])
        total = Variable(0.0)
        for expert in loop(1, self.experts):
            best.set(maximum(best, scores[expert]))
        clear(mixed, self.width)
        for expert in loop(0, self.experts):
            rank = _rank_of(scores, self.experts, expert)
            with when(rank < self.chosen):
                weight = exp(scores[expert] - best)
                result = source + (task.number * self.chosen + rank) * self.width
                total += weight
                for at, lanes in strips(self.width):
                    mixed[at] = multiply_add(result.vector(at, lanes), weight, mixed.vector(at, lanes))
        for at, lanes in strips(self.width):
            mixed[at] = mixed.vector(at, lanes) / total


def _rank_of(scores: Floats, count: int, expert: Value) -> Value:
    """The number of experts that rank before this one. With NaN scores ranks may repeat, but none is negative."""
    own_score = scores[expert]
    before = Variable(zeros("i32"))
    for at, lanes in strips(count):
        others = scores.vector(at, lanes)
        is_earlier = lane_numbers(lanes) < (expert - at).to("i32")  # of equal scores, the lower index ranks first
        before += select(is_earlier, others >= own_score, others > own_score).to("i32", signed=False).padded()
    return before.sum().to("i64")
