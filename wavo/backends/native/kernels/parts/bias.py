"""A pick's bias: the edges that lead from state to state."""

from wavo.backends.native.kernels.parts.records import Records
from wavo.backends.native.language import Floats, Value, Variable, loop, repeat_while, select, when
from wavo.graph.ops import EDGE


class Edges(Records):
    layout = EDGE

    def add_bias(self, state: Value, fallback: Value, logits: Floats, scores: Floats) -> None:
        for first in (fallback, state):
            for edge in loop(first, self.get(first, "stop")):
                token = self.get(edge, "token")
                scores[token] = logits[token] + self.get(edge, "bias")

    def follow(self, state: Value, fallback: Value, token: Value) -> tuple[Value, Value]:
        """What a beam gains by the token, and the next state."""
        refund = self.get(state, "refund")
        gain, next_state = Variable(-refund), Variable(fallback)
        for first, owed in ((fallback, refund), (state, 0.0)):
            edge = self._nearest(first, token)
            with when(self.get(edge, "token").equals(token)):
                gain.set(self.get(edge, "bias") - owed)
                next_state.set(self.get(edge, "next_state"))
        return gain, next_state

    def _nearest(self, state: Value, token: Value) -> Value:
        """The state's edge for the token, if it has one."""
        low, high = Variable(state), Variable(self.get(state, "stop"))
        with repeat_while(lambda: high - low > 1):
            middle = (low + high) // 2
            is_before = self.get(middle, "token") <= token
            low.set(select(is_before, middle, low))
            high.set(select(is_before, high, middle))
        return low
