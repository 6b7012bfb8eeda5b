"""Reads a panel of packed weights: `Target.panel` rows, interleaved so that one load gives the same bytes of each.

The lanes of a vector are different rows, so a tensor type's formula is written as if for one row.
"""

from dataclasses import dataclass, replace

from wavo.backends.native.language.arrays import Bytes
from wavo.backends.native.language.values import Index, Type, Value, select
from wavo.backends.native.language.writer import target
from wavo.graph.weights import TensorType

GROUP = 32  # values that are multiplied between two applications of a scale
I16_SPAN = GROUP // 2  # values that share a scale in I16
# wavo's own types, to which some float32 and float16 weights are rounded. A block of I16 is two spans: each a float
# scale, then 16-bit codes.
I16 = TensorType("I16", -1, GROUP, 2 * (4 + 2 * I16_SPAN))  # the fields: name, GGML's id, a block's values, its bytes
I12 = TensorType("I12", -2, GROUP, 4 + GROUP * 12 // 8)


@dataclass(frozen=True)
class Layout:
    """How a weight is packed. A panel is [units of a row, rows, bytes of a unit], and no larger than in the file."""

    type: TensorType
    width: int  # padded to whole groups
    in_pairs: bool  # whether neighbouring values stay together, to be multiplied as 16-bit integers

    @property
    def unit(self) -> int:
        """The number of a row's bytes that stay together when rows are interleaved."""
        if self.type == I16:
            return 4
        if self.in_pairs:
            return 2
        return self.type.block_bytes if self.type.block_values == 1 else 1

    @property
    def row_bytes(self) -> int:
        return self.width // self.type.block_values * self.type.block_bytes

    @property
    def block_groups(self) -> int:  # the number of groups in a block
        return max(self.type.block_values // GROUP, 1)

    @property
    def block_bytes(self) -> int:
        """The bytes in one row's block. For an unquantised type, a block is taken to be one group."""
        return self.row_bytes * self.block_groups * GROUP // self.width


@dataclass(frozen=True)
class Block:
    """One block of `lanes` neighbouring rows. Offsets are in bytes, as in the tensor type's definition."""

    layout: Layout
    start: Bytes  # where the block begins, for the whole panel
    row: Index  # the first of the rows, counted from the top of the panel
    lanes: int

    def at(self, index: Value) -> "Block":
        """The block that lies `index` blocks further along the same rows."""
        return replace(self, start=self.start + index * (self.layout.block_bytes * target().panel))

    def unit(self, offset: Index, element: str) -> Value:  # for each row, the `Layout.unit` bytes at `offset`
        return (self.start + self.row * self.layout.unit).load(offset * target().panel, Type(element, self.lanes))

    def first_byte(self) -> Value:
        """For each row, byte 0 of a block whose size is odd (MXFP4's). It is packed apart, so that the rest pair up."""
        return self.start.load(self.row, Type("i8", self.lanes)).to("i32", signed=False)

    def integer(self, offset: Index, size: int = 1) -> Value:
        """An unsigned field of one or two bytes, as 32 bits for each row."""
        if self.layout.in_pairs:
            pair = self.unit(offset & -2, "i16").to("i32", signed=False)  # `& -2` rounds down to an even offset
            return pair if size == 2 else (pair >> _as_i32(8 * (offset & 1))) & 255
        low = self.unit(offset, "i8").to("i32", signed=False)
        return low if size == 1 else low | (self.integer(offset + 1) << 8)

    def float16(self, offset: int) -> Value:
        return from_half(self.integer(offset, 2).to("i16"))

    def bytes(self, offset: Index, signed: bool = False) -> Value:
        """For each row, the byte at `offset`; with `in_pairs`, that byte and the next."""
        if self.layout.in_pairs:
            return self.unit(offset, "i16").bits_as("i8").to("i16", signed=signed)
        return self.unit(offset, "i8").to("i32", signed=signed)

    def bits(self, offset: int, index: Value) -> Value:
        """For each row, bit `index` of the 16-bit field at `offset`; with `in_pairs`, that bit and the next."""
        shifted = self.integer(offset, 2) >> index.to("i32")
        return ((shifted & 1) | ((shifted & 2) << 15)).bits_as("i16") if self.layout.in_pairs else shifted & 1


def from_half(bits: Value) -> Value:
    """Converts float16, given as its bits in 16-bit integers, to float32."""
    if target().has_halves:
        return bits.bits_as("half").to("float")
    wide = bits.to("i32", signed=False)
    magnitude = wide & 0x7FFF
    # The exponent's bias grows by 112. Infinity and NaN (from 0x7C00) get twice that, so their exponent stays all ones.
    normal = ((magnitude << 13) + select(magnitude >= 0x7C00, 224, 112).to("i32") * (1 << 23)).bits_as("float")
    value = select(magnitude < 0x400, magnitude.to("float") * 2.0**-24, normal)  # the first case is subnormal
    return (value.bits_as("i32") | ((wide & 0x8000) << 16)).bits_as("float")  # puts the sign back


def _as_i32(number: Index) -> Index:
    return number.to("i32") if isinstance(number, Value) else number
