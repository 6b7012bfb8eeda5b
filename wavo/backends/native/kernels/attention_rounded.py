"""Attention of one head of many rows that see the same keys, as an encoder's do, multiplied as 16-bit integers.

A task has several tiles of queries, so that each chunk of keys and values is rounded once for all of them. A code is a
rounded number, and a line has one number for each query of a tile.
"""

from dataclasses import dataclass

from wavo.backends.native.kernels.attention_tile import CHUNK, Lines, exponentiate, filled_line, tile_height
from wavo.backends.native.kernels.parts.caches import keys_and_values
from wavo.backends.native.kernels.parts.functions import (
    LARGEST_CODE,
    MASKED,
    exp,
    largest_of,
    magnitude_bits,
    nearest,
    paired,
)
from wavo.backends.native.kernels.parts.records import Table
from wavo.backends.native.kernels.parts.tiles import (
    add_outer_product,
    lines_to_rows,
    multiply_add_pairs,
    new_tile,
    rows_to_lines,
)
from wavo.backends.native.language.arrays import Bytes, Floats
from wavo.backends.native.language.control import Kernel, Task, loop, repeat_while, vectors_of
from wavo.backends.native.language.values import Type, Value, Variable, maximum, minimum, multiply_add, zeros
from wavo.backends.native.language.writer import target
from wavo.backends.native.targets import Target
from wavo.graph.ops import Heads

TILES = 4  # tiles in a task; each has `Target.panel` queries
# A dot product must fit 32 bits. These two limits share the bits so that both operands have about the same error.
_CACHE_CODE = 2**14 - 1  # the largest magnitude of a rounded key or value
# 2**14 × 2**17 is the whole range. The 2**9 is room for rounding, which may add a half to each code of a sum.
_CODE_SUM = 2**17 - 2**9  # the largest sum of the magnitudes of a rounded query, or of a chunk's softmax weights


@dataclass(frozen=True)
class AttentionRounded(Kernel):
    heads: Heads

    def scratch_bytes(self, target: Target) -> int:
        size = self.heads.size
        return 4 * (target.panel * (TILES * _Tile.lines(size) + CHUNK + 1) + CHUNK * size)

    def write(
        self, task: Task, count: Value, table: Table, source: Floats, cache: Bytes, slots: Value, out: Floats
    ) -> None:
        heads = self.heads
        panel = target().panel
        size = heads.size
        width = heads.count * heads.size
        scores = task.scratch.view(Lines)
        tiles = scores.after(CHUNK + 1)  # the extra line of scores pads an odd number of keys
        chunk = _Chunk(tiles.after(TILES * _Tile.lines(size)), size)

        def tile_at(row: Value) -> _Tile:
            return _Tile(tiles.after(row // panel * _Tile.lines(size)), size)

        blocks = (count + TILES * panel - 1) // (TILES * panel)
        head = task.number // blocks
        keys, values = (x.start.view(Floats) for x in keys_and_values(cache, slots, heads, is_compact=False, head=head))
        first = Variable(task.number % blocks * TILES * panel)
        stop = minimum(first + TILES * panel, count)
        with repeat_while(lambda: first < stop):
            rows = table.last_with_same_keys(first, heads, step=1, count=stop) + 1 - first  # those of one sequence
            place = first * width + head * size
            for row in loop(0, rows, panel):
                tile_at(row).load(source + (place + row * width), minimum(rows - row, panel), width, heads.scale)
            low, high = table.visible(first, heads)
            for key in loop(low, high, CHUNK):
                chunk.load(keys + key * size, values + key * size, minimum(high - key, CHUNK))
                for row in loop(0, rows, panel):
                    tile_at(row).attend(chunk, scores)
            for row in loop(0, rows, panel):
                tile_at(row).store(out + (place + row * width), minimum(rows - row, panel), width)
            first += rows


class _Chunk:
    """A rounded chunk: keys with two dimensions in each 32 bits, values with two slots, and one scale for each kind."""

    def __init__(self, scratch: Floats, size: int) -> None:
        self._size = size
        self._keys = scratch
        self._values = scratch + CHUNK * size // 2

    def load(self, keys: Floats, values: Floats, length: Value) -> None:
        """Rounds `length` keys and values. The last key is repeated to the end of its tile."""
        size = self._size
        height = target().tile_rows
        self.length = length
        self.key_scale = self._scale_of(keys)
        self.value_scale = self._scale_of(values)
        for key in loop(0, (length + height - 1) // height * height):
            row = keys + minimum(key, length - 1) * size
            for at, lanes in vectors_of(size):
                self._keys[key * (size // 2) + at // 2] = nearest(row.vector(at, lanes), 1 / self.key_scale).to("i16")
        for key in loop(0, length, 2):
            rows = values + key * size, values + minimum(key + 1, length - 1) * size
            for at, lanes in vectors_of(size):
                codes = [nearest(row.vector(at, lanes), 1 / self.value_scale) for row in rows]
                self._values[key // 2 * size + at] = paired(*codes)

    def key_pair(self, key: Value, pair: Value) -> Value:
        return self._keys.load(key * (self._size // 2) + pair, Type("i32"))

    def value_pair(self, pair: Value, dimension: Value) -> Value:
        return self._values.load(pair * self._size + dimension, Type("i32"))

    def _scale_of(self, rows: Floats) -> Value:
        magnitudes = Variable(zeros("i32"))
        for row in loop(0, self.length):
            vectors = [rows.vector(row * self._size + at, lanes) for at, lanes in vectors_of(self._size)]
            magnitudes.set(maximum(magnitudes, magnitude_bits(vectors)))
        return largest_of(magnitudes) * (1 / _CACHE_CODE)


class _Tile:
    """A tile of queries, one to a lane, and their online softmax over the chunks so far."""

    def __init__(self, scratch: Lines, size: int) -> None:
        self._size = size
        self._scale, self._highest, self._total, self._sums = (scratch.after(line) for line in range(4))
        self._queries = self._sums.after(size)  # two dimensions in each 32 bits

    @staticmethod
    def lines(size: int) -> int:
        return 3 + size + size // 2  # the scale, the highest score and the total; then the sums; then the queries

    def load(self, queries: Floats, count: Value, stride: int, scale: float) -> None:
        floats = self._sums  # borrowed, until the queries are rounded
        rows_to_lines(lambda row: queries + row * stride, count, self._size, floats.after)
        summed, largest = filled_line(0), filled_line(1e-30)  # so that a query of zeros has a `step` above 0
        for dimension in loop(0, self._size):
            summed += abs(floats.line(dimension))
            largest.set(maximum(largest, abs(floats.line(dimension))))
        step = _quantisation_step(summed, largest)
        for pair in loop(0, self._size // 2):
            self._queries.set_line(pair, paired(*(nearest(floats.line(2 * pair + odd), 1 / step) for odd in (0, 1))))
        self._scale.set_line(0, step * scale)
        self._highest.set_line(0, filled_line(MASKED))
        self._total.set_line(0, filled_line(0))
        for dimension in loop(0, self._size):
            self._sums.set_line(dimension, filled_line(0))

    def attend(self, chunk: _Chunk, scores: Lines) -> None:
        best = self._score(chunk, scores)
        highest = maximum(self._highest.line(0), best)
        rescale = exp(self._highest.line(0) - highest)
        total = filled_line(0)
        exponentiate(scores, chunk.length, highest, total)
        self._highest.set_line(0, highest)
        self._total.set_line(0, multiply_add(self._total.line(0), rescale, total))

        step = _quantisation_step(total, exp(best - highest))  # from the sum and the largest of the chunk's weights
        scores.set_line(chunk.length, filled_line(0))  # pairs with the last key if the length is odd
        for key in loop(0, chunk.length, 2):
            scores.set_line(key // 2, paired(*(nearest(scores.line(key + odd), 1 / step) for odd in (0, 1))))
        self._add_values(chunk, scores, _halves(step * chunk.value_scale), _halves(rescale))

    def store(self, out: Floats, count: Value, stride: int) -> None:
        inverse_total = 1 / self._total.line(0)
        for dimension in loop(0, self._size):
            self._sums.set_line(dimension, self._sums.line(dimension) * inverse_total)
        lines_to_rows(self._sums, count, self._size, out, stride)

    def _score(self, chunk: _Chunk, scores: Lines) -> Value:
        """Writes a line of scores for each key, and returns each query's best score."""
        height = target().tile_rows
        best = filled_line(MASKED)
        for key in loop(0, chunk.length, height):
            tile = new_tile(height, "i32")
            for pair in loop(0, self._size // 2):
                queries = [half.bits_as("i32") for half in self._queries.halves(pair)]
                add_outer_product(tile, lambda row: chunk.key_pair(key + row, pair), queries, multiply_add_pairs)  # noqa: B023
            scale = self._scale.line(0) * chunk.key_scale
            for row, (left, right) in enumerate(tile):
                line = left.shuffled(range(target().panel), right).to("float") * scale
                scores.set_line(key + row, line)
                best.set(maximum(best, line))
        return best

    def _add_values(self, chunk: _Chunk, weights: Lines, scale: list[Value], rescale: list[Value]) -> None:
        """sums = sums × rescale + values × weights × scale"""
        height = tile_height(self._size)
        for first in loop(0, self._size, height):
            tile = new_tile(height, "i32")
            for pair in loop(0, (chunk.length + 1) // 2):
                codes = [half.bits_as("i32") for half in weights.halves(pair)]
                add_outer_product(tile, lambda row: chunk.value_pair(pair, first + row), codes, multiply_add_pairs)  # noqa: B023
            for row, products in enumerate(tile):
                added = [half.to("float") * factor for half, factor in zip(products, scale, strict=True)]
                self._sums.set_line(first + row, *map(multiply_add, self._sums.halves(first + row), rescale, added))


def _quantisation_step(summed: Value, largest: Value) -> Value:
    """The finest step at which the codes fit, given the sum and the largest of the magnitudes. NaN if the sum is."""
    # One code is left spare, so that float error cannot round the largest number up beyond 16 bits.
    return maximum(summed * (1 / _CODE_SUM), largest * (1 / (LARGEST_CODE - 1)))


def _halves(line: Value) -> list[Value]:
    lanes = target().lanes
    return [line.shuffled(range(first, first + lanes)) for first in (0, lanes)]
