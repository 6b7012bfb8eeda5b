"""Functions of vectors: elementary functions, means and variances, and rounding to 16-bit integers.

The elementary functions are accurate to about seven digits, and pass NaN on.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from wavo.backends.native.language.arrays import Floats
from wavo.backends.native.language.control import strips
from wavo.backends.native.language.values import (
    Value,
    Variable,
    constant,
    constants,
    maximum,
    minimum,
    multiply_add,
    select,
    sqrt,
    zeros,
)
from wavo.graph.ops import LEAST_POWER, Function

LARGEST_CODE = 32767  # a code is the 16-bit integer that a float is rounded to
_TINY = 40 << 23  # the bits of 2^-87, the least result of `largest_of`, so that dividing by it is safe
_ROUNDER = 1.5 * 2**23  # adding this to a float leaves the nearest integer in the low bits
MASKED = -1e30  # the attention score of a key that the query may not see
EXP_LIMIT = 60.0  # `exp` stops at e^-60: less would make products subnormal, which is very slow on Intel's cores
_EXP2 = (1.326472e-3, 9.671513e-3, 5.550734e-2, 2.402212e-1, 6.931470e-1, 1.0)  # a polynomial for 2^x on [-1/2, 1/2]
# GELU is x sigmoid(2x P(x²)), where P has these coefficients. The exact one is fitted to within 4e-6 of erf's form.
_EXACT_GELU = (1.11908178e-06, -3.05809992e-05, -1.24861672e-04, 3.64687910e-02, 7.97828136e-01)
_TANH_GELU = (0.044715 * (2 / math.pi) ** 0.5, (2 / math.pi) ** 0.5)


def lane_numbers(lanes: int) -> Value:
    return constants(range(lanes), "i32")


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluates a polynomial by Horner's rule. The highest power's coefficient comes first."""
    total = constant(coefficients[0], x.type)
    for coefficient in coefficients[1:]:
        total = multiply_add(total, x, coefficient)
    return total


def exp(x: Value) -> Value:
    """e^x, for x up to 60. The result never falls below e^-60."""
    x = maximum(x, -EXP_LIMIT)
    whole = multiply_add(x, math.log2(math.e), _ROUNDER)  # e^x = 2^(n + fraction), and the low bits here are n
    fraction = multiply_add(x, math.log2(math.e), _ROUNDER - whole)
    power_of_two = ((whole.bits_as("i32") + 127) << 23).bits_as("float")  # n, biased, in a float's exponent field
    return _polynomial(fraction, _EXP2) * power_of_two


def log(x: Value) -> Value:
    """The natural logarithm of a positive, normal x."""
    bits = x.bits_as("i32")
    exponent = ((bits + 0x4AFB0D) >> 23) - 127  # adding the bits of 1 less those of √½ leaves a mantissa in [√½, √2)
    mantissa = (bits - (exponent << 23)).bits_as("float")
    ratio = (mantissa - 1) / (mantissa + 1)  # log(mantissa) = 2 (ratio + ratio³/3 + ratio⁵/5 + …)
    series = ratio * _polynomial(ratio * ratio, [2 / power for power in (9, 7, 5, 3, 1)])
    return multiply_add(exponent.to("float"), math.log(2), series) + (x - x)  # x - x is NaN if x is not finite


def sigmoid(x: Value) -> Value:
    return _over_one_plus_exp(constant(1.0), -x)


def tanh(x: Value) -> Value:
    near_zero = x * _polynomial(x * x, (-17 / 315, 2 / 15, -1 / 3, 1))  # Taylor's series: subtracting would lose digits
    return select(abs(x) < 0.2, near_zero, 1 - _over_one_plus_exp(constant(2.0), 2 * x))


def lstm_cell(gates: Sequence[Value], cell: Value) -> tuple[Value, Value]:
    """The next hidden state and cell, from the input, forget, cell and output gates."""
    i, f, g, o = gates
    cell = sigmoid(f) * cell + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(cell), cell


def capped(x: Value, cap: float) -> Value:
    """The soft cap, cap × tanh(x / cap). A cap of 0 leaves x as it is."""
    return tanh(x * (1 / cap)) * cap if cap else x


def sink_weight(sink: Value, highest: Value) -> Value:
    """What an attention sink adds to the total of a softmax from whose scores `highest` is subtracted."""
    return exp(minimum(sink - highest, EXP_LIMIT))


def asinh(x: Value) -> Value:
    magnitude = log(abs(x) + sqrt(multiply_add(x, x, 1)))
    return select(x < 0, -magnitude, magnitude)


def _gelu(x: Value, coefficients: Sequence[float]) -> Value:
    return _over_one_plus_exp(x, x * _polynomial(x * x, [-2 * coefficient for coefficient in coefficients]))


def _over_one_plus_exp(numerator: Value, x: Value) -> Value:
    return numerator / (1 + exp(minimum(x, EXP_LIMIT)))


FUNCTIONS: dict[Function, Callable[[Value], Value]] = {
    "tanh": tanh,
    "sigmoid": sigmoid,
    "asinh": asinh,
    "gelu": lambda x: _gelu(x, _EXACT_GELU),
    "gelu_tanh": lambda x: _gelu(x, _TANH_GELU),
    "gelu_sigmoid": lambda x: _over_one_plus_exp(x, -1.702 * x),  # GELU's usual approximation, x sigmoid(1.702 x)
    "silu": lambda x: _over_one_plus_exp(x, -x),
    "relu": lambda x: maximum(x, 0),
    "half": lambda x: x * 0.5,
    "square": lambda x: x * x,
    "log10": lambda x: log(maximum(x, LEAST_POWER)) * math.log10(math.e),
}


def mean_and_variance(x: Floats, width: int, centred: bool) -> tuple[Value, Value]:
    """The mean (0 unless `centred`) and the variance. Two passes keep the variance exact beside a large mean."""
    mean = constant(0.0)
    if centred:
        total = Variable(zeros())
        for at, lanes in strips(width):
            total += x.vector(at, lanes).padded()
        mean = total.sum() / width
    squares = Variable(zeros())
    for at, lanes in strips(width):
        deviation = (x.vector(at, lanes) - mean).padded()
        squares.set(multiply_add(deviation, deviation, squares))
    return mean, squares.sum() / width


def rounded(vectors: Sequence[Value]) -> tuple[list[Value], Value]:
    """Rounds to 16-bit integers, each off by at most 1/65,534 of the largest. Returns them and their shared scale."""
    largest = largest_of(magnitude_bits(vectors))
    factor = LARGEST_CODE / largest
    return [nearest(vector, factor).to("i16") for vector in vectors], largest * (1 / LARGEST_CODE)


def magnitude_bits(vectors: Sequence[Value]) -> Value:
    """The bits of each lane's greatest magnitude. As bits, NaN and infinity are largest, so they reach the scale."""
    return reduce(maximum, (abs(vector).padded().bits_as("i32") for vector in vectors))


def largest_of(magnitudes: Value) -> Value:
    """The greatest of `magnitude_bits`, as a float."""
    return maximum(magnitudes.max(), _TINY).bits_as("float")


def nearest(vector: Value, factor: Value) -> Value:
    """Rounds vector × factor to integers, each in the low 16 bits of its lane."""
    return multiply_add(vector, factor, _ROUNDER).bits_as("i32")


def paired(first: Value, second: Value) -> Value:
    """Packs two results of `nearest` side by side in each lane."""
    return (first & 0xFFFF) | (second << 16)
