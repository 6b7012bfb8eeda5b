"""Runs a fused tape, op by op, in NumPy."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from wavo.backends.cpu import attention
from wavo.backends.cpu.functions import activate, normalise
from wavo.errors import DeviceMemoryError
from wavo.nn import ops
from wavo.nn.fusion import fuse
from wavo.nn.rows import Rows, Table
from wavo.nn.weights import Floats

if TYPE_CHECKING:
    from wavo.backends.cpu import CpuBackend

T = TypeVar("T")
_CHAIN_ROWS = 384  # at a time: enough for BLAS to reach its speed, few enough to stay in cache
_THREADED_ROWS = 64  # below this, handing work to a thread costs more than it saves


class CpuProgram:
    def __init__(self, backend: CpuBackend, tape: Sequence[ops.Op], outputs: Sequence[ops.Tensor]) -> None:
        self._backend = backend
        self._ops = fuse(tape, outputs)
        self._outputs = outputs
        last_use = {tensor: op for op in self._ops for tensor in ops.reads(op) if tensor not in outputs}
        self._dying = [[tensor for tensor in set(ops.reads(op)) if last_use.get(tensor) is op] for op in self._ops]
        backend.prepare([op.linear.weights for op in self._ops if isinstance(op, ops.Chain) and op.linear])

    def run(
        self, tables: Mapping[Rows, Table], inputs: Mapping[ops.Tensor, Floats] = {}, steps: int = 1
    ) -> list[Floats]:
        backend = self._backend
        is_threaded = max(map(len, tables.values())) >= _THREADED_ROWS
        run = _Run(backend, {rows: table.copy() for rows, table in tables.items()}, is_threaded)
        threads = backend.workers.replacing_blas_threads() if is_threaded else contextlib.nullcontext()
        try:
            with threads, np.errstate(all="ignore"):
                for _ in range(steps):
                    run.values.update(inputs)
                    self._step(run)
        except MemoryError as error:
            raise DeviceMemoryError("the CPU is out of memory") from error
        return [run.values[tensor] for tensor in self._outputs]

    def _step(self, run: _Run) -> None:
        timings = self._backend.timings
        for op, dying in zip(self._ops, self._dying, strict=True):
            began = time.perf_counter()
            is_empty = not len(run.tables[op.out.rows])
            run.values[op.out] = run.empty(op.out) if is_empty else _HANDLERS[type(op)](run, op)
            for tensor in dying:
                del run.values[tensor]
            if timings is not None:
                label = ops.describe(op)
                timings[label] = timings.get(label, 0.0) + time.perf_counter() - began


class _Run:
    def __init__(self, backend: CpuBackend, tables: dict[Rows, Table], is_threaded: bool) -> None:
        self.backend = backend
        self.tables = tables
        self.threads = backend.workers.count if is_threaded else 1
        self.values: dict[ops.Tensor, Floats] = {}
        self.derived: dict[Any, Any] = {}  # what layers share and only the tables decide

    def each(self, function: Callable[[T], object], items: Sequence[T]) -> None:
        if self.threads > 1:
            self.backend.workers.each(function, items)
        else:
            for item in items:
                function(item)

    def empty(self, tensor: ops.Tensor) -> Floats:
        return np.empty((len(self.tables[tensor.rows]), tensor.width), np.float32)

    def chain(self, op: ops.Chain) -> Floats:
        count = len(self.tables[op.out.rows])
        if count < _THREADED_ROWS:
            return self._chain_rows(op, slice(None))
        parts = -(-count // (_CHAIN_ROWS * self.threads)) * self.threads
        size, out = -(-count // parts), self.empty(op.out)

        def fill(start: int) -> None:
            out[start : start + size] = self._chain_rows(op, slice(start, start + size))

        self.each(fill, range(0, count, size))
        return out

    def _chain_rows(self, op: ops.Chain, rows: slice) -> Floats:
        source = self.backend.caches[op.source].T if isinstance(op.source, ops.Cache) else self.values[op.source]
        x = _gather(source, self.tables[op.out.rows][rows], op.taps) if op.taps else source[rows]
        if op.norm:
            x = normalise(x, op.norm)
        if op.linear:
            x = self.backend.matrices[op.linear.weights].multiply(x)
            if op.linear.bias is not None:
                x += op.linear.bias
            if op.linear.gate:
                gate = np.ascontiguousarray(x[:, op.linear.width :])
                activate(gate, op.linear.gate)
                x = np.multiply(gate, x[:, : op.linear.width], out=gate)
        if not (op.taps or op.norm or op.linear):
            x = x.copy()  # the stages below work in place
        if op.activation:
            activate(x, op.activation.function, op.activation.scale)
        if op.residual:
            x += self.values[op.residual][rows]
        if op.store:
            self._store(x, op.store, op.out, rows)
            x = x[:, : op.out.width]
        return x

    def _store(self, x: Floats, store: ops.Store, queries: ops.Tensor, rows: slice) -> None:
        table = self.tables[queries.rows]
        if rotary := store.rotary:
            if (queries.rows, rotary) not in self.derived:
                turns = np.ones((len(table), 1, rotary.head_size // 2), np.complex64)
                angles = table["position"][:, None] * rotary.frequencies
                turns[:, 0, : len(rotary.frequencies)] = np.exp(1j * angles)
                self.derived[queries.rows, rotary] = turns
            pairs = x.view(np.complex64).reshape(len(x), -1, rotary.head_size // 2)
            pairs[:, : -store.cache.width // 2 // rotary.head_size] *= self.derived[queries.rows, rotary][rows]
        slots = table["slot"][rows]
        is_run = len(slots) == 1 or bool((np.diff(slots) == 1).all())
        where = slice(slots[0], slots[-1] + 1) if is_run else slots
        self.backend.caches[store.cache][:, where] = x[:, queries.width :].T

    def embed(self, op: ops.Embed) -> Floats:
        return op.weight[self.tables[op.out.rows]["token"]].floats() * np.float32(op.scale)

    def group_norm(self, op: ops.GroupNorm) -> Floats:
        out = self.empty(op.out)

        def fill(rows: slice) -> None:
            x = self.values[op.source][rows]
            centred = np.subtract(x, np.einsum("ij->i", x).mean() / x.shape[1], out=out[rows])
            centred *= op.weight / np.sqrt(np.vecdot(centred, centred).mean() / x.shape[1] + op.epsilon)
            centred += op.bias

        self.each(fill, [slice(row["start"], row["end"]) for row in self.tables[op.sequences]])
        return out

    def _blocks(self, op: ops.Attend | ops.AttentionMap) -> list[attention.Block]:
        if (op.out.rows, op.heads) not in self.derived:
            self.derived[op.out.rows, op.heads] = attention.plan(self.tables[op.out.rows], op.heads)
        return self.derived[op.out.rows, op.heads]  # type: ignore[no-any-return]

    def attend(self, op: ops.Attend) -> Floats:
        queries, cache, out = self.values[op.source], self.backend.caches[op.cache], self.empty(op.out)
        self.each(lambda block: attention.attend(block, queries, cache, op.heads, out), self._blocks(op))
        return out

    def attention_map(self, op: ops.AttentionMap) -> Floats:
        queries, cache, out = self.values[op.source], self.backend.caches[op.cache], np.zeros_like(self.empty(op.out))
        parts: list[tuple[attention.Block, Floats]] = []
        self.each(
            lambda block: parts.append((block, attention.attention_map(block, queries, cache, op.heads))),
            self._blocks(op),
        )
        for block, part in sorted(parts, key=lambda pair: pair[0].kv_heads.start):  # a fixed order of adding
            out[block.rows, : part.shape[1]] += part
        return out

    def pick(self, op: ops.Pick) -> Floats:
        logits, table = self.values[op.source], self.tables[op.out.rows]
        out = self.values[op.out] if op.out in self.values else np.zeros_like(self.empty(op.out))
        rows, tokens = np.arange(len(table)), logits.argmax(axis=1)
        shifted = logits - logits[rows, tokens, None]
        is_finite = np.isfinite(shifted.min(axis=1))
        out[rows, 2 * table["step"]] = np.where(is_finite, tokens, ops.NOT_FINITE)
        out[rows, 2 * table["step"] + 1] = -np.log(np.einsum("ij->i", np.exp(shifted, out=shifted)))
        table["token"] = tokens
        for column in ("position", "slot", "end", "step"):
            table[column] += 1
        self.derived.clear()
        return out


def _gather(source: Floats, table: Table, taps: int) -> Floats:
    first = table["source"]
    if source.flags.c_contiguous and (first >= table["source_start"]).all():
        width = source.shape[1]
        windows: Floats = sliding_window_view(source.reshape(-1), taps * width)[::width]
        return windows[first]
    index = first[:, None] + np.arange(taps)
    gathered: Floats = np.ascontiguousarray(source[np.maximum(index, 0)])
    gathered[index < table["source_start"][:, None]] = 0
    return gathered.reshape(len(table), -1)


_HANDLERS: dict[type, Callable[[_Run, Any], Floats]] = {
    ops.Chain: _Run.chain,
    ops.Embed: _Run.embed,
    ops.GroupNorm: _Run.group_norm,
    ops.Attend: _Run.attend,
    ops.AttentionMap: _Run.attention_map,
    ops.Pick: _Run.pick,
}
