"""Compiles a tape into calls on a run."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from wavo import blas
from wavo.backends.cpu.matrix import values_in
from wavo.backends.cpu.run import THREADED_ROWS, Relay, Run
from wavo.errors import DeviceMemoryError
from wavo.nn import ops
from wavo.nn.fusion import fuse
from wavo.nn.rows import Rows, Table
from wavo.nn.weights import Floats

if TYPE_CHECKING:
    from wavo.backends.cpu import CpuBackend

_SMALL_MODEL_VALUES = 30_000_000
_HANDLERS: dict[type, Callable[[Run, Any], None]] = {
    ops.Embed: Run.embed,
    ops.GroupNorm: Run.group_norm,
    ops.Attend: Run.attend,
    ops.AttentionMap: Run.attention_map,
    ops.Pick: Run.pick,
}
_Call = tuple[Callable[[Run, Any], None], Any, list[ops.Tensor]]  # with the tensors that it is the last to need


class CpuProgram:
    def __init__(self, backend: CpuBackend, tape: Sequence[ops.Op], outputs: Sequence[ops.Tensor]) -> None:
        self._backend, self._outputs = backend, outputs
        self._ops = fuse(tape, outputs)
        stacks = [op.linear.weights for op in self._ops if isinstance(op, ops.Chain) and op.linear]
        backend.prepare(stacks)
        # BLAS's threads answer faster than ours, which suits the many large products of a large model's step.
        # A small model would gain less from them than its next encoder pass loses to their spinning.
        self._steps_on_blas = sum(map(values_in, stacks)) > _SMALL_MODEL_VALUES
        self._caches = {cache for op in self._ops for cache in ops.caches(op)}
        self._calls = self._compile(_grouped(self._ops))

    def _compile(self, groups: list[list[ops.Op]]) -> list[_Call]:
        last_use = {
            tensor: index for index, group in enumerate(groups) for op in group for tensor in (*ops.reads(op), op.out)
        }
        last_use |= dict.fromkeys(self._outputs, len(groups))
        calls: list[_Call] = []
        for index, group in enumerate(groups):
            dying = [tensor for op in group for tensor in (*ops.reads(op), op.out) if last_use[tensor] == index]
            if chains := [op for op in group if isinstance(op, ops.Chain)]:
                matrices = [self._backend.matrices[chain.linear.weights] if chain.linear else None for chain in chains]
                results = [chain.out for chain in chains if last_use[chain.out] > index]
                calls.append((Run.relay, Relay(list(zip(chains, matrices, strict=True)), results), dying))
            else:
                calls.append((_HANDLERS[type(group[0])], group[0], dying))
        return calls

    def run(
        self, tables: Mapping[Rows, Table], inputs: Mapping[ops.Tensor, Floats] = {}, steps: int = 1
    ) -> list[Floats]:
        backend = self._backend
        is_on_blas = self._steps_on_blas and max(map(len, tables.values())) < THREADED_ROWS
        workers = None if is_on_blas else backend.workers
        run = Run(tables, {cache: backend.caches[cache] for cache in self._caches}, workers)
        try:
            with blas.single_threaded() if workers else contextlib.nullcontext(), np.errstate(all="ignore"):
                for _ in range(steps):
                    run.values.update(inputs)
                    if backend.timings is None:
                        _execute(run, self._calls)
                    else:
                        self._profile(run, backend.timings)
        except MemoryError as error:
            raise DeviceMemoryError("the CPU is out of memory") from error
        return [run.values[tensor] for tensor in self._outputs]

    def _profile(self, run: Run, timings: dict[str, float]) -> None:
        """Op by op, which is a little slower than in relays."""
        for op, call in zip(self._ops, self._compile([[op] for op in self._ops]), strict=True):
            began = time.perf_counter()
            _execute(run, [call])
            timings[ops.describe(op)] = timings.get(ops.describe(op), 0.0) + time.perf_counter() - began


def _execute(run: Run, calls: Sequence[_Call]) -> None:
    for handler, op, dying in calls:
        handler(run, op)
        for tensor in dying:
            run.values.pop(tensor, None)


def _grouped(fused: Sequence[ops.Op]) -> list[list[ops.Op]]:
    """A gather reads other rows, so it begins a relay; from a cache, it must end before anything is stored."""
    groups: list[list[ops.Op]] = []
    for op in fused:
        last = groups[-1][-1] if groups else None
        follows = (
            isinstance(last, ops.Chain) and not isinstance(last.source, ops.Cache) and last.out.rows is op.out.rows
        )
        if follows and isinstance(op, ops.Chain) and not op.taps:
            groups[-1].append(op)
        else:
            groups.append([op])
    return groups
