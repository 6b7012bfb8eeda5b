"""Attention of one head of one row, with an online softmax. It waits on memory, so it reads everything once."""

from dataclasses import dataclass

from wavo.backends.native.kernels.parts.caches import Slot, keys_and_values
from wavo.backends.native.kernels.parts.functions import UNSEEN, capped, exp, sunk
from wavo.backends.native.kernels.parts.rows import Table
from wavo.backends.native.language import (
    Bytes,
    Floats,
    Kernel,
    Task,
    Value,
    Variable,
    constants,
    loop,
    maximum,
    minimum,
    multiply_add,
    select,
    target,
    vectors_of,
    zeros,
)
from wavo.backends.native.targets import Target
from wavo.graph.ops import Heads

_CHUNK = 256  # keys scored at a time


@dataclass(frozen=True)
class AttentionRow(Kernel):
    heads: Heads
    is_compact: bool
    has_sinks: bool = False

    def scratch_bytes(self, target: Target) -> int:
        return 4 * _CHUNK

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
        heads, parts, scores = self.heads, vectors_of(self.heads.size), task.scratch.view(Floats)
        head, row = task.number // count, task.number % count
        place = (row * heads.count + head) * heads.size
        keys, values = keys_and_values(cache, slots, heads, self.is_compact, head)
        low, high = table.visible(row, heads)

        highest, total, sums = Variable(UNSEEN), Variable(zeros()), [Variable(zeros()) for _ in parts]
        for first in loop(low, high, _CHUNK):
            length, before = minimum(high - first, _CHUNK), Variable(highest)
            highest.set(maximum(highest, self._score(source + place, keys + first, length, scores)))
            fade = exp(before - highest)
            for faded in (total, *sums):
                faded.set(faded * fade)
            for key in loop(0, length, target().lanes):
                scores[key] = weights = exp(scores.vector(key) - highest)
                total += weights
            for key in loop(0, length):
                value = values + (first + key)
                value.prefetch_ahead()
                weight = value.scaled(scores[key])
                for part, (at, lanes) in zip(sums, parts, strict=True):
                    part.set(multiply_add(weight, value.unscaled(at, lanes).padded(), part))
        share = 1 / (total.sum() + sunk(sinks[head], highest) if self.has_sinks else total.sum())
        for part, (at, lanes) in zip(sums, parts, strict=True):
            out[place + at] = (part * share).shuffled(range(lanes))

    def _score(self, query: Floats, keys: Slot, length: Value, scores: Floats) -> Value:
        """Fills `scores`, to a whole number of vectors, and returns the highest."""
        parts = vectors_of(self.heads.size)
        scaled = [query.vector(at, lanes).padded() * self.heads.scale for at, lanes in parts]
        for index in loop(0, length):
            key, products = keys + index, zeros()
            key.prefetch_ahead()
            for part, (at, lanes) in zip(scaled, parts, strict=True):
                products = multiply_add(part, key.unscaled(at, lanes).padded(), products)
            scores[index] = key.scaled(products.sum())
        highest = Variable(zeros() + UNSEEN)
        for first in loop(0, length, target().lanes):
            is_key = constants(range(target().lanes), "i32") < (length - first).to("i32")
            scores[first] = seen = select(is_key, capped(scores.vector(first), self.heads.soft_cap), UNSEEN)
            highest.set(maximum(highest, seen))
        return highest.max()
