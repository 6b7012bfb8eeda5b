"""Imports wgpu, and holds every use of its private parts. Each has the public API as its fallback.

Stock wgpu parses its C header at every import, which is most of the time to a first result; its wrappers triple the
cost of recording a dispatch; and it can only wait by blocking in the driver. Private parts are used only
with the releases of wgpu that `is_trusted` names.
"""

import contextlib
import functools
import importlib
import io
import os
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import wgpu

from wavo.errors import DeviceError, OutputError
from wavo.fs import cache_folder, write_atomically

Dispatch = tuple[Any, Any, int, int]  # pipeline, bind group, and the numbers of workgroups in x and y

_BINDING = "wgpu.backends.wgpu_native"


@functools.cache
def is_trusted() -> bool:
    return wgpu.__version__.startswith("0.33.") and not os.environ.get("WAVO_STOCK_WGPU")


@functools.cache
def binding() -> Any:
    """Imports and returns wgpu's native back end, with its parsed header from the cache if that is there."""
    if sys.platform == "linux":  # without it, Mesa prints errors while it looks for a display
        os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())
    if not is_trusted():
        return importlib.import_module(_BINDING)

    import cffi

    header = zlib.crc32((Path(wgpu.__file__).parent / "resources" / "combined_header.h").read_bytes())
    path = cache_folder() / f"wgpu-{wgpu.__version__}-{header:08x}-cffi-{cffi.__version__}.py"
    if parsed := _load_declarations(path):
        parser = cffi.FFI
        cffi.FFI = lambda: parsed  # wgpu calls this as it is imported, and so skips the parsing
        try:
            return importlib.import_module(_BINDING)
        finally:
            cffi.FFI = parser
    module = importlib.import_module(_BINDING)
    _save_declarations(path, module.ffi)
    return module


def _load_declarations(path: Path) -> SimpleNamespace | None:
    """Returns a stand-in for a cffi.FFI that has parsed the header already, or None if the file is unusable."""
    try:
        checksum, _, source = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != b"# %d" % zlib.crc32(source):  # the first line is a comment with the checksum of the rest
        return None
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    members = {name: getattr(namespace["ffi"], name) for name in dir(namespace["ffi"]) if name[0] != "_"}
    return SimpleNamespace(**members, cdef=lambda header: None, set_source=lambda name, source: None)


def _save_declarations(path: Path, ffi: Any) -> None:
    from cffi.recompiler import make_py_source

    text = io.StringIO()
    make_py_source(ffi, "wgpu_declarations", text)
    source = text.getvalue().encode()
    with contextlib.suppress(OutputError):  # a read-only home only makes the next start slower
        write_atomically(path, b"# %d\n%s" % (zlib.crc32(source), source))


def run_pass(compute_pass: Any, dispatches: Iterable[Dispatch]) -> None:
    if is_trusted():
        lib = binding().lib
        null = binding().ffi.NULL
        handle = compute_pass._internal
        set_pipeline = lib.wgpuComputePassEncoderSetPipeline
        set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
        dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        for pipeline, bind_group, across, down in dispatches:
            set_pipeline(handle, pipeline._internal)
            set_bind_group(handle, 0, bind_group._internal, 0, null)  # group 0, with no dynamic offsets
            dispatch(handle, across, down, 1)
    else:
        for pipeline, bind_group, across, down in dispatches:
            compute_pass.set_pipeline(pipeline)
            compute_pass.set_bind_group(0, bind_group)
            compute_pass.dispatch_workgroups(across, down, 1)
    compute_pass.end()


def begin_reading(buffer: Any, size: int) -> Callable[[], bytes | None]:
    """Returns a function that polls: it gives None until the GPU is done with the buffer, and then the bytes.

    It polls because a blocking wait on Metal sleeps in steps of 1 ms, and is reported to deadlock on long commands.
    """
    if not is_trusted():
        return _begin_blocking_read(buffer, size)
    ffi, lib = binding().ffi, binding().lib
    outcomes, _, callback_info = _map_callback()  # shared by all reads, so only one may be under way at a time
    lib.wgpuBufferMapAsync(buffer._internal, lib.WGPUMapMode_Read, 0, size, callback_info[0])

    def poll() -> bytes | None:
        lib.wgpuDevicePoll(buffer._device._internal, False, ffi.NULL)  # False: do not wait
        if not outcomes:
            return None
        if outcomes.pop() != lib.WGPUMapAsyncStatus_Success:
            raise DeviceError("its results cannot be read")
        data: bytes = ffi.buffer(lib.wgpuBufferGetMappedRange(buffer._internal, 0, size), size)[:]
        lib.wgpuBufferUnmap(buffer._internal)
        return data

    return poll


@functools.cache
def _map_callback() -> tuple[list[int], Any, Any]:
    """Returns a list of mappings' statuses, the callback that fills it (kept alive here), and its wgpu struct."""
    ffi = binding().ffi
    outcomes = list[int]()
    callback = ffi.callback("WGPUBufferMapCallback", lambda status, *details: outcomes.append(status))
    fields = {"mode": binding().lib.WGPUCallbackMode_AllowProcessEvents, "callback": callback}
    return outcomes, callback, ffi.new("WGPUBufferMapCallbackInfo *", fields)


def _begin_blocking_read(buffer: Any, size: int) -> Callable[[], bytes | None]:
    """Returns a poll that uses only the public API. It first gives None, as it cannot tell if the GPU is done."""
    promise = buffer.map_async("READ", 0, size)

    def answers() -> Iterator[bytes | None]:
        yield None
        promise.sync_wait()
        data = bytes(buffer.read_mapped())
        buffer.unmap()
        yield data

    return answers().__next__


def seconds_per_tick(queue: Any) -> float:
    """Returns the unit of a timestamp query. WebGPU says nanoseconds; wgpu-native leaves the scaling to its caller."""
    return 1e-9 * (binding().lib.wgpuQueueGetTimestampPeriod(queue._internal) if is_trusted() else 1)
