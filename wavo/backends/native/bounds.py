"""Native code checks no bound, so all that could lead it out of a buffer is checked here, before it runs.

A model's file and a caller's arguments have been checked long before. What fails here is a fault in wavo.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wavo.backends.native.kernels.parts.blocks import GROUP
from wavo.errors import DeviceError
from wavo.graph import ops
from wavo.graph.rows import ROW, Rows, Table, advance
from wavo.graph.weights import F16, Floats


def check_shapes(op: ops.Op) -> None:
    match op:
        case ops.Chain():
            _check_chain(op)
        case ops.Embed():
            _require(op.weight.width == op.out.width, "an embedding's width")
        case ops.GroupNorm():
            _require(op.source.rows is op.out.rows and op.source.width == op.out.width, "a group norm's source")
            _require_vectors(op.out.width, op.weight, op.bias)
        case ops.Attend() | ops.AttentionMap():
            heads = op.heads
            _require(heads.size % 4 == heads.count % heads.kv_count == 0, "the heads")
            _require((op.cache.width, op.cache.head_size) == (heads.cache_width, heads.size), "an attention cache")
            _require(op.source.rows is op.out.rows and op.source.width == heads.count * heads.size, "the queries")
            if isinstance(op, ops.AttentionMap):
                _require(heads.cross and op.out.width % 4 == 0, "an attention map")
                _require(0 <= op.summed.start < op.summed.stop <= heads.count, "an attention map's heads")
            else:
                _require(op.out.width == op.source.width, "attention's output")
                _require_vectors(heads.count, *([] if op.sinks is None else [op.sinks]))
        case ops.Experts():
            _check_experts(op)
        case ops.Mix():
            _require(op.source.rows is op.scores.rows is op.out.rows, "a mix's rows")
            _require(op.source.width == op.chosen * op.out.width and 0 < op.chosen <= op.scores.width, "a mix")
        case ops.Pick():
            _require(op.source.rows is op.out.rows and op.out.width == 2 * ops.MAX_STEPS, "the picks")
            _require(0 <= op.runners_up < op.source.width and not (op.draws and op.runners_up), "the logits")
            if op.draws:
                _require(op.draws.rows is op.out.rows and 4 * op.draws.width == ops.DRAW.itemsize, "the draws")
            if op.edges:
                _require(4 * op.edges.width % ops.EDGE.itemsize == 0, "a bias")
        case ops.Spectrum():
            size = len(op.taper)
            _require_vectors(size, op.taper)
            _require(size >= 8 and size.bit_count() == 1 and size % op.source.width == 0, "a frame")
            _require(op.out.width > size // 2 and op.out.width % 4 == 0, "a spectrum")
        case ops.Lstm():
            size = op.weight.width
            _require(op.weight.type == F16 and size % GROUP == 0 and op.weight.rows == 4 * size, "an LSTM's weight")
            _require(op.source.rows is op.out.rows and op.source.width == 4 * size, "an LSTM's gates")
            _require(op.out.width == op.initial.width == 2 * size, "an LSTM's state")


def _check_chain(op: ops.Chain) -> None:
    _require(bool(op.taps) or (isinstance(op.source, ops.Tensor) and op.source.rows is op.out.rows), "a chain's source")
    for cache in ops.caches(op.reads + op.writes):
        _require(cache.width % (cache.head_size or cache.width) == 0, "a cache's heads")
    _require(not (isinstance(op.source, ops.Cache) and op.source.is_compact), "a gather from a compact cache")
    if op.store and op.store.cache.is_compact:
        _require(op.out.width == 0 and not op.store.rotary, "a store in a compact cache")
    width = op.in_width
    if op.norm:
        _require_vectors(width * (1 if op.norm.bias is None else 2), op.norm.weight_and_bias)
    if linear := op.linear:
        _require(width % 4 == 0 and all(weight.width == width for weight in linear.weights), "a matrix's width")
        _require(not linear.gate or [weight.rows for weight in linear.weights] == [linear.width] * 2, "a gate")
        if linear.bias is not None:
            _require_vectors(linear.columns, linear.bias)
        width = linear.width
    if op.residual:
        _require(op.residual.rows is op.out.rows and op.residual.width == width, "a residual")
    _require(0 <= op.out.width == width - (op.store.cache.width if op.store else 0), "a chain's output")
    if op.store and (rotary := op.store.rotary):
        is_whole = op.out.width % rotary.head_size == op.store.cache.width % (2 * rotary.head_size) == 0
        _require(is_whole and rotary.head_size % 2 == 0 and 2 * len(rotary.frequencies) <= rotary.head_size, "a rotary")


def _check_experts(op: ops.Experts) -> None:
    linear, experts = op.linear, op.scores.width
    _require(op.source.rows is op.scores.rows is op.out.rows and 0 < op.chosen <= experts, "the experts' rows")
    _require(op.source.width in (op.in_width, op.chosen * op.in_width), "the experts' input")
    _require(
        op.out.width == op.chosen * op.width and op.width % GROUP == op.in_width % GROUP == 0, "the experts' output"
    )
    shapes = [(experts * op.width, op.in_width)] * (2 if linear.gate else 1)
    _require([(weight.rows, weight.width) for weight in linear.weights] == shapes, "the experts")
    _require(linear.bias is not None, "the experts' bias")
    _require_vectors(linear.columns, *([] if linear.bias is None else [linear.bias]))


def check_run(
    fused: Sequence[ops.Op],
    tables: Mapping[Rows, Table],
    inputs: Mapping[ops.Tensor, Floats],
    slots_of: Callable[[ops.Cache], int],
    steps: int,
) -> None:
    """A pick advances its rows, so they are checked as they are in the first step and as they will be in the last."""
    _require(steps > 0 and all(table.dtype == ROW and table.ndim == 1 for table in tables.values()), "a row table")
    picks = {op.out.rows: op for op in fused if isinstance(op, ops.Pick)}
    _require(len(picks) == sum(isinstance(op, ops.Pick) for op in fused) and steps <= ops.MAX_STEPS, "the steps")
    for pick in picks.values():
        _check_bias(pick, tables, inputs)
    checked = {
        rows: _with_last_step(table, picks[rows], steps) if rows in picks else table for rows, table in tables.items()
    }
    # Layers ask the same of the same rows, so each distinct limit is looked at once.
    limits = {limit for op in fused for limit in _limits(op, tables, slots_of)}
    for check, rows, *sizes in limits:
        if len(checked[rows]):
            check(checked[rows], *sizes)


def _check_bias(pick: ops.Pick, tables: Mapping[Rows, Table], inputs: Mapping[ops.Tensor, Floats]) -> None:
    if not pick.edges or not len(tables[pick.out.rows]):
        return
    given = inputs[pick.edges]
    _require(given.shape == (len(tables[pick.edges.rows]), pick.edges.width) and given.dtype == np.float32, "a bias")
    edges = given.reshape(-1).view(ops.EDGE)
    for column in ("state", "fallback_state"):
        _check_column(tables[pick.out.rows], column, 0, len(edges))
    for field, stop in (("token", pick.source.width), ("next_state", len(edges)), ("stop", len(edges) + 1)):
        _require_within(edges[field], 0, stop, f"an edge's {field}")


def _with_last_step(table: Table, pick: ops.Pick, steps: int) -> Table:
    if steps == 1:
        return table
    last = table.copy()
    last["token"] = pick.source.width - 1
    advance(last, steps - 1)
    return np.concatenate([table, last])


def _limits(op: ops.Op, tables: Mapping[Rows, Table], slots_of: Callable[[ops.Cache], int]) -> list[tuple[Any, ...]]:
    rows = op.out.rows
    match op:
        case ops.Chain():
            limits: list[tuple[Any, ...]] = []
            if op.taps:
                length = slots_of(op.source) if isinstance(op.source, ops.Cache) else len(tables[op.source.rows])
                limits.append((_check_gather, rows, op.taps, length))
            if op.store:
                limits.append((_check_column, rows, "slot", 0, slots_of(op.store.cache)))
            if op.store and op.store.rotary:
                limits.append((_check_column, rows, "position", 1 - ops.MAX_POSITIONS, ops.MAX_POSITIONS))
            return limits
        case ops.Embed():
            return [(_check_column, rows, op.column, 0, op.weight.rows)]
        case ops.GroupNorm():
            return [(_check_column, op.sequences, column, 0, len(tables[rows]) + 1) for column in ("start", "end")]
        case ops.Attend() | ops.AttentionMap():
            most = op.out.width if isinstance(op, ops.AttentionMap) else ops.UNLIMITED
            return [(_check_keys, rows, op.heads, slots_of(op.cache), most)]
        case ops.Experts() | ops.Mix():
            return []
        case ops.Pick():
            return [(_check_column, rows, "step", 0, ops.MAX_STEPS - op.runners_up)]
        case ops.Spectrum():
            last = len(tables[op.source.rows]) - len(op.taper) // op.source.width
            return [(_check_column, rows, "source", 0, last + 1)]
        case ops.Lstm():
            _require(len(tables[op.initial.rows]) == 1, "an LSTM's state")
            return []


def _check_column(table: Table, column: str, low: int, stop: int) -> None:
    _require_within(table[column], low, stop, f"a row's {column}")


def _check_gather(table: Table, taps: int, length: int) -> None:
    stops = np.minimum(table["source"].astype(np.int64) + taps, table["source_end"])
    _require(table["source_start"].min() >= 0 and stops.max() <= length, "a row's source")


def _check_keys(table: Table, heads: ops.Heads, slots: int, most: int) -> None:
    low, high = heads.visible(table)
    _require(low.min() >= 0 and high.max() <= slots, "a row's keys")
    _require_within(high - low, 1, most + 1, "the number of a row's keys")


def _require_within(values: NDArray[Any], low: int, stop: int, what: str) -> None:
    _require(low <= values.min() and values.max() < stop, what)


def _require_vectors(length: int, *vectors: Floats) -> None:
    for vector in vectors:
        _require(vector.shape == (length,) and vector.dtype == np.float32 and vector.flags.c_contiguous, "a vector")


def _require(condition: bool | np.bool_, what: str) -> None:
    if not condition:
        raise DeviceError(f"the CPU kernels were not run, since {what} would not fit; please report this")
