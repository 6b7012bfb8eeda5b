"""The kernel of `ops.Append`."""

from dataclasses import dataclass

from wavo.backends.native.kernels.parts.records import Table
from wavo.backends.native.kernels.prepare import clear, copy
from wavo.backends.native.language.arrays import Floats
from wavo.backends.native.language.control import Kernel, Task, loop, strips
from wavo.backends.native.language.values import Value, minimum

TASK_ROWS = 32


@dataclass(frozen=True)
class Append(Kernel):
    source_width: int
    kept: int
    new_width: int
    width: int

    def write(
        self, task: Task, count: Value, table: Table, source: Floats, new: Floats, gates: Floats, out: Floats
    ) -> None:
        first = task.number * TASK_ROWS
        for row in loop(first, minimum(first + TASK_ROWS, count)):
            copy(source + row * self.source_width, out + row * self.width, self.kept)
            appended = out + (row * self.width + self.kept)
            own_gates = gates + table.get(row, "sequence") * self.new_width
            for at, lanes in strips(self.new_width):
                appended[at] = new.vector(row * self.new_width + at, lanes) * own_gates.vector(at, lanes)
            clear(appended + self.new_width, self.width - self.kept - self.new_width)
