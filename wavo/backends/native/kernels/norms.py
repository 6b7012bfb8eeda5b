"""Norms over a whole sequence, and the dynamic range of Whisper's log-mel. A task has one sequence."""

from dataclasses import dataclass

from wavo.backends.native.kernels.parts.functions import MASKED, mean_and_variance
from wavo.backends.native.kernels.parts.logits import highest_of
from wavo.backends.native.kernels.parts.records import Table
from wavo.backends.native.language.arrays import Floats
from wavo.backends.native.language.control import Kernel, Task, loop, strips
from wavo.backends.native.language.values import Type, Variable, constant, maximum, multiply_add, sqrt


@dataclass(frozen=True)
class InstanceNorm(Kernel):
    width: int
    epsilon: float

    def write(self, task: Task, table: Table, source: Floats, out: Floats) -> None:
        start, end = table.get(task.number, "start"), table.get(task.number, "end")
        count = (end - start).to("float")
        for at, lanes in strips(self.width):
            # The sums are doubles, so that a column that never changes has exactly its own value as its mean.
            total = Variable(constant(0, Type("double", lanes)))
            for row in loop(start, end):
                total += source.vector(row * self.width + at, lanes).to("double")
            mean = (total / count.to("double")).to("float")
            squares = Variable(constant(0, Type("float", lanes)))
            for row in loop(start, end):
                centred = source.vector(row * self.width + at, lanes) - mean
                squares.set(multiply_add(centred, centred, squares))
            factor = 1 / (sqrt(squares / (count - 1)) + self.epsilon)
            for row in loop(start, end):
                out[row * self.width + at] = (source.vector(row * self.width + at, lanes) - mean) * factor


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
