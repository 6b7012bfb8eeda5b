"""The row table of `graph/rows.py`, as kernels see it."""

from wavo.backends.native.kernels.parts.records import Records
from wavo.backends.native.language import Index, Value, maximum, minimum
from wavo.graph.ops import Heads
from wavo.graph.rows import ADVANCED, ROW


class Table(Records):
    layout = ROW

    def advance(self, row: Index) -> None:
        for column in ADVANCED:
            self.set(row, column, self.get(row, column) + 1)

    def visible(self, row: Index, heads: Heads) -> tuple[Value, Value]:
        """The slots [low, high) whose keys the row sees."""
        if heads.cross:
            return self.get(row, "audio_start"), self.get(row, "audio_end")
        start, slot, end = (self.get(row, column) for column in ("start", "slot", "end"))
        return maximum(start, slot - heads.behind), minimum(end, slot + heads.ahead + 1)
