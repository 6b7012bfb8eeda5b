"""A few rows' queries for one head, and their scores against a chunk of keys that all of them see."""

from collections.abc import Callable, Sequence

from wavo.backends.native.kernels.parts.caches import Slot
from wavo.backends.native.kernels.parts.rounding import nearest
from wavo.backends.native.kernels.parts.tiles import multiply_add_pairs
from wavo.backends.native.kernels.parts.transpose import joined
from wavo.backends.native.language import Floats, Type, Value, loop, maximum, multiply_add, target, vectors_of, zeros
from wavo.graph.ops import Heads

SlotAt = Callable[[Value], Slot]  # by a key's place in its chunk
_PART = 8  # 16-bit integers in four lanes


class FloatQueries:
    def __init__(self, heads: Heads, queries: Sequence[Floats]) -> None:
        self._parts = vectors_of(heads.size)
        self._queries = [
            [each.vector(at, lanes).padded() * heads.scale for at, lanes in self._parts] for each in queries
        ]

    def score(self, key_at: SlotAt, length: Value, scores: Sequence[Floats]) -> None:
        for index in loop(0, length):
            slot = key_at(index)
            key = [slot.unscaled(at, lanes).padded() for at, lanes in self._parts]
            for query, own in zip(self._queries, scores, strict=True):
                products = zeros()
                for query_part, key_part in zip(query, key, strict=True):
                    products = multiply_add(query_part, key_part, products)
                own[index] = slot.scaled(products.sum())


class IntegerQueries:
    """For compact keys, which it multiplies as they lie.

    Each row has four lanes of a vector, and eight of a key's values at a time are loaded into every row's.
    """

    def __init__(self, heads: Heads, queries: Sequence[Floats]) -> None:
        self._together = target().lanes // 4  # rows in a vector
        rounded = [_rounded(query, heads.size) for query in queries]
        rounded += rounded[-1:] * (-len(rounded) % self._together)
        self._groups = []
        for first in range(0, len(rounded), self._together):
            parts, scales = zip(*rounded[first : first + self._together], strict=True)
            codes = [joined(list(part)) for part in zip(*parts, strict=True)]
            self._groups.append((codes, joined([scale.spread(4) for scale in scales]) * heads.scale))

    def score(self, key_at: SlotAt, length: Value, scores: Sequence[Floats]) -> None:
        """Four keys at a time, and so up to three too many."""
        for first in loop(0, length, 4):
            slots = [key_at(first + index) for index in range(4)]
            for number, (codes, scales) in enumerate(self._groups):
                by_row = _sums_of_fours([self._products(slot, codes) for slot in slots]) * scales
                for row, own in enumerate(scores[number * self._together :][: self._together]):
                    own[first] = by_row.shuffled(range(4 * row, 4 * row + 4))

    def _products(self, slot: Slot, codes: Sequence[Value]) -> Value:
        """What lies past the key's end meets zeros."""
        total = zeros("i32")
        for index, part in enumerate(codes):
            key = slot.start.load(2 * _PART * index, Type("i32", 4))
            total = multiply_add_pairs(part, key.shuffled([0, 1, 2, 3] * self._together), total)
        return slot.scaled(total.to("float"))


def _rounded(query: Floats, size: int) -> tuple[list[Value], Value]:
    """Its parts as integers, and their scale. Those that meet in a lane add up to under 2^16, so no sum overflows."""
    parts = [query.vector(at, min(size - at, _PART)).shuffled(range(_PART)) for at in range(0, size, _PART)]
    sizes = sum(map(abs, parts[1:]), abs(parts[0]))
    largest = maximum(sizes.max(), 1e-30) + (sizes - sizes).sum()  # NaN if a value is not finite
    factor = (2**15 - len(parts)) / largest
    codes = [nearest(part, factor).to("i16").bits_as("i32") for part in parts]
    return codes, 1 / factor


def _sums_of_fours(vectors: Sequence[Value]) -> Value:
    """In each four lanes, the sums of those lanes in each of the four vectors."""
    lanes = target().lanes

    def folded(a: Value, b: Value) -> Value:
        evens = [first + offset for first in range(0, lanes, 4) for offset in (0, 2, lanes, lanes + 2)]
        return a.shuffled(evens, b) + a.shuffled([lane + 1 for lane in evens], b)

    return folded(folded(vectors[0], vectors[1]), folded(vectors[2], vectors[3]))
