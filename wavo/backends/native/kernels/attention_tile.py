"""Attention of many rows, one query to a lane: with an online softmax, or as a map of the attention weights.

Keys are read one number at a time, so any head size fills the vectors, and a softmax needs no sum across lanes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from wavo.backends.native.kernels.parts.caches import Slot, keys_and_values
from wavo.backends.native.kernels.parts.functions import MASKED, capped, exp, lane_numbers, sink_weight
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

CHUNK = 96  # keys scored at a time; a multiple of every target's `tile_rows`


class Lines(Floats):
    """An array of lines. A line has one number for each of a tile's queries, and is two vectors long."""

    def line(self, index: Index) -> Value:
        return self.vector(index * target().panel, target().panel)

    def halves(self, index: Index) -> list[Value]:
        return [self.vector(index * target().panel + at) for at in (0, target().lanes)]

    def set_line(self, index: Index, *vectors: Value) -> None:
        """Stores a line, given whole or as its two halves."""
        for half, vector in enumerate(vectors):
            self[index * target().panel + half * target().lanes] = vector

    def after(self, count: Index) -> "Lines":  # the array from line `count` on
        return self + count * target().panel


def _sequences(table: Table, heads: Heads, first: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
    """Yields (first row, count) for each sequence. They are computed apart, so that one's NaN cannot reach another."""
    column = "audio_start" if heads.cross else "start"
    start = Variable(first)
    with repeat_while(lambda: start < stop):
        sequence = table.get(start, column)
        end = Variable(start + 1)
        # `&` evaluates both its sides, so `minimum` keeps the read within the rows.
        with repeat_while(lambda: (end < stop) & table.get(minimum(end, stop - 1), column).equals(sequence)):
            end += 1
        yield start, end - start
        start.set(end)


def _most_keys(target: Target) -> int:
    """The most that are multiplied at once: the distances between a tile of queries and a chunk, in whole tiles."""
    return CHUNK + target.panel + target.tile_rows


@dataclass(frozen=True)
class _Queries:
    heads: Heads
    scratch: Lines  # one head's queries, then the slots [low, high) that each sees, then a chunk of keys or values

    @staticmethod
    def scratch_lines(heads: Heads, target: Target) -> int:  # the length of `scratch`
        return heads.size + 2 + -(-_most_keys(target) * heads.size // target.panel)

    @property
    def chunk_buffer(self) -> Floats:
        return self.scratch.after(self.heads.size + 2)

    def load(self, table: Table, first: Value, count: Value, queries: Floats) -> tuple[Value, Value]:
        """Loads `count` queries; spare lanes repeat the last. Returns the range of slots that any of them sees."""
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

    def multiply(self, keys: Slot, length: Value, products: Lines) -> None:
        """Writes a line of products with the queries for each of `length` keys, padded to whole tiles."""
        size = self.heads.size
        height = target().tile_rows
        floats = keys.as_floats(length, self.chunk_buffer)
        for key in loop(0, length, height):
            tile = new_tile(height)
            for dimension in loop(0, size):
                column = floats + (key * size + dimension)
                add_outer_product(tile, lambda row: column[row * size], self.scratch.halves(dimension))  # noqa: B023
            for row, sums in enumerate(tile):
                products.set_line(key + row, *sums)

    def score(self, first_key: Value, length: Value, scores: Lines, highest: Variable) -> None:
        """Caps and masks the products with some keys, in place, and raises `highest` to each query's best."""
        size = self.heads.size
        low, high = (self.scratch.after(size + line).load(0, Type("i32", target().panel)) for line in (0, 1))
        for key in loop(0, length):
            slot = (first_key + key).to("i32")
            line = select((low <= slot) & (high > slot), capped(scores.line(key), self.heads.soft_cap), MASKED)
            scores.set_line(key, line)
            highest.set(maximum(highest, line))


@dataclass(frozen=True)
class _Distances:
    """Scores a tile of queries by their distances to the keys; see `ops.RelativePositions`."""

    queries: _Queries  # with the bias added
    products: Lines  # scratch

    @staticmethod
    def scratch_lines(heads: Heads, target: Target) -> int:  # with room for `add_scores` to read past the products
        return _Queries.scratch_lines(heads, target) + _most_keys(target) + target.panel

    def load(self, plain: _Queries, bias: Floats) -> None:
        for dimension in loop(0, plain.heads.size):
            line = multiply_add(bias[dimension], plain.heads.scale, plain.scratch.line(dimension))
            self.queries.scratch.set_line(dimension, line)

    def add_scores(self, embeddings: Slot, count: Value, length: Value, scores: Lines) -> None:
        """Adds `count` queries' scores for `length` keys. `embeddings` begins with the last query's to the first key.

        Every query is multiplied by every distance. Query q's product for key k then lies in line k + (count - 1 - q),
        so each lane is shifted by its own number of lines, one bit of that number at a time.
        """
        panel = target().panel
        products = self.products
        self.queries.multiply(embeddings, length + count - 1, products)
        shifts = maximum((count - 1).to("i32") - lane_numbers(panel), 0)  # spare lanes repeat the last query
        for bit in (1 << power for power in range(panel.bit_length() - 1)):
            is_shifted = (shifts & bit).differs(0)
            for line in loop(0, length + count - 1):
                products.set_line(line, select(is_shifted, products.line(line + bit), products.line(line)))
        for key in loop(0, length):
            scores.set_line(key, scores.line(key) + products.line(key))


def filled_line(number: float) -> Variable:
    return Variable(constant(number, Type("float", target().panel)))


def exponentiate(scores: Lines, length: Value, highest: Value, total: Variable) -> None:
    """Turns scores into the softmax's numerators, and adds those to the total."""
    for key in loop(0, length):
        weights = exp(scores.line(key) - highest)
        scores.set_line(key, weights)
        total += weights


def tile_height(size: int) -> int:
    """The largest divisor of the head size for which a tile's sums, two vectors a row, leave 4 registers free."""
    return max(rows for rows in range(1, (target().registers - 4) // 2 + 1) if size % rows == 0)


@dataclass(frozen=True)
class AttentionTile(Kernel):
    heads: Heads
    is_compact: bool  # whether the cache holds 16-bit integers
    has_sinks: bool = False  # whether each head's softmax has one more score, which has no value
    reach: int | None = None  # of the relative positions, if there are any

    def scratch_bytes(self, target: Target) -> int:
        lines = self.heads.size + CHUNK + 1 + _Queries.scratch_lines(self.heads, target)
        return 4 * target.panel * (lines + (0 if self.reach is None else _Distances.scratch_lines(self.heads, target)))

    def write(
        self,
        task: Task,
        count: Value,
        table: Table,
        source: Floats,
        cache: Bytes,
        slots: Value,  # allocated to each head of the cache
        sinks: Floats,
        embeddings: Bytes,  # of the relative positions
        embedding_slots: Value,
        position_bias: Floats,
        out: Floats,
    ) -> None:
        """Computes one head's attention for one tile of rows, with an online softmax."""
        heads = self.heads
        panel = target().panel
        sums = task.scratch.view(Lines)
        scores = sums.after(heads.size)
        rescale = scores.after(CHUNK)  # one line: the factor for the earlier sums when a chunk raises `highest`
        queries = _Queries(heads, rescale.after(1))
        query_lines = _Queries.scratch_lines(heads, target())
        distances = _Distances(_Queries(heads, rescale.after(1 + query_lines)), rescale.after(1 + 2 * query_lines))
        tiles = (count + panel - 1) // panel
        head = task.number // tiles
        top = task.number % tiles * panel  # the tile's first row
        keys, values = keys_and_values(cache, slots, heads, self.is_compact, head)

        for first, rows in _sequences(table, heads, top, minimum(top + panel, count)):
            place = (first * heads.count + head) * heads.size
            low, high = queries.load(table, first, rows, source + place)
            if self.reach is not None:
                distances.load(queries, position_bias + head * heads.size)
            highest, total = filled_line(MASKED), filled_line(0)
            for dimension in loop(0, heads.size):
                sums.set_line(dimension, total)  # zeros
            for key in loop(low, high, CHUNK):
                length = minimum(high - key, CHUNK)
                before = Variable(highest)  # a copy, since `score` raises `highest`
                queries.multiply(keys + key, length, scores)
                if self.reach is not None:
                    slot = head * embedding_slots + self.reach + key - table.get(first + rows - 1, "slot")
                    distances.add_scores(Slot(embeddings, heads.size, is_compact=True) + slot, rows, length, scores)
                queries.score(key, length, scores, highest)
                rescale.set_line(0, exp(before - highest))
                total.set(total * rescale.line(0))
                exponentiate(scores, length, highest, total)
                self._add_values(sums, rescale, scores, (values + key).as_floats(length, queries.chunk_buffer), length)
            inverse_total = 1 / (total + sink_weight(sinks[head], highest) if self.has_sinks else total)
            for dimension in loop(0, heads.size):
                sums.set_line(dimension, sums.line(dimension) * inverse_total)
            lines_to_rows(sums, rows, heads.size, out + place, heads.count * heads.size)

    def _add_values(self, sums: Lines, rescale: Lines, weights: Lines, values: Floats, length: Value) -> None:
        """sums = sums × rescale + values × weights"""
        size = self.heads.size
        height = tile_height(size)
        for dimension in loop(0, size, height):
            tile = new_tile(height)
            for key in loop(0, length):
                add_outer_product(tile, (values + (key * size + dimension)).__getitem__, weights.halves(key))
            for row, new in enumerate(tile):
                sums.set_line(dimension + row, *map(multiply_add, sums.halves(dimension + row), rescale.halves(0), new))


@dataclass(frozen=True)
class AttentionMap(Kernel):
    heads: Heads
    is_compact: bool
    width: int  # of an output row: the most keys that a row may see

    def scratch_bytes(self, target: Target) -> int:
        return 4 * target.panel * (2 * self.width + CHUNK + _Queries.scratch_lines(self.heads, target))

    def write(
        self,
        task: Task,
        count: Value,
        table: Table,
        source: Floats,
        cache: Bytes,
        slots: Value,  # allocated to each head of the cache
        first_head: Value,
        stop_head: Value,
        out: Floats,
    ) -> None:
        """Sums the cross-attention weights of one tile of rows over the heads [first_head, stop_head)."""
        heads = self.heads
        top = task.number * target().panel
        sums = task.scratch.view(Lines)
        scores = sums.after(self.width)
        queries = _Queries(heads, scores.after(self.width + CHUNK))  # spare lines, as `multiply` pads its output
        for first, rows in _sequences(table, heads, top, minimum(top + target().panel, count)):
            for key in loop(0, self.width):
                sums.set_line(key, filled_line(0))
            for head in loop(first_head, stop_head):
                keys, _ = keys_and_values(cache, slots, heads, self.is_compact, head)
                low, high = queries.load(table, first, rows, source + (first * heads.count + head) * heads.size)
                highest, total = filled_line(MASKED), filled_line(0)
                for key in loop(low, high, CHUNK):
                    queries.multiply(keys + key, minimum(high - key, CHUNK), scores.after(key - low))
                queries.score(low, high - low, scores, highest)
                exponentiate(scores, high - low, highest, total)
                inverse_total = 1 / total
                for key in loop(0, high - low):
                    sums.set_line(key, multiply_add(scores.line(key), inverse_total, sums.line(key)))
            lines_to_rows(sums, rows, self.width, out + first * self.width, self.width)
