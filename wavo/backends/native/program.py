"""Runs a fused tape as one list of stages, which the threads go through without Python."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from wavo.backends.native import bounds, memory
from wavo.backends.native.arguments import Arguments, Located
from wavo.backends.native.compiler import address_of
from wavo.backends.native.kernels.driver import STAGE_FIELDS
from wavo.backends.native.panels import weights_of
from wavo.backends.native.pool import Pool
from wavo.backends.native.stages import stage_of
from wavo.backends.native.stages.stage import Machine, Slots
from wavo.backends.native.targets import Target
from wavo.graph import ops
from wavo.graph.backend import Pending, Program
from wavo.graph.labels import describe
from wavo.graph.plan import BufferPlan, Use
from wavo.graph.rows import ROW, Rows, Table
from wavo.graph.search import NOT_RUN
from wavo.graph.weights import Floats


class Shared(Protocol):
    """What the programs of one back end have in common."""

    target: Target
    buffers: memory.Buffers
    pool: Pool
    timings: dict[str, float] | None


class NativeProgram(Program):
    """The host and the kernels share their cores, so a run is over by the time that it is submitted."""

    def __init__(self, backend: Shared, fused: Sequence[ops.Op], outputs: Sequence[ops.Tensor]) -> None:
        self._backend, self._ops, self._outputs, target = backend, fused, outputs, backend.target
        for op in fused:
            bounds.check_shapes(op)
        backend.buffers.load(weight for op in fused for weight in weights_of(op, target))
        machine = Machine(target, backend.pool.threads, backend.buffers.panels)
        self._stages = [stage_of(op, machine) for op in fused]
        backend.pool.reserve_scratch(max((stage.kernel.scratch_bytes(target) for stage in self._stages), default=0))
        self._plan = BufferPlan(list(map(Use.of, fused)), outputs)
        # What the outputs of steps that are left out hold.
        self._blanks = {op.out: ops.NOT_PICKED for op in fused if isinstance(op, ops.Pick)}
        self._blanks |= {op.out: NOT_RUN for op in fused if isinstance(op, ops.BeamStep)}
        self._bounds = bounds.RunBounds(fused)
        self._frozen: dict[Rows, Table] = {}  # the last run's tables, if they cannot have changed
        self._counts: dict[Rows, int] = {}  # that the stages' arguments are for
        self._generation = -1  # of the buffers that they point to
        self._rows = {stage.rows for stage in self._stages}  # whose tables the kernels read
        self._tables: dict[Rows, Table] = {}  # each with room for the most rows so far
        self._arguments = Arguments(self._stages)
        self._stage_list = np.zeros((len(fused), len(STAGE_FIELDS)), np.int64)
        self._stage_list[:, STAGE_FIELDS.index("kernel")] = [address_of(stage.kernel, target) for stage in self._stages]
        self._stage_list[:, STAGE_FIELDS.index("record")] = self._arguments.records

    def submit(
        self, tables: Mapping[Rows, Table], inputs: Mapping[ops.Tensor, Floats] = {}, steps: int = 1
    ) -> Pending[list[Floats]]:
        backend = self._backend
        counts = {rows: len(table) for rows, table in tables.items()}
        is_bound = (counts, backend.buffers.generation) == (self._counts, self._generation)
        # The voice detector has the same tables thirty times a second, and checking them takes longer than it does.
        if not (is_bound and self._frozen and all(tables[rows] is table for rows, table in self._frozen.items())):
            self._load_tables(tables, inputs, steps, is_bound)
        for tensor in self._plan.inputs:
            self._values(tensor)[:] = inputs[tensor]
        for tensor, blank in self._blanks.items():
            self._values(tensor)[:] = blank
        began = time.perf_counter()
        ticks = backend.pool.run(self._stage_list, steps)
        if (timings := backend.timings) is not None:
            seconds = ticks.sum(axis=0) * ((time.perf_counter() - began) / max(ticks.sum(), 1))
            for label, spent in zip(map(describe, self._ops), seconds.tolist(), strict=True):
                timings[label] = timings.get(label, 0.0) + spent
        outputs = [self._values(tensor).copy() for tensor in self._outputs]
        return Pending(lambda: outputs, is_ready=True)

    def _load_tables(
        self, tables: Mapping[Rows, Table], inputs: Mapping[ops.Tensor, Floats], steps: int, is_bound: bool
    ) -> None:
        self._frozen = {}
        self._bounds.check(tables, inputs, self._backend.buffers.slots, steps)
        if not is_bound:
            self._bind({rows: len(table) for rows, table in tables.items()})
        for rows, held in self._tables.items():
            words = np.ascontiguousarray(tables[rows]).view(np.int32)  # by field is slow
            held.view(np.int32)[: len(words)] = words
        if not (self._bounds.reads_inputs or any(tables[rows].flags.writeable for rows in self._tables)):
            self._frozen = {rows: tables[rows] for rows in self._tables}

    def _values(self, tensor: ops.Tensor) -> Floats:
        count, buffer = self._counts[tensor.rows], self._backend.buffers.arena[self._plan.places[tensor]]
        return buffer[: 4 * count * tensor.width].view(np.float32).reshape(count, tensor.width)

    def _bind(self, counts: dict[Rows, int]) -> None:
        """Makes room for these rows. Unless a buffer has moved, only the arguments that count rows are written anew."""
        buffers = self._backend.buffers
        generation, self._generation = self._generation, -1  # until it is done
        buffers.reserve_arena(self._plan.sizes(counts))
        for rows in self._rows:
            count = counts[rows]
            if rows not in self._tables or count > len(self._tables[rows]):
                room = max(count, 2 * len(self._tables.get(rows, ())))
                self._tables[rows], generation = memory.allocate(room * ROW.itemsize).view(ROW), -1
        if generation != buffers.generation:
            self._arguments.locate(self._address_of)
        self._stage_list[:, STAGE_FIELDS.index("tasks")] = self._arguments.count(counts)
        self._counts, self._generation = counts, buffers.generation

    def _address_of(self, argument: Located) -> int:
        buffers = self._backend.buffers
        match argument:
            case ops.Tensor():
                return buffers.arena[self._plan.places[argument]].ctypes.data
            case Rows():
                return self._tables[argument].ctypes.data
            case Slots(cache):
                return int(buffers.caches[cache].shape[1])
        return buffers.caches[argument].ctypes.data
