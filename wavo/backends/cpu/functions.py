"""Element-wise arithmetic, in place and in few passes."""

import functools
from collections.abc import Callable

import numpy as np

from wavo.nn.ops import Function, Norm
from wavo.nn.weights import Floats

# GELU is x (1 + tanh(x P(x²))) / 2. NumPy has no erf; this minimax P is within 4e-6 of the exact form.
_EXACT_GELU = (1.11908178e-06, -3.05809992e-05, -1.24861672e-04, 3.64687910e-02, 7.97828136e-01)
_TANH_GELU = (0.044715 * (2 / np.pi) ** 0.5, (2 / np.pi) ** 0.5)


def _gelu(x: Floats, polynomial: tuple[float, ...]) -> None:
    squares = np.square(x)
    inner = squares * polynomial[0]
    for coefficient in polynomial[1:-1]:
        inner += coefficient
        inner *= squares
    inner += polynomial[-1]
    inner *= x
    np.tanh(inner, out=inner)
    inner += 1
    x *= inner
    x *= 0.5


def _silu(x: Floats) -> None:
    x *= 0.5
    x += x * np.tanh(x)


FUNCTIONS: dict[Function, Callable[[Floats], object]] = {
    "tanh": lambda x: np.tanh(x, out=x),
    "asinh": lambda x: np.arcsinh(x, out=x),
    "gelu": lambda x: _gelu(x, _EXACT_GELU),
    "gelu_tanh": lambda x: _gelu(x, _TANH_GELU),
    "silu": _silu,
}
_BLOCK = 1 << 16  # values that stay in a core's cache; in smaller blocks, threads queue for the interpreter


def activate(x: Floats, function: Function, scale: float = 1.0) -> None:
    rows = _BLOCK // x.shape[1] or 1
    for start in range(0, len(x), rows):
        block = x[start : start + rows]
        if scale != 1:
            block /= scale
        FUNCTIONS[function](block)
        if scale != 1:
            block *= scale


@functools.cache
def _ones(bits: int) -> Floats:
    return np.ones(1 << bits, np.float32)


def row_sums(x: Floats) -> Floats:
    """Through BLAS, which is several times faster than NumPy's own sum."""
    sums: Floats = x.dot(_ones(x.shape[1].bit_length())[: x.shape[1]])
    return sums


def normalise(x: Floats, norm: Norm) -> Floats:
    width = x.shape[1]
    if len(x) == 1:  # a decoder step: Python's scalars are several times cheaper than NumPy's
        out = x - row_sums(x).item() / width if norm.centred else x.copy()
        out *= ((out.dot(out[0]).item() / width + norm.epsilon) or np.nan) ** -0.5
    else:
        out = x - (row_sums(x) / width)[:, None] if norm.centred else x.copy()
        out *= ((np.vecdot(out, out) / width + norm.epsilon) ** -0.5)[:, None]
    # With equal shapes, as for one row, NumPy sets up no iterator.
    scaled: Floats = np.multiply(out, norm.weight[None], out=out)
    return scaled
