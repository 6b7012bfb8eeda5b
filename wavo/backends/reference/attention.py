"""Attention, for a few rows of one sequence at a time."""

import itertools
from collections.abc import Iterator

import numpy as np

from wavo.graph.ops import Attend, AttentionMap, Heads
from wavo.graph.rows import Table, packed
from wavo.graph.search import NODE
from wavo.graph.weights import Floats

_ROWS = 128  # at a time, which bounds the memory of their scores


def attend(op: Attend, queries: Floats, cache: Floats, table: Table) -> Floats:
    out, heads = np.empty_like(queries), op.heads
    for rows, slots, weights in _weights(queries, cache, table, heads, op.sinks):
        values = cache[slots].reshape(-1, 2, heads.kv_count, 1, heads.size)[:, 1].transpose(1, 2, 0, 3)
        out[rows] = (weights @ values).transpose(2, 0, 1, 3).reshape(-1, heads.count * heads.size)
    return out


def attend_by_lineage(op: Attend, queries: Floats, cache: Floats, table: Table, lineage: Floats) -> Floats:
    out = np.empty_like(queries)
    for index, (start, fork, end, slot) in enumerate(table[["start", "fork", "end", "slot"]].tolist()):
        ancestors = lineage.view(NODE)["slot"][slot - (end - 1 - fork) : slot, 0]
        seen = cache[[*range(start, fork), *ancestors, slot]]
        out[index] = attend(op, queries[index : index + 1], seen, packed([len(seen)])[-1:])
    return out


def attention_map(op: AttentionMap, queries: Floats, cache: Floats, table: Table) -> Floats:
    out = np.zeros((len(queries), op.out.width), np.float32)
    for rows, slots, weights in _weights(queries, cache, table, op.heads):
        out[rows, : slots.stop - slots.start] = np.concatenate(weights)[op.summed].sum(axis=0)
    return out


def _weights(
    queries: Floats, cache: Floats, table: Table, heads: Heads, sinks: Floats | None = None
) -> Iterator[tuple[slice, slice, Floats]]:
    """Some rows, the slots that they see, and their softmax as [key heads, queries of each, rows, slots]."""
    low, high = heads.visible(table)
    sequence = table["audio_start" if heads.cross else "start"]
    edges = {*(np.flatnonzero(np.diff(sequence)) + 1).tolist(), *range(0, len(table), _ROWS), len(table)}
    for rows in itertools.starmap(slice, itertools.pairwise(sorted(edges))):
        slots = slice(low[rows].min(), high[rows].max())
        keys = cache[slots].reshape(-1, 2, heads.kv_count, 1, heads.size)[:, 0].transpose(1, 2, 3, 0)
        by_head = queries[rows].reshape(rows.stop - rows.start, heads.kv_count, -1, heads.size).transpose(1, 2, 0, 3)
        scores = by_head @ keys * heads.scale
        if heads.soft_cap:
            scores = heads.soft_cap * np.tanh(scores / heads.soft_cap)
        slot = np.arange(slots.start, slots.stop)
        scores = np.where((low[rows, None] <= slot) & (slot < high[rows, None]), scores, -np.inf)
        weights = np.exp(scores - (best := scores.max(axis=-1, keepdims=True)))
        sunk = 0 if sinks is None else np.exp(sinks.reshape(heads.kv_count, -1, 1, 1) - best)
        yield rows, slots, weights / (weights.sum(axis=-1, keepdims=True) + sunk)
