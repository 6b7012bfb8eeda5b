"""Attention in blocks that fit a core's cache.

A cache is held transposed, [width, slots]: each head's keys and values are then long rows, which
is the shape that BLAS reads fastest for one query and for many.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wavo.nn.ops import Heads
from wavo.nn.rows import Table
from wavo.nn.weights import Floats

_BLOCK_SCORES = 1 << 17
_MASKED_QUERIES = 64  # a block computes the keys that any of its queries sees, so masked ones stay short


@dataclass(frozen=True)
class Block:
    """Some queries of one sequence, for some of the key heads."""

    rows: slice
    keys: slice
    kv_heads: slice
    visible: NDArray[np.bool_] | None  # [rows, keys]; None when all are


def plan(table: Table, heads: Heads) -> list[Block]:
    start, end = (table["audio_start"], table["audio_end"]) if heads.cross else (table["start"], table["end"])
    low = np.maximum(start, table["slot"] - heads.behind)
    high = np.minimum(end, table["slot"] + heads.ahead + 1)
    edges = [0, *(np.flatnonzero(start[1:] != start[:-1]) + 1).tolist(), len(table)]
    lows, highs, group = low.tolist(), high.tolist(), heads.count // heads.kv_count
    blocks = []
    for first, stop in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        is_masked = len(set(lows[first:stop])) > 1 or len(set(highs[first:stop])) > 1
        most = _MASKED_QUERIES if is_masked else max(64, _BLOCK_SCORES // (group * (highs[first] - lows[first])))
        size = -(-(stop - first) // -(-(stop - first) // most))
        for row in range(first, stop, size):
            rows = slice(row, min(row + size, stop))
            keys = slice(min(lows[rows]), max(highs[rows]))
            slots = np.arange(keys.start, keys.stop) if is_masked else None
            visible = None if slots is None else (slots >= low[rows, None]) & (slots < high[rows, None])
            step = max(1, _BLOCK_SCORES // (size * group * (keys.stop - keys.start)))
            blocks += [Block(rows, keys, slice(head, head + step), visible) for head in range(0, heads.kv_count, step)]
    return blocks


def attend(block: Block, queries: Floats, cache: Floats, heads: Heads, out: Floats) -> None:
    weights, totals = _weights(block, queries, cache, heads)
    values = cache.reshape(2, heads.kv_count, 1, heads.size, -1)[1, block.kv_heads, ..., block.keys]
    np.divide(weights @ values.swapaxes(2, 3), totals, out=_by_head(out, block, heads))


def attention_map(block: Block, queries: Floats, cache: Floats, heads: Heads) -> Floats:
    """[rows, keys]: the block's weights, summed over its heads."""
    weights, totals = _weights(block, queries, cache, heads)
    summed: Floats = np.einsum("hgrk,hgr->rk", weights, 1 / totals[..., 0])
    return summed


def _by_head(x: Floats, block: Block, heads: Heads) -> Floats:
    """A [key heads, group, rows, size] view."""
    x = x[block.rows]
    return x.reshape(len(x), heads.kv_count, -1, heads.size).transpose(1, 2, 0, 3)[block.kv_heads]


def _weights(block: Block, queries: Floats, cache: Floats, heads: Heads) -> tuple[Floats, Floats]:
    """Softmax's numerators, [key heads, group, rows, keys], and their sums."""
    keys = cache.reshape(2, heads.kv_count, 1, heads.size, -1)[0, block.kv_heads, ..., block.keys]
    scaled = _by_head(queries, block, heads) * (heads.scale / (heads.soft_cap or 1))

    def numerators(shift: bool) -> tuple[Floats, Floats]:
        scores = scaled @ keys
        if heads.soft_cap:
            np.tanh(scores, out=scores)
            scores *= heads.soft_cap
        if block.visible is not None:
            np.copyto(scores, -np.inf, where=~block.visible)
        if shift:
            scores -= scores.max(axis=-1, keepdims=True)
        np.exp(scores, out=scores)
        return scores, np.einsum("...k->...", scores)[..., None]

    # Finding and subtracting each row's maximum is two passes in five, and rarely needed: try without.
    if scaled.shape[2] > 1:
        weights, totals = numerators(shift=False)
        if totals.min() > 1e-15 and totals.max() < 1e30:
            return weights, totals
    return numerators(shift=True)
