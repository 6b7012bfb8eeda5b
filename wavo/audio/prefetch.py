"""Runs a generator on a thread of its own, a little ahead of its reader."""

import atexit
import queue
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
NOT_YET: Any = object()  # in place of an item that is slow to come
_EXIT_SECONDS = 0.2

_abandoned: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Prefetch(Generic[T]):
    """An iterator that never waits: it gives NOT_YET until the next item is there, and `on_item` tells when that is.

    With an `ahead` of 1, an item is made only once the reader has finished with the one before.
    """

    def __init__(self, items: Iterable[T], ahead: int, on_item: Callable[[], object]) -> None:
        self._ready: queue.SimpleQueue[T | BaseException] = queue.SimpleQueue()
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()  # one for each item that may be made
        self._owes_permit = False
        self._is_closed = False
        for _ in range(ahead):
            self._permits.put(None)
        self._thread = threading.Thread(target=self._produce, args=(items, on_item), name="wavo-reader", daemon=True)
        self._thread.start()

    def __iter__(self) -> "Prefetch[T]":
        return self

    def __next__(self) -> T:
        if self._owes_permit:
            self._owes_permit = False
            self._permits.put(None)
        try:
            item = self._ready.get_nowait()
        except queue.Empty:
            return NOT_YET  # type: ignore[no-any-return]
        if isinstance(item, BaseException):
            raise item
        self._owes_permit = True
        return item

    def close(self) -> None:
        """It does not wait, since the generator may be blocked on a pipe."""
        self._is_closed = True
        self._permits.put(None)
        _abandoned.add(self._thread)

    def _produce(self, items: Iterable[T], on_item: Callable[[], object]) -> None:
        """A generator that is busy for long may give NOT_YET now and then, so that it can be closed."""
        try:
            remaining = iter(items)
            self._permits.get()
            while not self._is_closed:
                if (item := next(remaining)) is not NOT_YET:
                    self._ready.put(item)
                    on_item()
                    self._permits.get()
        except BaseException as ending:
            self._ready.put(ending)
            on_item()


@atexit.register
def _before_exit() -> None:
    """A generator may be in the voice detector's kernels, whose code the interpreter is about to free."""
    for thread in list(_abandoned):
        thread.join(_EXIT_SECONDS)
