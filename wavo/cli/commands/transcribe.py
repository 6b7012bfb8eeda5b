"""wavo transcribe"""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import wavo
from wavo.cli import options
from wavo.cli.destination import Destination, add_output_arguments
from wavo.cli.terminal import console
from wavo.cli.terminal.console import say_notices

if TYPE_CHECKING:
    from wavo.cli.terminal.progress_bar import ProgressBar

_CHECKPOINTS = ".wavo-checkpoints"


def add_transcribe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help="audio or video; - for stdin; with -o, a folder")
    options.add_speech_arguments(parser)
    add_output_arguments(parser)
    parser.add_argument("--word-timestamps", action="store_true", help="put each word's times in the JSON")
    channels = parser.add_mutually_exclusive_group()
    channels.add_argument("--channel", type=int, metavar="N", help="use this channel alone, counted from 1")
    channels.add_argument("--split-channels", action="store_true", help="read each channel as a speaker of its own")
    parser.add_argument("--track", type=int, metavar="N", help="the audio track, from 1 (default: by its language)")
    parser.add_argument("--start", metavar="TIME", help="begin there: seconds, MM:SS or H:MM:SS")
    parser.add_argument("--end", metavar="TIME", help="stop there; times stay those of the whole recording")
    parser.add_argument("--vad", action=argparse.BooleanOptionalAction, default=True, help="drop what is not speech")
    parser.add_argument("--single-pass", action="store_true", help="run the bare model once over the whole input")
    options.add_decoding_arguments(parser, default_beam_size="4")
    group = parser.add_argument_group("archives, with -o")
    group.add_argument(
        "--files-from", action="append", default=[], metavar="LIST", help="paths, one to a line; - for stdin"
    )
    group.add_argument("--skip-existing", action="store_true", help="do only what is missing, partial or out of date")
    where = group.add_mutually_exclusive_group()
    where.add_argument("--workers", type=int, metavar="N", help="processes (default: as many as help); 0 uses this one")
    where.add_argument(
        "--ray", nargs="?", const="local", metavar="ADDRESS", help="run on a Ray cluster, or start one here"
    )


def run_transcribe(arguments: argparse.Namespace) -> int:
    if arguments.ray not in (None, "local", "auto") and os.path.exists(arguments.ray):  # noqa: PTH110
        arguments.files, arguments.ray = [arguments.ray, *arguments.files], "local"  # argparse took it for an address
    if not (arguments.files or arguments.files_from):
        raise wavo.UsageError("name a recording, a folder, or a list with --files-from")
    has_folders = arguments.output_dir and any(map(os.path.isdir, arguments.files))
    if has_folders or arguments.files_from or arguments.skip_existing or arguments.ray or arguments.workers is not None:
        from wavo.cli import archive

        return archive.run(arguments, _keywords(arguments, arguments.output_format or [], arguments.output_dir))
    return _run_files(arguments)


def _keywords(arguments: argparse.Namespace, formats: Sequence[str], folder: Path | None) -> dict[str, Any]:
    names = ("channel", "split_channels", "track", "start", "end", "vad", "single_pass")
    return options.decoding_keywords(arguments) | {
        **{name: getattr(arguments, name) for name in names},
        "word_timestamps": arguments.word_timestamps or not {"srt", "vtt"}.isdisjoint(formats),
        "checkpoints": folder and folder / _CHECKPOINTS,
    }


def _run_files(arguments: argparse.Namespace) -> int:
    destination = Destination(arguments, keeps_words=arguments.word_timestamps)
    keywords = _keywords(arguments, destination.formats, destination.folder)
    # Unbuffered: a thread still waiting on Python's own stdin would abort the interpreter at exit.
    audios = [open(0, "rb", buffering=0, closefd=False) if name == "-" else name for name in arguments.files]  # noqa: SIM115

    with options.load_speech(arguments) as model, _progress_bar() as bar:
        began, seconds, seconds_of_next = time.perf_counter(), 0.0, 0.0
        failed: set[int] = set()
        unsaved: dict[int, list[wavo.Segment]] = {}

        def on_segment(index: int, segment: wavo.Segment) -> None:
            unsaved.setdefault(index, []).append(segment)
            destination.add(index, segment, is_first=len(unsaved[index]) == 1)

        def on_error(index: int, error: wavo.AudioError) -> None:
            hint = "; for all that is in it, add -o FOLDER" if os.path.isdir(arguments.files[index]) else ""  # noqa: PTH112
            console.say(f"wavo: error: {error}{hint}")
            failed.add(index)

        def on_progress(done: float, total: float | None) -> None:
            nonlocal seconds_of_next
            seconds_of_next = done
            if bar:
                bar.show(done, total, has_text=bool(unsaved))

        transcripts = model.iter_transcripts(
            audios, progress=on_progress, on_error=on_error, on_segment=on_segment, **keywords
        )
        try:
            for index, transcript in transcripts:
                if bar:
                    bar.reset()
                unsaved.pop(index, None)
                if (index not in failed or transcript.segments) and not _finish(destination, index, transcript):
                    failed.add(index)
                say_notices("stdin" if arguments.files[index] == "-" else arguments.files[index], transcript.notices)
                seconds, seconds_of_next = seconds + seconds_of_next, 0.0
        finally:  # after Ctrl-C or a fault too, what is finished is kept
            for index, segments in unsaved.items():
                _finish(destination, index, _unfinished(arguments.files[index], segments))
        if arguments.verbose:
            elapsed = time.perf_counter() - began
            console.say(
                f"wavo: {seconds:.1f} s of audio in {elapsed:.2f} s, {console.times_real_time(seconds / elapsed)}"
            )
    return int(bool(failed))


def _finish(destination: Destination, index: int, transcript: wavo.Transcript) -> bool:
    try:
        return destination.finish(index, transcript)
    except KeyboardInterrupt:
        if not destination.is_stdout:  # the work is done, so it gets one more try; a file may be written twice
            destination.finish(index, transcript)
        raise


def _unfinished(name: str, segments: list[wavo.Segment]) -> wavo.Transcript:
    duration, source = max(segment.end for segment in segments), None if name == "-" else name
    language = segments[-1].language
    return wavo.Transcript(segments=segments, duration=duration, language=language, source=source, partial=True)


def _progress_bar() -> "contextlib.AbstractContextManager[ProgressBar | None]":
    if not sys.stderr.isatty():
        return contextlib.nullcontext()
    from wavo.cli.terminal.progress_bar import ProgressBar  # tqdm is slow to import

    return ProgressBar()
