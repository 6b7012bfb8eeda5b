"""Checks an adapter and driver the first time they are seen, and remembers how they did."""

import contextlib
import os
import zlib
from pathlib import Path

import wavo
from wavo.backends.webgpu import WebGpuBackend
from wavo.backends.webgpu.adapters import Adapter
from wavo.errors import DeviceError, OutputError, warn
from wavo.files.store import cache_folder, write_atomically

PASSED, FAILED = b"passed", b"failed"


def open_checked(adapter: Adapter) -> WebGpuBackend:
    """The adapter with its optional features if they compute correctly, else without them."""
    choices = [True] if os.environ.get("WAVO_PORTABLE") else [False, True]
    for portable in choices:
        if _passes(adapter, portable):
            if portable != choices[0]:
                warn(f"{adapter} computes wrongly with its optional features; using the portable kernels")
            return WebGpuBackend(adapter, portable)
    raise DeviceError(f"{adapter} failed wavo's known-answer checks; update its driver, then run `wavo doctor`")


def check(adapter: Adapter, portable: bool, thorough: bool) -> list[str]:
    """Runs the checks, remembers the verdict, and returns what went wrong."""
    from wavo.backends.known_answers import failures

    try:
        with contextlib.closing(WebGpuBackend(adapter, portable)) as backend:
            found = failures(backend, thorough)
    except DeviceError as error:  # may pass: another program could be holding the memory
        return [str(error)]
    with contextlib.suppress(OutputError):
        write_atomically(_record(adapter, portable), FAILED if found else PASSED)
    return found


def _passes(adapter: Adapter, portable: bool) -> bool:
    with contextlib.suppress(OSError):
        if (verdict := _record(adapter, portable).read_bytes()) in (PASSED, FAILED):
            return verdict == PASSED
    return not check(adapter, portable, thorough=False)


def _record(adapter: Adapter, portable: bool) -> Path:
    identity = zlib.crc32(f"{adapter} {adapter.driver} {portable} {wavo.__version__}".encode())
    return cache_folder() / "adapters" / f"{identity:08x}"
