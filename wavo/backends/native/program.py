"""Runs a fused tape as one list of stages, which the threads go through without Python."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from wavo.backends.native import bounds, memory
from wavo.backends.native.compiler import address_of
from wavo.backends.native.kernels.driver import STAGE_FIELDS
from wavo.backends.native.memory import weights_of
from wavo.backends.native.pool import Pool
from wavo.backends.native.stages import Machine, Slots, Split, Stage, stage_of
from wavo.backends.native.targets import Target
from wavo.graph import ops
from wavo.graph.backend import Pending, Program
from wavo.graph.ops import describe
from wavo.graph.plan import BufferPlan, Use
from wavo.graph.rows import ROW, Rows, Table
from wavo.graph.search import NOT_RUN
from wavo.graph.weights import Floats

# The records from which a program's kernels read their arguments. A run rewrites only what has changed.

Located = ops.Tensor | ops.Cache | Slots | Rows  # their words change when a buffer moves; rows stand for their table
_Cut = tuple[Rows, Callable[[int], Split]]


class Arguments:
    def __init__(self, stages: Sequence[Stage]) -> None:
        words: list[int] = []
        starts = []
        self._located = collections.defaultdict[Located, list[int]](list)  # the places of each
        self._counted = collections.defaultdict[tuple[_Cut, str], list[int]](list)
        self._cuts = [(stage.rows, stage.split) for stage in stages]
        for stage, cut in zip(stages, self._cuts, strict=True):
            starts.append(len(words))
            given = {"table": stage.rows, **stage.arguments}
            for name in stage.kernel.arguments():
                argument = given.get(name)
                word = 0
                if name not in given:
                    self._counted[cut, name].append(len(words))
                elif isinstance(argument, Located):
                    self._located[argument].append(len(words))
                elif argument is not None:
                    word = argument if isinstance(argument, int) else argument.ctypes.data
                words.append(word)
        self._words = np.array(words, np.int64)
        self.records: NDArray[np.int64] = self._words.ctypes.data + 8 * np.array(starts, np.int64)  # their addresses

    def locate(self, word_of: Callable[[Located], int]) -> None:
        for argument, places in self._located.items():
            self._words[places] = word_of(argument)

    def count(self, counts: Mapping[Rows, int]) -> list[int]:
        """Writes what depends on the numbers of rows, and returns each stage's number of tasks."""
        splits = {(rows, split): split(counts[rows]) if counts[rows] else Split(0) for rows, split in set(self._cuts)}
        for (cut, name), places in self._counted.items():
            self._words[places] = counts[cut[0]] if name == "count" else splits[cut].arguments.get(name, 0)
        return [splits[cut].tasks for cut in self._cuts]


class Shared(Protocol):
    """What the programs of one back end have in common."""

    target: Target
    buffers: memory.Buffers
    pool: Pool
    timings: dict[str, float] | None


class NativeProgram(Program):
    """The host and the kernels share their cores, so a run is over by the time that it is submitted."""

    def __init__(self, backend: Shared, fused: Sequence[ops.Op], outputs: Sequence[ops.Tensor]) -> None:
        self._backend = backend
        self._ops = fused
        self._outputs = outputs
        target = backend.target
        for op in fused:
            bounds.check_shapes(op)
        backend.buffers.load(weight for op in fused for weight in weights_of(op, target))
        machine = Machine(target, backend.pool.threads, backend.buffers.packed_weights)
        self._stages = [stage_of(op, machine) for op in fused]
        backend.pool.reserve_scratch(max((stage.kernel.scratch_bytes(target) for stage in self._stages), default=0))
        self._plan = BufferPlan(list(map(Use.of, fused)), outputs)
        # What the outputs of steps that are left out hold.
        self._blanks = {op.out: ops.NOT_SAMPLED for op in fused if isinstance(op, ops.Sample)}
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
        count = self._counts[tensor.rows]
        buffer = self._backend.buffers.arena[self._plan.places[tensor]]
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
                self._tables[rows] = memory.allocate(room * ROW.itemsize).view(ROW)
                generation = -1
        if generation != buffers.generation:
            self._arguments.locate(self._address_of)
        self._stage_list[:, STAGE_FIELDS.index("tasks")] = self._arguments.count(counts)
        self._counts = counts
        self._generation = buffers.generation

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
