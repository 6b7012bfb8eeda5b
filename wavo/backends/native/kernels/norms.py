"""Norms and statistics over a whole sequence, and the dynamic range of Whisper's log-mel. A task has one."""

from dataclasses import dataclass

from wavo.backends.native.kernels.parts.functions import MASKED, mean_and_variance
from wavo.backends.native.kernels.parts.logits import highest_of
from wavo.backends.native.kernels.parts.records import Table
from wavo.backends.native.language.arrays import Floats
from wavo.backends.native.language.control import Kernel, Task, loop, strips
from wavo.backends.native.language.values import Type, Value, Variable, constant, maximum, multiply_add, sqrt


@dataclass(frozen=True)
class _Columns:
    """A vector of neighbouring columns, over one sequence's rows."""

    first: Floats  # their address in the source's row 0
    lanes: int
    width: int  # of the source
    start: Value
    end: Value

    def at(self, row: Value) -> Value:
        return self.first.vector(row * self.width, self.lanes)

    def mean(self) -> Value:
        """The sum is in doubles, so that a column that never changes has exactly its own value as its mean."""
        total = Variable(constant(0, Type("double", self.lanes)))
        for row in loop(self.start, self.end):
            total += self.at(row).to("double")
        return (total / (self.end - self.start).to("double")).to("float")

    def deviation(self, mean: Value) -> Value:
        squares = Variable(constant(0, Type("float", self.lanes)))
        for row in loop(self.start, self.end):
            centred = self.at(row) - mean
            squares.set(multiply_add(centred, centred, squares))
        return sqrt(squares / (self.end - self.start - 1).to("float"))


@dataclass(frozen=True)
class InstanceNorm(Kernel):
    width: int
    epsilon: float | None

    def write(self, task: Task, table: Table, source: Floats, out: Floats) -> None:
        start, end = table.get(task.number, "start"), table.get(task.number, "end")
        for at, lanes in strips(self.width):
            columns = _Columns(source + at, lanes, self.width, start, end)
            mean = columns.mean()
            factor = 1.0 if self.epsilon is None else 1 / (columns.deviation(mean) + self.epsilon)
            for row in loop(start, end):
                out[row * self.width + at] = (columns.at(row) - mean) * factor


@dataclass(frozen=True)
class Pool(Kernel):
    width: int
    has_deviation: bool

    def write(self, task: Task, table: Table, source: Floats, out: Floats) -> None:
        start, end = table.get(task.number, "start"), table.get(task.number, "end")
        row = out + task.number * (self.width * (1 + self.has_deviation))
        for at, lanes in strips(self.width):
            columns = _Columns(source + at, lanes, self.width, start, end)
            row[at] = mean = columns.mean()
            if self.has_deviation:
                row[self.width + at] = columns.deviation(mean)


@dataclass(frozen=True)
class GroupNorm(Kernel):
    width: int
    epsilon: float

    def write(self, task: Task, table: Table, source: Floats, weight: Floats, bias: Floats, out: Floats) -> None:
        start, end = table.get(task.number, "start"), table.get(task.number, "end")
        # The variance is E[x²] - E[x]², which loses digits, so the sums are doubles.
        means, squares = (Variable(constant(0, Type("double"))) for _ in range(2))
        for row in loop(start, end):
            row_mean, row_variance = mean_and_variance(source + row * self.width, self.width, centred=True)
            means += row_mean.to("double")
            squares += row_variance.to("double") + row_mean.to("double") * row_mean.to("double")
        count = (end - start).to("double")
        mean = means / count
        factor = (1 / sqrt(squares / count - mean * mean + self.epsilon)).to("float")
        for row in loop(start, end):
            for at, lanes in strips(self.width):
                normed = (source.vector(row * self.width + at, lanes) - mean.to("float")) * factor
                out[row * self.width + at] = multiply_add(normed, weight.vector(at, lanes), bias.vector(at, lanes))


@dataclass(frozen=True)
class DynamicRange(Kernel):
    width: int
    depth: float  # values further than this below the sequence's maximum are raised to that floor
    scale: float  # then each is multiplied by this, and `shift` is added
    shift: float

    def write(self, task: Task, table: Table, source: Floats, out: Floats) -> None:
        start, end = table.get(task.number, "start"), table.get(task.number, "end")
        highest = Variable(MASKED)  # lower than any value
        for row in loop(start, end):
            highest.set(maximum(highest, highest_of(source + row * self.width, self.width)))
        for row in loop(start, end):
            for at, lanes in strips(self.width):
                raised = maximum(source.vector(row * self.width + at, lanes), highest - self.depth)
                out[row * self.width + at] = multiply_add(raised, self.scale, self.shift)
