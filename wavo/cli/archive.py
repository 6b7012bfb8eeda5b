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
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import wavo
from wavo.archive import cluster, folders, lists, sizing
from wavo.archive.job import ArchiveJob
from wavo.archive.outputs import Outputs
from wavo.archive.tasks import Found, Outcome, Task
from wavo.arguments import whole_number
from wavo.backends import Device
from wavo.cli import archive_progress, console, loading, naming
from wavo.cli.destination import checked_layout
from wavo.engine.loaded_model import checked_threads
from wavo.files.catalog import Kind
from wavo.files.gguf import read_gguf
from wavo.files.model_file import ModelFile
from wavo.files.speech_choice import open_speech_model
from wavo.languages import checked_language
from wavo.speech.families import transcriber_of
from wavo.speech.options import checked_options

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
        keeps_words=arguments.word_timestamps,
        layout=checked_layout(arguments),
    )
    named = {name for name in arguments.files if not os.path.isdir(name)}  # noqa: PTH112
    found = _found(arguments, named)
    if arguments.verbose:
        found = map(_naming_what_is_passed_over, found)
    job = ArchiveJob(found, outputs, keywords, functools.partial(_tell, named, sys.stdout))
    with archive_progress.summarised(job), job.settling():
        if job.backlog.wait():  # a finished archive needs no model
            (_run_on_ray if arguments.ray else _run_here if arguments.workers == 0 else _run_on_workers)(job, arguments)
    if not (job.tally.done or job.tally.failed or job.backlog.counts.skipped):
        raise wavo.WavoError(f"there are no recordings in {', '.join(arguments.files + arguments.files_from)}")
    return int(bool(job.tally.failed))


def _run_here(job: ArchiveJob, arguments: argparse.Namespace) -> None:
    with loading.load_speech(arguments) as model, archive_progress.shown(job):
        job.run_here(model, job.backlog)


def _run_on_workers(job: ArchiveJob, arguments: argparse.Namespace) -> None:
    threads, file = checked_threads(arguments.threads), _model_file(arguments)
    job.backlog.wait_until_whole(_LISTING_SECONDS)
    allotments = sizing.allotments_for(
        arguments.workers, arguments.device, threads, file.tensor_bytes, job.backlog.counts
    )
    load = functools.partial(_reopened, replace(file, tensors={}), checked_language(arguments.language))
    with console.showing_log(loading.log_level(arguments)), archive_progress.shown(job):
        if len(allotments) > 1:
            console.say(f"wavo: running on {len(allotments)} workers")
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
    kind: Kind | None = "whisper" if loading.wants_whisper(arguments) else None
    with console.showing_log(logging.INFO):
        return open_speech_model(arguments.model, checked_language(arguments.language), kind)


def _run_on_ray(job: ArchiveJob, arguments: argparse.Namespace) -> None:
    threads, file = checked_threads(arguments.threads), _model_file(arguments)
    load = functools.partial(transcriber_of, file, checked_language(arguments.language))
    with (
        console.showing_log(logging.INFO),
        contextlib.redirect_stdout(sys.stderr),  # where Ray tells of a worker's death
        cluster.connected(arguments.ray, arguments.device, file.tensor_bytes),
        archive_progress.shown(job),
    ):
        job.run_on_ray(load, arguments.device, threads, file.tensor_bytes)


def _found(arguments: argparse.Namespace, named: set[str]) -> Iterator[Found]:
    """Files that are named one by one get the names, and the format, that they get without an archive."""
    chosen = tuple(dict.fromkeys(arguments.output_format or ()))
    plain, whole = chosen or ("txt",), chosen or ("json",)
    files = [name for name in arguments.files if name in named]
    stems = naming.distinct_stems(files, arguments.output_dir, plain, may_be_own_input=False)
    roots = _roots([name for name in arguments.files if name not in named])
    return itertools.chain(
        (Task(name, stem, plain) for name, stem in zip(files, stems, strict=True)),
        *(folders.walk(Task(folder, name, whole)) for name, folder in roots.items()),
        *(lists.read_list(name, whole) for name in arguments.files_from),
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
        console.say(f"wavo: wrote {path} from {outcome.task.source}")
