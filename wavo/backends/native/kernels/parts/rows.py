"""The row table of `graph/rows.py`, as kernels see it."""

from wavo.backends.native.kernels.parts.records import Records
from wavo.backends.native.language import Index, Value, Variable, maximum, minimum, repeat_while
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

    def last_alike(self, row: Value, heads: Heads, step: int, count: Value) -> Value:
        """The furthest row in that direction, of the first `count`, up to which all see the same keys."""
        found = Variable(row)
        low, high = self.visible(row, heads)

        def goes_on() -> Value:
            other = minimum(maximum(found + step, 0), count - 1)
            other_low, other_high = self.visible(other, heads)
            return other.differs(found) & other_low.equals(low) & other_high.equals(high)

        with repeat_while(goes_on):
            found += step
        return found
