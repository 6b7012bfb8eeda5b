"""Limits how far below its greatest value one sequence may go."""

from dataclasses import dataclass

from wavo.backends.native.kernels.parts.functions import UNSEEN
from wavo.backends.native.kernels.parts.logits import highest_of
from wavo.backends.native.kernels.parts.rows import Table
from wavo.backends.native.language import Floats, Kernel, Task, Variable, loop, maximum, multiply_add, strips


@dataclass(frozen=True)
class DynamicRange(Kernel):
    width: int
    depth: float
    scale: float
    shift: float

    def write(self, task: Task, table: Table, source: Floats, out: Floats) -> None:
        start, end = table.get(task.number, "start"), table.get(task.number, "end")
        highest = Variable(UNSEEN)
        for row in loop(start, end):
            highest.set(maximum(highest, highest_of(source + row * self.width, self.width)))
        for row in loop(start, end):
            for at, lanes in strips(self.width):
                raised = maximum(source.vector(row * self.width + at, lanes), highest - self.depth)
                out[row * self.width + at] = multiply_add(raised, self.scale, self.shift)
