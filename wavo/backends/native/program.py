"""Runs a fused tape as one list of stages, which the threads go through without Python."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from wavo.backends.native import bounds, memory
from wavo.backends.native.compiler import address_of
from wavo.backends.native.kernels.driver import STAGE_FIELDS
from wavo.backends.native.panels import weights_of
from wavo.backends.native.pool import Pool
from wavo.backends.native.stages import stage_of
from wavo.backends.native.stages.stage import Argument, Machine, Slots, Split
from wavo.backends.native.targets import Target
from wavo.graph import ops
from wavo.graph.labels import describe
from wavo.graph.plan import BufferPlan, Use
from wavo.graph.rows import ROW, Rows, Table
from wavo.graph.weights import Floats


class Shared(Protocol):
    """What the programs of one back end have in common."""

    target: Target
    buffers: memory.Buffers
    pool: Pool
    timings: dict[str, float] | None


class NativeProgram:
    def __init__(self, backend: Shared, fused: Sequence[ops.Op], outputs: Sequence[ops.Tensor]) -> None:
        self._backend, self._ops, self._outputs, target = backend, fused, outputs, backend.target
        for op in fused:
            bounds.check_shapes(op)
        backend.buffers.load(weight for op in fused for weight in weights_of(op, target))
        machine = Machine(target, backend.pool.threads, backend.buffers.panels)
        self._stages = [stage_of(op, machine) for op in fused]
        self._code = [address_of(stage.kernel, target) for stage in self._stages]
        backend.pool.reserve_scratch(max((stage.kernel.scratch_bytes(target) for stage in self._stages), default=0))
        self._plan = BufferPlan(list(map(Use.of, fused)), outputs)
        self._picks = [op.out for op in fused if isinstance(op, ops.Pick)]
        self._checked: object = None
        self._bound: object = None
        self._tables: dict[Rows, Table] = {}
        self._records: NDArray[np.int64] = np.zeros(0, np.int64)
        self._stage_list: NDArray[np.int64] = np.zeros(0, np.int64)

    def run(
        self, tables: Mapping[Rows, Table], inputs: Mapping[ops.Tensor, Floats] = {}, steps: int = 1
    ) -> list[Floats]:
        backend = self._backend
        self._check(tables, inputs, steps)
        counts = {rows: len(table) for rows, table in tables.items()}
        if self._bound != (counts, backend.buffers.generation):
            self._bind(counts)
        for rows, table in tables.items():
            self._tables[rows].view(np.int32)[:] = np.ascontiguousarray(table).view(np.int32)  # by field is slow
        for tensor in self._plan.inputs:
            self._values(tensor)[:] = inputs[tensor]
        for tensor in self._picks:
            self._values(tensor)[:] = ops.NOT_PICKED
        began = time.perf_counter()
        ticks = backend.pool.run(self._stage_list, steps)
        if (timings := backend.timings) is not None:
            seconds = ticks.sum(axis=0) * ((time.perf_counter() - began) / max(ticks.sum(), 1))
            for label, spent in zip(map(describe, self._ops), seconds.tolist(), strict=True):
                timings[label] = timings.get(label, 0.0) + spent
        return [self._values(tensor).copy() for tensor in self._outputs]

    def _check(self, tables: Mapping[Rows, Table], inputs: Mapping[ops.Tensor, Floats], steps: int) -> None:
        """The voice detector has the same tables thirty times a second, and checking them takes longer than it does."""
        buffers, given = self._backend.buffers, None
        if not self._picks:  # a pick's bounds also depend on the inputs
            contents = {rows: (table.dtype, table.shape, table.tobytes()) for rows, table in tables.items()}
            given = contents, steps, buffers.generation
        if given is None or given != self._checked:
            bounds.check_run(self._ops, tables, inputs, buffers.slots, steps)
            self._checked = given

    def _values(self, tensor: ops.Tensor) -> Floats:
        count, buffer = len(self._tables[tensor.rows]), self._backend.buffers.arena[self._plan.places[tensor]]
        return buffer[: 4 * count * tensor.width].view(np.float32).reshape(count, tensor.width)

    def _bind(self, counts: dict[Rows, int]) -> None:
        """Makes room for these rows, and writes down every stage's arguments."""
        self._bound, buffers = None, self._backend.buffers
        buffers.reserve_arena(self._plan.sizes(counts))
        self._tables = {rows: memory.allocate(count * ROW.itemsize).view(ROW) for rows, count in counts.items()}
        arena = {place: buffer.ctypes.data for place, buffer in buffers.arena.items()}
        tables = {rows: table.ctypes.data for rows, table in self._tables.items()}

        def word(argument: Argument) -> int:
            match argument:
                case int() | None:
                    return argument or 0
                case ops.Tensor():
                    return arena[self._plan.places[argument]]
                case Slots(cache):
                    return int(buffers.caches[cache].shape[1])
            return (buffers.caches[argument] if isinstance(argument, ops.Cache) else argument).ctypes.data

        words: list[int] = []
        entries = []
        for stage, code in zip(self._stages, self._code, strict=True):
            count = counts[stage.rows]
            split = stage.split(count) if count else Split(0)
            entries.append((code, 8 * len(words), split.tasks))
            if count:
                arguments = {"count": count, "table": tables[stage.rows], **stage.arguments, **split.arguments}
                words += [word(arguments[name]) for name in stage.kernel.arguments()]
        self._records = np.array(words, np.int64)
        self._stage_list = np.array(entries, np.int64).reshape(-1, len(STAGE_FIELDS))
        self._stage_list[:, STAGE_FIELDS.index("record")] += self._records.ctypes.data
        self._bound = counts, buffers.generation
