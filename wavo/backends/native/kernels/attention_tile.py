"""Attention of one head of many rows, with an online softmax."""

from dataclasses import dataclass

from wavo.backends.native.kernels.parts.caches import keys_and_values
from wavo.backends.native.kernels.parts.functions import UNSEEN, exp, sunk
from wavo.backends.native.kernels.parts.queries import (
    CHUNK,
    Lines,
    Queries,
    exponentiate,
    filled_line,
    sequences,
    tile_height,
)
from wavo.backends.native.kernels.parts.rows import Table
from wavo.backends.native.kernels.parts.tiles import add_outer_product, new_tile
from wavo.backends.native.kernels.parts.transpose import lines_to_rows
from wavo.backends.native.language import (
    Bytes,
    Floats,
    Kernel,
    Task,
    Value,
    Variable,
    loop,
    minimum,
    multiply_add,
    target,
)
from wavo.backends.native.targets import Target
from wavo.graph.ops import Heads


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
        heads, panel, sums = self.heads, target().panel, task.scratch.view(Lines)
        scores = sums.after(heads.size)
        fade = scores.after(CHUNK)
        queries = Queries(heads, fade.after(1))
        tiles = (count + panel - 1) // panel
        head, top = task.number // tiles, task.number % tiles * panel
        keys, values = keys_and_values(cache, slots, heads, self.is_compact, head)

        for first, rows in sequences(table, heads, top, minimum(top + panel, count)):
            place = (first * heads.count + head) * heads.size
            low, high = queries.load(table, first, rows, source + place)
            highest, total = filled_line(UNSEEN), filled_line(0)
            for dimension in loop(0, heads.size):
                sums.set_line(dimension, total)
            for key in loop(low, high, CHUNK):
                length, before = minimum(high - key, CHUNK), Variable(highest)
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
