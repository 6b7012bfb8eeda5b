"""Attention of many rows, a query to a lane: with an online softmax, or as a map of its weights."""

from collections.abc import Iterator
from dataclasses import dataclass

from wavo.backends.native.kernels.parts.caches import Slot, keys_and_values
from wavo.backends.native.kernels.parts.functions import UNSEEN, capped, exp, sunk
from wavo.backends.native.kernels.parts.records import Table
from wavo.backends.native.kernels.parts.tiles import add_outer_product, lines_to_rows, new_tile, rows_to_lines
from wavo.backends.native.language.arrays import Bytes, Floats
from wavo.backends.native.language.control import Kernel, Task, loop, repeat_while
from wavo.backends.native.language.values import (
    Index,
    Type,
    Value,
    Variable,
    constant,
    maximum,
    minimum,
    multiply_add,
    select,
)
from wavo.backends.native.language.writer import target
from wavo.backends.native.targets import Target
from wavo.graph.ops import Heads

# Many rows' queries for one head, one to a lane, and their scores against a chunk of keys.
# Keys are then read one number at a time, so any head size fills the vectors, and a softmax needs no sum across lanes.
# A line is one number for each query.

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
    column = "audio_start" if heads.cross else "start"
    start = Variable(first)
    with repeat_while(lambda: start < stop):
        sequence = table.get(start, column)
        end = Variable(start + 1)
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
        heads = self.heads
        bounds = self.scratch.after(self.heads.size)
        rows_to_lines(lambda row: queries + row * (heads.count * heads.size), count, heads.size, self.scratch.after)
        for dimension in loop(0, heads.size):
            self.scratch.set_line(dimension, self.scratch.line(dimension) * heads.scale)
        least, most = (Variable(bound) for bound in table.visible(first, heads))
        for lane in loop(0, target().panel):
            low, high = table.visible(first + minimum(lane, count - 1), heads)
            bounds[lane] = low.to("i32")
            bounds.after(1)[lane] = high.to("i32")
            least.set(minimum(least, low))
            most.set(maximum(most, high))
        return least, most

    def score(self, keys: Slot, first_key: Value, length: Value, scores: Lines, highest: Variable) -> None:
        """Writes a line for each key, up to a whole tile of them, and raises `highest` to each query's best."""
        size = self.heads.size
        height = target().tile_rows
        floats = (keys + first_key).as_floats(length, self.room)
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


# Attention of one head of many rows, with an online softmax.


@dataclass(frozen=True)
class AttentionTile(Kernel):
    heads: Heads
    is_compact: bool
    has_sinks: bool = False

    def scratch_bytes(self, target: Target) -> int:
        return 4 * target.panel * (self.heads.size + CHUNK + 1 + Queries.scratch_lines(self.heads, target))

    def write(
        self,
        task: Task,
        count: Value,
        table: Table,
        source: Floats,
        cache: Bytes,
        slots: Value,
        sinks: Floats,
        out: Floats,
    ) -> None:
        heads = self.heads
        panel = target().panel
        sums = task.scratch.view(Lines)
        scores = sums.after(heads.size)
        fade = scores.after(CHUNK)
        queries = Queries(heads, fade.after(1))
        tiles = (count + panel - 1) // panel
        head = task.number // tiles
        top = task.number % tiles * panel
        keys, values = keys_and_values(cache, slots, heads, self.is_compact, head)

        for first, rows in sequences(table, heads, top, minimum(top + panel, count)):
            place = (first * heads.count + head) * heads.size
            low, high = queries.load(table, first, rows, source + place)
            highest, total = filled_line(UNSEEN), filled_line(0)
            for dimension in loop(0, heads.size):
                sums.set_line(dimension, total)
            for key in loop(low, high, CHUNK):
                length = minimum(high - key, CHUNK)
                before = Variable(highest)
                queries.score(keys, key, length, scores, highest)
                fade.set_line(0, exp(before - highest))
                total.set(total * fade.line(0))
                exponentiate(scores, length, highest, total)
                self._add_values(sums, fade, scores, (values + key).as_floats(length, queries.room), length)
            share = 1 / (total + sunk(sinks[head], highest) if self.has_sinks else total)
            for dimension in loop(0, heads.size):
                sums.set_line(dimension, sums.line(dimension) * share)
            lines_to_rows(sums, rows, heads.size, out + place, heads.count * heads.size)

    def _add_values(self, sums: Lines, fade: Lines, weights: Lines, values: Floats, length: Value) -> None:
        """sums = sums × fade + values × weights"""
        size = self.heads.size
        height = tile_height(size)
        for dimension in loop(0, size, height):
            tile = new_tile(height)
            for key in loop(0, length):
                add_outer_product(tile, (values + (key * size + dimension)).__getitem__, weights.halves(key))
            for row, added in enumerate(tile):
                sums.set_line(dimension + row, *map(multiply_add, sums.halves(dimension + row), fade.halves(0), added))


# The cross-attention weights of many rows, summed over some heads.


@dataclass(frozen=True)
class AttentionMap(Kernel):
    heads: Heads
    is_compact: bool
    width: int

    def scratch_bytes(self, target: Target) -> int:
        return 4 * target.panel * (2 * self.width + CHUNK + Queries.scratch_lines(self.heads, target))

    def write(
        self,
        task: Task,
        count: Value,
        table: Table,
        source: Floats,
        cache: Bytes,
        slots: Value,
        first_head: Value,
        stop_head: Value,
        out: Floats,
    ) -> None:
        heads = self.heads
        top = task.number * target().panel
        sums = task.scratch.view(Lines)
        scores = sums.after(self.width)
        queries = Queries(heads, scores.after(self.width + CHUNK))
        for first, rows in sequences(table, heads, top, minimum(top + target().panel, count)):
            for key in loop(0, self.width):
                sums.set_line(key, filled_line(0))
            for head in loop(first_head, stop_head):
                keys, _ = keys_and_values(cache, slots, heads, self.is_compact, head)
                low, high = queries.load(table, first, rows, source + (first * heads.count + head) * heads.size)
                highest, total = filled_line(UNSEEN), filled_line(0)
                for key in loop(low, high, CHUNK):
                    queries.score(keys, key, minimum(high - key, CHUNK), scores.after(key - low), highest)
                exponentiate(scores, high - low, highest, total)
                share = 1 / total
                for key in loop(0, high - low):
                    sums.set_line(key, multiply_add(scores.line(key), share, sums.line(key)))
            lines_to_rows(sums, rows, self.width, out + first * self.width, self.width)
