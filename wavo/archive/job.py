"""One run over an archive: lists it, has it transcribed, and keeps the report and the tally."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import wavo
from wavo.archive import cluster
from wavo.archive.backlog import Backlog, with_size_and_date
from wavo.archive.outputs import Outputs
from wavo.archive.pool import WorkerPool
from wavo.archive.pooled import Progress
from wavo.archive.report import Report
from wavo.archive.sizing import Allotment
from wavo.archive.skipping import Edited, with_done_marked
from wavo.archive.tasks import Found, Outcome, Task
from wavo.archive.worker import Load, Orders, Watcher, Worker
from wavo.errors import OutputError
from wavo.fs import remove_abandoned_scratch
from wavo.speech.transcriber import Transcriber


@dataclass
class Tally:
    done: int = 0
    failed: int = 0
    failed_in_listing: int = 0  # failures that never became due, such as missing files
    stopped: int = 0  # by Ctrl-C, with a partial transcript
    with_notices: int = 0  # how many of `done` have a notice
    seconds: float = 0.0  # of audio
    bytes: float = 0.0  # the total size of the recordings that are done or failed
    under_way: Sequence[Progress] = ()  # how far each worker is through its current recording
    began: float | None = None  # by `time.monotonic`; None until a model is loaded


class ArchiveJob:
    """Takes what a listing finds through a backlog, the workers and the report. Run it inside `settling`."""

    def __init__(
        self,
        found: Iterable[Found],
        outputs: Outputs,
        keywords: Mapping[str, Any],
        on_outcome: Callable[[Outcome], None],
        on_edited: Callable[[Edited], None] = lambda edited: None,
    ) -> None:
        """Opens the report and starts the listing. `keywords` are passed to `Transcriber.iter_transcripts`."""
        self._outputs = outputs
        self._keywords = keywords
        self._on_outcome = on_outcome
        self._tally_lock = threading.Lock()
        self.tally = Tally()
        self.report = Report(outputs)
        found = map(with_size_and_date, found)
        if outputs.skips_existing:
            found = with_done_marked(found, outputs, self.report, on_edited)
        self.backlog = Backlog(found, functools.partial(self._record, was_due=False))

    def run_here(self, model: Transcriber, tasks: Iterable[Task]) -> None:
        def on_progress(task: Task, done: float, total: float | None) -> None:
            self.tally.under_way = [Progress.of(task, done, total)]

        watcher = Watcher(on_progress, on_stop=functools.partial(self._record, was_due=True))
        self._record_all(Worker(model, self._keywords, self._outputs, watcher).run(tasks))

    def run_on_workers(self, load: Load, allotments: Sequence[Allotment]) -> None:
        def on_progress(under_way: list[Progress]) -> None:
            self.tally.began = began  # set only now, as the first call means that a worker has loaded its model
            self.tally.under_way = under_way

        began = time.monotonic()
        pool = WorkerPool(load, Orders(keywords=self._keywords, outputs=self._outputs), allotments, on_progress)
        pool.run(self.backlog, functools.partial(self._record, was_due=True))
        if pool.descriptors:  # tasks such as /dev/fd/3, which only this process can open
            with load(allotments[0].device, allotments[0].threads) as model:
                self.run_here(model, pool.descriptors)

    def run_on_ray(
        self, load: Load, device: str, threads: int | None, model_bytes: int, own_gpu_ids: Sequence[str] = ()
    ) -> None:
        """Transcribes the backlog on Ray. Call this inside `cluster.connected`."""
        from wavo.archive.ray_workers import Dispatcher, RayOrders

        share = cluster.share_for(device, threads, model_bytes)
        orders = RayOrders(
            keywords=self._keywords,
            outputs=self._outputs,
            device=device,
            threads=share.cores,
            own_gpu_ids=own_gpu_ids,
            begun_ns=self.report.begun_ns,
            working_folder=Path.cwd(),
            version=wavo.__version__,
        )
        self._record_all(Dispatcher(load, orders, share).run(self.backlog))

    @contextlib.contextmanager
    def settling(self) -> Iterator[None]:
        """Settles the report, leaving one line for each recording, however the block ends."""
        with contextlib.closing(self.backlog):
            try:
                yield
            except BaseException:
                with contextlib.suppress(OutputError):  # the first error is the one to report
                    self._settle()
                raise
            self._settle()
            remove_abandoned_scratch(self._outputs.folder / each for each in self.backlog.output_folders())
        if self.backlog.fault:
            raise self.backlog.fault

    def _settle(self) -> None:
        self.backlog.stop()
        self.report.settle(self.backlog.skipped())

    def _record_all(self, outcomes: Iterable[Outcome]) -> None:
        self.tally.began = self.tally.began or time.monotonic()
        for outcome in outcomes:
            self.tally.under_way = ()
            self._record(outcome, was_due=True)

    def _record(self, outcome: Outcome, was_due: bool) -> None:
        with self._tally_lock:
            tally = self.tally
            tally.done += not outcome.error
            tally.failed += bool(outcome.error) and not outcome.is_stopped
            tally.stopped += outcome.is_stopped
            tally.failed_in_listing += not was_due
            tally.with_notices += bool(outcome.notices and not outcome.error)
            tally.seconds += outcome.duration or 0.0
            tally.bytes += outcome.task.size
            self._on_outcome(outcome)
            self.report.add(outcome)
