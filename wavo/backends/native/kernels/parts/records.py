"""The kernels' views of the row table (`graph/rows.py`), the logit bias (`graph/ops.py`) and `graph/search.py`."""

from typing import ClassVar

import numpy as np

from wavo.backends.native.language.arrays import Array, Floats
from wavo.backends.native.language.control import loop, repeat_while, when
from wavo.backends.native.language.values import Index, Operand, Value, Variable, constant, maximum, minimum, select
from wavo.graph.ops import EDGE, Heads
from wavo.graph.rows import ADVANCED, ROW
from wavo.graph.search import BEAM, CANDIDATE, NODE, SEARCH


class Records(Array):
    """An array of a NumPy structured type, whose fields are all made of 32-bit integers or floats."""

    element = "i32"
    layout: ClassVar[np.dtype[np.void]]

    def get(self, index: Index, field: str, item: Index = 0) -> Value:  # `item` indexes a field that is an array
        word = self[self._offset(index, field) + item]
        return word.bits_as("float") if self.layout[field].base == np.float32 else word.to("i64")

    def set(self, index: Index, field: str, value: Operand) -> None:
        value = value if isinstance(value, Value) else constant(value)
        # A store converts nothing, so a float keeps its bits, which `get` reads as a float again.
        self[self._offset(index, field)] = value if value.type.is_float else value.to("i32")

    def _offset(self, index: Index, field: str) -> Index:
        assert self.layout.fields
        return index * (self.layout.itemsize // 4) + self.layout.fields[field][1] // 4


class Table(Records):
    layout = ROW

    def advance(self, row: Index) -> None:  # moves the row on to its next token
        for column in ADVANCED:
            self.set(row, column, self.get(row, column) + 1)

    def visible(self, row: Index, heads: Heads) -> tuple[Value, Value]:
        """The slots [low, high) whose keys the row sees."""
        if heads.cross:
            return self.get(row, "audio_start"), self.get(row, "audio_end")
        start, slot, end = (self.get(row, column) for column in ("start", "slot", "end"))
        return maximum(start, slot - heads.behind), minimum(end, slot + heads.ahead + 1)

    def last_with_same_keys(self, row: Value, heads: Heads, step: int, count: Value) -> Value:
        """The last of the consecutive rows that see `row`'s keys, going by `step` (1 or -1) within [0, count)."""
        found = Variable(row)
        low, high = self.visible(row, heads)

        def next_has_same_keys() -> Value:
            other = minimum(maximum(found + step, 0), count - 1)
            other_low, other_high = self.visible(other, heads)
            return other.differs(found) & other_low.equals(low) & other_high.equals(high)

        with repeat_while(next_has_same_keys):
            found += step
        return found


class Edges(Records):
    """A logit bias as an automaton. A state is the index of its first edge; its edges, sorted by token, end at "stop".

    A token with no edge in the current state follows those of the `fallback` state, and a beam loses the "refund":
    the bias that it had earned on the key term that it now abandons.
    """

    layout = EDGE

    def add_bias(self, state: Value, fallback: Value, logits: Floats, scores: Floats) -> None:
        for first in (fallback, state):  # the state's own edges come last, and so override the fallback's
            for edge in loop(first, self.get(first, "stop")):
                token = self.get(edge, "token")
                scores[token] = logits[token] + self.get(edge, "bias")

    def follow(self, state: Value, fallback: Value, token: Value) -> tuple[Value, Value]:
        """Returns what the token adds to a beam's score, and the next state."""
        refund = self.get(state, "refund")
        gain, next_state = Variable(-refund), Variable(fallback)
        for first, owed in ((fallback, refund), (state, 0.0)):  # the state's own edge overrides, and costs no refund
            edge = self._find(first, token)
            with when(self.get(edge, "token").equals(token)):
                gain.set(self.get(edge, "bias") - owed)
                next_state.set(self.get(edge, "next_state"))
        return gain, next_state

    def _find(self, state: Value, token: Value) -> Value:
        """Bisects for the state's edge for the token. If there is none, returns another of the state's edges."""
        low, high = Variable(state), Variable(self.get(state, "stop"))
        with repeat_while(lambda: high - low > 1):
            middle = (low + high) // 2
            is_before = self.get(middle, "token") <= token
            low.set(select(is_before, middle, low))
            high.set(select(is_before, high, middle))
        return low


class CandidateList(Records):
    layout = CANDIDATE


class Searches(Records):
    layout = SEARCH


class Lineage(Records):
    layout = NODE


class Beams(Records):
    layout = BEAM
