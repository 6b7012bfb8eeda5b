"""How an archive is coming along: a bar on a terminal, or else a line now and then; and the summary."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from wavo.archive.job import ArchiveJob
from wavo.cli import console

_BAR_SECONDS, _FIRST_LINE_SECONDS, _LINE_SECONDS = 0.25, 5.0, 60.0
_SETTLING_SECONDS = 3.0  # until then, the speed is only that of starting up


@contextlib.contextmanager
def shown(job: ArchiveJob) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if sys.stderr.isatty():
            from wavo.cli.progress_bar import ProgressBar  # tqdm is slow to import

            bar = stack.enter_context(ProgressBar())
            stack.enter_context(_repeating(lambda: bar.show_share(*_standing(job)), _BAR_SECONDS, _BAR_SECONDS))
        else:
            line = _repeating(
                lambda: console.say(f"wavo: so far {_standing(job)[1]}"), _FIRST_LINE_SECONDS, _LINE_SECONDS
            )
            stack.enter_context(line)
        yield


@contextlib.contextmanager
def _repeating(action: Callable[[], None], first: float, longest: float) -> Iterator[None]:
    """On a thread of its own, after pauses that double."""
    is_over = threading.Event()

    def repeat() -> None:
        pause = first
        while not is_over.wait(pause):
            action()
            pause = min(2 * pause, longest)

    (thread := threading.Thread(target=repeat, name="wavo-progress", daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _standing(job: ArchiveJob) -> tuple[float | None, str]:
    """The share that is done, by bytes, once the listing has ended; and the figures."""
    tally, counts = job.tally, job.backlog.counts
    seconds = tally.seconds + sum(progress.seconds for progress in tally.under_way)
    size = tally.bytes + sum(progress.bytes for progress in tally.under_way)
    share = min(size / max(counts.due_bytes, 1), 1.0) if counts.is_whole else None
    files = f"{tally.done + tally.failed - tally.refused:,} of {counts.due:,}{'' if counts.is_whole else '+'} files"
    parts = [files, f"{_length(seconds)} of audio"]
    if tally.began and (elapsed := time.monotonic() - tally.began) > _SETTLING_SECONDS and seconds:
        parts.append(f"{seconds / elapsed:,.0f}× real time")
        parts += [f"{_length(elapsed * (1 - share) / share)} left"] if share else []
    return share, ", ".join(parts)


@contextlib.contextmanager
def summarised(job: ArchiveJob) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if job.tally.began:
            console.say(f"wavo: stopped: {_summary(job)}")
            console.say("wavo: hint: to go on from here, run it again with --skip-existing")
        raise
    console.say(f"wavo: finished: {_summary(job)}")


def _summary(job: ArchiveJob) -> str:
    tally, counts = job.tally, job.backlog.counts
    done = f"{tally.done:,} transcribed"
    if tally.began and tally.seconds:
        elapsed = time.monotonic() - tally.began
        done += f" ({_length(tally.seconds)} in {_length(elapsed)}, {console.times_real_time(tally.seconds / elapsed)})"
    others = {
        "of them with notices": tally.with_notices,
        "failed": tally.failed,
        "done before": counts.skipped,
        "hidden or not audio": counts.passed_over,
    }
    return (
        ", ".join([done, *(f"{count:,} {label}" for label, count in others.items() if count)])
        + f"; see {job.report.path}"
    )


def _length(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 3600 else f"{seconds / 3600:,.1f} h"
