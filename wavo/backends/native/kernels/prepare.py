"""The first half of a chain: gathers and normalises rows, and lays them out as `Product` reads them."""

from dataclasses import dataclass

from wavo.backends.native.kernels.parts import caches
from wavo.backends.native.kernels.parts.blocks import GROUP
from wavo.backends.native.kernels.parts.functions import mean_and_variance, rounded
from wavo.backends.native.kernels.parts.records import Table
from wavo.backends.native.language.arrays import Bytes, Floats
from wavo.backends.native.language.control import Routine, loop, strips, vectors_of, when
from wavo.backends.native.language.values import Type, Value, constant, sqrt, zeros
from wavo.backends.native.targets import Target

_BLOCK_BYTES = 192 << 10  # a block of prepared rows this large stays in a core's L2 cache while the weights are read
_BLOCK_ROWS = 96  # the most rows in a block, however narrow they are


@dataclass(frozen=True)
class Inputs:
    """The layout of a prepared row: its values, as floats or 16-bit integers, then each group's scale and sum."""

    width: int  # padded with zeros to whole groups
    is_integer: bool  # whether the values are 16-bit integers
    has_sums: bool  # whether sums are written; a weight whose values are scale × code - minimum needs them

    @property
    def scales_at(self) -> int:  # in bytes from the start of the row, as is `sums_at`
        return self.width * (2 if self.is_integer else 4)

    @property
    def sums_at(self) -> int:
        return self.scales_at + 4 * self.width // GROUP

    @property
    def row_bytes(self) -> int:
        """The row stride: an odd number of cache lines, so that a tile's rows do not all fall into one cache set."""
        return 64 * (-(-(self.sums_at + 4 * self.width // GROUP) // 64) | 1)  # lines of 64 bytes, rounded up

    def block_rows(self, target: Target) -> int:
        """The most rows that a task prepares at once."""
        return max(min(_BLOCK_BYTES // self.row_bytes, _BLOCK_ROWS) // target.tile_rows, 1) * target.tile_rows


@dataclass(frozen=True)
class Prepare(Routine):
    inputs: Inputs
    source_width: int
    head_size: int  # the source's width, unless the source is a cache of several heads
    taps: int | None  # source rows gathered side by side, for a convolution; None without a gather
    epsilon: float | None  # None without a norm
    centred: bool  # True for LayerNorm, False for RMSNorm
    has_norm_bias: bool

    def write(
        self, table: Table, source: Floats, slots: Value, norm_weight: Floats, first: Value, count: Value, out: Bytes
    ) -> None:
        """Prepares `count` rows from `first` on. After them, `out` needs room for a row of floats, still unrounded."""
        inputs = self.inputs
        width = self.source_width * (self.taps or 1)
        for index in loop(0, count):
            row = out + index * inputs.row_bytes
            floats = (out + count * inputs.row_bytes if inputs.is_integer else row).view(Floats)
            x = source + (first + index) * width
            if self.taps:
                x = self._gather(table, first + index, source, slots, floats)
            if self.epsilon is not None:
                self._normalise(x, width, norm_weight, floats)
            elif inputs.is_integer:
                floats = x  # the source is rounded where it lies, without a copy
            elif not self.taps:
                copy(x, floats, width)
            # Pads to whole groups. Integer rows are whole groups already, so this never writes to the source.
            clear(floats + width, inputs.width - width)
            if inputs.is_integer or inputs.has_sums:
                for group in loop(0, inputs.width // GROUP):
                    self._finish_group(floats + group * GROUP, row, group)

    def _gather(self, table: Table, row: Value, source: Floats, slots: Value, floats: Floats) -> Floats:
        for tap in loop(0, self.taps or 1):
            slot = table.get(row, "source") + tap
            part = floats + tap * self.source_width
            is_inside = (table.get(row, "source_start") <= slot) & (slot < table.get(row, "source_end"))
            with when(is_inside):
                for column in loop(0, self.source_width, self.head_size):
                    head = caches.first_slot(source, slots, self.head_size, column)  # `slots`: those of each head
                    copy(head + slot * self.head_size, part + column, self.head_size)
            with when(is_inside.equals(0)):
                clear(part, self.source_width)
        return floats

    def _normalise(self, x: Floats, width: int, weight: Floats, floats: Floats) -> None:
        """Writes the LayerNorm or RMSNorm of `x` to `floats`. Any bias is stored right after `weight`."""
        mean, variance = mean_and_variance(x, width, self.centred)
        factor = 1 / sqrt(variance + (self.epsilon or 0.0))
        for at, lanes in strips(width):
            scaled = (x.vector(at, lanes) - mean) * factor * weight.vector(at, lanes)
            floats[at] = scaled + weight.vector(width + at, lanes) if self.has_norm_bias else scaled

    def _finish_group(self, values: Floats, row: Bytes, group: Value) -> None:  # rounds it, sums it, or both
        vectors = [values.vector(at) for at, _ in vectors_of(GROUP)]
        scale = constant(1.0)
        if self.inputs.is_integer:
            vectors, scale = rounded(vectors)
            for (at, _), integers in zip(vectors_of(GROUP), vectors, strict=True):
                row[2 * (group * GROUP + at)] = integers
            row[self.inputs.scales_at + 4 * group] = scale
        if self.inputs.has_sums:
            total = sum((vector.to("float") for vector in vectors), zeros())
            row[self.inputs.sums_at + 4 * group] = total.sum() * scale


def copy(source: Floats, out: Floats, length: int) -> None:
    for at, lanes in strips(length):
        out[at] = source.vector(at, lanes)


def clear(out: Floats, length: int) -> None:
    for at, lanes in strips(length):
        out[at] = constant(0, Type("float", lanes))
