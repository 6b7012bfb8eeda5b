"""Decodes weights in GGML's tensor types, and in wavo's own I16 and I12. Each value is scale × code - minimum.

A block is a type's unit of storage. It has one group of 32 values, or eight in a K-quant. Each function decodes group
number `group` of its block, as one or two `Span`s. Offsets are in bytes, and follow the type's struct in GGML.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from wavo.backends.native.kernels.parts.blocks import I16, I16_SPAN, Block, from_half
from wavo.backends.native.language.values import Value, maximum, select

Loader = Callable[[Value], Value]  # takes an index below a span's `length`, and loads the code there


class Span(NamedTuple):
    """Values that share a scale and a minimum. Each loader in turn gives the codes of `length` of them."""

    loaders: Sequence[Loader]
    length: int
    scale: Value | None = None  # None if the codes are floats, which are the values themselves
    minimum: Value | None = None


def f32(block: Block, group: Value) -> list[Span]:
    return [Span([lambda at: block.unit(4 * at, "float")], 32)]


def f16(block: Block, group: Value) -> list[Span]:
    return [Span([lambda at: from_half(block.unit(2 * at, "i16"))], 32)]


def bf16(block: Block, group: Value) -> list[Span]:
    return [Span([lambda at: (block.unit(2 * at, "i16").to("i32", signed=False) << 16).bits_as("float")], 32)]


def q8_0(block: Block, group: Value) -> list[Span]:
    return [Span([lambda at: block.bytes(2 + at, signed=True)], 32, block.float16(0))]


def i16(block: Block, group: Value) -> list[Span]:  # not GGML's: convolutions' floats are rounded to it as they load
    def span(start: int) -> Span:  # a float scale, then 16-bit codes; products load two in one i32, at an even `at`
        return Span([lambda at: block.unit(start + 4 + 2 * at, "i32")], I16_SPAN, block.unit(start, "float"))

    return [span(0), span(I16.block_bytes // 2)]


def i12(block: Block, group: Value) -> list[Span]:  # a float scale, the codes' high bytes, then low nibbles as in Q4_0
    def code(half: int, at: Value) -> Value:
        return (block.bytes(4 + 16 * half + at, signed=True) << 4) | ((block.bytes(36 + at) >> (4 * half)) & 15)

    return [Span(_halves(code), 16, (block.integer(0, 2) | (block.integer(2, 2) << 16)).bits_as("float"))]


def q4_0(block: Block, group: Value) -> list[Span]:
    def code(half: int, at: Value) -> Value:  # a byte's low nibble is among the first 16 values, its high in the last
        return ((block.bytes(2 + at) >> (4 * half)) & 15) - 8

    return [Span(_halves(code), 16, block.float16(0))]


def q4_1(block: Block, group: Value) -> list[Span]:
    def code(half: int, at: Value) -> Value:
        return (block.bytes(4 + at) >> (4 * half)) & 15

    return [Span(_halves(code), 16, block.float16(0), -block.float16(2))]


def q5_0(block: Block, group: Value) -> list[Span]:
    def code(half: int, at: Value) -> Value:  # each code's fifth bit is in the 32-bit field at byte 2
        return (((block.bytes(6 + at) >> (4 * half)) & 15) | (block.bits(2 + 2 * half, at) << 4)) - 16

    return [Span(_halves(code), 16, block.float16(0))]


def q5_1(block: Block, group: Value) -> list[Span]:
    def code(half: int, at: Value) -> Value:
        return ((block.bytes(8 + at) >> (4 * half)) & 15) | (block.bits(4 + 2 * half, at) << 4)

    return [Span(_halves(code), 16, block.float16(0), -block.float16(2))]


def q4_k(block: Block, group: Value) -> list[Span]:
    def code(at: Value) -> Value:  # two groups share 32 bytes: the even one has the low nibbles
        return _field(block.bytes(16 + group // 2 * 32 + at), group % 2 * 4, 15)

    return [Span([code], 32, *_k_factors(block, group))]


def q5_k(block: Block, group: Value) -> list[Span]:
    def code(at: Value) -> Value:  # as in Q4_K; bit `group` of each byte from 16 to 47 is a code's fifth
        low = _field(block.bytes(48 + group // 2 * 32 + at), group % 2 * 4, 15)
        return low | (_field(block.bytes(16 + at), group, 1) << 4)

    return [Span([code], 32, *_k_factors(block, group))]


def q6_k(block: Block, group: Value) -> list[Span]:
    def code(half: int, at: Value) -> Value:  # 128 bytes hold the codes' low 4 bits, and the next 64 their high 2
        low = _field(block.bytes(group // 4 * 64 + group % 2 * 32 + 16 * half + at), group % 4 // 2 * 4, 15)
        high = _field(block.bytes(128 + group // 4 * 32 + 16 * half + at), group % 4 * 2, 3)
        return (low | (high << 4)) - 32

    scales = [block.integer(192 + 2 * group + half).to("i8").to("float") * block.float16(208) for half in (0, 1)]
    return [Span([loader], 16, scale) for loader, scale in zip(_halves(code), scales, strict=True)]


def mxfp4(block: Block, group: Value) -> list[Span]:
    """Decodes MXFP4: a code is a sign and one of 0, 1, 2, 3, 4, 6, 8 and 12, and the scale is 2^(first byte - 128)."""

    def code(half: int, at: Value) -> Value:
        nibble = block.bytes(1 + at) >> (4 * half)  # bit 3 is the sign, and any higher bits are ignored
        index = nibble & 7
        magnitude = maximum(maximum(index, 2 * index - 4), 4 * index - 16)  # 0 to 4 stay; 5, 6, 7 become 6, 8, 12
        return select((nibble & 8).equals(0), magnitude, -magnitude)

    exponent = block.first_byte()  # a float32 has its exponent from bit 23 up, with a bias of 127 rather than 128
    subnormal = (exponent + 1) << 21  # the bits of 2^-128 or 2^-127, which are too small to be written that way
    return [Span(_halves(code), 16, select(exponent < 2, subnormal, (exponent - 1) << 23).bits_as("float"))]


def _halves(code: Callable[[int, Value], Value]) -> list[Loader]:
    return [partial(code, 0), partial(code, 1)]  # the loaders of a group's first 16 values, and of its last 16


def _field(codes: Value, shift: Value, mask: int) -> Value:
    return (codes >> shift.to(codes.type.element)) & mask


def _k_factors(block: Block, group: Value) -> tuple[Value, Value]:
    """A K-quant group's scale and minimum. Twelve bytes hold both, in 6 bits each, for the block's eight groups."""
    first, second, third = (block.integer(start + group % 4) for start in (4, 8, 12))
    scale = select(group < 4, first & 63, (third & 15) | ((first >> 6) << 4))  # groups 4 to 7 are in two pieces
    minimum = select(group < 4, second & 63, (third >> 4) | ((second >> 6) << 4))
    return block.float16(0) * scale.to("float"), block.float16(2) * minimum.to("float")


DECODERS = {
    decoder.__name__.upper(): decoder
    for decoder in (f32, f16, bf16, i16, i12, q8_0, q4_0, q4_1, q5_0, q5_1, q4_k, q5_k, q6_k, mxfp4)
}
WITH_MINIMUM = ("Q4_1", "Q5_1", "Q4_K", "Q5_K")  # the types whose spans have a minimum
