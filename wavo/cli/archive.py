"""`wavo transcribe` on an archive (folders and lists of recordings): running the job, its progress and its summary."""

import argparse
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
from typing import Any, TextIO

import wavo
from wavo.archive import cluster, listing, sizing
from wavo.archive.job import ArchiveJob
from wavo.archive.outputs import Outputs
from wavo.archive.tasks import Found, Outcome, Task
from wavo.arguments import whole_number
from wavo.backends import Device
from wavo.cli import destination, options
from wavo.cli.terminal import console
from wavo.engine.loaded_model import checked_threads
from wavo.formats.gguf import read_gguf
from wavo.formats.model_file import ModelFile
from wavo.hub.catalog import Kind
from wavo.hub.resolve import is_default, open_multilingual, open_speech_model
from wavo.hub.speaker_model import open_speaker_model
from wavo.languages import LanguageChoice, checked_languages
from wavo.speech.loading import transcriber_of
from wavo.speech.options import checked_options
from wavo.speech.transcriber import OpenFile

_LISTING_SECONDS = 1.0  # the longest wait for the listing, whose size decides the number of workers
_BAR_SECONDS = 0.25  # between redraws of the progress bar
_LINE_SECONDS = 5.0, 60.0  # the first and the longest pause between progress lines
_WARM_UP_SECONDS = 3.0  # no speed is shown before then, since start-up would dominate it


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
        style=destination.checked_style(arguments, arguments.word_timestamps),
    )
    named_files = {name for name in arguments.files if not os.path.isdir(name)}  # noqa: PTH112
    found = _list_recordings(arguments, named_files)
    if arguments.verbose:
        found = map(_print_if_passed_over, found)
    job = ArchiveJob(found, outputs, keywords, functools.partial(_print_outcome, named_files, sys.stdout))
    with _printing_summary(job), job.settling():  # `settling` tidies the report, however the block ends
        if job.backlog.wait():  # false if no recording is left to do, and then no model is loaded
            if arguments.ray:
                _run_on_ray(job, arguments)
            elif arguments.workers == 0:
                with options.load_speech(arguments) as model, _showing_progress(job):
                    job.run_here(model, job.backlog)
            else:
                _run_on_workers(job, arguments)
    if not (job.tally.done or job.tally.failed or job.backlog.counts.skipped):
        raise wavo.WavoError(f"there are no recordings in {', '.join(arguments.files + arguments.files_from)}")
    return int(bool(job.tally.failed))


def _run_on_workers(job: ArchiveJob, arguments: argparse.Namespace) -> None:
    threads = checked_threads(arguments.threads)
    file = _model_file(arguments)
    job.backlog.wait_until_whole(_LISTING_SECONDS)  # that is, until the listing has ended
    allotments = sizing.allotments_for(
        arguments.workers, arguments.device, threads, file.tensor_bytes, job.backlog.counts
    )
    multilingual = open_multilingual if _is_default(arguments) else None
    languages = checked_languages(arguments.language)
    _fetched_speakers(arguments)  # once, and not by each worker
    load = functools.partial(_load_in_worker, replace(file, tensors={}), languages, multilingual)
    with console.showing_log(options.log_level(arguments)), _showing_progress(job):
        if len(allotments) > 1:
            console.say_progress(f"wavo: running on {len(allotments)} workers")
        job.run_on_workers(load, allotments)
    if arguments.verbose:
        console.say(f"wavo: peak memory of the largest process {console.peak_memory(with_workers=True)}")


def _load_in_worker(
    file: ModelFile, languages: LanguageChoice, multilingual: OpenFile | None, device: Device, threads: int | None
) -> wavo.Transcriber:
    """Loads the model in a worker process. `file` comes without its tensors, which the worker maps from the disk."""
    assert file.path
    began = time.perf_counter()
    file = replace(file, tensors=read_gguf(file.path, file.name).tensors)
    model = transcriber_of(file, languages, multilingual, device, threads)
    logging.getLogger("wavo").debug("loaded in %.2f s", time.perf_counter() - began)
    return model


def _model_file(arguments: argparse.Namespace) -> ModelFile:
    kind: Kind | None = "whisper" if options.wants_whisper(arguments) else None
    with console.showing_log(logging.INFO):
        return open_speech_model(arguments.model, checked_languages(arguments.language), kind)


def _is_default(arguments: argparse.Namespace) -> bool:
    return not options.wants_whisper(arguments) and is_default(arguments.model, checked_languages(arguments.language))


def _fetched_multilingual(arguments: argparse.Namespace) -> ModelFile | None:
    """The model for other languages, if one may be needed. It travels to the nodes, so that none of them downloads."""
    try:
        with console.showing_log(logging.INFO):
            return open_multilingual() if _is_default(arguments) else None
    except wavo.ModelError as error:
        console.say(f"wavo: only English can be read: {error}")
        return None


def _fetched_speakers(arguments: argparse.Namespace) -> ModelFile | None:
    with console.showing_log(logging.INFO):
        return open_speaker_model() if arguments.speakers else None


def _run_on_ray(job: ArchiveJob, arguments: argparse.Namespace) -> None:
    threads = checked_threads(arguments.threads)
    file = _model_file(arguments)
    other = _fetched_multilingual(arguments)
    multilingual = (lambda: other) if other else None
    voices = _fetched_speakers(arguments)
    speakers = (lambda: voices) if voices else open_speaker_model
    languages = checked_languages(arguments.language)
    load = functools.partial(transcriber_of, file, languages, multilingual, speakers=speakers)
    model_bytes = sum(each.tensor_bytes for each in (file, other, voices) if each)
    with (
        console.showing_log(logging.INFO),
        contextlib.redirect_stdout(sys.stderr),  # Ray reports a worker's death on stdout
        cluster.connected(arguments.ray, arguments.device, model_bytes),
        _showing_progress(job),
    ):
        job.run_on_ray(load, arguments.device, threads, model_bytes)


def _list_recordings(arguments: argparse.Namespace, named_files: set[str]) -> Iterator[Found]:
    """Lists all the inputs. A file named by itself gets the same output name and format as outside an archive."""
    chosen = tuple(dict.fromkeys(arguments.output_format or ()))
    file_formats = chosen or ("txt",)
    archive_formats = chosen or ("json",)
    files = [name for name in arguments.files if name in named_files]
    stems = destination.distinct_stems(files, arguments.output_dir, file_formats, may_be_own_input=False)
    roots = destination.folders_by_name([name for name in arguments.files if name not in named_files])
    return itertools.chain(
        (Task(name, stem, file_formats) for name, stem in zip(files, stems, strict=True)),
        *(listing.walk(Task(folder, name, archive_formats)) for name, folder in roots.items()),
        *(listing.read_list(name, archive_formats) for name in arguments.files_from),
    )


def _print_if_passed_over(item: Found) -> Found:
    if isinstance(item, str):  # a listing gives a bare path for what is hidden or not audio
        console.say(f"wavo: passed over {item}")
    return item


def _print_outcome(named_files: set[str], stdout: TextIO, outcome: Outcome) -> None:
    if outcome.error:
        console.say(f"wavo: error: {outcome.error}" + ("; its text follows on stdout" if outcome.unsaved else ""))
    if outcome.unsaved:
        with contextlib.redirect_stdout(stdout):  # the real stdout, since under Ray sys.stdout is stderr
            console.output(outcome.unsaved)
    if outcome.task.source in named_files:
        for path in outcome.outputs:
            console.say_progress(f"wavo: wrote {path} from {outcome.task.source}")


@contextlib.contextmanager
def _showing_progress(job: ArchiveJob) -> Iterator[None]:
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
def _printing_summary(job: ArchiveJob) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if job.tally.began:  # unset until a model has been loaded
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
        speed = console.times_real_time(tally.seconds / elapsed)
        done += f" ({_duration(tally.seconds)} in {_duration(elapsed)}, {speed})"
    others = {
        "of them with notices": tally.with_notices,
        "failed": tally.failed,
        "done before": counts.skipped,
        "hidden or not audio": counts.passed_over,
    }
    parts = [done] + [f"{count:,} {label}" for label, count in others.items() if count]
    return f"{', '.join(parts)}; see {job.report.path}"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 3600 else f"{seconds / 3600:,.1f} h"
