"""Looks up one token's or position's row, in packed weights that the output layer may share."""

from dataclasses import dataclass

from wavo.backends.native.kernels.parts.blocks import GROUP, Block, Layout
from wavo.backends.native.kernels.parts.records import Table
from wavo.backends.native.kernels.parts.tensor_types import DECODERS
from wavo.backends.native.language.arrays import Bytes, Floats
from wavo.backends.native.language.control import Kernel, Task, loop, when
from wavo.backends.native.language.values import maximum
from wavo.backends.native.language.writer import target


@dataclass(frozen=True)
class Embed(Kernel):
    layout: Layout
    width: int
    scale: float  # multiplies the embedding
    column: str  # the column of the row table that names the weight's row: "token" or "position"

    def write(self, task: Task, table: Table, panels: Bytes, out: Floats) -> None:
        layout = self.layout
        panel_rows = target().panel
        token = maximum(table.get(task.number, self.column), 0)  # negative in the rows of a finished search
        row = out + task.number * self.width
        start = panels + token // panel_rows * panel_rows * layout.row_bytes  # the panel with the token's row
        for group in loop(0, layout.width // GROUP):
            block = Block(layout, start, token % panel_rows, lanes=1).at(group // layout.block_groups)
            first = group * GROUP
            for span in DECODERS[layout.type.name](block, group % layout.block_groups):
                step = 2 if layout.in_pairs else 1  # values that one load gives
                for load in span.loaders:
                    for at in loop(0, span.length, step):
                        values = load(at).to("float")
                        if span.scale is not None:
                            values *= span.scale.shuffled([0] * step)  # repeats the one lane for each value
                        if span.minimum is not None:
                            values -= span.minimum.shuffled([0] * step)
                        with when(first + at < self.width):  # the last group may be padded
                            row[first + at] = values * self.scale
                    first += span.length
