"""GGML's tensor types. Each function decodes one group of a block: 32 values, each scale × code - minimum."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from wavo.backends.native.kernels.parts.blocks import I16, I16_SPAN, Block, from_half
from wavo.backends.native.language.values import Value, maximum, select

Codes = Callable[[Value], Value]  # loads the codes at an index in a run


class Span(NamedTuple):
    """Values that share a scale and a minimum. They come in runs of `length`, each with a function that loads it."""

    runs: Sequence[Codes]
    length: int
    scale: Value | None = None
    minimum: Value | None = None


def f32(block: Block, group: Value) -> list[Span]:
    return [Span([lambda at: block.unit(4 * at, "float")], 32)]


def f16(block: Block, group: Value) -> list[Span]:
    return [Span([lambda at: from_half(block.unit(2 * at, "i16"))], 32)]


def bf16(block: Block, group: Value) -> list[Span]:
    return [Span([lambda at: (block.unit(2 * at, "i16").to("i32", signed=False) << 16).bits_as("float")], 32)]


def q8_0(block: Block, group: Value) -> list[Span]:
    return [Span([lambda at: block.bytes(2 + at, signed=True)], 32, block.half(0))]


def i16(block: Block, group: Value) -> list[Span]:
    def span(start: int) -> Span:
        return Span([lambda at: block.unit(start + 4 + 2 * at, "i32")], I16_SPAN, block.unit(start, "float"))

    return [span(0), span(I16.block_bytes // 2)]


def q4_0(block: Block, group: Value) -> list[Span]:
    def code(half: int, at: Value) -> Value:
        return (block.bytes(2 + at) >> 4 * half & 15) - 8

    return [Span(_halves(code), 16, block.half(0))]


def q4_1(block: Block, group: Value) -> list[Span]:
    def code(half: int, at: Value) -> Value:
        return block.bytes(4 + at) >> 4 * half & 15

    return [Span(_halves(code), 16, block.half(0), -block.half(2))]


def q5_0(block: Block, group: Value) -> list[Span]:
    def code(half: int, at: Value) -> Value:
        return (block.bytes(6 + at) >> 4 * half & 15 | block.bits(2 + 2 * half, at) << 4) - 16

    return [Span(_halves(code), 16, block.half(0))]


def q5_1(block: Block, group: Value) -> list[Span]:
    def code(half: int, at: Value) -> Value:
        return block.bytes(8 + at) >> 4 * half & 15 | block.bits(4 + 2 * half, at) << 4

    return [Span(_halves(code), 16, block.half(0), -block.half(2))]


def q4_k(block: Block, group: Value) -> list[Span]:
    def code(at: Value) -> Value:
        return _field(block.bytes(16 + group // 2 * 32 + at), group % 2 * 4, 15)

    return [Span([code], 32, *_k_factors(block, group))]


def q5_k(block: Block, group: Value) -> list[Span]:
    def code(at: Value) -> Value:
        low = _field(block.bytes(48 + group // 2 * 32 + at), group % 2 * 4, 15)
        return low | _field(block.bytes(16 + at), group, 1) << 4

    return [Span([code], 32, *_k_factors(block, group))]


def q6_k(block: Block, group: Value) -> list[Span]:
    def code(half: int, at: Value) -> Value:
        low = _field(block.bytes(group // 4 * 64 + group % 2 * 32 + 16 * half + at), group % 4 // 2 * 4, 15)
        high = _field(block.bytes(128 + group // 4 * 32 + 16 * half + at), group % 4 * 2, 3)
        return (low | high << 4) - 32

    scales = [block.integer(192 + 2 * group + half).to("i8").to("float") * block.half(208) for half in (0, 1)]
    return [Span([run], 16, scale) for run, scale in zip(_halves(code), scales, strict=True)]


def mxfp4(block: Block, group: Value) -> list[Span]:
    """Decodes MXFP4: a code is a sign and one of 0, 1, 2, 3, 4, 6, 8 and 12, and the scale is 2^(first byte - 128)."""

    def code(half: int, at: Value) -> Value:
        nibble = block.bytes(1 + at) >> 4 * half
        small = nibble & 7
        magnitude = maximum(maximum(small, 2 * small - 4), 4 * small - 16)
        return select((nibble & 8).equals(0), magnitude, -magnitude)

    exponent = block.odd_byte()
    subnormal = (exponent + 1) << 21
    return [Span(_halves(code), 16, select(exponent < 2, subnormal, (exponent - 1) << 23).bits_as("float"))]


def _halves(code: Callable[[int, Value], Value]) -> list[Codes]:
    return [partial(code, 0), partial(code, 1)]


def _field(codes: Value, shift: Value, mask: int) -> Value:
    return codes >> shift.to(codes.type.element) & mask


def _k_factors(block: Block, group: Value) -> tuple[Value, Value]:
    """A K-quant group's scale and minimum. Twelve bytes hold both, in 6 bits each, for the block's eight groups."""
    first, second, third = (block.integer(start + group % 4) for start in (4, 8, 12))
    scale = select(group < 4, first & 63, third & 15 | first >> 6 << 4)
    minimum = select(group < 4, second & 63, third >> 4 | second >> 6 << 4)
    return block.half(0) * scale.to("float"), block.half(2) * minimum.to("float")


DECODERS = {
    decoder.__name__.upper(): decoder
    for decoder in (f32, f16, bf16, i16, q8_0, q4_0, q4_1, q5_0, q5_1, q4_k, q5_k, q6_k, mxfp4)
}
WITH_MINIMUM = ("Q4_1", "Q5_1", "Q4_K", "Q5_K")
