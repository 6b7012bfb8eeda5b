"""Opens the CPU with the best native kernels that give right answers on it, or else NumPy; and counts its threads."""

from __future__ import annotations

import contextlib
import importlib
import math
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from wavo.backends.records import Records
from wavo.errors import DeviceError, UsageError, reason, warn
from wavo.graph.backend import Backend
from wavo.graph.weights import TENSOR_TYPES

if TYPE_CHECKING:
    from wavo.backends.native.targets import Target


_NUMPY = "numpy"  # the value of WAVO_CPU that turns native code off
_BASICS = "known answers"  # the checks that every model needs
CONVOLUTIONS = "convolutions"  # those of the ops that come with two-dimensional convolutions
MAX_THREADS = 256
_DEFAULT_MAX_THREADS = 16  # a decoder step is too little work to share among more


def open_cpu(threads: int | None = None, needs: Collection[str] = ()) -> Backend:
    """Returns the CPU back end. Its kernels are checked when first met by each need: a tensor type, or CONVOLUTIONS."""
    try:
        targets = native_targets()
    except DeviceError:  # not the user's doing, and `wavo doctor` reports it
        targets = []
    for target in targets:
        if all(_passes(target, need) for need in (_BASICS, *needs)):
            from wavo.backends.native import NativeBackend

            return NativeBackend(target, thread_count(threads))
        warn(f"the {target.name} kernels failed their checks on this processor; using plainer ones")
    from wavo.backends.reference import ReferenceBackend

    return ReferenceBackend()


def native_targets() -> list[Target]:
    """Returns the instruction sets that the processor has and WAVO_CPU allows, best first. Raises if none can run."""
    limit = os.environ.get("WAVO_CPU", "").strip().lower()
    if limit == _NUMPY:
        raise DeviceError(f"WAVO_CPU is {_NUMPY}")
    try:
        importlib.import_module("llvmlite.binding").check_jit_execution()
    except ModuleNotFoundError as error:
        raise DeviceError("llvmlite is not installed; it has no wheel for some systems") from error
    except (ImportError, OSError) as error:
        raise DeviceError(f"llvmlite cannot run code here: {reason(error)}") from error
    from wavo.backends.native import compiler, targets

    found = compiler.host_targets()
    if limit and limit not in targets.NAMES:
        raise UsageError(f"WAVO_CPU must be one of {', '.join(targets.NAMES)} or {_NUMPY}, not {limit!r:.40}")
    return [target for target in found if not limit or target.name in targets.NAMES[targets.NAMES.index(limit) :]]


def check_thoroughly(target: Target) -> list[str]:
    """Runs every known-answer check, saves whether they passed, and returns what went wrong."""
    found = _check(target, _BASICS, thorough=True)
    if not found:  # the thorough checks include those of every need
        for need in (CONVOLUTIONS, *(kind.name for kind in TENSOR_TYPES)):
            _records_of(target).set(need, True)
    return found


def _passes(target: Target, need: str) -> bool:
    return _records_of(target).passes(need, lambda: _check(target, need))


def _check(target: Target, need: str, thorough: bool = False) -> list[str]:
    from wavo.backends import known_answers
    from wavo.backends.native import NativeBackend

    checks = {
        _BASICS: known_answers.cpu_checks(thorough),
        CONVOLUTIONS: known_answers.convolutional_checks(),
        **{kind.name: known_answers.type_checks(kind) for kind in TENSOR_TYPES},
    }[need]
    try:
        with contextlib.closing(NativeBackend(target, threads=2)) as backend:
            found = known_answers.failures(backend, checks)
    except (DeviceError, RuntimeError) as error:  # LLVM raises the second. Either may not recur, so save no verdict
        return [reason(error)]
    _records_of(target).set(need, not found)
    return found


def _records_of(target: Target) -> Records:
    from wavo.backends.native.compiler import folder_for

    return Records(folder_for(target) / "verdicts.json")


def thread_count(wanted: int | None = None) -> int:
    """Returns `wanted`, or by default what the process's limits allow; never more than the process has processors."""
    if wanted:
        return min(wanted, _affinity())
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # in a list, the first is the outer level
    # `int` refuses a text of thousands of digits, and nine are more than enough.
    most = int(asked[:9]) if asked.isdecimal() and int(asked[:9]) else _DEFAULT_MAX_THREADS
    return min(usable_processors(), most, MAX_THREADS)


def usable_processors() -> int:
    return min([_affinity(), *map(math.ceil, container_quotas(Path("/")))])


def _affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def container_quotas(root: Path) -> Iterator[float]:
    """Yields the CPU quota, in processors, of each Linux control group that the process is in, or under."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError:
        return
    entries = [line.split(":", 2) for line in memberships if line.count(":") >= 2]
    for _, controllers, group in entries:
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # cgroups v1, or v2
        # In a container the group's own folder may be missing, because the group is mounted as the root folder.
        for level in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError, ValueError):  # no such file, or a quota of "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield quota / period
