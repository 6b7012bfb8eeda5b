"""`wavo transcribe` on an archive (folders and lists of recordings): turns the options into a job, and runs it."""

import argparse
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
from typing import Any

import wavo
from wavo.archive import cluster, listing, sizing
from wavo.archive.job import ArchiveJob
from wavo.archive.origins import Recording
from wavo.archive.outputs import Outputs
from wavo.archive.tasks import Found, Task
from wavo.arguments import whole_number
from wavo.backends import Device
from wavo.cli import destination, options
from wavo.cli.terminal import console
from wavo.cli.terminal.archive_progress import Printer, printing_summary, showing_progress
from wavo.engine.loaded_model import checked_threads
from wavo.formats.gguf import read_gguf
from wavo.formats.model_file import ModelFile
from wavo.hub.catalog import CATALOG, DEFAULT_WHISPER, Kind
from wavo.hub.resolve import is_default, open_multilingual, open_speech_model
from wavo.hub.speaker_model import open_speaker_model
from wavo.languages import LanguageChoice, checked_languages
from wavo.speech.loading import transcriber_of
from wavo.speech.options import checked_options
from wavo.speech.transcriber import OpenFile

_LISTING_SECONDS = 1.0  # the longest wait for the listing, whose size decides the number of workers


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
    with console.showing_log(logging.INFO):
        file = _model_file(arguments)
    outputs = _outputs(arguments, keywords, file)
    named_files = {name for name in arguments.files if not os.path.isdir(name)}  # noqa: PTH112
    found = _list_recordings(arguments, named_files)
    if arguments.verbose:
        found = map(_print_if_passed_over, found)
    printer = Printer(named_files, arguments.verbose)
    job = ArchiveJob(found, outputs, keywords, printer.on_outcome, printer.on_edited)
    with printing_summary(job, printer), job.settling():  # `settling` tidies the report, however the block ends
        if job.backlog.wait():  # false if no recording is left to do, and then no model is loaded
            if arguments.ray:
                _run_on_ray(job, arguments, file)
            elif arguments.workers == 0:
                with options.load_speech(arguments) as model, showing_progress(job):
                    job.run_here(model, job.backlog)
            else:
                _run_on_workers(job, arguments, file)
    if not (job.tally.done or job.tally.failed or job.backlog.counts.skipped):
        raise wavo.WavoError(f"there are no recordings in {', '.join(arguments.files + arguments.files_from)}")
    return int(bool(job.tally.failed))


def writing_with_origins(arguments: argparse.Namespace, keywords: Mapping[str, Any]) -> destination.Write:
    """For named files, once their model is loaded and before they are read."""
    with console.hiding_log():  # loading has told of the model
        outputs = _outputs(arguments, keywords, _model_file(arguments))
    recordings = [Recording(os.devnull if name == "-" else name) for name in arguments.files]
    return lambda index, *output: outputs.write(recordings[index], *output)


def _outputs(arguments: argparse.Namespace, keywords: Mapping[str, Any], file: ModelFile) -> Outputs:
    # A name of the catalog stands for one model, whether fetched or converted. Any other is known by its weights.
    given = arguments.model or os.environ.get("WAVO_MODEL", "")
    is_of_catalog = file.short_name in CATALOG and not os.path.exists(given)  # noqa: PTH110
    model = file.short_name if is_of_catalog else f"weights {file.weights_key}"
    known = file.texts("general.languages", [])
    language = arguments.language or (known[0] if len(known) == 1 and not _is_default(arguments) else None)
    settings = {
        "model": f"{model}, {DEFAULT_WHISPER}" if _is_default(arguments) else model,
        **checked_options({**keywords, "language": language}).described(),  # type: ignore[typeddict-item]
    }
    return Outputs(
        folder=arguments.output_dir,
        style=destination.checked_style(arguments, arguments.word_timestamps),
        settings=settings,
        skips_existing=arguments.skip_existing,
        overwrite=arguments.overwrite,
        sidecar=arguments.sidecar,
    )


def _run_on_workers(job: ArchiveJob, arguments: argparse.Namespace, file: ModelFile) -> None:
    threads = checked_threads(arguments.threads)
    job.backlog.wait_until_whole(_LISTING_SECONDS)  # that is, until the listing has ended
    allotments = sizing.allotments_for(
        arguments.workers, arguments.device, threads, file.tensor_bytes, job.backlog.counts
    )
    multilingual = open_multilingual if _is_default(arguments) else None
    languages = checked_languages(arguments.language)
    _fetched_speakers(arguments)  # once, and not by each worker
    load = functools.partial(_load_in_worker, replace(file, tensors={}), languages, multilingual)
    with console.showing_log(options.log_level(arguments)), showing_progress(job):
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


def _run_on_ray(job: ArchiveJob, arguments: argparse.Namespace, file: ModelFile) -> None:
    threads = checked_threads(arguments.threads)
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
        cluster.connected(arguments.ray, arguments.device, model_bytes) as gpu_ids,
        showing_progress(job),
    ):
        job.run_on_ray(load, arguments.device, threads, model_bytes, gpu_ids)


def _list_recordings(arguments: argparse.Namespace, named_files: set[str]) -> Iterator[Found]:
    """Lists all the inputs. A file named by itself gets the same output name and format as outside an archive."""
    chosen = tuple(dict.fromkeys(arguments.output_format or ()))
    file_formats = chosen or ("txt",)
    archive_formats = chosen or ("json",)
    files = [name for name in arguments.files if name in named_files]
    stems = destination.distinct_stems(files, arguments.output_dir, file_formats, may_be_own_input=False)
    folders = [name for name in arguments.files if name not in named_files]
    roots = destination.folders_by_name(folders) if not arguments.goes_beside else {name: name for name in folders}
    found = itertools.chain(
        (Task(name, stem, file_formats) for name, stem in zip(files, stems, strict=True)),
        *(listing.walk(Task(folder, name, archive_formats)) for name, folder in roots.items()),
        *(listing.read_list(name, archive_formats) for name in arguments.files_from),
    )
    return (_as_sidecar(item, arguments, named_files) for item in found) if arguments.sidecar else found


def _as_sidecar(item: Found, arguments: argparse.Namespace, named_files: set[str]) -> Found:
    """Drops the recording's extension from its outputs' name, as a named file's has been."""
    if not isinstance(item, Task) or (item.source in named_files and not arguments.goes_beside):
        return item
    name = item.name
    if arguments.goes_beside:
        name = os.path.relpath(item.source, arguments.output_dir).replace(os.sep, "/")
    return item._replace(name=os.path.splitext(name)[0])  # noqa: PTH122


def _print_if_passed_over(item: Found) -> Found:
    if isinstance(item, str):  # a listing gives a bare path for what is hidden or not audio
        console.say(f"wavo: passed over {item}")
    return item
