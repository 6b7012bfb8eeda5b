"""Threads for the work that BLAS would leave on one core."""

from __future__ import annotations

import collections
import contextlib
import os
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
MAX_THREADS = 8  # beyond this, threads mostly wait for the interpreter's lock

# BLAS's thread count belongs to the whole process. A forked child must not inherit a held lock.
_blas_locks: collections.defaultdict[int, threading.Lock] = collections.defaultdict(threading.Lock)


class Workers:
    """As many threads as BLAS was allowed, so OMP_NUM_THREADS and its like limit these too."""

    def __init__(self) -> None:
        self._blas = ThreadpoolController().select(user_api="blas").lib_controllers
        allowed = [library.num_threads for library in self._blas]
        self.count = min(max(allowed, default=os.cpu_count() or 1), MAX_THREADS)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        for _ in range(self.count - 1):
            threading.Thread(target=_serve, args=(self._jobs,), name="wavo-cpu", daemon=True).start()

    @contextlib.contextmanager
    def replacing_blas_threads(self) -> Iterator[None]:
        with _blas_locks[os.getpid()]:
            counts = [library.num_threads for library in self._blas]
            try:
                for library in self._blas:
                    library.set_num_threads(1)
                yield
            finally:
                for library, count in zip(self._blas, counts, strict=True):
                    library.set_num_threads(count)

    def share(self, function: Callable[[T], object], items: Sequence[T]) -> None:
        """Calls the function on every item, here and on the other threads."""
        pending = iter(items)
        outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        def help_out() -> None:
            try:
                for item in pending:
                    function(item)
                outcomes.put(None)
            except BaseException as error:
                outcomes.put(error)

        helpers = min(self.count, len(items)) - 1
        for _ in range(helpers):
            self._jobs.put(help_out)
        try:
            for item in pending:
                function(item)
        finally:  # after Ctrl-C too: no helper may still be writing when the next run begins
            for _ in pending:
                pass
            errors = [outcomes.get() for _ in range(helpers)]
        for error in filter(None, errors):
            raise error

    def close(self) -> None:
        for _ in range(self.count - 1):
            self._jobs.put(None)


def each(workers: Workers | None, function: Callable[[T], object], items: Sequence[T]) -> None:
    if workers and len(items) > 1:
        workers.share(function, items)
    else:
        for item in items:
            function(item)


def parts(length: int, count: int) -> list[slice]:
    """`count` slices of nearly one size that cover the length."""
    return [slice(length * index // count, length * (index + 1) // count) for index in range(count)]


def _serve(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    np.seterr(all="ignore")
    while job := jobs.get():
        job()
        del job  # or an idle thread would keep a run's arrays alive
