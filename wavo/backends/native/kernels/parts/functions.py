"""Functions of vectors: elementary ones, means and variances, and rounding to 16-bit integers."""

import math
from collections.abc import Callable, Sequence
from functools import reduce

from wavo.backends.native.language.arrays import Floats
from wavo.backends.native.language.control import strips
from wavo.backends.native.language.values import (
    Value,
    Variable,
    constant,
    maximum,
    minimum,
    multiply_add,
    select,
    sqrt,
    zeros,
)
from wavo.graph.ops import LEAST_POWER, Function

# Elementary functions on vectors, to about seven digits. Each passes NaN on.

ROUNDER = 1.5 * 2**23  # added to a float, it leaves the nearest integer in the low bits
UNSEEN = -1e30  # the attention score of a key that is out of sight
EXP_LIMIT = 60.0  # below exp(-60), products turn subnormal, and Intel's cores crawl on those
_EXP2 = (1.326472e-3, 9.671513e-3, 5.550734e-2, 2.402212e-1, 6.931470e-1, 1.0)  # 2^x on [-1/2, 1/2]
# GELU is x sigmoid(2x P(x²)). The first P is a minimax fit, within 4e-6 of the form with erf.
_EXACT_GELU = (1.11908178e-06, -3.05809992e-05, -1.24861672e-04, 3.64687910e-02, 7.97828136e-01)
_TANH_GELU = (0.044715 * (2 / math.pi) ** 0.5, (2 / math.pi) ** 0.5)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The highest power comes first."""
    total = constant(coefficients[0], x.type)
    for coefficient in coefficients[1:]:
        total = multiply_add(total, x, coefficient)
    return total


def exp(x: Value) -> Value:
    """For x up to 60; it never falls below exp(-60)."""
    x = maximum(x, -EXP_LIMIT)
    rounded = multiply_add(x, math.log2(math.e), ROUNDER)
    fraction = multiply_add(x, math.log2(math.e), ROUNDER - rounded)
    power_of_two = ((rounded.bits_as("i32") + 127) << 23).bits_as("float")
    return polynomial(fraction, _EXP2) * power_of_two


def log(x: Value) -> Value:
    """For positive, normal x."""
    bits = x.bits_as("i32")
    exponent = ((bits + 0x4AFB0D) >> 23) - 127  # leaves a mantissa between √½ and √2
    mantissa = (bits - (exponent << 23)).bits_as("float")
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * polynomial(ratio * ratio, [2 / power for power in (9, 7, 5, 3, 1)])
    return multiply_add(exponent.to("float"), math.log(2), series) + (x - x)  # the last is NaN if x is not finite


def sigmoid(x: Value) -> Value:
    return _over_one_plus_exp(constant(1.0), -x)


def tanh(x: Value) -> Value:
    near_zero = x * polynomial(x * x, (-17 / 315, 2 / 15, -1 / 3, 1))  # where the subtraction would lose digits
    return select(abs(x) < 0.2, near_zero, 1 - _over_one_plus_exp(constant(2.0), 2 * x))


def capped(x: Value, cap: float) -> Value:
    """Softly; a cap of 0 is none."""
    return tanh(x * (1 / cap)) * cap if cap else x


def sunk(sink: Value, highest: Value) -> Value:
    """What an attention sink adds to the total of a softmax whose scores are counted from `highest`."""
    return exp(minimum(sink - highest, EXP_LIMIT))


def asinh(x: Value) -> Value:
    size = log(abs(x) + sqrt(multiply_add(x, x, 1)))
    return select(x < 0, -size, size)


def _gelu(x: Value, coefficients: Sequence[float]) -> Value:
    return _over_one_plus_exp(x, x * polynomial(x * x, [-2 * coefficient for coefficient in coefficients]))


def _over_one_plus_exp(numerator: Value, x: Value) -> Value:
    return numerator / (1 + exp(minimum(x, EXP_LIMIT)))


FUNCTIONS: dict[Function, Callable[[Value], Value]] = {
    "tanh": tanh,
    "asinh": asinh,
    "gelu": lambda x: _gelu(x, _EXACT_GELU),
    "gelu_tanh": lambda x: _gelu(x, _TANH_GELU),
    "gelu_sigmoid": lambda x: _over_one_plus_exp(x, -1.702 * x),
    "silu": lambda x: _over_one_plus_exp(x, -x),
    "relu": lambda x: maximum(x, 0),
    "square": lambda x: x * x,
    "log10": lambda x: log(maximum(x, LEAST_POWER)) * math.log10(math.e),
}


# What the norms share.


def mean_and_variance(x: Floats, width: int, centred: bool) -> tuple[Value, Value]:
    """In two passes, which keeps the variance exact beside a large mean. Unless `centred`, the mean counts as 0."""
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


# Floats as 16-bit integers with a scale: each is off by at most 1 in 65,534 of the largest.

LARGEST_CODE = 32767
_TINY = 40 << 23  # the bits of 2^-87: values that are all smaller get their scale from this


def rounded(vectors: Sequence[Value]) -> tuple[list[Value], Value]:
    """The integers, and the scale that they share."""
    largest = largest_of(size_bits(vectors))
    factor = LARGEST_CODE / largest
    return [nearest(vector, factor).to("i16") for vector in vectors], largest * (1 / LARGEST_CODE)


def size_bits(vectors: Sequence[Value]) -> Value:
    """Each lane's greatest size, as bits. NaN and infinity are then the largest, so they reach the scale."""
    return reduce(maximum, (abs(vector).padded().bits_as("i32") for vector in vectors))


def largest_of(sizes: Value) -> Value:
    """The greatest of `size_bits`, as a float."""
    return maximum(sizes.max(), _TINY).bits_as("float")


def nearest(vector: Value, factor: Value) -> Value:
    """The integer nearest to each product, in the low half of its lane."""
    return multiply_add(vector, factor, ROUNDER).bits_as("i32")


def paired(first: Value, second: Value) -> Value:
    """Two results of `nearest`, side by side in each lane."""
    return first & 0xFFFF | second << 16
