"""How a row's tokens are to be chosen."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wavo.errors import UsageError
from wavo.graph.ops import EDGE
from wavo.graph.search import FORBIDDEN


class Bias:
    """Adds to some tokens' logits, according to a state that follows the tokens chosen so far.

    `edges` maps (state, token) to (bias, next state). A token for which a state has no edge is treated as in state 0;
    with no edge there either, it has no bias and leads to state 0. A bias of minus infinity forbids its token.
    A beam that leaves a state by no edge of the state's own gives back its entry in `refunds`.
    """

    def __init__(
        self, edges: Mapping[tuple[int, int], tuple[float, int]], start: int = 0, refunds: Mapping[int, float] = {}
    ) -> None:
        self.start = start
        self._edges = {(0, 0): (0.0, 0), **edges}  # a state is found by its first edge, so state 0 needs one
        keys = np.fromiter(itertools.chain.from_iterable(self._edges), np.int64).reshape(-1, 2)
        values = np.fromiter(itertools.chain.from_iterable(self._edges.values()), np.float64).reshape(-1, 2)
        order = np.lexsort((keys[:, 1], keys[:, 0]))
        (self._states, tokens), (biases, next_states) = keys[order].T.copy(), values[order].T
        if keys.min() < 0 or np.isnan(biases).any():
            raise UsageError("a bias cannot be NaN, or have a negative state or token")
        self.table = np.empty(len(order), EDGE)
        self.table["token"] = tokens
        self.table["bias"] = biases.clip(FORBIDDEN, -FORBIDDEN)
        self.table["next_state"] = self._places(next_states.astype(np.int64))
        self.table["stop"] = np.searchsorted(self._states, self._states, side="right")
        self.table["refund"] = [refunds.get(state, 0.0) for state in self._states.tolist()] if refunds else 0

    def place_after(self, history: Sequence[int]) -> int:
        """Where the state to which these tokens lead begins in `table`."""
        state = self.start
        for token in history:
            _, state = self._edges.get((state, token)) or self._edges.get((0, token), (0.0, 0))
        return int(self._places(np.array(state))) if state else 0

    def _places(self, states: NDArray[np.int64]) -> NDArray[np.int64]:
        """A state with no edges is state 0 in all but name."""
        places = np.searchsorted(self._states, states).clip(max=len(self._states) - 1)
        return np.where(self._states[places] == states, places, 0)


@dataclass(frozen=True)
class Choice:
    """The bias comes first, then the temperature, `top_k` (0 keeps all) and `top_p`.

    A sequence's nth token is drawn with the nth number of `np.random.default_rng(seed).random()`.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    bias: Bias | None = None

    @property
    def is_sampled(self) -> bool:
        return self.temperature > 0 and self.top_k != 1


GREEDY = Choice()
NO_BIAS = Bias({})
