"""Times single dispatches, by the GPU's own clock where it has one."""

import time
from collections.abc import Sequence

import wgpu

from wavo.backends.webgpu import native
from wavo.backends.webgpu.device import Device


def time_dispatch(device: Device, dispatches: Sequence[native.Dispatch]) -> float:
    """Runs the dispatches, and returns their seconds."""
    if "timestamp-query" not in device.features:
        commands = device.record(dispatches)
        device.wait()
        began = time.perf_counter()
        device.submit(commands)
        device.wait()
        return time.perf_counter() - began

    queries = device.handle.create_query_set(type="timestamp", count=2)
    ticks = device.buffer(16, wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC)
    encoder = device.handle.create_command_encoder()
    writes = {"query_set": queries, "beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
    compute_pass = encoder.begin_compute_pass(timestamp_writes=writes)
    native.record(compute_pass, dispatches)
    compute_pass.end()
    encoder.resolve_query_set(queries, 0, 2, ticks, 0)
    device.submit(device.finish(encoder, [(ticks, 16)]))
    start, end = device.wait(16).cast("Q")
    return max(end - start, 0) * native.seconds_per_tick(device.handle.queue)
