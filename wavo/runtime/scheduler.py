"""One scheduler for each loaded model. Files, streams and completions submit requests, and share its steps."""

from __future__ import annotations

import atexit
import bisect
import collections
import contextlib
import functools
import logging
import os
import queue
import time
import traceback
import weakref

from wavo.errors import DeviceError, UsageError, reason, warn
from wavo.graph.backend import Budget, RunInterrupted
from wavo.runtime.batch import Batch
from wavo.runtime.network import Network
from wavo.runtime.placement import Placement
from wavo.runtime.quarantine import Quarantine
from wavo.runtime.request import Request, Ticket, Wakeups
from wavo.runtime.worker import Worker

_OTHERS_SHARE = 0.25  # of live requests' time, which they then owe to others that were waiting
_LONGEST_DEBT = 0.4  # seconds; a burst of live phrases is over before it falls due
_WAIT_SECONDS = 0.2  # on Windows, Ctrl-C does not end a wait that has no timeout
_EXIT_SECONDS = 5.0

_log = logging.getLogger("wavo")
_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()


class Scheduler:
    """`step` runs on the scheduler's own thread. Any thread may call the other methods."""

    def __init__(self, name: str, network: Network, placement: Placement) -> None:
        self.name, self.placement, self._network = name, placement, network
        self._arrivals: collections.deque[Ticket] = collections.deque()
        self._waiting: list[Ticket] = []  # by place
        self._place_reached = 0
        self.streams: weakref.WeakSet[object] = weakref.WeakSet()  # open ones; other work then goes in shorter runs
        self._new_batch = functools.partial(Batch, network, streams=self.streams)
        self._batch: Batch | None = self._first_batch()
        self._quarantine = Quarantine(name, self._new_batch)
        self._debt = 0.0
        self._process = os.getpid()
        self._is_closed = False
        self._worker = Worker("wavo-scheduler", self.step)
        _schedulers.add(self)

    @property
    def budget(self) -> Budget:
        return self.placement.backend.budget

    @property
    def has_live_work(self) -> bool:
        return any(ticket.request.is_live for ticket in (*self._arrivals.copy(), *self._accepted()))

    def submit(self, request: Request, wakeups: Wakeups) -> Ticket:
        """Callers take turns by the size of their requests, so a short clip soon overtakes any number of long files."""
        self.require_open()
        ticket = Ticket(request, wakeups, place=self._place_reached + request.backlog + request.size)
        self._arrivals.append(ticket)
        self._worker.wake()
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        """The ticket is never finished. A run in progress stops, unless another request needs it."""
        if ticket.is_done or ticket.is_cancelled:
            return
        ticket.is_cancelled = True
        for batch in (self._batch, self._quarantine.batches.get(ticket)):
            if batch and ticket in batch.in_run and all(other.is_cancelled for other in batch.in_run):
                self._interrupt()
        self._worker.wake()

    def mark_read(self, ticket: Ticket, tokens: int) -> None:
        """Lets a request with `most_unread` go on."""
        ticket.tokens_read = tokens
        self._worker.wake()

    def wait(self, wakeups: Wakeups) -> None:
        """Sleeps until a ticket has news, or for a moment. Then issues any warnings, on the caller's thread."""
        with contextlib.suppress(queue.Empty):
            wakeups.get(timeout=_WAIT_SECONDS)
        self.require_open()
        self.issue_warnings()

    def issue_warnings(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                warn(self.placement.warnings.popleft())

    def require_open(self) -> None:
        if self._process != os.getpid():
            raise UsageError("a model cannot be used after a fork; load it in the child, or use 'spawn'")
        if self._is_closed:
            raise UsageError("the model is closed")

    def close(self) -> None:
        if self._process != os.getpid():
            return
        self._is_closed = True
        self._interrupt()
        self._worker.stop()
        if self._batch:
            sizes = self.placement.backend.memory()._asdict().items()
            _log.debug("%s", ", ".join(f"{name} {size / 1e6:.1f} MB" for name, size in sizes))
        self._forget_requests()
        self.placement.close()

    def come_to_rest(self) -> None:
        """Cancels all requests, and waits for the thread to leave the device."""
        if self._process == os.getpid():
            for ticket in (*self._arrivals, *self._accepted()):
                self.cancel(ticket)
            self._worker.wait_until_idle(_EXIT_SECONDS)

    def step(self) -> bool:
        """Admits what fits, and takes every running request a bounded way further. Returns whether any had work."""
        for backend in self.placement.backends:
            backend.interrupt.clear()
        if self._is_closed:
            return False
        while self._arrivals:
            bisect.insort(self._waiting, self._arrivals.popleft(), key=lambda ticket: ticket.place)
        self._waiting = [ticket for ticket in self._waiting if not ticket.is_cancelled]
        try:
            has_worked = self._step_batch()
            return self._quarantine.step() or has_worked
        except RunInterrupted:
            return True
        except BaseException as error:  # even recovery has failed; no caller may be left waiting
            for ticket in self._accepted():
                ticket.finish(error)
            self._forget_requests()
            return False

    def _step_batch(self) -> bool:
        if not (self._waiting or (self._batch and self._batch.running)):
            return False
        try:
            batch = self._batch = self._batch or self._new_batch(self.placement.backend)
            batch.drop_cancelled()
            self._admit(batch, is_live=True)
            self._admit(batch, is_live=False)
            if batch.running and not self.streams:
                self.placement.backend.tune_if_due()
            return self._take_turn(batch)
        except RunInterrupted:
            raise
        except Exception as error:
            self._recover(error)
            return True

    def _admit(self, batch: Batch, is_live: bool) -> None:
        """In strict order, lest small requests keep a large one out for ever."""
        for ticket in [ticket for ticket in self._waiting if ticket.request.is_live == is_live]:
            if not batch.has_room(ticket):
                break
            self._waiting.remove(ticket)
            if not is_live:
                self._place_reached = max(self._place_reached, ticket.place)
            batch.admit(ticket)

    def _take_turn(self, batch: Batch) -> bool:
        """Live requests go first, but cannot starve the others."""
        priorities = {ticket.request.is_live for ticket in batch.running if ticket.has_work}
        if not priorities:
            return False
        is_contested = len(priorities) > 1
        is_live_turn = self._debt < _LONGEST_DEBT if is_contested else priorities.pop()
        began = time.perf_counter()
        batch.step(is_live_turn)
        seconds = time.perf_counter() - began
        if not is_contested:
            self._debt = 0.0
        else:
            self._debt += _OTHERS_SHARE * seconds if is_live_turn else -seconds
        return True

    def _recover(self, error: Exception) -> None:
        """The caches may be spoilt, so all start again from the tokens that they have; the suspects by themselves."""
        _log.debug("a step of %s failed: %s", self.name, reason(error))
        traceback.clear_frames(error.__traceback__)  # they hold the caches
        batch, self._batch = self._batch, None
        running = list(batch.running) if batch else []
        self._waiting = sorted([*running, *self._waiting], key=lambda ticket: ticket.place)
        if not self.placement.adapt(error, len(running)):
            suspects = [ticket for ticket in batch.in_run if ticket in running] if batch else []
            self._quarantine.add(suspects or self._waiting, self.placement.for_second_try(error))
            self._waiting = [ticket for ticket in self._waiting if ticket not in self._quarantine.tickets]

    def _first_batch(self) -> Batch:
        """Made at once, so that a model too large for its device fails as it loads."""
        try:
            return self._new_batch(self.placement.backend)
        except DeviceError as error:
            if not self.placement.adapt(error, requests=0):
                raise
        self.issue_warnings()
        return self._new_batch(self.placement.backend)

    def _interrupt(self) -> None:
        for backend in self.placement.backends:
            backend.interrupt.set()

    def _accepted(self) -> list[Ticket]:
        return [*self._waiting, *(self._batch.running if self._batch else ()), *self._quarantine.tickets]

    def _forget_requests(self) -> None:
        self._waiting, self._batch = [], None
        self._quarantine.clear()


@atexit.register
def _before_exit() -> None:
    """Kernels must not be running while the interpreter frees their code and their buffers."""
    for scheduler in list(_schedulers):
        scheduler.come_to_rest()
