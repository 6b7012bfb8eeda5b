"""Hands a backlog to worker processes on this machine, and retries the files of a worker that dies."""

import collections
import contextlib
import logging
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import wait

from wavo.archive import pooled
from wavo.archive.backlog import Backlog
from wavo.archive.pooled import Logged, Progress, Ready, Stopped
from wavo.archive.sizing import Allotment
from wavo.archive.tasks import MOST_DEATHS, Outcome, Task
from wavo.archive.worker import Answer, Load, Orders
from wavo.errors import WavoError, reason, warn

_POLL_SECONDS = 0.2  # on Windows, Ctrl-C does not end a wait that has no timeout
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
_STOP_SECONDS = 10.0  # for a worker to save what it has

_log = logging.getLogger("wavo")


class _Process:
    """One worker process, which keeps its model between batches. It is a pool of one, since a death breaks a pool."""

    def __init__(self, allotment: Allotment) -> None:
        context = multiprocessing.get_context("spawn")  # a fork would copy locks that other threads hold
        self.connection, self._child_end = context.Pipe()
        set_up_arguments = self._child_end, allotment, _log.getEffectiveLevel()
        self._pool = ProcessPoolExecutor(1, context, pooled.set_up, set_up_arguments)
        self.allotment = allotment
        self.batch: Future[None] | None = None  # None while the process is idle
        self.unfinished: list[Task] = []  # the tasks of its batch that have no outcome yet
        self.under_way: Progress | None = None
        self.is_ready = False  # whether it has loaded its model

    def begin(self, load: Load, orders: Orders, tasks: list[Task]) -> None:
        self.unfinished = tasks.copy()
        with _deferring_signals():
            self.batch = self._pool.submit(pooled.transcribe_batch, load, orders, tasks)
            self._child_end.close()  # the process has its own copy now, so its death ends the connection

    def close(self) -> None:
        """Closes the connection, which makes a busy worker exit, and waits for the process."""
        self.connection.close()
        self._pool.shutdown()


class WorkerPool:
    """The worker processes. From when the first has loaded its model, `on_progress` gets the progress of each."""

    def __init__(
        self, load: Load, orders: Orders, allotments: Sequence[Allotment], on_progress: Callable[[list[Progress]], None]
    ) -> None:
        self.descriptors: list[Task] = []  # tasks such as /dev/fd/3 that workers cannot open, left for the caller
        self._load = load
        self._orders = orders
        self._on_progress = on_progress
        self._size = len(allotments)
        self._free_allotments = list(reversed(allotments))  # a device and threads for each worker not yet started
        self._processes: list[_Process] = []
        self._suspects: collections.deque[Task] = collections.deque()  # files to retry, each in a batch by itself
        self._deaths: collections.Counter[Task | None] = collections.Counter()  # by task; None counts deaths in loading
        self._logged: set[str] = set()  # the workers' log lines that have been shown

    def run(self, backlog: Backlog, on_outcome: Callable[[Outcome], None]) -> None:
        try:
            while self._busy or self._suspects or backlog.wait():
                self._submit_batches(backlog)
                self._receive(on_outcome)
        except KeyboardInterrupt:
            self._stop(on_outcome)
            raise
        finally:
            for process in self._processes:
                process.close()

    @property
    def _busy(self) -> list[_Process]:
        return [process for process in self._processes if process.batch]

    def _submit_batches(self, backlog: Backlog) -> None:
        while len(self._busy) < self._size:
            parts = 2 * self._size - 1  # a batch is about half a worker's share of the rest; a lone worker takes it all
            tasks = [self._suspects.popleft()] if self._suspects else backlog.take_batch(parts)
            if not tasks:
                return
            self.descriptors += [task for task in tasks if task.is_descriptor]
            tasks = [task for task in tasks if not task.is_descriptor]
            if not tasks:
                continue
            process = next((each for each in self._processes if not each.batch), None) or self._start()
            try:
                process.begin(self._load, self._orders, tasks)
            except BrokenProcessPool:  # it died while it was idle
                self._remove(process)
                self._suspects += tasks  # only to queue them again: no death is held against them
            except OSError as error:
                raise _cannot_start(error) from error

    def _start(self) -> _Process:
        try:
            self._processes.append(_Process(self._free_allotments.pop()))
        except (OSError, NotImplementedError) as error:  # the latter if the system has no semaphores
            raise _cannot_start(error) from error
        return self._processes[-1]

    def _receive(self, on_outcome: Callable[[Outcome], None]) -> None:
        by_connection = {process.connection: process for process in self._busy}
        for connection in wait(list(by_connection), _POLL_SECONDS):
            process = by_connection[connection]  # type: ignore[index]
            try:
                message = process.connection.recv()
            except (EOFError, OSError):
                self._on_death(process, on_outcome)
            else:
                self._on_message(process, message, on_outcome)
        if any(process.is_ready for process in self._processes):
            self._on_progress([process.under_way for process in self._processes if process.under_way])

    def _on_message(self, process: _Process, message: pooled.Message, on_outcome: Callable[[Outcome], None]) -> None:
        match message:
            case Ready():
                process.is_ready = True
            case Progress():
                process.under_way = message
            case Logged(level, text):
                if text not in self._logged:  # the workers mostly log the same lines
                    self._logged.add(text)
                    _log.log(level, "%s", text)
            case Answer(outcome, warnings):
                process.unfinished.remove(outcome.task)
                process.under_way = None
                for warning in warnings:
                    warn(warning)
                on_outcome(outcome)
            case Stopped():  # by a signal that only the worker got
                self._on_death(process, on_outcome)
            case None:  # the end of the batch
                assert process.batch
                batch = process.batch
                process.batch = None
                with contextlib.suppress(BrokenProcessPool):  # it died, but only after finishing the batch
                    batch.result()

    def _on_death(self, process: _Process, on_outcome: Callable[[Outcome], None]) -> None:
        """Queues a dead worker's unfinished files to be retried one by one, since any of them may be the cause."""
        self._remove(process)
        if not process.is_ready:
            self._deaths[None] += 1
            if self._deaths[None] >= MOST_DEATHS * self._size:
                raise WavoError("the workers die while they load the model; is there memory enough for --workers?")
        for task in process.unfinished:
            self._deaths[task] += process.is_ready  # a death while loading the model is not held against the file
            if self._deaths[task] < MOST_DEATHS:
                self._suspects.append(task)
            else:
                on_outcome(task.given_up())

    def _remove(self, process: _Process) -> None:
        self._processes.remove(process)
        self._free_allotments.append(process.allotment)
        process.close()

    def _stop(self, on_outcome: Callable[[Outcome], None]) -> None:
        """Asks the workers to stop, and waits while each saves a partial transcript of its current recording."""
        deadline = time.monotonic() + _STOP_SECONDS
        working = [process for process in self._busy if process.is_ready]
        for process in working:
            with contextlib.suppress(OSError):
                process.connection.send(None)  # any message tells a worker to stop
        for process in working:
            with contextlib.suppress(EOFError, OSError):
                while process.connection.poll(max(deadline - time.monotonic(), 0)):
                    message = process.connection.recv()
                    if isinstance(message, Answer):
                        on_outcome(message.outcome)
                    elif isinstance(message, Stopped | None):
                        break


def _cannot_start(error: Exception) -> WavoError:
    return WavoError(f"cannot start a worker process: {reason(error)}; --workers 0 needs none")


@contextlib.contextmanager
def _deferring_signals() -> Iterator[None]:
    """Defers SIGINT and SIGTERM while a process is started, so that its start is not left half done."""
    held: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: held.append(number)) for number in _STOP_SIGNALS}
    try:
        with contextlib.ExitStack() as after:
            if hasattr(signal, "pthread_sigmask"):  # the new process inherits this, so Ctrl-C cannot hit its imports
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
                after.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if held:
            signal.raise_signal(held[0])
