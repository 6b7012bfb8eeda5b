"""Where an expert stands among a row's scores."""

from wavo.backends.native.language import Floats, Value, Variable, constants, select, strips, zeros


def rank_of(scores: Floats, count: int, expert: Value) -> Value:
    """How many come before it. If some are NaN, several may share a rank, but no rank is negative."""
    own, before = scores[expert], Variable(zeros("i32"))
    for at, lanes in strips(count):
        others, is_earlier = scores.vector(at, lanes), constants(range(lanes), "i32") < (expert - at).to("i32")
        before += select(is_earlier, others >= own, others > own).to("i32", signed=False).padded()
    return before.sum().to("i64")
