"""`wavo transcribe` on folders and lists, with --skip-existing, or on Ray."""

import argparse
import collections
import contextlib
import functools
import importlib.util
import itertools
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

import wavo
from wavo.archive import cluster, folders, lists
from wavo.archive.job import ArchiveJob
from wavo.archive.outputs import Outputs
from wavo.archive.tasks import Found, Outcome, Task
from wavo.cli import archive_progress, console, loading, naming
from wavo.cli.destination import checked_layout
from wavo.files.speech_choice import open_speech_model
from wavo.languages import checked_language
from wavo.runtime.loaded_model import checked_threads
from wavo.speech.families import transcriber_of
from wavo.speech.options import checked_options


def run(arguments: argparse.Namespace, keywords: Mapping[str, Any]) -> int:
    if not arguments.output_dir:
        raise wavo.UsageError("--files-from, --skip-existing and --ray need a folder for the outputs: add -o FOLDER")
    if "-" in arguments.files:
        raise wavo.UsageError("stdin (-) cannot be part of an archive; for a list on stdin, use --files-from -")
    if arguments.ray and not importlib.util.find_spec("ray"):
        raise wavo.WavoError('--ray needs Ray; install wavo with its extra, as in `pip install ".[ray]"`')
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
            (_run_on_ray if arguments.ray else _run_here)(job, arguments)
    if not (job.tally.done or job.tally.failed or job.backlog.counts.skipped):
        raise wavo.WavoError(f"there are no recordings in {', '.join(arguments.files + arguments.files_from)}")
    return int(bool(job.tally.failed))


def _run_here(job: ArchiveJob, arguments: argparse.Namespace) -> None:
    with loading.load_speech(arguments) as model, archive_progress.shown(job):
        job.run_here(model)


def _run_on_ray(job: ArchiveJob, arguments: argparse.Namespace) -> None:
    threads, language = checked_threads(arguments.threads), checked_language(arguments.language)
    with console.showing_log(logging.INFO):
        file = open_speech_model(arguments.model, language, "whisper" if loading.wants_whisper(arguments) else None)
    load = functools.partial(transcriber_of, file, language)
    with (
        console.showing_log(logging.INFO),
        contextlib.redirect_stdout(sys.stderr),  # where Ray tells of a worker's death
        cluster.connected(arguments.ray, arguments.device, file.tensor_bytes),
        archive_progress.shown(job),
    ):
        job.run_on_ray(load, arguments.device, threads)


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
