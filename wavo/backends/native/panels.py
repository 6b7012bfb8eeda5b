"""Lays weights out as the panels that `kernels/parts/blocks.py` reads."""

from collections.abc import Sequence

import numpy as np

from wavo.backends.native.kernels.parts.blocks import GROUP, I16, I16_SPAN, Layout
from wavo.backends.native.targets import Target
from wavo.graph import ops
from wavo.graph.weights import Bytes, Floats, Roundable, Weight

_CHUNK_BYTES = 4 << 20  # moved at a time, so that the file's pages and their copy are never both held whole
_ROUNDED_BYTES = 1 << 19  # at a time, since rounding makes copies


def weights_of(op: ops.Op, target: Target) -> list[tuple[Weight, Layout]]:
    """The op's weights. They meet the same rows, so they are multiplied as integers only if all of them allow it."""
    weights: Sequence[Weight] = ()
    if isinstance(op, ops.Chain | ops.Experts) and op.linear:
        weights = op.linear.weights
    elif isinstance(op, ops.Embed | ops.Lstm):
        weights = [op.weight]
    if target.has_integer_products and all(isinstance(each, Roundable) and not each.width % GROUP for each in weights):
        return [(weight, Layout(I16, weight.width, in_pairs=True)) for weight in weights]
    in_pairs = target.has_integer_products and all(weight.type.block_values > 1 for weight in weights)
    return [(weight, Layout(weight.type, -(-weight.width // GROUP) * GROUP, in_pairs)) for weight in weights]


def panel_bytes(weight: Weight, layout: Layout, target: Target) -> int:
    return -(-weight.rows // target.panel) * target.panel * layout.row_bytes


def fill_panels(zeros: Bytes, weight: Weight, layout: Layout, target: Target) -> None:
    height, size = target.panel, weight.type.block_bytes
    panels = zeros.reshape(-1, height * layout.row_bytes)
    step = max((_ROUNDED_BYTES if layout.type == I16 else _CHUNK_BYTES) // panels.shape[1], 1)
    for first in range(0, len(panels), step):
        chunk, part = weight[first * height : (first + step) * height], panels[first : first + step]
        if layout.type == I16:
            _interleave(_as_i16(chunk.floats())[:, None], part[:, None], layout.unit, height)
        elif size % layout.unit:  # each block's first byte goes apart, so that the others lie in whole pairs
            source, blocks = chunk.blocks.reshape(chunk.rows, -1, size), part.reshape(len(part), -1, size * height)
            _interleave(source[..., :1], blocks[..., :height], 1, height)
            _interleave(source[..., 1:], blocks[..., height:], layout.unit, height)
        else:
            _interleave(chunk.blocks[:, None], part[:, None], layout.unit, height)
        chunk.release_pages()


def _as_i16(values: Floats) -> Bytes:
    """A span's codes add up to under 2^16 in size, so that their products with 16-bit inputs fit 32 bits."""
    spans = values.reshape(-1, I16_SPAN)
    with np.errstate(all="ignore"):  # a value that is not finite reaches the results through its scale
        scales = np.maximum(np.einsum("ij->i", np.abs(spans)) / (2**16 - I16_SPAN), 1e-30)
        spans /= scales[:, None]
        # In the rare span with one value as large as all the others together, that one would not fit.
        wide = np.flatnonzero(np.abs(spans.reshape(-1)) > 2**15 - 1) // I16_SPAN
        spans[wide], scales[wide] = spans[wide] / 2, scales[wide] * 2
        blocks = np.empty(len(spans), [("scale", np.float32), ("codes", np.int16, I16_SPAN)])
        blocks["scale"], blocks["codes"] = scales, np.rint(spans, out=spans)
    return blocks.view(np.uint8).reshape(len(values), -1)


def _interleave(source: Bytes, panels: Bytes, unit: int, height: int) -> None:
    """From [rows, blocks, bytes] to [panels, blocks, units × rows], which may be padded in rows and in units."""
    units = source.view(f"u{unit}")
    by_row = panels.view(f"u{unit}").reshape(*panels.shape[:2], -1, height).transpose(0, 3, 1, 2)[..., : units.shape[2]]
    whole, rest = divmod(len(units), height)
    by_row[:whole] = units[: whole * height].reshape(whole, height, *units.shape[1:])
    if rest:
        by_row[whole, :rest] = units[whole * height :]
