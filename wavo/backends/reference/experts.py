"""Routes rows to their experts, and mixes what comes back."""

import numpy as np
from numpy.typing import NDArray

from wavo.backends.reference.functions import FUNCTIONS
from wavo.graph import ops
from wavo.graph.weights import Floats


def experts(op: ops.Experts, x: Floats, scores: Floats) -> Floats:
    """Only the experts that are chosen are decoded, and none is kept."""
    linear, routes = op.linear, _routes(scores, op.chosen)
    inputs = np.broadcast_to(x.reshape(len(x), -1, op.in_width), (len(x), op.chosen, op.in_width))
    biases = np.zeros(linear.columns, np.float32) if linear.bias is None else linear.bias
    out = np.empty((len(x), op.chosen, op.width), np.float32)
    for expert in np.unique(routes):
        own = slice(expert * op.width, (expert + 1) * op.width)
        value, *gates = (
            inputs[routes == expert] @ weight[own].floats().T + bias[own]
            for weight, bias in zip(linear.weights, biases.reshape(len(linear.weights), -1), strict=True)
        )
        if linear.gate:
            value = (value.clip(-op.limit, op.limit) + 1) * FUNCTIONS[linear.gate](np.minimum(gates[0], op.limit))
        out[routes == expert] = value
    return out.reshape(len(x), op.out.width)


def mix(op: ops.Mix, results: Floats, scores: Floats) -> Floats:
    best = np.take_along_axis(scores, _routes(scores, op.chosen), axis=1)
    weights = np.exp(best - scores.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    mixed: Floats = np.einsum("rc,rcw->rw", weights, results.reshape(len(results), op.chosen, op.out.width))
    return mixed


def _routes(scores: Floats, chosen: int) -> NDArray[np.intp]:
    return np.argsort(-scores, axis=1, kind="stable")[:, :chosen]
