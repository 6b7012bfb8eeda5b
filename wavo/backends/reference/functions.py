"""The activation functions, as they are defined."""

from collections.abc import Callable

import numpy as np

from wavo.graph.ops import LEAST_POWER, Function
from wavo.graph.weights import Floats


def sigmoid(x: Floats) -> Floats:
    result: Floats = 1 / (1 + np.exp(-x))
    return result


def _erf(x: Floats) -> Floats:
    """NumPy has none. This is formula 7.1.26 of Abramowitz and Stegun, which is within 2e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    erf: Floats = np.copysign(1 - series * np.exp(-x * x), x)
    return erf


FUNCTIONS: dict[Function, Callable[[Floats], Floats]] = {
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "gelu": lambda x: x * (1 + _erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))) / 2,
    "gelu_sigmoid": lambda x: x * sigmoid(1.702 * x),
    "silu": lambda x: x * sigmoid(x),
    "relu": lambda x: np.maximum(x, 0),
    "square": np.square,
    "log10": lambda x: np.log10(np.maximum(x, LEAST_POWER)),
}
