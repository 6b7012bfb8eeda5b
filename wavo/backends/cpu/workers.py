"""Threads for the work that BLAS would leave on one core."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from wavo import blas

T = TypeVar("T")
MAX_THREADS = 8  # beyond this, threads mostly wait for the interpreter's lock


class Workers:
    def __init__(self) -> None:
        self.count = min(blas.thread_count(), MAX_THREADS)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        for _ in range(self.count - 1):
            threading.Thread(target=_serve, args=(self._jobs,), name="wavo-cpu", daemon=True).start()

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
