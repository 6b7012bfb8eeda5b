"""Attention in blocks that fit a core's cache.

A cache is held transposed, [width, slots]: each head's keys and values are then long rows, which
is the shape that BLAS reads fastest for one query and for many. A brief cache has that
shape too, but lies slot by slot in memory, or each of its short rows would be a cache miss.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wavo.backends.cpu.functions import row_sums
from wavo.nn.ops import Heads
from wavo.nn.rows import Table
from wavo.nn.weights import Floats

_BLOCK_SCORES = 1 << 17
_MASKED_QUERIES = 64  # a block computes the keys that any of its queries sees, so masked ones stay short
_NEGLIGIBLE = np.array(-60, np.float32)  # lower scores give subnormal weights, at which Intel cores crawl

Product = Callable[[Floats, Floats], Floats]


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


def plan_steps(table: Table, heads: Heads) -> list[slice]:
    """The slots that each row sees, if no two rows are of one sequence."""
    start, low, high = (column.tolist() for column in _visible(table, heads))
    return list(map(slice, low, high)) if len(set(start)) == len(start) else []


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


def attend_step(slots: slice, query: Floats, cache: Floats, heads: Heads, product: Product, out: Floats) -> None:
    seen = cache[:, slots].reshape(2, heads.kv_count, heads.size, -1)
    weights, totals = _softmax(query.reshape(heads.kv_count, -1, heads.size), seen[0], heads, product=product)
    np.divide(product(weights, seen[1].mT), totals, out=out.reshape(heads.kv_count, -1, heads.size))


def in_halves(left: Floats, right: Floats) -> Floats:
    """left @ right for each head, as the sum of two shorter products. It pays on a long cache, twice over.

    A head's keys are then few enough streams for the prefetcher to follow. And its values give over
    500 outputs, below which NumPy would keep the interpreter's lock from the other threads.
    """
    heads, rows, length = left.shape
    even = length // 2 * 2
    lefts = left[..., :even].reshape(heads, rows, 2, -1).swapaxes(1, 2)
    halves = lefts @ right[:, :even].reshape(heads, 2, even // 2, -1)
    total: Floats = halves[:, 0] + halves[:, 1]
    if even < length:
        total += left[..., even:] * right[:, even:]
    return total


def attend(block: Block, queries: Floats, cache: Floats, heads: Heads, out: Floats) -> None:
    keys, values = _seen(cache, block, heads)
    weights, totals = _softmax(_by_head(queries, block, heads), keys, heads, block.visible)
    np.divide(weights @ values.mT, totals, out=_by_head(out, block, heads))


def attention_map(block: Block, queries: Floats, cache: Floats, heads: Heads) -> Floats:
    """[rows, keys]: the block's weights, summed over its heads."""
    weights, totals = _softmax(_by_head(queries, block, heads), _seen(cache, block, heads)[0], heads, block.visible)
    summed: Floats = np.einsum("hgrk,hgr->rk", weights, 1 / totals[..., 0])
    return summed


def _seen(cache: Floats, block: Block, heads: Heads) -> Floats:
    """A [keys and values, key heads, 1, size, slots] view."""
    return cache.reshape(2, heads.kv_count, 1, heads.size, -1)[:, block.kv_heads, ..., block.keys]


def _by_head(x: Floats, block: Block, heads: Heads) -> Floats:
    """A [key heads, group, rows, size] view."""
    x = x[block.rows]
    return x.reshape(len(x), heads.kv_count, -1, heads.size).transpose(1, 2, 0, 3)[block.kv_heads]


def _softmax(
    queries: Floats, keys: Floats, heads: Heads, visible: NDArray[np.bool_] | None = None, product: Product = np.matmul
) -> tuple[Floats, Floats]:
    """The numerators, [..., queries, keys], and their sums."""
    scaled = queries * (heads.scale / (heads.soft_cap or 1))
    # Subtracting each row's maximum takes half the passes, and only cross-attention often needs it.
    for is_shifted in (heads.cross, True):
        scores = product(scaled, keys)
        if heads.soft_cap:
            np.tanh(scores, out=scores)
            scores *= heads.soft_cap
        if visible is not None:
            np.copyto(scores, -np.inf, where=~visible)
        if is_shifted:
            scores -= np.maximum.reduce(scores, axis=-1, keepdims=True)
            np.maximum(scores, _NEGLIGIBLE, out=scores)
        totals = row_sums(np.exp(scores, out=scores).reshape(-1, scores.shape[-1]))
        if is_shifted or (min(sums := totals.tolist()) > 1e-15 and max(sums) < 1e30):
            break
    return scores, totals.reshape(*scores.shape[:-1], 1)
