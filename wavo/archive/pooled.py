"""What runs in a process of the worker pool, and the messages that it sends back."""

import _thread
import contextlib
import logging
import os
import signal
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

from wavo.archive.sizing import Allotment
from wavo.archive.tasks import Task
from wavo.archive.worker import Answer, Load, Orders, Watcher, answers
from wavo.speech.transcriber import Transcriber


class Ready:
    """The model is loaded."""


class Stopped:
    """The worker was interrupted, has saved what it had, and will do no more."""


class Progress(NamedTuple):
    """How far a worker is through the recording that it will finish next."""

    seconds: float  # of audio
    bytes: float  # the same share of the file's size; 0 if the duration is unknown

    @classmethod
    def of(cls, task: Task, done: float, total: float | None) -> "Progress":
        return cls(done, task.size * done / total if total else 0.0)


class Logged(NamedTuple):
    level: int
    text: str


Message = Ready | Stopped | Progress | Logged | Answer | None  # None ends a batch


class _Process(logging.Handler):
    """The state of this worker process. It is also a log handler, which sends each record to the parent."""

    def __init__(self, connection: Connection, allotment: Allotment) -> None:
        super().__init__()
        self._connection = connection
        self._allotment = allotment
        self._sending = threading.RLock()  # any thread may log, and messages must not interleave
        self._model: Transcriber | None = None
        self._is_working = False

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Logged(record.levelno, record.getMessage()))

    def transcribe(self, load: Load, orders: Orders, tasks: Sequence[Task]) -> None:
        watcher = Watcher(
            on_progress=lambda task, done, total: self._send(Progress.of(task, done, total)),
            on_stop=lambda outcome: self._send(Answer(outcome, [])),
        )
        try:
            self._is_working = True
            for answer in answers(lambda: self._loaded(load), orders, tasks, watcher):
                self._send(answer)
        except KeyboardInterrupt:
            self._send(Stopped())
        finally:
            self._is_working = False
            self._send(None)  # the end of the batch

    def on_signal(self, number: int, frame: object) -> None:
        """Interrupts the work, but only once: a second interrupt would spoil the saving that the first began."""
        was_working = self._is_working
        self._is_working = False
        if was_working:
            raise KeyboardInterrupt

    def follow_parent(self) -> None:
        """Stops the work at any message from the parent. Exits once the connection closes, so no more is written."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._connection.recv()
                _thread.interrupt_main(signal.SIGTERM)
        os._exit(0)

    def _loaded(self, load: Load) -> Transcriber:
        if not self._model:
            self._model = load(self._allotment.device, self._allotment.threads)
            self._send(Ready())
        return self._model

    def _send(self, message: Message) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.send(message)


_process: _Process  # made by `set_up`, which the pool calls once in each new process


def set_up(connection: Connection, allotment: Allotment, log_level: int) -> None:
    global _process
    _process = _Process(connection, allotment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to every process; the parent handles it
    signal.signal(signal.SIGTERM, _process.on_signal)
    logging.getLogger("wavo").setLevel(log_level)
    logging.getLogger("wavo").addHandler(_process)
    threading.Thread(target=_process.follow_parent, name="wavo-parent", daemon=True).start()


def transcribe_batch(load: Load, orders: Orders, tasks: Sequence[Task]) -> None:
    _process.transcribe(load, orders, tasks)
