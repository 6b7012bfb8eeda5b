"""The maximum and softmax of a row's logits, and other parts of the sampling and search kernels."""

from collections.abc import Sequence
from typing import NamedTuple

from wavo.backends.native.kernels.parts.functions import exp, lane_numbers, log
from wavo.backends.native.language.arrays import Floats
from wavo.backends.native.language.control import strips, when
from wavo.backends.native.language.values import Type, Value, Variable, constant, maximum, minimum, select, zeros
from wavo.backends.native.language.writer import target

_NEGLIGIBLE = 25.0  # logits this far below the highest may be skipped: a million of them would add about 1e-5


class Softmax(NamedTuple):
    highest: Value
    log_total: Value  # log(sum(exp(logit - highest)))
    is_finite: Value  # whether every logit is finite

    def logprob(self, logit: Value) -> Value:
        return logit - self.highest - self.log_total


def softmax_of(logits: Floats, tokens: int) -> Softmax:
    highest = highest_of(logits, tokens)
    total = Variable(zeros())
    nan_check = Variable(zeros())
    for at, count in strips(tokens):
        x = logits.vector(at, count)
        with when((x > highest - _NEGLIGIBLE).any()):
            total += exp(x - highest).padded()
        nan_check += (x - x).padded()  # NaN if a logit is not finite
    return Softmax(highest, log(total.sum()), nan_check.sum().equals(0))


def highest_of(scores: Floats, count: int) -> Value:
    highest = Variable(scores[0].spread(target().lanes))
    for at, lanes in strips(count):
        highest.set(maximum(highest, edge_padded(scores.vector(at, lanes))))
    return highest.max()


def first_with(score: Value, scores: Floats, count: int) -> Value:
    """The first index that has this score."""
    first = Variable(constant(count - 1, Type("i32", target().lanes)))  # a valid index, even if NaN matches none
    for at, lanes in strips(count):
        indices = edge_padded(lane_numbers(lanes)) + (at.to("i32") if isinstance(at, Value) else at)
        first.set(select(edge_padded(scores.vector(at, lanes)).equals(score), minimum(first, indices), first))
    return -(-first).max().to("i64")  # the least lane


def edge_padded(x: Value) -> Value:
    """Pads a short vector to the target's width by repeating its last lane."""
    return x.shuffled(min(lane, x.type.lanes - 1) for lane in range(target().lanes))


def is_among(token: Value, tokens: Sequence[Value | int]) -> Value:
    found = constant(0, Type("i1"))
    for other in tokens:
        found |= token.equals(other)
    return found
