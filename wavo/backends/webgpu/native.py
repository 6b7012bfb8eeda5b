"""Imports wgpu, and holds every use of its private parts. Each has the public API as its fallback.

Stock wgpu parses its C header at every import, which is most of the time to a first result, and
its wrappers triple the cost of recording a dispatch. Only the release series below is trusted.
"""

import contextlib
import functools
import importlib
import io
import logging
import os
import sys
import tempfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import wgpu

from wavo.errors import OutputError
from wavo.files.store import cache_folder, write_atomically

Dispatch = tuple[Any, Any, int, int]  # pipeline, bind group, workgroups across and down

_BINDING = "wgpu.backends.wgpu_native"


def is_trusted() -> bool:
    return wgpu.__version__.startswith("0.33.") and not os.environ.get("WAVO_STOCK_WGPU")


@functools.cache
def binding() -> Any:
    """wgpu's native back end, imported."""
    if sys.platform == "linux":  # without it, Mesa prints errors while it looks for a display
        os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())
    logging.getLogger("wgpu").addHandler(logging.NullHandler())  # what matters is raised, not logged
    if is_trusted() and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_abandon_objects)
    if not is_trusted() or _BINDING in sys.modules:
        return importlib.import_module(_BINDING)

    import cffi

    header = zlib.crc32((Path(wgpu.__file__).parent / "resources" / "combined_header.h").read_bytes())
    path = cache_folder() / f"wgpu-{wgpu.__version__}-{header:08x}-cffi-{cffi.__version__}.py"
    if parsed := _load_declarations(path):
        parser, cffi.FFI = cffi.FFI, lambda: parsed
        try:
            return importlib.import_module(_BINDING)
        finally:
            cffi.FFI = parser
    module = importlib.import_module(_BINDING)
    _save_declarations(path, module.ffi)
    return module


def _abandon_objects() -> None:
    """A forked child hangs if it releases what the driver gave its parent."""
    binding()._api.GPUObjectBase.__del__ = lambda self: None


def _load_declarations(path: Path) -> SimpleNamespace | None:
    """Something that acts as a cffi.FFI which has read the header already."""
    try:
        checksum, _, source = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    if checksum != b"# %d" % zlib.crc32(source):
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


def record(compute_pass: Any, dispatches: Iterable[Dispatch]) -> None:
    if not is_trusted():
        for pipeline, bind_group, across, down in dispatches:
            compute_pass.set_pipeline(pipeline)
            compute_pass.set_bind_group(0, bind_group)
            compute_pass.dispatch_workgroups(across, down, 1)
        return
    lib, null, handle = binding().lib, binding().ffi.NULL, compute_pass._internal
    set_pipeline, set_bind_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
    dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
    for pipeline, bind_group, across, down in dispatches:
        set_pipeline(handle, pipeline._internal)
        set_bind_group(handle, 0, bind_group._internal, 0, null)
        dispatch(handle, across, down, 1)


def map_for_reading(buffer: Any, size: int) -> None:
    """Waits for the buffer. The usual mode first makes an empty submission, which ours do not need."""
    buffer.map_sync("READ_NOSYNC" if is_trusted() else "READ", 0, size)


def seconds_per_tick(queue: Any) -> float:
    """Of a timestamp query. WebGPU says nanoseconds; wgpu-native leaves the scaling to its caller."""
    return 1e-9 * (binding().lib.wgpuQueueGetTimestampPeriod(queue._internal) if is_trusted() else 1)
