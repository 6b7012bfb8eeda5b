"""One run of a tape on the CPU: its tables and values, and what each op does to them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from wavo.backends.cpu import attention
from wavo.backends.cpu.functions import activate, normalise
from wavo.backends.cpu.matrix import Matrix
from wavo.backends.cpu.workers import Workers, each, parts
from wavo.nn import ops
from wavo.nn.rows import Rows, Table
from wavo.nn.weights import Floats

T = TypeVar("T")
THREADED_ROWS = 64  # below this, handing work to a thread costs more than it saves
_CHAIN_ROWS = 400  # at a time: enough for BLAS to reach its speed, few enough to stay in cache
_LONG_KEYS = 256  # attention over fewer is mostly the interpreter's work, which threads cannot share
_ALL = slice(None)


@dataclass(frozen=True)
class Relay:
    """Chains on the same rows. A block of rows goes through all of them while it is in cache."""

    chains: list[tuple[ops.Chain, Matrix | None]]
    results: list[ops.Tensor]  # those of their outputs that anything else reads


class Run:
    def __init__(self, tables: Mapping[Rows, Table], caches: dict[ops.Cache, Floats], workers: Workers | None) -> None:
        self.tables = {rows: table.copy() for rows, table in tables.items()}
        self.values: dict[ops.Tensor, Floats] = {}
        self._caches = caches
        self._workers = workers
        self._threads = workers.count if workers else 1
        self._derived: dict[Any, Any] = {}  # what layers share, and only the tables decide

    def _empty(self, tensor: ops.Tensor) -> Floats:
        return np.empty((len(self.tables[tensor.rows]), tensor.width), np.float32)

    def relay(self, relay: Relay) -> None:
        count = len(self.tables[relay.chains[0][0].out.rows])
        if 0 < count < THREADED_ROWS:
            for chain, matrix in relay.chains:
                self.values[chain.out] = self._chain(chain, matrix, _ALL, {})
            return
        self.values |= {tensor: self._empty(tensor) for tensor in relay.results}

        def fill(rows: slice) -> None:
            block: dict[ops.Tensor, Floats] = {}
            for chain, matrix in relay.chains:
                block[chain.out] = self._chain(chain, matrix, rows, block)
            for tensor in relay.results:
                self.values[tensor][rows] = block[tensor]

        each(self._workers, fill, parts(count, -(-count // (_CHAIN_ROWS * self._threads)) * self._threads))

    def _chain(self, op: ops.Chain, matrix: Matrix | None, rows: slice, block: dict[ops.Tensor, Floats]) -> Floats:
        source = op.source
        if op.taps or isinstance(source, ops.Cache):
            whole = self._caches[source].T if isinstance(source, ops.Cache) else self.values[source]
            x = given = _gather(whole, self.tables[op.out.rows][rows], op.taps or 1)
        else:
            x = given = block[source] if source in block else self.values[source][rows]
        if op.norm:
            x = normalise(x, op.norm)
        if op.linear and matrix:
            x = matrix.multiply(x, self._workers if rows is _ALL else None)
            if op.linear.bias is not None:
                x += op.linear.bias[None]
            if op.linear.gate:
                half = x.shape[1] // 2
                gate = np.ascontiguousarray(x[:, half:])
                activate(gate, op.linear.gate)
                x = np.multiply(gate, x[:, :half], out=gate)
        if x is given:
            x = x.copy()  # the stages below work in place
        if op.activation:
            activate(x, op.activation.function, op.activation.scale)
        if op.residual:
            x += block[op.residual] if op.residual in block else self.values[op.residual][rows]
        if op.store:
            self._store(x, op.store, op.out, rows)
            x = x[:, : op.out.width]
        return x

    def _store(self, x: Floats, store: ops.Store, queries: ops.Tensor, rows: slice) -> None:
        key = (queries.rows, store.rotary, rows.start)
        if key not in self._derived:
            self._derived[key] = _placement(self.tables[queries.rows][rows], store.rotary)
        slots, turns = self._derived[key]
        if store.rotary:
            turned = x[:, : -store.cache.width // 2].view(np.complex64).reshape(len(x), -1, turns.shape[2])
            turned *= turns
        self._caches[store.cache][:, slots] = x[:, queries.width :].T

    def embed(self, op: ops.Embed) -> None:
        tokens = self.tables[op.out.rows]["token"]
        self.values[op.out] = op.weight[tokens].floats() * np.float32(op.scale)

    def group_norm(self, op: ops.GroupNorm) -> None:
        self.values[op.out] = out = self._empty(op.out)

        def fill(rows: slice) -> None:
            x = self.values[op.source][rows]
            centred = np.subtract(x, np.einsum("ij->i", x).mean() / x.shape[1], out=out[rows])
            centred *= op.weight / np.sqrt(np.vecdot(centred, centred).mean() / x.shape[1] + op.epsilon)
            centred += op.bias

        each(self._workers, fill, [slice(row["start"], row["end"]) for row in self.tables[op.sequences]])

    def _plan(self, planner: Callable[[Table, ops.Heads], T], op: ops.Attend | ops.AttentionMap) -> T:
        key = (planner, op.out.rows, op.heads)
        if (plan := self._derived.get(key)) is None:
            plan = self._derived[key] = planner(self.tables[op.out.rows], op.heads)
        return plan

    def attend(self, op: ops.Attend) -> None:
        queries, cache = self.values[op.source], self._caches[op.cache]
        self.values[op.out] = out = self._empty(op.out)
        if not op.out.rows.dense and (spans := self._plan(attention.plan_steps, op)):
            lengths = [span.stop - span.start for span in spans]
            is_long = min(lengths) > 1 and sum(lengths) > _LONG_KEYS * (len(spans) + 1)
            product = attention.in_halves if is_long else np.matmul
            each(
                self._workers if is_long else None,
                lambda row: attention.attend_step(spans[row], queries[row], cache, op.heads, product, out[row]),
                range(len(spans)),
            )
            return
        each(
            self._workers,
            lambda block: attention.attend(block, queries, cache, op.heads, out),
            self._plan(attention.plan, op),
        )

    def attention_map(self, op: ops.AttentionMap) -> None:
        queries, cache, blocks = self.values[op.source], self._caches[op.cache], self._plan(attention.plan, op)
        self.values[op.out] = out = np.zeros_like(self._empty(op.out))

        def fill(first: attention.Block) -> None:
            for block in blocks:  # one thread adds up all the heads of a row, always in this order
                if block.rows == first.rows:
                    part = attention.attention_map(block, queries, cache, op.heads)
                    out[block.rows, : part.shape[1]] += part

        each(self._workers, fill, [block for block in blocks if block.kv_heads.start == 0])

    def pick(self, op: ops.Pick) -> None:
        table = self.tables[op.out.rows]
        out = self.values.setdefault(op.out, np.zeros((len(table), op.out.width), np.float32))
        for index, (logits, row) in enumerate(zip(self.values[op.source], table.tolist(), strict=True)):
            token, (_, position, slot, start, end, *others, step) = int(logits.argmax()), row
            shifted = logits - logits[token]
            is_finite = shifted[shifted.argmin()] > -np.inf
            total = np.add.reduce(np.exp(shifted, out=shifted))
            out[index, 2 * step : 2 * step + 2] = token if is_finite else ops.NOT_FINITE, -np.log(total)
            table[index] = token, position + 1, slot + 1, start, end + 1, *others, step + 1
        self._derived.clear()


def _placement(table: Table, rotary: ops.Rotary | None) -> tuple[Any, Any]:
    """The rows' slots, as a slice where they allow it, and the complex factors that turn their heads."""
    slots, turns = table["slot"], None
    if rotary:
        turns = np.ones((len(table), 1, rotary.head_size // 2), np.complex64)
        turns[:, 0, : len(rotary.frequencies)] = np.exp(table["position"][:, None] * rotary.frequencies * 1j)
    is_run = len(slots) == 1 or bool((np.diff(slots) == 1).all())
    return slice(int(slots[0]), int(slots[-1]) + 1) if is_run else slots, turns


def _gather(source: Floats, table: Table, taps: int) -> Floats:
    first = table["source"]
    if source.flags.c_contiguous and (first >= table["source_start"]).all():
        width = source.shape[1]
        gathered: Floats = sliding_window_view(source.reshape(-1), taps * width)[::width][first]
        return gathered
    index = first[:, None] + np.arange(taps)
    gathered = np.ascontiguousarray(source[np.maximum(index, 0)])
    gathered[index < table["source_start"][:, None]] = 0
    return gathered.reshape(len(table), -1)
