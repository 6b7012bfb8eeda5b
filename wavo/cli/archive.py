"""`wavo transcribe` on folders and lists, with --skip-existing, on workers or on Ray."""

import argparse
import collections
import contextlib
import functools
import importlib.util
import itertools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import wavo
from wavo.archive import cluster, listing, sizing
from wavo.archive.job import ArchiveJob
from wavo.archive.outputs import Outputs
from wavo.archive.tasks import Found, Outcome, Task
from wavo.arguments import whole_number
from wavo.backends import Device
from wavo.cli import destination, options
from wavo.cli.destination import checked_style
from wavo.cli.terminal import console
from wavo.engine.loaded_model import checked_threads
from wavo.formats.gguf import read_gguf
from wavo.formats.model_file import ModelFile
from wavo.hub.catalog import Kind
from wavo.hub.resolve import open_speech_model
from wavo.languages import checked_language
from wavo.speech.options import checked_options
from wavo.speech.transcriber import transcriber_of

_LISTING_SECONDS = 1.0  # that the workers wait, so that their number can go by how much there is to do


def run(arguments: argparse.Namespace, keywords: Mapping[str, Any]) -> int:
    if not arguments.output_dir:
        raise wavo.UsageError(
            "--files-from, --skip-existing, --workers and --ray need a folder for the outputs: add -o FOLDER"
        )
    if "-" in arguments.files:
        raise wavo.UsageError("stdin (-) cannot be part of an archive; for a list on stdin, use --files-from -")
    if arguments.ray and not importlib.util.find_spec("ray"):
        raise wavo.WavoError('--ray needs Ray; install wavo with its extra, as in `pip install ".[ray]"`')
    if arguments.workers is not None:
        whole_number("--workers", arguments.workers, 0, sizing.MAX_WORKERS)
    checked_options(keywords)  # type: ignore[arg-type]
    outputs = Outputs(
        folder=arguments.output_dir,
        skips_existing=arguments.skip_existing,
        overwrite=arguments.overwrite,
        style=checked_style(arguments, arguments.word_timestamps),
    )
    named = {name for name in arguments.files if not os.path.isdir(name)}  # noqa: PTH112
    found = _found(arguments, named)
    if arguments.verbose:
        found = map(_naming_what_is_passed_over, found)
    job = ArchiveJob(found, outputs, keywords, functools.partial(_tell, named, sys.stdout))
    with summarised(job), job.settling():
        if job.backlog.wait():  # a finished archive needs no model
            (_run_on_ray if arguments.ray else _run_here if arguments.workers == 0 else _run_on_workers)(job, arguments)
    if not (job.tally.done or job.tally.failed or job.backlog.counts.skipped):
        raise wavo.WavoError(f"there are no recordings in {', '.join(arguments.files + arguments.files_from)}")
    return int(bool(job.tally.failed))


def _run_here(job: ArchiveJob, arguments: argparse.Namespace) -> None:
    with options.load_speech(arguments) as model, shown(job):
        job.run_here(model, job.backlog)


def _run_on_workers(job: ArchiveJob, arguments: argparse.Namespace) -> None:
    threads = checked_threads(arguments.threads)
    file = _model_file(arguments)
    job.backlog.wait_until_whole(_LISTING_SECONDS)
    allotments = sizing.allotments_for(
        arguments.workers, arguments.device, threads, file.tensor_bytes, job.backlog.counts
    )
    load = functools.partial(_reopened, replace(file, tensors={}), checked_language(arguments.language))
    with console.showing_log(options.log_level(arguments)), shown(job):
        if len(allotments) > 1:
            console.say_progress(f"wavo: running on {len(allotments)} workers")
        job.run_on_workers(load, allotments)
    if arguments.verbose:
        console.say(f"wavo: peak memory of the largest process {console.peak_memory(with_workers=True)}")


def _reopened(file: ModelFile, language: str | None, device: Device, threads: int | None) -> wavo.Transcriber:
    """In a worker, which maps the weights for itself and never asks a hub."""
    assert file.path
    began = time.perf_counter()
    model = transcriber_of(replace(file, tensors=read_gguf(file.path, file.name).tensors), language, device, threads)
    logging.getLogger("wavo").debug("loaded in %.2f s", time.perf_counter() - began)
    return model


def _model_file(arguments: argparse.Namespace) -> ModelFile:
    kind: Kind | None = "whisper" if options.wants_whisper(arguments) else None
    with console.showing_log(logging.INFO):
        return open_speech_model(arguments.model, checked_language(arguments.language), kind)


def _run_on_ray(job: ArchiveJob, arguments: argparse.Namespace) -> None:
    threads = checked_threads(arguments.threads)
    file = _model_file(arguments)
    load = functools.partial(transcriber_of, file, checked_language(arguments.language))
    with (
        console.showing_log(logging.INFO),
        contextlib.redirect_stdout(sys.stderr),  # where Ray tells of a worker's death
        cluster.connected(arguments.ray, arguments.device, file.tensor_bytes),
        shown(job),
    ):
        job.run_on_ray(load, arguments.device, threads, file.tensor_bytes)


def _found(arguments: argparse.Namespace, named: set[str]) -> Iterator[Found]:
    """Files that are named one by one get the names, and the format, that they get without an archive."""
    chosen = tuple(dict.fromkeys(arguments.output_format or ()))
    plain, whole = chosen or ("txt",), chosen or ("json",)
    files = [name for name in arguments.files if name in named]
    stems = destination.distinct_stems(files, arguments.output_dir, plain, may_be_own_input=False)
    roots = _roots([name for name in arguments.files if name not in named])
    return itertools.chain(
        (Task(name, stem, plain) for name, stem in zip(files, stems, strict=True)),
        *(listing.walk(Task(folder, name, whole)) for name, folder in roots.items()),
        *(listing.read_list(name, whole) for name in arguments.files_from),
    )


def _naming_what_is_passed_over(item: Found) -> Found:
    if isinstance(item, str):
        console.say(f"wavo: passed over {item}")
    return item


def _roots(given: list[str]) -> dict[str, str]:
    """Each folder, by the name that it has among the outputs."""
    by_name = collections.defaultdict[str, dict[str, str]](dict)
    for folder in given:
        by_name[Path(os.path.abspath(folder)).name].setdefault(os.path.realpath(folder), folder)  # noqa: PTH100
    roots = {}
    for name, (first, *others) in ((name, alike.values()) for name, alike in by_name.items()):
        if others:
            raise wavo.UsageError(f"{first} and {others[0]} have the same name; give a folder that holds them both")
        roots[name if len(by_name) > 1 else ""] = first
    return roots


def _tell(named: set[str], stdout: TextIO, outcome: Outcome) -> None:
    if outcome.error:
        console.say(f"wavo: error: {outcome.error}" + ("; its text follows on stdout" if outcome.unsaved else ""))
    if outcome.unsaved:
        with contextlib.redirect_stdout(stdout):
            console.output(outcome.unsaved)
    for path in outcome.outputs if outcome.task.source in named else ():
        console.say_progress(f"wavo: wrote {path} from {outcome.task.source}")


# How an archive is coming along: a bar on a terminal, or else a line now and then; and the summary.

_BAR_SECONDS, _FIRST_LINE_SECONDS, _LINE_SECONDS = 0.25, 5.0, 60.0
_SETTLING_SECONDS = 3.0  # until then, the speed is only that of starting up


@contextlib.contextmanager
def shown(job: ArchiveJob) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if sys.stderr.isatty():
            from wavo.cli.terminal.progress_bar import ProgressBar  # tqdm is slow to import

            bar = stack.enter_context(ProgressBar())
            stack.enter_context(_repeating(lambda: bar.show_share(*_standing(job)), _BAR_SECONDS, _BAR_SECONDS))
        else:
            line = _repeating(
                lambda: console.say_progress(f"wavo: so far {_standing(job)[1]}"), _FIRST_LINE_SECONDS, _LINE_SECONDS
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
    tally = job.tally
    counts = job.backlog.counts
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
    console.say_progress(f"wavo: finished: {_summary(job)}")


def _summary(job: ArchiveJob) -> str:
    tally = job.tally
    counts = job.backlog.counts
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
