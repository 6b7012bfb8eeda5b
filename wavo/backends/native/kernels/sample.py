"""Samples a row's token, greedily or at random; or lists its few best tokens, as candidates for a beam search."""

import functools
import operator
from dataclasses import dataclass

from wavo.backends.native.kernels.parts.functions import EXP_LIMIT, exp, lane_numbers
from wavo.backends.native.kernels.parts.logits import first_with, highest_of, is_among, softmax_of
from wavo.backends.native.kernels.parts.records import CandidateList, Edges, Records, Table
from wavo.backends.native.kernels.prepare import copy
from wavo.backends.native.language.arrays import Floats, Words
from wavo.backends.native.language.control import Kernel, Task, loop, repeat_while, strips, when
from wavo.backends.native.language.values import Type, Value, Variable, constant, maximum, minimum, select, zeros
from wavo.backends.native.language.writer import target
from wavo.backends.native.targets import Target
from wavo.graph.ops import DRAW, MAX_STEPS, NOT_FINITE
from wavo.graph.search import DEAD

_SUMS = 4  # vectors summed side by side, to hide the latency of addition
_TWO = 1 << 30  # the bits of 2.0, which is above every weight. Positive floats sort in the same order as their bits


class _Draws(Records):
    layout = DRAW

    def token(self, row: Value, step: Value, scores: Floats, tokens: int, best: Value) -> Value:
        """Samples a token, turning the scores into weights in place. Top-k and top-p use bisection, not a sort."""
        inverse_temperature = 1 / self.get(row, "temperature")
        for at, count in strips(tokens):
            x = (scores.vector(at, count) - best) * inverse_temperature
            scores[at] = select(x > -EXP_LIMIT, exp(x), 0.0)
        for spare in range(_SUMS):  # `_Measure.total` reads this far past the end
            scores[tokens + spare * target().lanes] = zeros()

        by_count = _Measure(scores, tokens, is_count=True)
        by_weight = _Measure(scores, tokens, is_count=False)
        top_k, top_p = self.get(row, "top_k"), self.get(row, "top_p")
        has_top_k = (top_k > 0) & (top_k < tokens)
        has_top_p = top_p < 1
        with when(has_top_k):  # `by_rank` must be a `Value`, so this condition stands in for True
            _keep_through(scores, tokens, by_count.find(top_k - 1, by_rank=has_top_k))
        with when(has_top_p):  # likewise
            _keep_through(scores, tokens, by_weight.find(top_p * by_weight.total(), by_rank=has_top_p))
        # The order is the reference back end's, so that a draw gives the same token: by rank with top-p, else by id.
        return by_weight.find(self.get(row, "uniforms", step) * by_weight.total(), by_rank=has_top_p)


@dataclass(frozen=True)
class _Measure:
    """Running totals over the tokens. Each token adds one if `is_count` (for top-k), and otherwise its weight."""

    weights: Floats
    tokens: int  # the size of the vocabulary
    is_count: bool

    def total(self, low: Value | int = 0) -> Value:
        """The total over the tokens whose weights, as bits, are at least `low`."""
        lanes = target().lanes
        sums = [Variable(zeros()) for _ in range(_SUMS)]
        for at in loop(0, self.tokens, _SUMS * lanes):
            for index, partial in enumerate(sums):
                weights = self.weights.vector(at + index * lanes)
                partial += select(weights.bits_as("i32") >= low, self._amount(weights), 0.0)
        return functools.reduce(operator.add, sums).sum()

    def find(self, goal: Value, by_rank: Value) -> Value:
        """The token at which the running total passes the goal, going by falling weight if `by_rank`, else by id."""
        low, high = (Variable(constant(bits, Type("i32"))) for bits in (0, _TWO))  # bounds on the weight sought
        # `total` at each bound. No token adds more than 1, so their number is a safe overestimate to start from.
        total_from_low, total_from_high = Variable(float(self.tokens)), Variable(0.0)

        def can_narrow() -> Value:  # whether [low, high) spans several weights, and may hold several tokens
            # Two tokens add at least twice the amount at `low`; 1.5 in place of 2 leaves room for rounding.
            return (high - low > 1) & (total_from_low - total_from_high > 1.5 * self._amount(low.bits_as("float")))

        with repeat_while(lambda: by_rank & can_narrow()):
            middle = (low + high) >> 1
            total = self.total(middle)
            is_past = total > goal
            low.set(select(is_past, middle, low))
            total_from_low.set(select(is_past, total, total_from_low))
            high.set(select(is_past, high, middle))
            total_from_high.set(select(is_past, total_from_high, total))

        lanes = target().lanes
        remaining = (goal - total_from_high).to("double")  # the tokens still within the bounds are taken by id
        vector, remaining = self._scan(constant(0), constant(self.tokens), lanes, low, high, remaining)
        token, _ = self._scan(vector, minimum(vector + lanes, self.tokens), 1, low, high, remaining)
        return token

    def _scan(self, start: Value, stop: Value, lanes: int, low: Value, high: Value, goal: Value) -> tuple[Value, Value]:
        """Sums weights in [low, high), `lanes` at a time. Returns where the goal is passed, and what was left of it."""
        found = Variable(start)
        remaining_at_found = Variable(goal)
        remaining = Variable(goal)
        for at in loop(start, stop, lanes):
            weights = self.weights.vector(at, lanes)
            bits = weights.bits_as("i32")
            amount = select((bits >= low) & (bits < high), self._amount(weights), 0.0).sum().to("double")
            is_reached = (amount > 0) & (remaining >= 0)
            found.set(select(is_reached, at, found))
            remaining_at_found.set(select(is_reached, remaining, remaining_at_found))
            remaining.set(remaining - amount)
        return found, remaining_at_found

    def _amount(self, weights: Value) -> Value:
        return constant(1.0, weights.type) if self.is_count else weights


def _keep_through(weights: Floats, tokens: int, last: Value) -> None:
    """Zeroes the weight of every token that ranks after `last`."""
    least = weights[last]
    lanes = target().lanes
    for at in loop(0, tokens, lanes):
        x = weights.vector(at)
        is_no_later = lane_numbers(lanes) <= (last - at).to("i32")
        weights[at] = select((x > least) | (x.equals(least) & is_no_later), x, 0.0)


@dataclass(frozen=True)
class Sample(Kernel):
    tokens: int  # the size of the vocabulary
    end_tokens: tuple[int, ...]
    is_biased: bool = False  # whether there is a logit bias, which `edges` holds
    is_sampled: bool = False  # whether `draws` holds each row's temperature, top-k, top-p and random numbers

    @property
    def changes_scores(self) -> bool:
        return self.is_biased or self.is_sampled

    def scratch_bytes(self, target: Target) -> int:  # the scores, then the zeros that `_Draws.token` pads them with
        return 4 * (self.tokens + _SUMS * target.lanes) if self.changes_scores else 0

    def write(self, task: Task, table: Table, source: Floats, edges: Edges, draws: _Draws, out: Floats) -> Value:
        """Chooses one row's token, and advances the row to the next step. Returns whether it is an end token."""
        row = task.number
        scores = logits = source + row * self.tokens
        step, state, fallback = (table.get(row, column) for column in ("step", "state", "fallback_state"))
        softmax = softmax_of(logits, self.tokens)
        best = softmax.highest
        if self.changes_scores:
            scores = task.scratch.view(Floats)
            copy(logits, scores, self.tokens)
        if self.is_biased:
            edges.add_bias(state, fallback, logits, scores)
            best = highest_of(scores, self.tokens)
        token = Variable(first_with(best, scores, self.tokens))
        if self.is_sampled:
            with when((draws.get(row, "temperature") > 0) & softmax.is_finite):
                token.set(draws.token(row, step, scores, self.tokens, best))

        pair = out + 2 * (row * MAX_STEPS + step)  # the token and its log-probability
        pair[0] = select(softmax.is_finite, token, NOT_FINITE).to("float")
        pair[1] = softmax.logprob(logits[token])
        table.set(row, "token", token)
        if self.is_biased:
            _, next_state = edges.follow(state, fallback, token)
            table.set(row, "state", next_state)
        table.advance(row)
        return is_among(token, self.end_tokens)


@dataclass(frozen=True)
class Candidates(Kernel):
    tokens: int  # the size of the vocabulary
    kept: int  # candidates listed for each row
    is_biased: bool  # whether there is a logit bias, which `edges` holds

    def scratch_bytes(self, target: Target) -> int:
        return 12 * self.kept + 4 * self.tokens * self.is_biased  # 8 + 4 bytes for each kept token, then any scores

    def write(self, task: Task, table: Table, source: Floats, edges: Edges, out: CandidateList) -> None:
        """Finds one row's `kept` best tokens, in a single pass that keeps them sorted."""
        row = task.number
        scores = logits = source + row * self.tokens
        best_tokens = task.scratch.view(Words)
        best_scores = (best_tokens + self.kept).view(Floats)
        if self.is_biased:
            scores = best_scores + self.kept
            copy(logits, scores, self.tokens)
            edges.add_bias(table.get(row, "state"), table.get(row, "fallback_state"), logits, scores)

        for rank in loop(0, self.kept):
            best_tokens[rank] = 0  # a valid id, in case NaN scores leave a rank unfilled
            best_scores[rank] = DEAD
        for at, lanes in strips(self.tokens):
            with when((scores.vector(at, lanes) > best_scores[self.kept - 1]).any()):
                for token in loop(at, at + lanes):
                    self._insert(token, scores[token], best_tokens, best_scores)

        softmax = softmax_of(logits, self.tokens)
        for rank in loop(0, self.kept):
            token = best_tokens[rank]
            out.set(row * self.kept + rank, "token", select(softmax.is_finite, token, NOT_FINITE))
            out.set(row * self.kept + rank, "logprob", softmax.logprob(logits[token]))

    def _insert(self, token: Value, score: Value, best_tokens: Words, best_scores: Floats) -> None:
        """Inserts a token that beats the worst so far. It goes after any of equal score, which have lower ids."""
        rank = Variable(self.kept - 1)
        with when(score > best_scores[rank]):
            # `&` evaluates both sides, so `maximum` keeps the read in bounds at rank 0.
            with repeat_while(lambda: (rank > 0) & (score > best_scores[maximum(rank - 1, 0)])):
                best_tokens[rank] = best_tokens[rank - 1]
                best_scores[rank] = best_scores[rank - 1]
                rank += -1  # a `Variable` has no `-=`
            best_tokens[rank] = token
            best_scores[rank] = score
