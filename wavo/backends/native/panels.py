"""Lays weights out as the panels that `kernels/parts/blocks.py` reads."""

from collections.abc import Sequence

from wavo.backends.native.kernels.parts.blocks import GROUP, Layout
from wavo.backends.native.targets import Target
from wavo.graph import ops
from wavo.graph.weights import Bytes, Weight

_CHUNK_BYTES = 4 << 20  # moved at a time, so that the file's pages and their copy are never both held whole


def weights_of(op: ops.Op, target: Target) -> list[tuple[Weight, Layout]]:
    """The op's weights. They meet the same rows, so they are multiplied as integers only if all of them allow it."""
    weights: Sequence[Weight] = ()
    if isinstance(op, ops.Chain | ops.Experts) and op.linear:
        weights = op.linear.weights
    elif isinstance(op, ops.Embed | ops.Lstm):
        weights = [op.weight]
    in_pairs = target.has_integer_products and all(weight.type.block_values > 1 for weight in weights)
    return [(weight, Layout(weight.type, -(-weight.width // GROUP) * GROUP, in_pairs)) for weight in weights]


def panel_bytes(weight: Weight, layout: Layout, target: Target) -> int:
    return -(-weight.rows // target.panel) * target.panel * layout.row_bytes


def fill_panels(zeros: Bytes, weight: Weight, layout: Layout, target: Target) -> None:
    height, size = target.panel, weight.type.block_bytes
    panels = zeros.reshape(-1, height * layout.row_bytes)
    step = max(_CHUNK_BYTES // panels.shape[1], 1)
    for first in range(0, len(panels), step):
        chunk, part = weight[first * height : (first + step) * height], panels[first : first + step]
        if size % layout.unit:  # each block's first byte goes apart, so that the others lie in whole pairs
            source, blocks = chunk.blocks.reshape(chunk.rows, -1, size), part.reshape(len(part), -1, size * height)
            _interleave(source[..., :1], blocks[..., :height], 1, height)
            _interleave(source[..., 1:], blocks[..., height:], layout.unit, height)
        else:
            _interleave(chunk.blocks[:, None], part[:, None], layout.unit, height)
        chunk.release_pages()


def _interleave(source: Bytes, panels: Bytes, unit: int, height: int) -> None:
    """From [rows, blocks, bytes] to [panels, blocks, units × rows], which may be padded in rows and in units."""
    units = source.view(f"u{unit}")
    by_row = panels.view(f"u{unit}").reshape(*panels.shape[:2], -1, height).transpose(0, 3, 1, 2)[..., : units.shape[2]]
    whole, rest = divmod(len(units), height)
    by_row[:whole] = units[: whole * height].reshape(whole, height, *units.shape[1:])
    if rest:
        by_row[whole, :rest] = units[whole * height :]
