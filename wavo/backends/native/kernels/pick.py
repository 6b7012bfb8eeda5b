"""Chooses one row's token, and advances the row to the next step."""

from dataclasses import dataclass

from wavo.backends.native.kernels.parts.bias import Edges
from wavo.backends.native.kernels.parts.logits import filled, highest_of, is_among, softmax_of
from wavo.backends.native.kernels.parts.rows import Table
from wavo.backends.native.kernels.parts.sampling import SPARE_VECTORS, Draws
from wavo.backends.native.language import (
    Floats,
    Kernel,
    Task,
    Type,
    Value,
    Variable,
    constant,
    constants,
    minimum,
    select,
    strips,
    target,
    when,
)
from wavo.backends.native.targets import Target
from wavo.graph.ops import MAX_STEPS, NOT_FINITE


@dataclass(frozen=True)
class Pick(Kernel):
    tokens: int
    end_tokens: tuple[int, ...]
    is_biased: bool = False
    is_sampled: bool = False

    @property
    def changes_scores(self) -> bool:
        return self.is_biased or self.is_sampled

    def scratch_bytes(self, target: Target) -> int:
        return 4 * (self.tokens + SPARE_VECTORS * target.lanes) if self.changes_scores else 0

    def write(self, task: Task, table: Table, source: Floats, edges: Edges, draws: Draws, out: Floats) -> Value:
        row = task.number
        scores = logits = source + row * self.tokens
        step, state, fallback = (table.get(row, column) for column in ("step", "state", "fallback_state"))
        softmax = softmax_of(logits, self.tokens)
        best = softmax.highest
        if self.changes_scores:
            scores = task.scratch.view(Floats)
            for at, count in strips(self.tokens):
                scores[at] = logits.vector(at, count)
        if self.is_biased:
            edges.add_bias(state, fallback, logits, scores)
            best = highest_of(scores, self.tokens)
        token = Variable(_first_with(best, scores, self.tokens))
        if self.is_sampled:
            with when((draws.get(row, "temperature") > 0) & softmax.is_finite):
                token.set(draws.token(row, step, scores, self.tokens, best))

        pair = out + 2 * (row * MAX_STEPS + step)
        pair[0] = select(softmax.is_finite, token, NOT_FINITE).to("float")
        pair[1] = softmax.logprob(logits[token])
        table.set(row, "token", token)
        if self.is_biased:
            _, next_state = edges.follow(state, fallback, token)
            table.set(row, "state", next_state)
        table.advance(row)
        return is_among(token, self.end_tokens)


def _first_with(score: Value, scores: Floats, tokens: int) -> Value:
    first = Variable(constant(tokens - 1, Type("i32", target().lanes)))
    for at, count in strips(tokens):
        ids = filled(constants(range(count), "i32")) + (at.to("i32") if isinstance(at, Value) else at)
        first.set(select(filled(scores.vector(at, count)).equals(score), minimum(first, ids), first))
    return -(-first).max().to("i64")
