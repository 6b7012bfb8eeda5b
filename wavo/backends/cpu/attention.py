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


def _visible(table: Table, heads: Heads) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
    """For each row: where its sequence starts, and the slots [low, high) that it sees."""
    if heads.cross:
        return table["audio_start"], table["audio_start"], table["audio_end"]
    start, slot = table["start"], table["slot"]
    return start, np.maximum(start, slot - heads.behind), np.minimum(table["end"], slot + heads.ahead + 1)


def plan_steps(table: Table, heads: Heads) -> list[tuple[int, int]]:
    """The slots that each row sees, if no two rows are of one sequence."""
    start, low, high = (column.tolist() for column in _visible(table, heads))
    return list(zip(low, high, strict=True)) if len(set(start)) == len(start) else []


def attend_steps(spans: list[tuple[int, int]], queries: Floats, cache: Floats, heads: Heads, out: Floats) -> None:
    """One query for each sequence. Calls cost more than arithmetic here, so the rows share one softmax."""
    keys, values = cache.reshape(2, heads.kv_count, heads.size, -1)
    scaled = queries.reshape(len(spans), heads.kv_count, -1, heads.size) * (heads.scale / (heads.soft_cap or 1))
    scores = np.empty((*scaled.shape[:3], max(high - low for low, high in spans)), np.float32)
    for row, (low, high) in enumerate(spans):
        own = np.matmul(scaled[row], keys[:, :, low:high], out=scores[row, :, :, : high - low])
        if heads.soft_cap:
            np.multiply(np.tanh(own), heads.soft_cap, out=own)
        scores[row, :, :, high - low :] = -np.inf
    scores -= np.maximum.reduce(scores, axis=3, keepdims=True)
    np.exp(scores, out=scores)
    for row, (low, high) in enumerate(spans):
        np.matmul(scores[row, :, :, : high - low], values[:, :, low:high].mT, out=scaled[row])
    np.divide(scaled, np.add.reduce(scores, axis=3, keepdims=True), out=out.reshape(scaled.shape))


def plan(table: Table, heads: Heads) -> list[Block]:
    if not len(table):
        return []
    start, low, high = _visible(table, heads)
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
    weights, totals = numerators(shift=False)
    return (weights, totals) if totals.min() > 1e-15 and totals.max() < 1e30 else numerators(shift=True)
