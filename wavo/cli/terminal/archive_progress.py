"""What a run over an archive prints: its errors and notes, its progress and its summary."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from wavo.archive.job import ArchiveJob
from wavo.archive.skipping import Edited
from wavo.archive.tasks import Outcome
from wavo.cli.terminal import console

_BAR_SECONDS = 0.25  # between redraws of the progress bar
_LINE_SECONDS = 5.0, 60.0  # the first and the longest pause between progress lines
_WARM_UP_SECONDS = 3.0  # no speed is shown before then, since start-up would dominate it
_MOST_NOTICED, _MOST_EDITED = 5, 20  # files of each kind that get a line without -v


class Printer:
    def __init__(self, named_files: set[str], is_verbose: bool) -> None:
        self._named_files = named_files
        self._is_verbose = is_verbose
        self._stdout = sys.stdout  # the real one, since under Ray sys.stdout is stderr
        self._noticed = 0  # recordings
        self._outdated = 0  # of the edited outputs
        self.edited = 0

    def on_outcome(self, outcome: Outcome) -> None:
        source = outcome.task.source
        if outcome.is_stopped:
            console.say(f"wavo: {outcome.error}")
        elif outcome.error:
            console.say(f"wavo: error: {outcome.error}" + ("; its text follows on stdout" if outcome.unsaved else ""))
        if outcome.unsaved:
            with contextlib.redirect_stdout(self._stdout):
                console.output(outcome.unsaved)
        if source in self._named_files:
            for path in outcome.outputs:
                console.say_progress(f"wavo: wrote {path} from {source}")
        if not all(notice.is_warning for notice in outcome.notices):  # warnings have been shown
            self._noticed += 1
            if self._is_verbose or self._noticed <= _MOST_NOTICED:
                console.say_notices(source, outcome.notices)
            elif self._noticed == _MOST_NOTICED + 1:
                console.say("wavo: note: further notices are in the report, and -v shows them all")

    def on_edited(self, edited: Edited) -> None:
        self.edited += 1
        self._outdated += bool(edited.shortfall)
        if edited.shortfall and (self._is_verbose or self._outdated <= _MOST_EDITED):
            advice = "move it away to have it made again"
            console.say(f"wavo: note: {edited.path} has been edited, and stays, though {edited.shortfall}; {advice}")
        elif self._is_verbose or self.edited <= _MOST_EDITED:
            console.say_progress(f"wavo: {edited.path} has been edited, and stays")


@contextlib.contextmanager
def showing_progress(job: ArchiveJob) -> Iterator[None]:
    """Shows a progress bar on a terminal, and elsewhere prints a line now and then."""
    if sys.stderr.isatty():
        from wavo.cli.terminal.progress_bar import ProgressBar  # tqdm is slow to import

        with ProgressBar() as bar, _repeating(lambda: bar.show_fraction(*_progress(job)), _BAR_SECONDS, _BAR_SECONDS):
            yield
    else:
        with _repeating(lambda: console.say_progress(f"wavo: so far {_progress(job)[1]}"), *_LINE_SECONDS):
            yield


@contextlib.contextmanager
def _repeating(action: Callable[[], None], first: float, longest: float) -> Iterator[None]:
    """Calls `action` on a thread during the block, after pauses that double from `first` to `longest` seconds."""
    is_over = threading.Event()

    def repeat() -> None:
        pause = first
        while not is_over.wait(pause):
            action()
            pause = min(2 * pause, longest)

    thread = threading.Thread(target=repeat, name="wavo-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _progress(job: ArchiveJob) -> tuple[float | None, str]:
    """Returns the fraction of bytes that is done (None until the listing has ended), and a line of figures."""
    tally = job.tally
    counts = job.backlog.counts
    seconds = tally.seconds + sum(progress.seconds for progress in tally.under_way)
    size = tally.bytes + sum(progress.bytes for progress in tally.under_way)
    fraction = min(size / max(counts.due_bytes, 1), 1.0) if counts.is_whole else None
    finished = tally.done + tally.failed - tally.failed_in_listing  # `counts.due` does not include those failures
    files = f"{finished:,} of {counts.due:,}{'' if counts.is_whole else '+'} files"
    parts = [files, f"{_duration(seconds)} of audio"]
    if tally.began and (elapsed := time.monotonic() - tally.began) > _WARM_UP_SECONDS and seconds:
        parts.append(f"{seconds / elapsed:,.0f}× real time")
        parts += [f"{_duration(elapsed * (1 - fraction) / fraction)} left"] if fraction else []
    return fraction, ", ".join(parts)


@contextlib.contextmanager
def printing_summary(job: ArchiveJob, printer: Printer) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if job.tally.began:  # unset until a model has been loaded
            console.say(f"wavo: stopped: {_summary(job, printer)}")
            console.say("wavo: hint: to go on from here, run it again with --skip-existing")
        raise
    console.say_progress(f"wavo: finished: {_summary(job, printer)}")


def _summary(job: ArchiveJob, printer: Printer) -> str:
    tally = job.tally
    counts = job.backlog.counts
    done = f"{tally.done:,} transcribed"
    if tally.began and tally.seconds:
        elapsed = time.monotonic() - tally.began
        speed = console.times_real_time(tally.seconds / elapsed)
        done += f" ({_duration(tally.seconds)} in {_duration(elapsed)}, {speed})"
    others = {
        "of them with notices": tally.with_notices,
        "failed": tally.failed,
        "left partial": tally.stopped,
        "done before": counts.skipped,
        "edited files kept": printer.edited,
        "hidden or not audio": counts.passed_over,
    }
    parts = [done] + [f"{count:,} {label}" for label, count in others.items() if count]
    return f"{', '.join(parts)}; see {job.report.path}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 3600 else f"{seconds / 3600:,.1f} h"
