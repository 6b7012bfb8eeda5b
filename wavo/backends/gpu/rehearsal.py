"""Runs a model's own stages, with its own weights, on made-up rows and in buffers apart from the model's."""

from collections.abc import Mapping, Sequence

import numpy as np

from wavo.backends import made_up
from wavo.backends.webgpu.backend import WebGpuBackend
from wavo.backends.webgpu.kernels.launch import Stage
from wavo.backends.webgpu.memory import SLOT_BLOCK, in_whole_blocks, stored_type
from wavo.backends.webgpu.program import StagedProgram
from wavo.graph import ops
from wavo.graph.rows import Rows, Table, packed, spans
from wavo.graph.weights import Floats


class Rehearsal:
    """Every set of rows has `count` of them. Audio comes in pieces of `frames`, and has a third as many tokens."""

    def __init__(self, backend: WebGpuBackend, stages: Sequence[Stage], count: int, frames: int) -> None:
        self._backend, self._buffers = backend, backend.buffers.apart()
        self.tables: dict[Rows, Table] = {}
        self.slots: dict[ops.Cache, int] = {}
        lengths = [min(frames, count - first) for first in range(0, count, frames)]
        dense, steps = _dense_rows(lengths), _step_rows(count, frames)
        for op in (op for stage in stages for op in stage.ops):
            for tensor in ops.tensors(op.reads + op.writes):
                self.tables[tensor.rows] = dense if tensor.rows.dense else steps
            for cache in ops.caches(op.reads + op.writes):
                is_audio = isinstance(op, ops.Attend | ops.AttentionMap) and op.heads.cross
                slots = int(self.tables[op.out.rows]["audio_end" if is_audio else "end"].max())
                self.slots[cache] = max(self.slots.get(cache, 0), in_whole_blocks(slots))
            if isinstance(op, ops.GroupNorm | ops.DynamicRange | ops.Warp):
                self.tables[op.sequences] = spans(lengths, audio_end=min(frames, op.source.width))
            if isinstance(op, ops.BeamStep):
                self.tables[op.out.rows] = made_up.beam_rows(count, is_under_way=True)
                self.slots[op.lineage] = in_whole_blocks(made_up.beam_slots(count))
            if isinstance(op, ops.Embed):
                self.tables[op.out.rows][op.column] %= op.weight.rows
        for cache, slots in self.slots.items():
            self._buffers.reserve_cache(cache, slots)

    def program(self, stages: Sequence[Stage], outputs: Sequence[ops.Tensor] = ()) -> StagedProgram:
        return StagedProgram(self._backend, self._buffers, stages, outputs)

    def fill(self, caches: Mapping[ops.Cache, Floats]) -> None:
        for cache, values in caches.items():
            stored = values
            if cache.head_size:
                stored = values.reshape(-1, SLOT_BLOCK, cache.width // 4, 4).swapaxes(1, 2)
            self._backend.device.write(self._buffers.caches[cache], stored.astype(stored_type(cache)))

    def read(self, cache: ops.Cache) -> Floats:
        device, buffer = self._backend.device, self._buffers.caches[cache]
        data = device.results_of(device.submit(device.commands([], results=[(buffer, buffer.size)])))
        stored = np.frombuffer(data, stored_type(cache))
        if cache.head_size:
            stored = stored.reshape(-1, cache.width // 4, SLOT_BLOCK, 4).swapaxes(1, 2)
        return stored.reshape(-1, cache.width).astype(np.float32)


def _dense_rows(lengths: Sequence[int]) -> Table:
    rows = packed(lengths)
    rows["audio_start"], rows["audio_end"] = rows["source_start"], rows["source_end"] = rows["start"], rows["end"]
    rows["source"] -= 1  # so that a convolution meets its padding
    rows["token"] = rows["position"] % 4
    return rows


def _step_rows(count: int, frames: int) -> Table:
    rows, history = _dense_rows([count]), frames // 3
    rows["start"] = rows["slot"]
    rows["slot"] = rows["position"] = rows["start"] + history
    rows["end"] = rows["slot"] + 1
    rows["fork"] = rows["start"] + history // 2
    rows["audio_start"] = rows["start"] // made_up.BEAMS * frames
    rows["audio_end"] = rows["audio_start"] + frames
    return rows
