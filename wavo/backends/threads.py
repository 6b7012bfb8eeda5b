"""How many threads the CPU back end uses."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

MAX_THREADS = 256
_MOST_UNASKED = 16  # a decoder step is too little work to cut finer


def thread_count(wanted: int | None = None) -> int:
    """Never more than the process has processors, as the rest could only wait. By default, what its limits allow."""
    if wanted:
        return min(wanted, _affinity())
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # a list is for nested levels
    most = int(asked[:9]) if asked.isdecimal() and int(asked[:9]) else _MOST_UNASKED
    return min(usable_processors(), most, MAX_THREADS)


def usable_processors() -> int:
    return min([_affinity(), *map(math.ceil, container_quotas(Path("/")))])


def _affinity() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def container_quotas(root: Path) -> Iterator[float]:
    """The processors' worth of time allowed by each of Linux's control groups that the process is in, or under."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in memberships if line.count(":") >= 2):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        # Inside a container the group's own folder may be missing, as it is mounted in the place of the topmost.
        for level in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield quota / period
