"""Opens a GPU, whose adapter and driver are checked the first time that they are seen."""

import contextlib
import functools
import os
import zlib
from pathlib import Path

import wavo
from wavo.backends import verdicts
from wavo.backends.gpu.checked import VARIANT, CheckedGpu
from wavo.backends.gpu.records import Records
from wavo.backends.webgpu.adapters import Adapter
from wavo.backends.webgpu.backend import WebGpuBackend
from wavo.errors import DeviceError, warn
from wavo.files.store import cache_folder


def open_checked(adapter: Adapter, model: str) -> CheckedGpu:
    """The adapter with its optional features if they compute correctly, else without them."""
    problem = None
    for portable in [True] if os.environ.get("WAVO_PORTABLE") else [False, True]:
        quick_check = functools.partial(check, adapter, portable, thorough=False)
        try:
            has_passed = verdicts.recall_or_check(_record(adapter, portable), quick_check)
        except DeviceError as error:  # not remembered: another program may have held the memory, or reset the GPU
            if portable:
                raise
            problem = str(error)
            continue
        if has_passed:
            if problem:
                warn(f"{problem}; using the portable kernels")
            return CheckedGpu(adapter, portable, model)
        problem = f"{adapter} computes wrongly with its optional features"
    raise DeviceError(f"{adapter} failed wavo's known-answer checks; update its driver, then run `wavo doctor`")


def check(adapter: Adapter, portable: bool, thorough: bool) -> list[str]:
    """Runs the known-answer checks, remembers the verdict, and returns the wrong answers."""
    from wavo.backends import known_answers

    with contextlib.closing(WebGpuBackend(adapter, portable)) as backend:
        found = known_answers.failures(backend, known_answers.gpu_checks(thorough))
    verdicts.remember(_record(adapter, portable), not found)
    if thorough:
        Records(adapter).forget(VARIANT)  # each is checked again before it runs
    return found


def _record(adapter: Adapter, portable: bool) -> Path:
    identity = zlib.crc32(f"{adapter} {adapter.driver} {portable} {wavo.__version__}".encode())
    return cache_folder() / "adapters" / f"{identity:08x}"
