"""Attention of one head of one row, with an online softmax. Memory limits its speed, so it reads everything once.

A search's beams attend to the same audio, so one task computes several beams, which share each read.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from wavo.backends.native.kernels.parts.caches import SPARE_SLOTS, Slot, keys_and_values
from wavo.backends.native.kernels.parts.functions import MASKED, capped, exp, lane_numbers, nearest, sink_weight
from wavo.backends.native.kernels.parts.records import Lineage, Table
from wavo.backends.native.kernels.parts.tiles import joined, multiply_add_pairs
from wavo.backends.native.language.arrays import Bytes, Floats, Words
from wavo.backends.native.language.control import Kernel, Task, loop, vectors_of, when
from wavo.backends.native.language.values import Type, Value, Variable, maximum, minimum, multiply_add, select, zeros
from wavo.backends.native.language.writer import target
from wavo.backends.native.targets import Target
from wavo.graph.ops import Heads

_SlotAt = Callable[[Value], Slot]  # gives the slot at an index in the current chunk of keys
_CHUNK = 256  # keys scored at a time
_SHARED_ROWS = 4  # rows that one task handles together, if they see the same keys
_PREFETCH_BYTES = 4096  # how far ahead keys and values are prefetched
_PART = 8  # values in one part of an integer query: as many 16-bit integers as fill four lanes


class _FloatQueries:
    """A few rows' queries for one head, to be scored against keys that all those rows see."""

    def __init__(self, heads: Heads, queries: Sequence[Floats]) -> None:
        self._parts = vectors_of(heads.size)
        self._queries = [
            [each.vector(at, lanes).padded() * heads.scale for at, lanes in self._parts] for each in queries
        ]

    def score(self, key_at: _SlotAt, length: Value, scores: Sequence[Floats]) -> None:
        for index in loop(0, length):
            slot = key_at(index)
            key = [slot.unscaled(at, lanes).padded() for at, lanes in self._parts]
            for query, row_scores in zip(self._queries, scores, strict=True):
                products = zeros()
                for query_part, key_part in zip(query, key, strict=True):
                    products = multiply_add(query_part, key_part, products)
                row_scores[index] = slot.scaled(products.sum())


class _IntegerQueries:
    """The same queries as 16-bit integers, which are multiplied by compact keys without converting the keys.

    Each row has four 32-bit lanes of a vector. Eight of a key's values at a time are loaded into every row's lanes.
    """

    def __init__(self, heads: Heads, queries: Sequence[Floats]) -> None:
        self._vector_rows = target().lanes // 4  # rows in a vector
        rounded = [_rounded(query, heads.size) for query in queries]
        rounded += rounded[-1:] * (-len(rounded) % self._vector_rows)  # repeats the last row, to fill a vector
        self._groups = []  # for each vector of rows: the codes of each part, and the scales
        for first in range(0, len(rounded), self._vector_rows):
            parts, scales = zip(*rounded[first : first + self._vector_rows], strict=True)
            codes = [joined(list(part)) for part in zip(*parts, strict=True)]
            self._groups.append((codes, joined([scale.spread(4) for scale in scales]) * heads.scale))

    def score(self, key_at: _SlotAt, length: Value, scores: Sequence[Floats]) -> None:
        """Scores four keys at a time, and so up to three past `length`."""
        for first in loop(0, length, 4):
            slots = [key_at(first + index) for index in range(4)]
            for number, (codes, scales) in enumerate(self._groups):
                by_row = _sums_of_fours([self._products(slot, codes) for slot in slots]) * scales
                for row, row_scores in enumerate(scores[number * self._vector_rows : (number + 1) * self._vector_rows]):
                    row_scores[first] = by_row.shuffled(range(4 * row, 4 * row + 4))

    def _products(self, slot: Slot, codes: Sequence[Value]) -> Value:
        """Four partial dot products with the key for each row. Values read past the key's end are multiplied by 0."""
        total = zeros("i32")
        for index, part in enumerate(codes):
            key = slot.start.load(2 * _PART * index, Type("i32", 4))
            total = multiply_add_pairs(part, key.shuffled([0, 1, 2, 3] * self._vector_rows), total)
        return slot.scaled(total.to("float"))


def _rounded(query: Floats, size: int) -> tuple[list[Value], Value]:
    """Returns the query's parts as 16-bit integers, the last padded with zeros, and their scale."""
    parts = [query.vector(at, min(size - at, _PART)).shuffled(range(_PART)) for at in range(0, size, _PART)]
    magnitudes = sum(map(abs, parts[1:]), abs(parts[0]))
    # The tiny floor keeps a query of zeros from dividing by zero.
    largest = maximum(magnitudes.max(), 1e-30) + (magnitudes - magnitudes).sum()  # NaN if a value is not finite
    # Rounding may raise each part's code, so 1 is left spare for each. The codes at one position of all the parts then
    # sum to under 2^15, and a lane's two positions to under 2^16, so its dot product with a 16-bit key fits 32 bits.
    factor = (2**15 - len(parts)) / largest
    codes = [nearest(part, factor).to("i16").bits_as("i32") for part in parts]
    return codes, 1 / factor


def _sums_of_fours(vectors: Sequence[Value]) -> Value:
    """Sums each group of four lanes in four vectors. In the result, lane i of a group is its sum in vector i."""
    lanes = target().lanes

    def folded(a: Value, b: Value) -> Value:  # in each four lanes: a0 + a1, a2 + a3, b0 + b1, b2 + b3
        evens = [first + offset for first in range(0, lanes, 4) for offset in (0, 2, lanes, lanes + 2)]
        return a.shuffled(evens, b) + a.shuffled([lane + 1 for lane in evens], b)

    return folded(folded(vectors[0], vectors[1]), folded(vectors[2], vectors[3]))


@dataclass(frozen=True)
class AttentionRow(Kernel):
    heads: Heads
    is_compact: bool  # whether the cache holds 16-bit integers
    has_sinks: bool = False  # whether each head's softmax has one more score, which has no value
    has_lineage: bool = False  # whether the rows are beams, whose earlier keys are in the slots that `lineage` lists

    def scratch_bytes(self, target: Target) -> int:
        return _CHUNK * (4 * _SHARED_ROWS + 8)  # for each key: a float score for each row, and a word for its slot

    def write(
        self,
        task: Task,
        count: Value,
        table: Table,
        source: Floats,
        cache: Bytes,
        slots: Value,  # allocated to each head of the cache, SPARE_SLOTS included
        sinks: Floats,
        lineage: Lineage,
        out: Floats,
    ) -> None:
        heads = self.heads
        head = task.number // count
        row = task.number % count
        keys, values = keys_and_values(cache, slots, heads, self.is_compact, head)

        scratch = task.scratch.view(Floats)
        ancestors = (scratch + _CHUNK * _SHARED_ROWS).view(Words)
        queries_class = _IntegerQueries if self.is_compact and target().has_integer_products else _FloatQueries

        def attend(rows: Sequence[Value]) -> None:
            places = [(each * heads.count + head) * heads.size for each in rows]
            queries = queries_class(heads, [source + place for place in places])
            softmaxes = [_Softmax(heads, scratch + index * _CHUNK) for index in range(len(rows))]
            low, high = table.visible(row, heads)
            for first in loop(low, high, _CHUNK):
                length = minimum(high - first, _CHUNK)
                key_at, value_at = _consecutive(keys + first), _consecutive(values + first)
                if self.has_lineage:
                    _list_ancestors(table, row, lineage, first, length, slots - SPARE_SLOTS, ancestors)
                    # `high` counts keys as if they lay in a row after the prompt's, as only the first beam's slots do.
                    is_first_beam = (table.get(row, "slot") + 1).equals(high)
                    with when(is_first_beam):  # one prefetch is enough: the others have much the same ancestors
                        for index in loop(0, length):
                            (keys + ancestors[index]).prefetch()
                            (values + ancestors[index]).prefetch()
                    key_at, value_at = _listed(keys, ancestors), _listed(values, ancestors)
                queries.score(key_at, length, [softmax.scores for softmax in softmaxes])
                for softmax in softmaxes:
                    softmax.weigh(length)
                _add_values(softmaxes, value_at, length)
            for softmax, place in zip(softmaxes, places, strict=True):
                softmax.store(out + place, sinks[head] if self.has_sinks else None)

        if not heads.cross:
            attend([row])
            return
        first, last = (table.last_with_same_keys(row, heads, step, count) for step in (-1, 1))
        with when(((row - first) % _SHARED_ROWS).equals(0)):  # the tasks of the rows in between do nothing
            with when(last > row):  # if the rows are too few, the last is repeated
                attend([minimum(row + index, last) for index in range(_SHARED_ROWS)])
            with when(last.equals(row)):
                attend([row])


class _Softmax:
    """One row's scores for a chunk of keys, and its sums over the chunks so far."""

    def __init__(self, heads: Heads, scores: Floats) -> None:
        self.parts = vectors_of(heads.size)
        self.scores = scores
        self._soft_cap = heads.soft_cap
        self.sums = [Variable(zeros()) for _ in self.parts]
        self._highest = Variable(MASKED)
        self._total = Variable(zeros())

    def weigh(self, length: Value) -> None:
        """Turns the scores into softmax numerators, padded to whole vectors, and rescales the earlier sums to match."""
        lanes = target().lanes
        highest = Variable(zeros() + self._highest)
        for first in loop(0, length, lanes):
            is_key = lane_numbers(lanes) < (length - first).to("i32")
            self.scores[first] = scores = select(is_key, capped(self.scores.vector(first), self._soft_cap), MASKED)
            highest.set(maximum(highest, scores))
        peak = highest.max()
        rescale = exp(self._highest - peak)
        self._highest.set(peak)
        for running_sum in (self._total, *self.sums):
            running_sum.set(running_sum * rescale)
        for first in loop(0, length, lanes):
            self.scores[first] = weights = exp(self.scores.vector(first) - peak)
            self._total += weights

    def store(self, out: Floats, sink: Value | None) -> None:
        total = self._total.sum()
        inverse_total = 1 / (total if sink is None else total + sink_weight(sink, self._highest))
        for part, (at, lanes) in zip(self.sums, self.parts, strict=True):
            out[at] = (part * inverse_total).shuffled(range(lanes))


def _list_ancestors(
    table: Table, row: Value, lineage: Lineage, first: Value, length: Value, slots: Value, out: Words
) -> None:
    """Writes the slots of `length` of a beam's keys. The host cannot check the lineage, so slots are clamped here."""
    fork, slot, end = (table.get(row, column) for column in ("fork", "slot", "end"))  # the prompt ends at `fork`
    for key in loop(first, first + length):  # a beam's lineage is consecutive, with key `end - 1` at `slot`
        inherited = minimum(maximum(lineage.get(slot - (end - 1 - key), "slot"), 0), slots - 1)
        out[key - first] = select(key < fork, key, select(key < end - 1, inherited, slot))


def _consecutive(first: Slot) -> _SlotAt:
    def slot_at(index: Value) -> Slot:
        (first + index).prefetch(_PREFETCH_BYTES)
        return first + index

    return slot_at


def _listed(first: Slot, slots: Words) -> _SlotAt:
    return lambda index: first + slots[index]


def _add_values(softmaxes: Sequence[_Softmax], value_at: _SlotAt, length: Value) -> None:
    """Adds the weighted values to each row's sums, taking as many columns at a time as fit the registers."""
    parts = list(enumerate(softmaxes[0].parts))
    step = max(target().registers * 5 // 8 // len(softmaxes), 1)  # the sums may take 5/8 of the registers
    for first in range(0, len(parts), step):
        for index in loop(0, length):
            slot = value_at(index)
            value = {part: slot.scaled(slot.unscaled(at, lanes).padded()) for part, (at, lanes) in parts[first:][:step]}
            for softmax in softmaxes:
                for part, vector in value.items():
                    softmax.sums[part].set(multiply_add(softmax.scores[index], vector, softmax.sums[part]))
