"""One WebGPU device, which lives in a process of its own: its buffers, pipelines, submissions and their pace."""

import collections
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from wavo.backends.webgpu import shader
from wavo.backends.webgpu.adapters import Adapter
from wavo.backends.webgpu.process import DriverProcess
from wavo.errors import DeviceMemoryError

GUARANTEED_LIMITS = {
    "max-buffer-size": 256 << 20,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": shader.MAX_BINDINGS,
    "max-compute-workgroup-storage-size": 16 << 10,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroups-per-dimension": 65535,
}
OPTIONAL_FEATURES = frozenset({"shader-f16", "subgroup", "timestamp-query"})
LEAST_WORK = 2e9  # the floor of `Pace.work_limit`: operations that the slowest GPU does in well under a second

_IN_FLIGHT = 3  # submissions at once, so that the GPU has work while the host collects one and prepares another
_UPLOAD_BYTES = 64 << 20  # an upload waits after this much, as wgpu holds each write until a submission ends
_AIM_SECONDS = 0.03  # how long one submission should take
_LONGEST_SECONDS = 0.05  # a submission that takes longer lowers the work limit
_LEAST_GAIN = 1.5  # the work limit is raised only by this factor or more, as a change outdates all recorded commands


@dataclass(frozen=True, eq=False)
class Handle:
    """Stands for an object in the GPU's process, which is released when this is dropped."""

    number: int


@dataclass(frozen=True, eq=False)
class Buffer(Handle):
    size: int


@dataclass(frozen=True, eq=False)
class Commands(Handle):
    work: float  # estimated operations


@dataclass(eq=False)
class Submission:
    work: float
    results: bytes | None = None  # once it has been waited for


H = TypeVar("H", bound=Handle)
Dispatch = tuple[Handle, int, int]  # a pipeline bound to its buffers, and the numbers of workgroups in x and y


class Device:
    def __init__(self, adapter: Adapter, portable: bool) -> None:
        self.name = str(adapter)
        self.features = frozenset() if portable else OPTIONAL_FEATURES & adapter.features
        self.generation = 0  # changes whenever a buffer is replaced, which outdates commands
        self.pace = Pace()
        self.busy_seconds = 0.0  # a lower bound on how long the GPU has worked
        self._dump_folder = shader.dump_folder()
        self.process = adapter.spare_processes.pop() if adapter.spare_processes else DriverProcess()
        self._numbers = itertools.count()
        self._dropped: collections.deque[int] = collections.deque()  # handles to release; any thread may add one
        self._pipelines: dict[shader.Shader, Handle] = {}
        self._in_flight: collections.deque[Submission] = collections.deque()
        self._unflushed = 0  # bytes written since the last submission
        self.process.failure = f"{self.name} cannot be opened"  # how the process's error messages begin
        required_limits = GUARANTEED_LIMITS if portable else {}
        limits, _ = self.process.ask("open", adapter.index, sorted(self.features), required_limits)
        self.process.failure = f"{self.name} failed"
        sizes = (limits[name] for name in ("max-buffer-size", "max-storage-buffer-binding-size"))
        self.largest_buffer: int = min(*sizes, 1 << 30) // 16 * 16  # kernels index with 32 bits
        self.workgroup_bytes: int = limits["max-compute-workgroup-storage-size"]

    def buffer(self, size: int) -> Buffer:
        if size > self.largest_buffer:
            limit = self.largest_buffer >> 20
            raise DeviceMemoryError(f"this needs a buffer of {size >> 20} MiB, and {self.name} allows {limit}")
        buffer = self._handle(Buffer, max(16, -(-size // 16) * 16))  # whole vectors; wgpu aborts on an empty one
        has_room, _ = self.process.ask("buffer", buffer.number, buffer.size)
        if not has_room:
            raise DeviceMemoryError(f"{self.name} is out of memory ({size >> 20} MiB more were needed)")
        return buffer

    def write(self, buffer: Buffer, data: NDArray[Any], offset: int = 0) -> None:
        """Writes to a buffer, after the work that is submitted already."""
        if data.size:
            flat = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
            self.process.tell("write", buffer.number, offset, payload=flat.data)
            self._unflushed += data.nbytes

    def upload(self, size: int, chunks: Iterable[NDArray[Any]]) -> Buffer:
        buffer = self.buffer(size)
        offset = 0
        for chunk in chunks:
            self.write(buffer, chunk, offset)
            offset += chunk.nbytes
            if self._unflushed > _UPLOAD_BYTES:
                self.submit(self.commands([]))
                self.wait()
        return buffer

    def copy(self, source: Buffer, target: Buffer) -> None:
        self.process.tell("copy", source.number, target.number)

    def pipeline(self, built: shader.Shader) -> Handle:
        if built not in self._pipelines:
            if self._dump_folder:
                shader.dump(built, self._dump_folder)
            pipeline = self._handle(Handle)
            self.process.ask("pipeline", pipeline.number, built.source, [written for _, written in built.bindings])
            self._pipelines[built] = pipeline
        return self._pipelines[built]

    def bind(self, pipeline: Handle, buffers: Sequence[Buffer]) -> Handle:
        bound = self._handle(Handle)
        self.process.tell("bind", bound.number, pipeline.number, [buffer.number for buffer in buffers])
        return bound

    def commands(
        self, dispatches: Sequence[Dispatch], work: float = 0.0, results: Sequence[tuple[Buffer, int]] = ()
    ) -> Commands:
        """Returns commands that run the dispatches, then copy back each (buffer, size) in `results`."""
        commands = self._handle(Commands, work)
        listed = [(bound.number, across, down) for bound, across, down in dispatches]
        self.process.tell("commands", commands.number, listed, [(each.number, size) for each, size in results])
        return commands

    def record_ahead(self, commands: Commands) -> None:
        """Has the commands' next submission recorded while the GPU is busy."""
        self.process.tell("record", commands.number)

    def submit(self, commands: Commands) -> Submission:
        if len(self._in_flight) == _IN_FLIGHT:
            self.record_ahead(commands)  # so that they are ready as soon as the wait ends
            self._wait_for_oldest()
        self.process.tell("submit", commands.number)
        self.process.flush()
        self._in_flight.append(Submission(commands.work))
        self._unflushed = 0
        return self._in_flight[-1]

    def results_of(self, submission: Submission) -> bytes:
        """Returns a submission's results. It waits for that submission, and for no later one."""
        while submission.results is None:
            self._wait_for_oldest()
        return submission.results

    def wait(self) -> None:
        while self._in_flight:
            self._wait_for_oldest()

    def time(self, commands: Commands) -> float:  # in seconds, with nothing else running
        self.wait()
        return float(self.process.ask("time", commands.number)[0])

    def close(self) -> None:
        self.process.close()

    def _wait_for_oldest(self) -> None:
        (least_seconds, most_seconds), results = self.process.ask("wait")
        oldest = self._in_flight.popleft()
        oldest.results = results
        self.pace.observe(oldest.work, least_seconds, most_seconds)
        self.busy_seconds += least_seconds

    def _handle(self, kind: type[H], *fields: Any) -> H:
        if self._dropped:
            self.process.tell("release", [self._dropped.popleft() for _ in range(len(self._dropped))])
        handle = kind(next(self._numbers), *fields)
        weakref.finalize(handle, self._dropped.append, handle.number).atexit = False
        return handle


class Pace:
    """Limits the operations in a submission. Drivers cancel one that takes about 2 s, but each costs a round trip."""

    def __init__(self, work_limit: float = 0.0, remember: Callable[[float], None] = lambda limit: None) -> None:
        self.work_limit = max(work_limit, LEAST_WORK)
        self._remember = remember  # called with each new limit, to save it for later processes

    def observe(self, work: float, least_seconds: float, most_seconds: float) -> None:
        """Updates the limit from the bounds on a submission's time. It falls by the lower, and rises by the upper."""
        limit = self.work_limit
        if least_seconds > _LONGEST_SECONDS:
            # A small submission that was slow was held up by something else, so it says little.
            if work > limit / 8:
                limit = max(min(work * _AIM_SECONDS / least_seconds, limit), LEAST_WORK)
        elif work * _AIM_SECONDS > _LEAST_GAIN * limit * most_seconds:  # it was fast enough to raise the limit
            limit = work * _AIM_SECONDS / most_seconds
        if limit != self.work_limit:
            self.work_limit = limit
            self._remember(limit)
