"""Takes tasks through one model, in shared batches, and writes each transcript as soon as it is done."""

import collections
import contextlib
import os
import stat
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from wavo.archive.outputs import Outputs
from wavo.archive.tasks import Outcome, Task
from wavo.backends import Device
from wavo.errors import DeviceError, OutputError, UsageError, WavoWarning, reason
from wavo.output.segment import Segment
from wavo.output.transcript import Transcript
from wavo.saving import transcribe_and_save, unfinished
from wavo.speech.chunking.read_ahead import Lasting
from wavo.speech.transcriber import Transcriber

_NOBODYS_FAULT = (DeviceError, OutputError, UsageError)


Load = Callable[[Device, int | None], Transcriber]  # given a device and threads


@dataclass(frozen=True, kw_only=True)
class Orders:
    """The same for every batch of a run."""

    keywords: Mapping[str, Any]
    outputs: Outputs


class Answer(NamedTuple):
    outcome: Outcome
    warnings: list[str]  # since the last


class Watcher(NamedTuple):
    on_progress: Callable[[Task, float, float | None], object]  # of the next to finish: its seconds done, and in all
    on_stop: Callable[[Outcome], object]  # after Ctrl-C, for the partial transcript that was saved


class _Flight(NamedTuple):
    """A task that is under way."""

    task: Task
    recorded_ns: int  # its recording's date, as it was taken


@dataclass(frozen=True)
class Worker:
    model: Transcriber
    keywords: Mapping[str, Any]
    outputs: Outputs
    watcher: Watcher | None = None

    def run(self, tasks: Iterable[Task]) -> Generator[Outcome, None, None]:
        """After a fault that no recording owns up to, those under way go again one at a time."""
        remaining = iter(tasks)
        flights = collections.deque[_Flight]()
        while True:
            try:
                return (yield from self._together(remaining, flights))
            except _NOBODYS_FAULT:
                raise
            except Exception:
                if not flights:
                    raise
            while flights:
                yield from self._alone(flights.popleft().task)

    def _alone(self, task: Task) -> Iterator[Outcome]:
        try:
            yield from self._together(iter([task]), collections.deque())
        except _NOBODYS_FAULT:
            raise
        except Exception as error:
            yield Outcome(task, error=f"{task.source}: {type(error).__name__}: {reason(error)}")

    def _together(self, tasks: Iterator[Task], flights: collections.deque[_Flight]) -> Iterator[Outcome]:
        """Recordings finish in order, so all that the model tells is about the first of `flights`."""
        taking = threading.Lock()
        is_over = False

        def next_source() -> str | None:  # on another thread
            with taking:
                if not is_over and (task := next(tasks, None)):
                    flights.append(_Flight(task, _recorded_ns(task)))
                    return task.source
            return None

        def save(index: int, transcript: Transcript, error: str | None) -> Outcome:
            return self._save(flights[0], transcript, error)

        def on_stop(index: int, segments: list[Segment]) -> None:
            if watcher and isinstance(sys.exception(), KeyboardInterrupt):  # after a fault, it gets another try
                task = flights[0].task
                error = f"{task.source}: it was stopped, so its transcript is partial"
                with contextlib.suppress(OutputError):
                    watcher.on_stop(self.outputs.save(task, unfinished(segments, task.source), error))

        watcher = self.watcher
        keywords = dict(self.keywords)
        if watcher:
            keywords["progress"] = lambda done, total: watcher.on_progress(flights[0].task, done, total)
        try:
            sources = Lasting(iter(next_source, None))
            for outcome in transcribe_and_save(self.model, sources, keywords, save, on_stop if watcher else None):
                flights.popleft()
                yield outcome
        except Exception as error:
            if not isinstance(error, _NOBODYS_FAULT):
                with taking:  # so that no task is taken and then forgotten
                    is_over = True
            raise

    def _save(self, flight: _Flight, transcript: Transcript, error: str | None) -> Outcome:
        task = flight.task
        if not error and _recorded_ns(task) != flight.recorded_ns:  # or its transcript would pass for newer than it
            transcript = replace(transcript, partial=True)
            error = f"{task.source}: it changed while it was read"
        if error and not transcript.segments:
            return Outcome(task, notices=transcript.notices, error=error)
        return self.outputs.save(task, transcript, error)


def answers(
    model: Callable[[], Transcriber], orders: Orders, tasks: Iterable[Task], watcher: Watcher | None = None
) -> Iterator[Answer]:
    """A worker's outcomes, for another process to tell of. What loading the model warns of goes with the first."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", WavoWarning)
        for outcome in Worker(model(), orders.keywords, orders.outputs, watcher).run(tasks):
            yield Answer(outcome, [str(caught.pop(0).message) for _ in range(len(caught))])


def _recorded_ns(task: Task) -> int:
    """A pipe has no date: its own changes with every write."""
    try:
        status = os.stat(task.source)
    except OSError:
        return 0
    return status.st_mtime_ns if stat.S_ISREG(status.st_mode) else 0
