"""The NumPy back end: the plain reference that every kernel is checked against, and the last resort."""

import time
import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from wavo.backends.reference.run import Run
from wavo.errors import DeviceMemoryError
from wavo.graph import ops
from wavo.graph.backend import Backend, Budget, Interrupt, Memory, Pending, Program
from wavo.graph.fusion import fuse
from wavo.graph.plan import BufferPlan, Use
from wavo.graph.rows import Rows, Table
from wavo.graph.weights import Floats, Weight

_EXPANDED_BYTES = 4 << 30  # the most bytes of weights to keep decoded as floats; the rest are decoded at each use


class ReferenceBackend(Backend):
    name = "cpu"
    is_fallback = True
    steps_per_run = 1  # a run has no overhead here that several steps could share
    budget = Budget(
        cache_bytes=192 << 20,
        batch_frames=12_500,
        encoder_frames=850,
        encoder_layers=1,
        prefill_rows=512,
        step_rows=128,
        readers=1,
    )
    largest_buffer = 1 << 40  # in effect, no limit

    def __init__(self) -> None:
        self.interrupt = Interrupt()
        self.timings: dict[str, float] | None = None
        self.caches: weakref.WeakKeyDictionary[ops.Cache, Floats] = weakref.WeakKeyDictionary()
        self._expanded: dict[Weight, Floats] = {}

    def compile(self, tape: Sequence[ops.Op], outputs: Sequence[ops.Tensor]) -> "ReferenceProgram":
        return ReferenceProgram(self, fuse(tape, outputs), outputs)

    def floats(self, weight: Weight) -> Floats:
        if weight in self._expanded:
            return self._expanded[weight]
        values = weight.floats()
        if self.memory().weights + values.nbytes <= _EXPANDED_BYTES:
            self._expanded[weight] = values
        return values

    def reserve(self, cache: ops.Cache, slots: int, most: int = 0) -> None:
        old = self.caches.setdefault(cache, np.empty((0, cache.width), np.float32))
        # A cache grows by at least a quarter, so that it is seldom copied. The hint `most` is not used.
        if slots > len(old):
            try:
                self.caches[cache] = np.zeros((max(slots, len(old) * 5 // 4), cache.width), np.float32)
            except MemoryError as error:
                raise DeviceMemoryError(f"the CPU has no memory for a cache of {slots} positions") from error
            self.caches[cache][: len(old)] = old

    def memory(self) -> Memory:
        weights = sum(array.nbytes for array in self._expanded.values())
        caches = sum(array.nbytes for array in self.caches.values())
        return Memory(weights, caches, arena=0)

    def close(self) -> None:
        self._expanded.clear()
        self.caches.clear()


class ReferenceProgram(Program):
    def __init__(self, backend: ReferenceBackend, fused: Sequence[ops.Op], outputs: Sequence[ops.Tensor]) -> None:
        self._backend = backend
        self._ops = fused
        self._outputs = outputs
        self._plan = BufferPlan(list(map(Use.of, fused)), outputs)

    def submit(
        self, tables: Mapping[Rows, Table], inputs: Mapping[ops.Tensor, Floats] = {}, steps: int = 1
    ) -> Pending[list[Floats]]:
        backend = self._backend
        places = self._plan.places  # the number of each tensor's buffer
        run = Run({rows: table.copy() for rows, table in tables.items()}, backend.caches, backend.floats)
        buffers = {places[tensor]: inputs[tensor] for tensor in self._plan.inputs}
        try:
            with np.errstate(all="ignore"):
                for op in [*self._ops] * steps:
                    backend.interrupt.check()
                    began = time.perf_counter()
                    values = {tensor: buffers[places[tensor]] for tensor in ops.tensors(op.reads)}
                    buffers[places[op.out]] = run.apply(op, values)
                    if (timings := backend.timings) is not None:
                        timings[ops.describe(op)] = timings.get(ops.describe(op), 0) + time.perf_counter() - began
        except MemoryError as error:
            raise DeviceMemoryError("the CPU is out of memory") from error
        outputs = [buffers[places[tensor]] for tensor in self._outputs]
        return Pending(lambda: outputs, is_ready=True)
