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
        self._blas = ThreadpoolController().select(user_api="blas")
        allowed = [library["num_threads"] for library in self._blas.info()]
        self.count = min(max(allowed, default=os.cpu_count() or 1), MAX_THREADS)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        for _ in range(self.count - 1):
            threading.Thread(target=_serve, args=(self._jobs,), name="wavo-cpu", daemon=True).start()

    @contextlib.contextmanager
    def replacing_blas_threads(self) -> Iterator[None]:
        with _blas_locks[os.getpid()], self._blas.limit(limits=1):
            yield

    def each(self, function: Callable[[T], object], items: Sequence[T]) -> None:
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

        helpers = max(0, min(self.count, len(items)) - 1)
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


def _serve(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    np.seterr(all="ignore")
    while job := jobs.get():
        job()
        del job  # or an idle thread would keep a run's arrays alive
