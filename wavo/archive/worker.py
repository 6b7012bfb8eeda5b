"""Takes tasks through one model, in shared batches, and writes each transcript as soon as it is done."""

import collections
import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from wavo.archive.origins import Recording
from wavo.archive.outputs import Outputs
from wavo.archive.tasks import Outcome, Task
from wavo.backends import Device
from wavo.errors import DeviceError, OutputError, UsageError, WavoWarning, reason
from wavo.output.segment import Segment
from wavo.output.transcript import Transcript
from wavo.saving import transcribe_and_save, unfinished
from wavo.speech.chunking.read_ahead import Lasting
from wavo.speech.transcriber import Transcriber

_FATAL_ERRORS = (DeviceError, OutputError, UsageError)  # no one recording causes these, so they end the run

Load = Callable[[Device, int | None], Transcriber]  # given a device and threads


@dataclass(frozen=True, kw_only=True)
class Orders:
    """The settings that every batch of a run shares."""

    keywords: Mapping[str, Any]  # for `Transcriber.iter_transcripts`
    outputs: Outputs


class Answer(NamedTuple):
    outcome: Outcome
    warnings: list[str]  # issued since the previous answer


class Watcher(NamedTuple):
    """Callbacks that let another part of the program follow a worker."""

    on_progress: Callable[[Task, float, float | None], object]  # the current task, its seconds done and its total
    on_stop: Callable[[Outcome], object]  # after Ctrl-C, for the partial transcript that was saved


class _StartedTask(NamedTuple):
    task: Task
    recording: Recording  # as it was when the task was started


@dataclass(frozen=True)
class Worker:
    model: Transcriber
    keywords: Mapping[str, Any]
    outputs: Outputs
    watcher: Watcher | None = None

    def run(self, tasks: Iterable[Task]) -> Generator[Outcome, None, None]:
        """Yields each task's outcome. After an unexpected error, the tasks under way are retried one at a time."""
        remaining = iter(tasks)
        started = collections.deque[_StartedTask]()  # the tasks that have been taken, and have no outcome yet
        while True:
            try:
                return (yield from self._run_together(remaining, started))
            except _FATAL_ERRORS:
                raise
            except Exception:
                if not started:
                    raise
            while started:
                yield from self._run_alone(started.popleft().task)

    def _run_alone(self, task: Task) -> Iterator[Outcome]:
        try:
            yield from self._run_together(iter([task]), collections.deque())
        except _FATAL_ERRORS:
            raise
        except Exception as error:
            yield Outcome(task, error=f"{task.source}: {type(error).__name__}: {reason(error)}")

    def _run_together(self, tasks: Iterator[Task], started: collections.deque[_StartedTask]) -> Iterator[Outcome]:
        """Transcribes tasks in shared batches. They finish in order, so each callback is about `started[0]`."""
        lock = threading.Lock()
        is_over = False  # set after an error, to stop the reading thread from taking more tasks

        def next_source() -> str | None:  # called on the thread that reads ahead
            with lock:
                if not is_over and (task := next(tasks, None)):
                    started.append(_StartedTask(task, Recording(task.source)))
                    return task.source
            return None

        def save(index: int, transcript: Transcript, error: str | None) -> Outcome:
            return self._save(started[0], transcript, error)

        def on_stop(index: int, segments: list[Segment]) -> None:
            if watcher and isinstance(sys.exception(), KeyboardInterrupt):  # after an error, the task is retried
                task, recording = started[0]
                error = f"{task.source}: it was stopped, so its transcript is partial"
                with contextlib.suppress(OutputError):
                    outcome = self.outputs.save(task, recording, unfinished(segments, task.source), error)
                    watcher.on_stop(replace(outcome, is_stopped=outcome.error == error))

        watcher = self.watcher
        keywords = dict(self.keywords)
        if watcher:
            keywords["progress"] = lambda done, total: watcher.on_progress(started[0].task, done, total)
        try:
            sources = Lasting(iter(next_source, None))  # `Lasting` lets several recordings be open at once
            for outcome in transcribe_and_save(self.model, sources, keywords, save, on_stop if watcher else None):
                started.popleft()
                yield outcome
        except Exception as error:
            if not isinstance(error, _FATAL_ERRORS):  # only then does `run` go on, and retry the started tasks
                with lock:  # so that no task is taken and then forgotten
                    is_over = True
            raise

    def _save(self, current: _StartedTask, transcript: Transcript, error: str | None) -> Outcome:
        task, recording = current
        if not error and recording.has_changed:  # a stale transcript must not pass for up to date
            transcript = replace(transcript, partial=True)
            error = f"{task.source}: it changed while it was read"
        if error and not transcript.segments:
            return Outcome(task, notices=transcript.notices, error=error)
        return self.outputs.save(task, recording, transcript, error)


def answers(
    load_model: Callable[[], Transcriber], orders: Orders, tasks: Iterable[Task], watcher: Watcher | None = None
) -> Iterator[Answer]:
    """Yields outcomes with their warnings, to send to the parent. Those of `load_model` go with the first."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", WavoWarning)
        for outcome in Worker(load_model(), orders.keywords, orders.outputs, watcher).run(tasks):
            yield Answer(outcome, [str(caught.pop(0).message) for _ in range(len(caught))])
