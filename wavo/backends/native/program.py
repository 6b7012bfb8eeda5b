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

# An argument whose value changes when a buffer moves. `Rows` stands for the address of its row table.
_Located = ops.Tensor | ops.Cache | Slots | Rows
_Cut = tuple[Rows, Callable[[int], Split]]  # a stage's rows, and the function that splits them into tasks


class _Arguments:
    """The records of 64-bit words from which kernels read their arguments. A run rewrites only what has changed."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        words: list[int] = []
        starts = []
        self._located = collections.defaultdict[_Located, list[int]](list)  # each argument's indices in `words`
        self._counted = collections.defaultdict[tuple[_Cut, str], list[int]](list)  # likewise, for `count` to write
        self._cuts = [(stage.rows, stage.split) for stage in stages]
        for stage, cut in zip(stages, self._cuts, strict=True):
            starts.append(len(words))
            given = {"table": stage.rows, **stage.arguments}
            for name in stage.kernel.arguments():
                argument = given.get(name)
                word = 0
                if name not in given:  # it is "count", or one of `Split.arguments`
                    self._counted[cut, name].append(len(words))
                elif isinstance(argument, _Located):
                    self._located[argument].append(len(words))
                elif argument is not None:
                    word = argument if isinstance(argument, int) else argument.ctypes.data
                words.append(word)
        self._words = np.array(words, np.int64)
        self.records: NDArray[np.int64] = self._words.ctypes.data + 8 * np.array(starts, np.int64)  # their addresses

    def locate(self, word_of: Callable[[_Located], int]) -> None:  # writes those that change when a buffer moves
        for argument, indices in self._located.items():
            self._words[indices] = word_of(argument)

    def count(self, counts: Mapping[Rows, int]) -> list[int]:
        """Writes the arguments that depend on the numbers of rows, and returns each stage's number of tasks."""
        splits = {(rows, split): split(counts[rows]) if counts[rows] else Split(0) for rows, split in set(self._cuts)}
        for (cut, name), indices in self._counted.items():
            # A stage with no rows has no tasks and its split no arguments, so their words are 0.
            self._words[indices] = counts[cut[0]] if name == "count" else splits[cut].arguments.get(name, 0)
        return [splits[cut].tasks for cut in self._cuts]


class _Backend(Protocol):
    """The parts of `NativeBackend` that its programs share."""

    target: Target
    buffers: memory.Buffers
    pool: Pool
    timings: dict[str, float] | None


class NativeProgram(Program):
    """A compiled tape. The host and the kernels use the same cores, so `submit` returns only when the run is over."""

    def __init__(self, backend: _Backend, fused: Sequence[ops.Op], outputs: Sequence[ops.Tensor]) -> None:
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
        # What the outputs of the ops that choose tokens are filled with, to mark the steps that a run skips.
        self._blanks = {op.out: ops.NOT_SAMPLED for op in fused if isinstance(op, ops.Sample | ops.Transduce)}
        self._blanks |= {op.out: NOT_RUN for op in fused if isinstance(op, ops.BeamStep)}
        self._bounds = bounds.RunBounds(fused)
        self._frozen: dict[Rows, Table] = {}  # the last run's tables, if they are read-only and need no new check
        self._counts: dict[Rows, int] = {}  # the row counts for which the arguments were written
        self._generation = -1  # the generation of the buffers that the arguments point to
        self._rows = {stage.rows for stage in self._stages}  # the row sets whose tables the kernels read
        self._tables: dict[Rows, Table] = {}  # the kernels' copies, each with room for the most rows so far
        self._arguments = _Arguments(self._stages)
        self._stage_list = np.zeros((len(fused), len(STAGE_FIELDS)), np.int64)
        self._stage_list[:, STAGE_FIELDS.index("kernel")] = [address_of(stage.kernel, target) for stage in self._stages]
        self._stage_list[:, STAGE_FIELDS.index("record")] = self._arguments.records

    def submit(
        self, tables: Mapping[Rows, Table], inputs: Mapping[ops.Tensor, Floats] = {}, steps: int = 1
    ) -> Pending[list[Floats]]:
        backend = self._backend
        counts = {rows: len(table) for rows, table in tables.items()}
        is_set_up = (counts, backend.buffers.generation) == (self._counts, self._generation)  # by an earlier run
        # The VAD submits the same tables thirty times a second, and checking them would take longer than its run.
        is_loaded = is_set_up and self._frozen and all(tables[rows] is table for rows, table in self._frozen.items())
        if not is_loaded:
            self._load_tables(tables, inputs, steps, is_set_up)
        for tensor in self._plan.inputs:
            self._values(tensor)[:] = inputs[tensor]
        for tensor, blank in self._blanks.items():
            self._values(tensor)[:] = blank
        began = time.perf_counter()
        ticks = backend.pool.run(self._stage_list, steps)  # of the processor's clock, [steps, stages]
        if (timings := backend.timings) is not None:
            seconds = ticks.sum(axis=0) * ((time.perf_counter() - began) / max(ticks.sum(), 1))
            for label, spent in zip(map(describe, self._ops), seconds.tolist(), strict=True):
                timings[label] = timings.get(label, 0.0) + spent
        outputs = [self._values(tensor).copy() for tensor in self._outputs]
        return Pending(lambda: outputs, is_ready=True)

    def _load_tables(
        self, tables: Mapping[Rows, Table], inputs: Mapping[ops.Tensor, Floats], steps: int, is_set_up: bool
    ) -> None:
        self._frozen = {}
        self._bounds.check(tables, inputs, self._backend.buffers.slots, steps)
        if not is_set_up:
            self._set_up({rows: len(table) for rows, table in tables.items()})
        for rows, copy in self._tables.items():
            words = np.ascontiguousarray(tables[rows]).view(np.int32)  # copying field by field is slow
            copy.view(np.int32)[: len(words)] = words
        # Later runs may skip this method only if the tables cannot change, and the check depends on nothing else.
        if not (self._bounds.reads_inputs or any(tables[rows].flags.writeable for rows in self._tables)):
            self._frozen = {rows: tables[rows] for rows in self._tables}

    def _values(self, tensor: ops.Tensor) -> Floats:
        count = self._counts[tensor.rows]
        buffer = self._backend.buffers.arena[self._plan.places[tensor]]
        return buffer[: 4 * count * tensor.width].view(np.float32).reshape(count, tensor.width)

    def _set_up(self, counts: dict[Rows, int]) -> None:
        """Makes room for these rows. Unless a buffer has moved, only the arguments that count rows are written anew."""
        buffers = self._backend.buffers
        generation = self._generation
        self._generation = -1  # the arguments are invalid until this method finishes
        buffers.reserve_arena(self._plan.sizes(counts))
        for rows in self._rows:
            count = counts[rows]
            if rows not in self._tables or count > len(self._tables[rows]):
                room = max(count, 2 * len(self._tables.get(rows, ())))
                self._tables[rows] = memory.allocate(room * ROW.itemsize).view(ROW)
                generation = -1  # a table has moved, so the addresses must be written anew
        if generation != buffers.generation:
            self._arguments.locate(self._address_of)
        self._stage_list[:, STAGE_FIELDS.index("tasks")] = self._arguments.count(counts)
        self._counts = counts
        self._generation = buffers.generation

    def _address_of(self, argument: _Located) -> int:
        buffers = self._backend.buffers
        match argument:
            case ops.Tensor():
                return buffers.arena[self._plan.places[argument]].ctypes.data
            case Rows():
                return self._tables[argument].ctypes.data
            case Slots(cache):  # a count and not an address, but it too changes when a cache moves
                return int(buffers.caches[cache].shape[1])
        return buffers.caches[argument].ctypes.data
