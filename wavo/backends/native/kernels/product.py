"""Multiplies prepared rows by one panel of a weight, which is dequantised in registers as it is read."""

from dataclasses import dataclass
from functools import partial

from wavo.backends.native.kernels.parts.blocks import GROUP, Block, Layout
from wavo.backends.native.kernels.parts.tensor_types import DECODERS, Span
from wavo.backends.native.kernels.parts.tiles import Tile, add_outer_product, multiply_add_pairs, new_tile
from wavo.backends.native.kernels.prepare import Inputs
from wavo.backends.native.language.arrays import Bytes, Floats
from wavo.backends.native.language.control import Routine, loop, repeat_while
from wavo.backends.native.language.values import Type, Value, Variable, multiply_add, zeros
from wavo.backends.native.language.writer import target

_PREFETCH_BYTES = 6144  # how far ahead the weights are prefetched


@dataclass(frozen=True)
class Product(Routine):
    layout: Layout  # of the packed weight
    inputs: Inputs  # the layout of the prepared rows

    def write(self, panel: Bytes, rows: Bytes, count: Value, totals: Floats) -> None:
        """Writes the products of `count` rows to `totals`, [count, panel], in the tallest tiles that fit."""
        done = Variable(0)
        tallest = target().tile_rows
        for height in sorted({tallest, -(-tallest // 3), 1}, reverse=True):  # a whole tile, a third, then one row
            with repeat_while(lambda: done + height <= count):  # noqa: B023
                self._tile(height, panel, rows + done * self.inputs.row_bytes, totals + done * target().panel)
                done += height

    def _tile(self, height: int, panel: Bytes, rows: Bytes, totals: Floats) -> None:
        layout = self.layout
        lanes = target().lanes
        for at in range(0, height * target().panel, lanes):
            totals[at] = zeros()
        halves = [Block(layout, panel, column, lanes) for column in (0, lanes)]  # a panel is two vectors of outputs
        for group in loop(0, layout.width // GROUP):
            blocks = [half.at(group // layout.block_groups) for half in halves]
            decoded = [DECODERS[layout.type.name](block, group % layout.block_groups) for block in blocks]
            upcoming = panel + group * (layout.block_bytes * target().panel // layout.block_groups) + _PREFETCH_BYTES
            first = 0  # the index in the group of the next value to multiply
            for spans in zip(*decoded, strict=True):  # a span is the values that share a scale; each half has its own
                sums = new_tile(height, "i32" if layout.in_pairs else "float")
                for loader in range(len(spans[0].loaders)):
                    self._add_codes(sums, spans, loader, rows, group, first, upcoming)
                    first += spans[0].length
                self._add_scaled(totals, sums, spans, rows, group)

    def _add_codes(
        self, sums: Tile, spans: tuple[Span, ...], loader: int, rows: Bytes, group: Value, first: int, upcoming: Bytes
    ) -> None:
        layout = self.layout
        step, size = (2, 2) if layout.in_pairs else (1, 4)  # values taken at a time, and the bytes of an input
        inputs = rows + (group * GROUP + first) * size
        value_bytes = -(-layout.row_bytes * target().panel // layout.width)  # the panel's bytes for each input
        for at in loop(0, spans[0].length, step):
            upcoming.prefetch((first + at) * value_bytes)
            codes = [span.loaders[loader](at) for span in spans]
            x = inputs + at * size
            if layout.in_pairs:
                add_outer_product(sums, partial(self._input, x, "i32"), codes, multiply_add_pairs)
            else:
                add_outer_product(sums, partial(self._input, x, "float"), [code.to("float") for code in codes])

    def _add_scaled(self, totals: Floats, sums: Tile, spans: tuple[Span, ...], rows: Bytes, group: Value) -> None:
        scales = rows + (self.inputs.scales_at + 4 * group)
        input_sums = rows + (self.inputs.sums_at + 4 * group)  # Σ x (scale × code - min) = scale Σ x code - min Σ x
        for row, row_sums in enumerate(sums):
            for vector, (span, part) in enumerate(zip(spans, row_sums, strict=True)):
                at = row * target().panel + vector * target().lanes
                products = part.to("float")
                total = totals.vector(at)
                # Inputs are integers when the layout is `in_pairs`. They were rounded under a scale for each group.
                if self.inputs.is_integer:
                    products *= self._input(scales, "float", row)
                # The inputs' sum is over the whole group, and so is every span that has a minimum.
                if span.minimum is not None:
                    total = multiply_add(-span.minimum, self._input(input_sums, "float", row), total)
                totals[at] = total + products if span.scale is None else multiply_add(products, span.scale, total)

    def _input(self, first_row: Bytes, element: str, row: int) -> Value:
        return first_row.load(row * self.inputs.row_bytes, Type(element))
