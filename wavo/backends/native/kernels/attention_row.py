"""Attention of one head of one row, with an online softmax. It waits on memory, so it reads everything once.

A search's beams attend to the same audio. Where the registers allow, the first one's task takes the others along.
"""

from collections.abc import Sequence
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
    repeat_while,
    select,
    target,
    vectors_of,
    when,
    zeros,
)
from wavo.backends.native.targets import Target
from wavo.graph.ops import Heads

_CHUNK = 256  # keys scored at a time
_TOGETHER = 4  # rows


@dataclass(frozen=True)
class AttentionRow(Kernel):
    heads: Heads
    is_compact: bool
    has_sinks: bool = False

    def scratch_bytes(self, target: Target) -> int:
        return 4 * _CHUNK * _TOGETHER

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
        heads, head, row = self.heads, task.number // count, task.number % count
        keys, values = keys_and_values(cache, slots, heads, self.is_compact, head)

        def attend(rows: Sequence[Value]) -> None:
            places = [(each * heads.count + head) * heads.size for each in rows]
            softmaxes = [
                _Softmax(heads, source + place, task.scratch.view(Floats) + index * _CHUNK)
                for index, place in enumerate(places)
            ]
            low, high = table.visible(row, heads)
            for first in loop(low, high, _CHUNK):
                _add_chunk(softmaxes, keys + first, values + first, minimum(high - first, _CHUNK))
            for softmax, place in zip(softmaxes, places, strict=True):
                softmax.store(out + place, sinks[head] if self.has_sinks else None)

        if not heads.cross or _TOGETHER * len(vectors_of(heads.size)) > target().registers // 2:
            attend([row])
            return
        first, last = (_last_alike(table, heads, row, step, count) for step in (-1, 1))
        with when(((row - first) % _TOGETHER).equals(0)):
            with when(last > row):
                attend([minimum(row + index, last) for index in range(_TOGETHER)])
            with when(last.equals(row)):
                attend([row])


class _Softmax:
    """One row's query, its scores for a chunk of keys, and its sums over the chunks so far."""

    def __init__(self, heads: Heads, query: Floats, scores: Floats) -> None:
        self.parts, self.scores, self._soft_cap = vectors_of(heads.size), scores, heads.soft_cap
        self.query = [query.vector(at, lanes).padded() * heads.scale for at, lanes in self.parts]
        self.sums = [Variable(zeros()) for _ in self.parts]
        self._highest, self._total = Variable(UNSEEN), Variable(zeros())

    def weigh(self, length: Value) -> None:
        """Turns the scores into weights, to a whole number of vectors."""
        lanes, highest = target().lanes, Variable(zeros() + self._highest)
        for first in loop(0, length, lanes):
            is_key = constants(range(lanes), "i32") < (length - first).to("i32")
            self.scores[first] = seen = select(is_key, capped(self.scores.vector(first), self._soft_cap), UNSEEN)
            highest.set(maximum(highest, seen))
        fade = exp(self._highest - (peak := highest.max()))
        self._highest.set(peak)
        for faded in (self._total, *self.sums):
            faded.set(faded * fade)
        for first in loop(0, length, lanes):
            self.scores[first] = weights = exp(self.scores.vector(first) - peak)
            self._total += weights

    def store(self, out: Floats, sink: Value | None) -> None:
        share = 1 / (self._total.sum() if sink is None else self._total.sum() + sunk(sink, self._highest))
        for part, (at, lanes) in zip(self.sums, self.parts, strict=True):
            out[at] = (part * share).shuffled(range(lanes))


def _add_chunk(softmaxes: Sequence[_Softmax], keys: Slot, values: Slot, length: Value) -> None:
    def read(slot: Slot) -> list[Value]:
        slot.prefetch_ahead()
        return [slot.unscaled(at, lanes).padded() for at, lanes in softmaxes[0].parts]

    for index in loop(0, length):
        key, products = read(keys + index), [zeros() for _ in softmaxes]
        for row, softmax in enumerate(softmaxes):
            for query_part, key_part in zip(softmax.query, key, strict=True):
                products[row] = multiply_add(query_part, key_part, products[row])
        scores = (keys + index).scaled(_sums(products))
        for row, softmax in enumerate(softmaxes):
            softmax.scores[index] = scores.shuffled([row])
    for softmax in softmaxes:
        softmax.weigh(length)
    for index in loop(0, length):
        value = read(values + index)
        for softmax in softmaxes:
            weight = (values + index).scaled(softmax.scores[index])
            for total, part in zip(softmax.sums, value, strict=True):
                total.set(multiply_add(weight, part, total))


def _sums(vectors: Sequence[Value]) -> Value:
    """A lane for each one's sum. Pairs share their additions, and a sum is the same whatever it is paired with."""
    width = vectors[0].type.lanes
    while width > 1:
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True)) if len(vectors) > 1 else [(vectors[0], None)]
        lanes, half = vectors[0].type.lanes * min(len(vectors), 2), width // 2
        lower = [lane for lane in range(lanes) if lane % width < half]
        vectors = [a.shuffled(lower, b) + a.shuffled([lane + half for lane in lower], b) for a, b in pairs]
        width = half
    return vectors[0]


def _last_alike(table: Table, heads: Heads, row: Value, step: int, count: Value) -> Value:
    """The furthest row in that direction up to which all see the same keys."""
    found, (low, high) = Variable(row), table.visible(row, heads)

    def goes_on() -> Value:
        other = minimum(maximum(found + step, 0), count - 1)
        other_low, other_high = table.visible(other, heads)
        return other.differs(found) & other_low.equals(low) & other_high.equals(high)

    with repeat_while(goes_on):
        found += step
    return found
