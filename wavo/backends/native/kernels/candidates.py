"""One row's few best tokens, in a single pass that keeps them sorted."""

from dataclasses import dataclass

from wavo.backends.native.kernels.parts.bias import Edges
from wavo.backends.native.kernels.parts.logits import softmax_of
from wavo.backends.native.kernels.parts.rows import Table
from wavo.backends.native.kernels.parts.search import CandidateList
from wavo.backends.native.language import (
    Floats,
    Kernel,
    Task,
    Value,
    Variable,
    Words,
    loop,
    maximum,
    repeat_while,
    select,
    strips,
    when,
)
from wavo.backends.native.targets import Target
from wavo.graph.ops import NOT_FINITE
from wavo.graph.search import DEAD


@dataclass(frozen=True)
class Candidates(Kernel):
    tokens: int
    kept: int
    is_biased: bool

    def scratch_bytes(self, target: Target) -> int:
        return 12 * self.kept + 4 * self.tokens * self.is_biased

    def write(self, task: Task, table: Table, source: Floats, edges: Edges, out: CandidateList) -> None:
        row = task.number
        scores = logits = source + row * self.tokens
        best_tokens = task.scratch.view(Words)
        best_scores = (best_tokens + self.kept).view(Floats)
        if self.is_biased:
            scores = best_scores + self.kept
            for at, lanes in strips(self.tokens):
                scores[at] = logits.vector(at, lanes)
            edges.add_bias(table.get(row, "state"), table.get(row, "fallback_state"), logits, scores)

        for rank in loop(0, self.kept):
            best_tokens[rank] = 0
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
        """After its equals, which have lower ids."""
        rank = Variable(self.kept - 1)
        with when(score > best_scores[rank]):
            with repeat_while(lambda: (rank > 0) & (score > best_scores[maximum(rank - 1, 0)])):
                best_tokens[rank] = best_tokens[rank - 1]
                best_scores[rank] = best_scores[rank - 1]
                rank += -1
            best_tokens[rank] = token
            best_scores[rank] = score
