"""Sums the results of one row's experts, by the softmax of their scores."""

from dataclasses import dataclass

from wavo.backends.native.kernels.parts.functions import exp
from wavo.backends.native.kernels.parts.ranks import rank_of
from wavo.backends.native.language import (
    Floats,
    Kernel,
    Task,
    Type,
    Variable,
    constant,
    loop,
    maximum,
    multiply_add,
    strips,
    when,
)


@dataclass(frozen=True)
class Mix(Kernel):
    experts: int
    chosen: int
    width: int

    def write(self, task: Task, source: Floats, scores: Floats, out: Floats) -> None:
        scores, mixed = scores + task.number * self.experts, out + task.number * self.width
        best, total = Variable(scores[0]), Variable(0.0)
        for expert in loop(1, self.experts):
            best.set(maximum(best, scores[expert]))
        for at, lanes in strips(self.width):
            mixed[at] = constant(0, Type("float", lanes))
        for expert in loop(0, self.experts):
            rank = rank_of(scores, self.experts, expert)
            with when(rank < self.chosen):
                weight, result = exp(scores[expert] - best), source + (task.number * self.chosen + rank) * self.width
                total += weight
                for at, lanes in strips(self.width):
                    mixed[at] = multiply_add(result.vector(at, lanes), weight, mixed.vector(at, lanes))
        for at, lanes in strips(self.width):
            mixed[at] = mixed.vector(at, lanes) / total
