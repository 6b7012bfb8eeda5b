"""Lets in so many clients at a time, and counts how they fare."""

import asyncio
import contextlib
from collections.abc import Iterator

from wavo.serve.metrics import Metrics
from wavo.serve.refusal import RefusalError


def stopping() -> RefusalError:
    return RefusalError(503, "the server is stopping", code="server_stopping")


class Gate:
    """Nobody waits here: the model's scheduler already has all who are inside take turns."""

    def __init__(self, capacity: int, of_what: str, metrics: Metrics) -> None:
        self._capacity, self._of_what, self._metrics = capacity, of_what, metrics
        self._inside = 0
        self._is_empty = asyncio.Event()
        self._is_empty.set()
        self.is_closed = False

    @contextlib.contextmanager
    def admitted(self, protocol: str) -> Iterator[None]:
        outcome = "cancelled"
        try:
            with self._place(), self._metrics.running.labels(protocol).track_inprogress():  # noqa: SIM117
                with self._metrics.seconds.labels(protocol).time():
                    yield
            outcome = "ok"
        except RefusalError as refusal:
            outcome = str(refusal.status)
            raise
        finally:
            self._metrics.requests.labels(protocol, outcome).inc()

    async def until_empty(self) -> None:
        await self._is_empty.wait()

    @contextlib.contextmanager
    def _place(self) -> Iterator[None]:
        if self.is_closed:
            raise stopping()
        if self._inside == self._capacity:
            message = f"the server is at its limit of {self._of_what} ({self._capacity}); try again shortly"
            raise RefusalError(429, message, code="rate_limit_exceeded")
        self._inside += 1
        self._is_empty.clear()
        try:
            yield
        finally:
            self._inside -= 1
            if not self._inside:
                self._is_empty.set()
