"""A transducer's own kernels: a step of its LSTM, and its greedy choice. A task has one row."""

from dataclasses import dataclass

from wavo.backends.native.kernels.parts.functions import lstm_cell
from wavo.backends.native.kernels.parts.logits import first_with, highest_of, softmax_of
from wavo.backends.native.kernels.parts.records import Edges, Records, Table
from wavo.backends.native.kernels.prepare import copy
from wavo.backends.native.language.arrays import Floats
from wavo.backends.native.language.control import Kernel, Task, strips, when
from wavo.backends.native.language.values import Value, Variable, maximum, select
from wavo.backends.native.targets import Target
from wavo.graph.ops import EMISSION, MAX_STEPS, NOT_FINITE


@dataclass(frozen=True)
class LstmStep(Kernel):
    size: int  # of the hidden state

    def write(self, task: Task, table: Table, source: Floats, recurrent: Floats, cells: Floats, out: Floats) -> None:
        size = self.size
        row = task.number
        slot = table.get(row, "slot")
        has_begun = table.get(row, "position") > 0
        inputs = source + row * (4 * size)
        gates_before = recurrent + (slot ^ 1) * (4 * size)
        cell_before = cells + (slot ^ 1) * size
        for at, lanes in strips(size):
            places = [gate * size + at for gate in range(4)]
            shares = [select(has_begun, gates_before.vector(place, lanes), 0.0) for place in places]
            gates = [inputs.vector(place, lanes) + share for place, share in zip(places, shares, strict=True)]
            hidden, cell = lstm_cell(gates, select(has_begun, cell_before.vector(at, lanes), 0.0))
            out[row * size + at] = hidden
            cells[slot * size + at] = cell


class _Emissions(Records):
    layout = EMISSION


@dataclass(frozen=True)
class Transduce(Kernel):
    blank: int  # the last token
    duration_count: int
    max_symbols: int
    is_biased: bool  # whether there is a logit bias, which `edges` holds

    def scratch_bytes(self, target: Target) -> int:
        return 4 * (self.blank + 1) * self.is_biased

    def write(
        self, task: Task, table: Table, source: Floats, durations: Floats, edges: Edges, out: _Emissions
    ) -> Value:
        """Takes one row's step, and returns whether the row has ended."""
        row = task.number
        step = table.get(row, "step")
        table.set(row, "step", step + 1)
        with when(table.get(row, "source") < table.get(row, "source_end")):
            logits = source + row * (self.blank + 1)
            softmax = softmax_of(logits, self.blank + 1)
            token = Variable(first_with(softmax.highest, logits, self.blank + 1))
            if self.is_biased:
                self._follow_bias(table, row, token, logits, edges, task.scratch.view(Floats))
            with when(token < self.blank):
                table.set(row, "token", token)
                table.set(row, "position", table.get(row, "position") + 1)
                table.set(row, "slot", table.get(row, "slot") ^ 1)
            duration = self._move_on(table, row, token, durations + row * self.duration_count)
            emission = row * MAX_STEPS + step
            out.set(emission, "token", select(softmax.is_finite, token, NOT_FINITE).to("float"))
            out.set(emission, "logprob", softmax.logprob(logits[token]))
            out.set(emission, "duration", duration.to("float"))
        return table.get(row, "source") >= table.get(row, "source_end")

    def _follow_bias(
        self, table: Table, row: Value, token: Variable, logits: Floats, edges: Edges, scores: Floats
    ) -> None:
        """Unless the blank stands, sets `token` to the best under the logit bias, and moves to its next state."""
        state, fallback = table.get(row, "state"), table.get(row, "fallback_state")
        copy(logits, scores, self.blank + 1)
        edges.add_bias(state, fallback, logits, scores)
        with when((token < self.blank) | (scores[self.blank] < logits[self.blank])):
            token.set(first_with(highest_of(scores, self.blank), scores, self.blank))
            _, next_state = edges.follow(state, fallback, token)
            table.set(row, "state", next_state)

    def _move_on(self, table: Table, row: Value, token: Value, logits: Floats) -> Value:
        """Moves the row's frame on by the best duration, and returns that."""
        symbols = table.get(row, "symbols") + 1
        must_move = token.equals(self.blank) | (symbols >= self.max_symbols)
        best = first_with(highest_of(logits, self.duration_count), logits, self.duration_count)
        duration = maximum(best, must_move.to("i64", signed=False))
        table.set(row, "source", table.get(row, "source") + duration)
        table.set(row, "symbols", select(duration > 0, 0, symbols))
        return duration
