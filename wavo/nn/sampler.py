"""Chooses tokens from logits: the sampling parameters, the logit bias, and the programs that apply them."""

import bisect
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wavo.errors import UsageError
from wavo.graph import ops
from wavo.graph.backend import Backend, Pending, Program
from wavo.graph.ops import DRAW, EDGE, MAX_STEPS, NOT_SAMPLED, Cache, Tensor, width_of
from wavo.graph.rows import Rows, Table, table
from wavo.graph.search import BEAM, CANDIDATE, FORBIDDEN, MAX_CANDIDATES, SEARCH
from wavo.graph.weights import Floats, Ints

Sampled = tuple[Ints, Floats]  # tokens, and their log-probabilities
Histories = Sequence[Sequence[int]]  # for each row, the tokens that it has generated

_ROW_EDGES = 256  # edges of a logit bias in each row of the tensor that carries them
_LEAST_TEMPERATURE = 1e-30  # much smaller ones are zero in float32
_ALMOST_ONE = 1 - 2**-20  # keeps a probability just low enough for a running sum in float32 to pass it


class Edges(NamedTuple):
    """A state machine's edges, as columns. No two have the same state and token."""

    states: Ints
    tokens: Ints
    biases: Floats  # minus infinity forbids the token
    next_states: Ints
    refunds: Floats  # the same for all of a state's edges

    @classmethod
    def of(cls, edges: Mapping[tuple[int, int], tuple[float, int]], refunds: Mapping[int, float] = {}) -> "Edges":
        """From (bias, next state) by (state, token), and refunds by state."""
        rows = [(*key, *value, refunds.get(key[0], 0.0)) for key, value in edges.items()]
        columns = np.array(rows, np.float64).reshape(-1, len(cls._fields)).T
        states, tokens, next_states = columns[[0, 1, 3]].astype(np.int32)
        biases, own_refunds = columns[[2, 4]].astype(np.float32)
        return cls(states, tokens, biases, next_states, own_refunds)

    @classmethod
    def joined(cls, parts: Sequence["Edges"]) -> "Edges":
        return cls._make(np.concatenate(column) for column in zip(*parts, strict=True))


class LogitBias:
    """A state machine over the tokens chosen so far, whose state decides what is added to some tokens' logits.

    A token for which a state has no edge is treated as in state 0; with no edge there either, it has no bias and leads
    to state 0. When a beam takes a token for which its state has no edge, the state's refund is taken off its score.
    """

    def __init__(self, edges: Edges, start: int = 0) -> None:
        if (edges.states < 0).any() or (edges.tokens < 0).any() or np.isnan(edges.biases).any():
            raise UsageError("a bias cannot be NaN, or have a negative state or token")
        if edges.states.all():  # a state is found by its first edge, so state 0 needs one
            edges = Edges.joined([Edges.of({(0, 0): (0.0, 0)}), edges])
        order = np.lexsort((edges.tokens, edges.states))
        states = edges.states[order]
        self.table = np.empty(len(order), EDGE)
        self.table["token"] = edges.tokens[order]
        self.table["bias"] = edges.biases[order].clip(FORBIDDEN, -FORBIDDEN)
        self.table["next_state"] = _places(states, edges.next_states[order])
        self.table["stop"] = np.searchsorted(states, states, side="right")  # the end of its state's edges
        self.table["refund"] = edges.refunds[order]
        self._start = int(_places(states, np.array(start)))  # the place of the state before the first token

    def place_after(self, history: Sequence[int]) -> int:
        """The index in `table` of the first edge of the state to which these tokens lead."""
        place = self._start
        for token in history:
            edge = self._edge(place, token)
            edge = self._edge(0, token) if edge is None else edge
            place = 0 if edge is None else int(edge["next_state"])
        return place

    def earnings(self, tokens: Sequence[int]) -> Floats:
        """The bias that each token earns for good. That of a phrase which is left unfinished does not count."""
        earned = np.zeros(len(tokens), np.float32)
        place = self._start
        settled = 0  # tokens whose bias can no longer be refunded
        for index, token in enumerate(tokens):
            edge = self._edge(place, token)
            if edge is None:
                earned[settled:index] = 0
                edge = self._edge(0, token)
            place = 0 if edge is None else int(edge["next_state"])
            earned[index] = 0 if edge is None else edge["bias"]
            settled = settled if self.table["refund"][place] else index + 1
        earned[settled:] = 0
        return earned

    def _edge(self, place: int, token: int) -> np.void | None:
        edges = self.table[place : self.table["stop"][place]]
        index = bisect.bisect_left(edges["token"], token)
        return edges[index] if index < len(edges) and edges["token"][index] == token else None


def _places(sorted_states: Ints, states: Ints) -> NDArray[np.int64]:
    """The index among the edges of each state's first. A state with no edges counts as state 0."""
    places = np.searchsorted(sorted_states, states).clip(max=len(sorted_states) - 1)
    return np.where(sorted_states[places] == states, places, 0)


@dataclass(frozen=True)
class SamplingParams:
    """How to sample a token. The logit bias comes first, then the temperature, `top_k` (0 keeps all) and `top_p`.

    A sequence's nth token is drawn with the nth number of `np.random.default_rng(seed).random()`.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None
    bias: LogitBias | None = None

    @property
    def is_sampled(self) -> bool:
        return self.temperature > 0 and self.top_k != 1


GREEDY = SamplingParams()
NO_BIAS = LogitBias(Edges.of({}))


class BiasInput:
    """A tape's input that holds the logit biases of all its rows, end to end."""

    def __init__(self, vocabulary_size: int) -> None:
        self.edges = Tensor(Rows(), width_of(EDGE, _ROW_EDGES))
        self._vocabulary_size = vocabulary_size

    def feed(self, rows: Table, samplings: Sequence[SamplingParams]) -> tuple[Table, Table, Floats]:
        """Returns `rows` with states that index the joined biases; and the row table and the values of `edges`."""
        biases = [sampling.bias or NO_BIAS for sampling in samplings]
        edges, firsts = _joined(frozenset(biases), self._vocabulary_size)
        rows = rows.copy()
        rows["fallback_state"] = [firsts[bias] for bias in biases]  # where each bias's state 0 lies
        rows["state"] += rows["fallback_state"]
        return rows, table(len(edges)), edges


class Variant(NamedTuple):
    """What a program does with the logits. Each is compiled when first needed, so greedy rows pay for nothing else."""

    is_biased: bool = False
    is_sampled: bool = False
    candidates: int = 0  # if not 0, it gives this many of the best tokens instead of sampling one
    is_search: bool = False  # it also takes a step of beam search with those candidates


class Sampler:
    """Ends a tape of logits with the ops that choose tokens. Each row's sampling parameters go in as data."""

    def __init__(
        self, backend: Backend, logits: Tensor, end_tokens: tuple[int, ...] = (), lineage: Cache | None = None
    ) -> None:
        self._backend = backend
        self._logits = logits
        self._end_tokens = end_tokens
        self._lineage = lineage  # for beam search: the lineage table that the tape's self-attention reads
        self._draws = logits.like(width_of(DRAW))  # an input: each row's sampling parameters and random numbers
        self._searches = logits.like(width_of(SEARCH))  # an input: the settings of each beam search
        self._biases = BiasInput(logits.width)
        self._programs: dict[Variant, Program] = {}

    def program(self, variant: Variant) -> Program:
        if variant not in self._programs:
            final_ops = self._final_ops(variant)
            self._programs[variant] = self._backend.compile([*self._logits.tape, *final_ops], [final_ops[-1].out])
        return self._programs[variant]

    def sample(
        self, rows: Table, samplings: Sequence[SamplingParams], histories: Histories, steps: int
    ) -> Pending[Sampled]:
        variant = Variant(is_sampled=any(sampling.is_sampled for sampling in samplings))
        inputs = {self._draws: _draws(samplings, histories)} if variant.is_sampled else {}

        def sampled(pairs: Floats) -> Sampled:  # a row has a token and its log-probability for each step
            tokens, logprobs = pairs[:, 0 : 2 * steps : 2], pairs[:, 1 : 2 * steps : 2]
            done = int(np.count_nonzero((tokens != NOT_SAMPLED).any(axis=0)))  # the steps that ran
            return tokens[:, :done].astype(np.int32), logprobs[:, :done]

        pairs, _ = self._submit(variant, with_states(rows, samplings, histories), samplings, inputs, steps)
        return pairs.then(sampled)

    def candidates(self, rows: Table, samplings: Sequence[SamplingParams]) -> Pending[Sampled]:
        variant = Variant(candidates=min(MAX_CANDIDATES, self._logits.width))
        records, _ = self._submit(variant, with_states(rows, samplings, [()] * len(rows)), samplings, {}, steps=1)
        return records.then(lambda floats: (floats.view(CANDIDATE)["token"], floats.view(CANDIDATE)["logprob"]))

    def search(
        self, rows: Table, searches: NDArray[np.void], samplings: Sequence[SamplingParams], steps: int
    ) -> Pending[NDArray[np.void]]:
        """Gives [rows, steps] BEAM records. In those and in `rows`, `state` indexes the table of the row's own bias."""
        variant = Variant(candidates=int(searches["candidates"].max()), is_search=True)
        inputs = {self._searches: searches.view(np.float32).reshape(len(rows), -1)}
        records, first_states = self._submit(variant, rows, samplings, inputs, steps)

        def beams(floats: Floats) -> NDArray[np.void]:
            own = floats.view(np.int32)[:, : width_of(BEAM, steps)].copy().view(BEAM)
            own["state"] -= first_states[:, None]  # from the joined table's indices to those of the row's own bias
            return own

        return records.then(beams)

    def _submit(
        self,
        variant: Variant,
        rows: Table,
        samplings: Sequence[SamplingParams],
        inputs: dict[Tensor, Floats],
        steps: int,
    ) -> tuple[Pending[Floats], Ints]:
        """Submits a run, with all rows' logit biases in one table. Also returns where each row's bias begins in it."""
        tables = {}
        if any(sampling.bias for sampling in samplings):
            variant = variant._replace(is_biased=True)
            edges = self._biases.edges
            rows, tables[edges.rows], inputs[edges] = self._biases.feed(rows, samplings)
        outputs = self.program(variant).submit({self._logits.rows: rows, **tables}, inputs, steps)
        return outputs.then(lambda tensors: tensors[0]), rows["fallback_state"]

    def _final_ops(self, variant: Variant) -> list[ops.Op]:
        logits = self._logits
        edges = self._biases.edges if variant.is_biased else None
        if not variant.candidates:
            draws = self._draws if variant.is_sampled else None
            return [ops.Sample(logits.like(2 * MAX_STEPS), logits, self._end_tokens, edges, draws)]
        best = ops.Candidates(logits.like(width_of(CANDIDATE, variant.candidates)), logits, edges)
        if not variant.is_search:
            return [best]
        assert self._lineage
        out = logits.like(width_of(BEAM, MAX_STEPS))
        return [best, ops.BeamStep(out, best.out, self._searches, self._lineage, self._end_tokens, edges)]


def with_states(rows: Table, samplings: Sequence[SamplingParams], histories: Histories) -> Table:
    """The rows, each in the state of its own logit bias to which its history leads."""
    if not any(sampling.bias for sampling in samplings):
        return rows
    rows = rows.copy()
    biases = [sampling.bias or NO_BIAS for sampling in samplings]
    rows["state"] = [bias.place_after(history) for bias, history in zip(biases, histories, strict=True)]
    return rows


def _draws(samplings: Sequence[SamplingParams], histories: Histories) -> Floats:
    draws = np.zeros(len(samplings), DRAW)
    for row, (sampling, history) in enumerate(zip(samplings, histories, strict=True)):
        if sampling.is_sampled:
            random = np.random.Generator(np.random.PCG64(sampling.seed).advance(len(history)))
            draws[row] = (
                max(sampling.temperature, _LEAST_TEMPERATURE),
                min(sampling.top_k, 1 << 30),  # more than any vocabulary
                sampling.top_p * _ALMOST_ONE if sampling.top_p < 1 else 1,  # lest rounding leave an exact sum short
                np.minimum(random.random(MAX_STEPS), _ALMOST_ONE),
            )
    return draws.view(np.float32).reshape(len(samplings), -1)


@functools.lru_cache(maxsize=2)
def _joined(biases: frozenset[LogitBias], vocabulary_size: int) -> tuple[Floats, dict[LogitBias, int]]:
    """The biases' tables end to end, and the index at which each begins."""
    edges = np.zeros(-(-sum(len(bias.table) for bias in biases) // _ROW_EDGES) * _ROW_EDGES, EDGE)
    firsts = {}
    first = 0
    for bias in biases:
        own = edges[first : first + len(bias.table)]
        own[:] = bias.table
        own["next_state"] += first
        own["stop"] += first
        firsts[bias] = first
        first += len(own)
    if edges["token"].max() >= vocabulary_size:
        raise UsageError(f"a bias names token {edges['token'].max()}, and the model has only {vocabulary_size}")
    return edges.view(np.float32).reshape(len(edges) // _ROW_EDGES, -1), firsts
