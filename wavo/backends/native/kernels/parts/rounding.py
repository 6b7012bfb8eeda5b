"""Floats as 16-bit integers with a scale: each is off by at most 1 in 65,534 of the largest."""

from collections.abc import Sequence
from functools import reduce

from wavo.backends.native.kernels.parts.functions import ROUNDER
from wavo.backends.native.language import Value, maximum, multiply_add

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
