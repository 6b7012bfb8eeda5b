"""Records, submits and awaits work. A driver may cancel work silently, so each submission ends by copying a receipt,
a serial number, into its staging buffer: the buffer from which the host reads its results.
"""

import array
import collections
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import wgpu

from wavo.backends.webgpu.driver import native
from wavo.errors import DeviceError

_RECEIPT_BYTES = 8  # at the front of a staging buffer, before the results
# Receipts are used in turn. There is no 0, which a new staging buffer holds already; 4096 is a generous round count.
_SERIALS = array.array("Q", range(1, 4097))  # uploaded once, so that no submission has to write its receipt
_LARGEST_SPARE = 1 << 20  # bytes; a larger staging buffer is not kept for another submission
_STAGING = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST
_PAUSE_SHARE = 1 / 16  # the sleep between two polls, as a fraction of the time waited so far
_LONGEST_PAUSE = 0.002  # seconds


class _Recording(NamedTuple):
    """Recorded commands, good for one submission: wgpu aborts at a second."""

    command_buffer: Any
    staging: Any
    size: int  # the bytes of the receipt and the results
    serial: int


@dataclass
class Commands:
    """Dispatches, and each (buffer, size) that is then copied to a staging buffer, after the receipt."""

    dispatches: Sequence[native.Dispatch]
    results: Sequence[tuple[Any, int]] = ()
    recorded_ahead: _Recording | None = None  # made early, while the GPU was busy, for the next submission


class Queue:
    def __init__(self, device: Any) -> None:
        self._device = device
        self._serials = device.create_buffer_with_data(data=_SERIALS, usage=wgpu.BufferUsage.COPY_SRC)
        self._serial_indices = itertools.cycle(range(len(_SERIALS)))
        self._spare_stagings = collections.defaultdict[int, list[Any]](list)  # by size
        self._in_flight: collections.deque[tuple[_Recording, float]] = collections.deque()  # with submission times
        self._last_end = 0.0  # when the previous submission was seen to have ended

    def record_ahead(self, commands: Commands) -> None:
        commands.recorded_ahead = commands.recorded_ahead or self._record(commands)

    def submit(self, commands: Commands) -> None:
        recording = commands.recorded_ahead or self._record(commands)
        commands.recorded_ahead = None
        self._submit(recording)

    def wait(self) -> tuple[tuple[float, float], bytes]:
        """Waits for the oldest submission. Returns a lower and an upper bound on its seconds, and its results."""
        recording, submitted = self._in_flight.popleft()
        read = native.begin_reading(recording.staging, recording.size)
        began = time.perf_counter()
        was_running = False  # if the first poll finds it done, there is no telling when it ended
        while (data := read()) is None:
            was_running = True
            time.sleep(min(_PAUSE_SHARE * (time.perf_counter() - began), _LONGEST_PAUSE))
        if memoryview(data)[:_RECEIPT_BYTES].cast("Q")[0] != recording.serial:
            raise DeviceError("the driver cancelled its work")
        if recording.staging.size <= _LARGEST_SPARE:
            self._spare_stagings[recording.staging.size].append(recording.staging)
        started = max(submitted, self._last_end)
        self._last_end = time.perf_counter()
        least_seconds = self._last_end - started if was_running else 0.0
        return (least_seconds, self._last_end - submitted), data[_RECEIPT_BYTES:]

    def time(self, commands: Commands) -> float:
        """Runs the commands on an idle queue, and returns their seconds: by the GPU's own clock, if that works."""
        if "timestamp-query" not in self._device.features:
            self.submit(commands)
            return self.wait()[0][1]  # the upper bound on its seconds
        queries = self._device.create_query_set(type="timestamp", count=2)  # the pass's start and end, 8 bytes each
        ticks = self._device.create_buffer(size=16, usage=wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC)
        encoder = self._device.create_command_encoder()
        writes = {"query_set": queries, "beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
        native.run_pass(encoder.begin_compute_pass(timestamp_writes=writes), commands.dispatches)
        encoder.resolve_query_set(queries, 0, 2, ticks, 0)
        self._submit(self._finish(encoder, [(ticks, ticks.size)]))
        (_, most_seconds), data = self.wait()
        start, end = memoryview(data).cast("Q")
        if not 0 < start < end:  # Metal may give zeros
            return most_seconds
        return (end - start) * native.seconds_per_tick(self._device.queue)

    def _record(self, commands: Commands) -> _Recording:
        encoder = self._device.create_command_encoder()
        if commands.dispatches:
            native.run_pass(encoder.begin_compute_pass(), commands.dispatches)
        return self._finish(encoder, commands.results)

    def _staging_for(self, size: int) -> Any:
        """Returns a staging buffer. Each submission has its own, so that the next need not wait for it to be read."""
        if size <= _LARGEST_SPARE:
            size = 1 << (size - 1).bit_length()  # a power of two, so that spares often fit
            if spares := self._spare_stagings[size]:
                return spares.pop()
        return self._device.create_buffer(size=size, usage=_STAGING)

    def _finish(self, encoder: Any, results: Sequence[tuple[Any, int]]) -> _Recording:
        staging = self._staging_for(_RECEIPT_BYTES + sum(size for _, size in results))
        offset = _RECEIPT_BYTES
        index = next(self._serial_indices)
        for buffer, size in results:
            if size:
                encoder.copy_buffer_to_buffer(buffer, 0, staging, offset, size)
            offset += size
        encoder.copy_buffer_to_buffer(self._serials, index * _RECEIPT_BYTES, staging, 0, _RECEIPT_BYTES)
        return _Recording(encoder.finish(), staging, offset, _SERIALS[index])

    def _submit(self, recording: _Recording) -> None:
        self._in_flight.append((recording, time.perf_counter()))
        self._device.queue.submit([recording.command_buffer])
