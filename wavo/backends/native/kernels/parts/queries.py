"""Many rows' queries for one head, one to a lane, and their scores against a chunk of keys.

Keys are then read one number at a time, so any head size fills the vectors, and a softmax needs no sum across lanes.
A line is one number for each query.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from wavo.backends.native.kernels.parts.caches import Slot
from wavo.backends.native.kernels.parts.functions import UNSEEN, capped, exp
from wavo.backends.native.kernels.parts.rows import Table
from wavo.backends.native.kernels.parts.tiles import add_outer_product, new_tile
from wavo.backends.native.kernels.parts.transpose import rows_to_lines
from wavo.backends.native.language import (
    Floats,
    Index,
    Type,
    Value,
    Variable,
    constant,
    loop,
    maximum,
    minimum,
    repeat_while,
    select,
    target,
)
from wavo.backends.native.targets import Target
from wavo.graph.ops import Heads

CHUNK = 96  # keys scored at a time; a multiple of every target's tile


class Lines(Floats):
    def line(self, index: Index) -> Value:
        return self.vector(index * target().panel, target().panel)

    def halves(self, index: Index) -> list[Value]:
        return [self.vector(index * target().panel + at) for at in (0, target().lanes)]

    def set_line(self, index: Index, *vectors: Value) -> None:
        """From the whole line, or from its halves."""
        for half, vector in enumerate(vectors):
            self[index * target().panel + half * target().lanes] = vector

    def after(self, count: Index) -> "Lines":
        return self + count * target().panel


def sequences(table: Table, heads: Heads, first: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
    """Loops over the first row and the count of each sequence's rows. Apart, none can get a NaN from another."""
    column, start = "audio_start" if heads.cross else "start", Variable(first)
    with repeat_while(lambda: start < stop):
        sequence, end = table.get(start, column), Variable(start + 1)
        with repeat_while(lambda: (end < stop) & table.get(minimum(end, stop - 1), column).equals(sequence)):
            end += 1
        yield start, end - start
        start.set(end)


@dataclass(frozen=True)
class Queries:
    heads: Heads
    scratch: Lines  # the queries; the slots [low, high) that each sees; room for a chunk of keys or values

    @staticmethod
    def scratch_lines(heads: Heads, target: Target) -> int:
        return heads.size + 2 + -(-CHUNK * heads.size // target.panel)

    @property
    def room(self) -> Floats:
        return self.scratch.after(self.heads.size + 2)

    def load(self, table: Table, first: Value, count: Value, queries: Floats) -> tuple[Value, Value]:
        """Returns the slots that any of the rows sees. Spare lanes repeat the last row."""
        heads, bounds = self.heads, self.scratch.after(self.heads.size)
        rows_to_lines(lambda row: queries + row * (heads.count * heads.size), count, heads.size, self.scratch.after)
        for dimension in loop(0, heads.size):
            self.scratch.set_line(dimension, self.scratch.line(dimension) * heads.scale)
        least, most = (Variable(bound) for bound in table.visible(first, heads))
        for lane in loop(0, target().panel):
            low, high = table.visible(first + minimum(lane, count - 1), heads)
            bounds[lane], bounds.after(1)[lane] = low.to("i32"), high.to("i32")
            least.set(minimum(least, low))
            most.set(maximum(most, high))
        return least, most

    def score(self, keys: Slot, first_key: Value, length: Value, scores: Lines, highest: Variable) -> None:
        """Writes a line for each key, up to a whole tile of them, and raises `highest` to each query's best."""
        size, height, floats = self.heads.size, target().tile_rows, (keys + first_key).as_floats(length, self.room)
        for key in loop(0, length, height):
            tile = new_tile(height)
            for dimension in loop(0, size):
                column = floats + (key * size + dimension)
                add_outer_product(tile, lambda row: column[row * size], self.scratch.halves(dimension))  # noqa: B023
            for row, sums in enumerate(tile):
                scores.set_line(key + row, *sums)
        low, high = (self.scratch.after(size + line).load(0, Type("i32", target().panel)) for line in (0, 1))
        for key in loop(0, length):
            slot = (first_key + key).to("i32")
            line = select((low <= slot) & (high > slot), capped(scores.line(key), self.heads.soft_cap), UNSEEN)
            scores.set_line(key, line)
            highest.set(maximum(highest, line))


def filled_line(number: float) -> Variable:
    return Variable(constant(number, Type("float", target().panel)))


def exponentiate(scores: Lines, length: Value, highest: Value, total: Variable) -> None:
    """Turns scores into the softmax's numerators, and adds those to the total."""
    for key in loop(0, length):
        weights = exp(scores.line(key) - highest)
        scores.set_line(key, weights)
        total += weights


def tile_height(size: int) -> int:
    """The most dimensions of a head whose sums fit the registers, and that divide it."""
    return max(rows for rows in range(1, (target().registers - 4) // 2 + 1) if size % rows == 0)
