"""Keeps BLAS to one thread while wavo's own do the work.

Its threads spin for a tenth of a second after each call, which takes a core from whatever runs next.
"""

import collections
import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from threadpoolctl import ThreadpoolController


@dataclass
class _Limit:
    lock: threading.Lock = field(default_factory=threading.Lock)
    holders: int = 0
    counts_before: list[int] = field(default_factory=list)


_limits: collections.defaultdict[int, _Limit] = collections.defaultdict(_Limit)  # a forked child starts afresh


@functools.cache
def _libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def thread_count() -> int:
    """As many as BLAS is allowed, so that OMP_NUM_THREADS and its like limit wavo too."""
    with (limit := _limits[os.getpid()]).lock:
        counts = limit.counts_before if limit.holders else [library.num_threads for library in _libraries()]
    return max(counts, default=os.cpu_count() or 1)


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    """The count belongs to the whole process, so the last holder to leave restores it."""
    with (limit := _limits[os.getpid()]).lock:
        if not limit.holders:
            limit.counts_before = [library.num_threads for library in _libraries()]
            _set_counts([1] * len(limit.counts_before))
        limit.holders += 1
    try:
        yield
    finally:
        with limit.lock:
            limit.holders -= 1
            if not limit.holders:
                _set_counts(limit.counts_before)


def _set_counts(counts: list[int]) -> None:
    for library, count in zip(_libraries(), counts, strict=True):
        # threadpoolctl 3.8 heeds only the first thread that asks, lest several fight. Ours take turns already.
        getattr(library, "_real_set_num_threads", library.set_num_threads)(count)
