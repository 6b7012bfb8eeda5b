"""The WebGPU back end's class, which owns a device and its buffers, and the programs that it compiles."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence

from wavo.backends.webgpu.adapters import Adapter
from wavo.backends.webgpu.device import Device
from wavo.backends.webgpu.kernels import stages_of
from wavo.backends.webgpu.kernels.chains import Chains
from wavo.backends.webgpu.kernels.launch import Stage
from wavo.backends.webgpu.kernels.tuning import Tuning
from wavo.backends.webgpu.memory import Buffers
from wavo.backends.webgpu.program import StagedProgram
from wavo.backends.webgpu.weights import Shards, Vectors
from wavo.graph.backend import Backend, Budget, Interrupt, Memory, Pending, Program
from wavo.graph.fusion import fuse
from wavo.graph.ops import MAX_STEPS, UNLIMITED, Cache, Op, Tensor
from wavo.graph.rows import Rows, Table
from wavo.graph.weights import Floats

_BUDGET = Budget(
    cache_bytes=384 << 20,
    batch_frames=25_000,
    encoder_frames=2500,
    encoder_layers=UNLIMITED,
    prefill_rows=1024,
    step_rows=8192,
    readers=4,
)
LARGE_BUDGET = _BUDGET._replace(cache_bytes=1 << 30, batch_frames=70_000, encoder_frames=12_500, prefill_rows=4096)
# PCI vendor ids of NVIDIA and AMD, whose subgroups (warps) have at least 32 threads. WebGPU promises only 4.
_WIDE_SUBGROUPS = (0x10DE, 0x1002)


class WebGpuBackend(Backend):
    is_fallback = False
    steps_per_run = MAX_STEPS

    def __init__(self, adapter: Adapter, portable: bool = False) -> None:
        """Opens the adapter. `portable` holds the device to WebGPU's guaranteed limits, with no optional feature."""
        self.adapter = adapter
        self.name = str(adapter)
        self.device = Device(adapter, portable)
        self.largest_buffer = self.device.largest_buffer
        # Larger batches make larger tensors, so they also need a device that allows large buffers.
        is_large = adapter.kind == "discrete" and self.largest_buffer >= 512 << 20
        self.budget = LARGE_BUDGET if is_large else _BUDGET
        self.interrupt = Interrupt()
        self.timings: dict[str, float] | None = None
        self.tuning = _tuning_for(adapter, self.device)  # kernels' sizes; programs restage when it is replaced
        self.buffers = Buffers(self.device)
        self.programs: weakref.WeakSet[WebGpuProgram] = weakref.WeakSet()
        self._shards = Shards(self.largest_buffer)  # the matrices, cut to fit the device's buffers
        self._vectors = Vectors()  # the norms, biases and RoPE tables

    def compile(self, tape: Sequence[Op], outputs: Sequence[Tensor]) -> WebGpuProgram:
        program = WebGpuProgram(self, fuse(tape, outputs), outputs)
        self.programs.add(program)
        return program

    def stages(self, fused: Sequence[Op], outputs: Sequence[Tensor], tuning: Tuning) -> list[Stage]:
        return stages_of(fused, outputs, Chains(tuning, self._shards, self._vectors))

    def admit(self, stages: Sequence[Stage], counts: Mapping[Rows, int]) -> None:
        """A hook, called before stages first run with this many rows. `CheckedGpu` checks them, and may retune."""

    def reserve(self, cache: Cache, slots: int, most: int = 0) -> None:
        self.buffers.reserve_cache(cache, slots, most)

    def memory(self) -> Memory:
        return self.buffers.memory()

    def close(self) -> None:
        self.device.close()
        self.buffers.clear()
        self._shards = Shards(self.largest_buffer)  # the old ones keep the model's file mapped
        self._vectors = Vectors()


class WebGpuProgram(Program):
    """A fused tape. It is turned into stages of dispatches, and again whenever its back end's tuning changes."""

    def __init__(self, backend: WebGpuBackend, fused: Sequence[Op], outputs: Sequence[Tensor]) -> None:
        self.fused = fused
        self.outputs = outputs
        self._backend = backend
        self._admitted: dict[Rows, int] = {}  # the greatest numbers of rows that the back end's `admit` has allowed
        self._stage()

    def submit(
        self, tables: Mapping[Rows, Table], inputs: Mapping[Tensor, Floats] = {}, steps: int = 1
    ) -> Pending[list[Floats]]:
        while True:  # `admit` may change the tuning, and the new stages must then be admitted too
            if self._tuning is not self._backend.tuning:
                self._stage()
            # The -1 makes rows that were never admitted fail the test, even if their table is empty.
            if all(len(table) <= self._admitted.get(rows, -1) for rows, table in tables.items()):
                return self._staged.submit(tables, inputs, steps)
            counts = {rows: max(len(table), self._admitted.get(rows, 0)) for rows, table in tables.items()}
            self._backend.admit(self._staged.stages, counts)
            self._admitted = counts

    def _stage(self) -> None:
        backend = self._backend
        stages = backend.stages(self.fused, self.outputs, backend.tuning)
        self._staged = StagedProgram(backend, backend.buffers, stages, self.outputs)
        self._tuning = backend.tuning
        self._admitted = {}


def _tuning_for(adapter: Adapter, device: Device) -> Tuning:
    subgroup = 32 if adapter.vendor_id in _WIDE_SUBGROUPS or adapter.name.startswith("Apple") else 4
    return Tuning(
        workgroup_bytes=device.workgroup_bytes,
        subgroup=subgroup if "subgroup" in device.features else 1,
        native_f16="shader-f16" in device.features,
    )
