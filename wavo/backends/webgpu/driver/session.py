"""The GPU's process: its main loop and its requests. Any fault ends it, and the last line on its stderr says why."""

import functools
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import wgpu

from wavo.backends.webgpu.driver import identities, messages, native
from wavo.backends.webgpu.driver.submissions import Commands, Queue
from wavo.errors import reason

Reply = tuple[object, bytes]  # a JSON value, and a payload

_STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST


def serve(deadline: int) -> None:
    """Answers requests in order. Each names a method of `Session`; only one that returns something gets a reply."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # drivers print, which must not reach the pipe for replies
    watchdog = messages.Watchdog()
    threading.Thread(target=_end_if_hung, args=(watchdog, deadline), daemon=True).start()
    try:
        session = Session()
        while True:
            watchdog.request, payload = messages.receive(sys.stdin.buffer)
            name, *arguments = watchdog.request
            if name == "quit":
                return
            if payload:
                arguments.append(payload)
            if reply := getattr(session, name)(*arguments):
                value, data = reply
                replies.writelines([messages.head(value, len(data)), data])
                replies.flush()
            watchdog.request = None
    except EOFError:  # the parent process has ended
        return
    except Exception as error:
        _die(reason(error))


def _end_if_hung(watchdog: messages.Watchdog, deadline: int) -> None:
    watchdog.watch(2 * deadline)  # in seconds; a parent that is still alive kills this process after one deadline
    _die("the driver gave no answer")


def _die(cause: str) -> NoReturn:
    """Ends the process at once, since a device in this state may hang when it is released."""
    print(cause, file=sys.stderr, flush=True)
    os._exit(1)


class Session:
    """A method for each request. The parent chooses a `number` for each new object, and later names it by that."""

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}

    @functools.cached_property
    def _adapters(self) -> Any:
        return native.binding().gpu.enumerate_adapters_sync()

    def list_adapters(self) -> Reply:
        found = [{**each.info, "features": sorted(each.features), "wgpu": wgpu.__version__} for each in self._adapters]
        return found, b""

    def identify(self) -> Reply:
        return (identities.vulkan_devices(), identities.cuda_devices()), b""

    def open(self, index: int, features: list[str], limits: dict[str, int]) -> Reply:
        self._device = self._adapters[index].request_device_sync(required_features=features, required_limits=limits)
        self._queue = Queue(self._device)
        return self._device.limits, b""

    def release(self, numbers: Sequence[int]) -> None:
        """Drops objects. They are never destroyed, since submitted work may still be using them."""
        for number in numbers:
            self._objects.pop(number, None)

    def buffer(self, number: int, size: int) -> Reply:
        """Creates a buffer, and replies whether there was room."""
        try:
            self._objects[number] = self._device.create_buffer(size=size, usage=_STORAGE)
        except wgpu.GPUError as error:
            if "lost" in str(error):  # a lost device is a fault; any other error is taken for a lack of memory
                raise
        return number in self._objects, b""

    def write(self, buffer: int, offset: int, data: bytes) -> None:
        self._device.queue.write_buffer(self._objects[buffer], offset, data)

    def copy(self, source: int, target: int) -> None:
        encoder = self._device.create_command_encoder()
        encoder.copy_buffer_to_buffer(self._objects[source], 0, self._objects[target], 0, self._objects[source].size)
        self._device.queue.submit([encoder.finish()])

    def pipeline(self, number: int, source: str, are_written: Sequence[bool]) -> Reply:
        """Creates a pipeline, and replies when the driver has compiled it."""
        kinds = [{"type": "storage" if written else "read-only-storage"} for written in are_written]
        entries = [{"binding": index, "visibility": "COMPUTE", "buffer": kind} for index, kind in enumerate(kinds)]
        layout = self._device.create_bind_group_layout(entries=entries)
        self._objects[number] = self._device.create_compute_pipeline(
            layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": self._device.create_shader_module(code=source), "entry_point": "main"},
        )
        return None, b""

    def bind(self, number: int, pipeline: int, buffers: Sequence[int]) -> None:
        entries = [{"binding": index, "resource": {"buffer": self._objects[at]}} for index, at in enumerate(buffers)]
        layout = self._objects[pipeline].get_bind_group_layout(0)
        self._objects[number] = self._objects[pipeline], self._device.create_bind_group(layout=layout, entries=entries)

    def commands(self, number: int, dispatches: Sequence[list[int]], results: Sequence[list[int]]) -> None:
        objects = self._objects  # each `bound` names a (pipeline, bind group) that `bind` made
        self._objects[number] = Commands(
            [(objects[bound][0], objects[bound][1], across, down) for bound, across, down in dispatches],
            [(objects[buffer], size) for buffer, size in results],
        )

    def record(self, commands: int) -> None:
        self._queue.record_ahead(self._objects[commands])

    def submit(self, commands: int) -> None:
        self._queue.submit(self._objects[commands])

    def wait(self) -> Reply:
        return self._queue.wait()

    def time(self, commands: int) -> Reply:
        return self._queue.time(self._objects[commands]), b""

    def processor_time(self) -> Reply:
        """For `benchmarks/host.py`: this thread's processor time, which leaves out a software driver's own threads."""
        return time.thread_time(), b""
