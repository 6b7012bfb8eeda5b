"""`wavo transcribe`: its options, and the run over named files. Folders and lists go to `wavo.cli.archive`."""

import argparse
import contextlib
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import wavo
from wavo.cli import options
from wavo.cli.destination import Destination, add_output_arguments
from wavo.cli.terminal import console
from wavo.saving import transcribe_and_save, unfinished

if TYPE_CHECKING:
    from wavo.cli.terminal.progress_bar import ProgressBar

_CHECKPOINTS = ".wavo-checkpoints"  # a folder among the outputs, from which a stopped recording is resumed
_WITH_WORD_TIMES = {"srt", "vtt", "md", "docx"}  # the formats whose breaks follow them


def add_transcribe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="*", metavar="FILE", help="audio or video; - for stdin; with -o, a folder")
    options.add_speech_arguments(parser)
    add_output_arguments(parser)
    parser.add_argument("--word-timestamps", action="store_true", help="put each word's times in the JSON")
    channels = parser.add_mutually_exclusive_group()
    channels.add_argument("--channel", type=int, metavar="N", help="use this channel alone, counted from 1")
    channels.add_argument("--split-channels", action="store_true", help="read each channel as a speaker of its own")
    speakers = "tell the speakers apart by voice; N is their number, if it is known"
    parser.add_argument("--speakers", nargs="?", const=True, metavar="N", help=speakers)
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
    group.add_argument(
        "--skip-existing",
        action="store_true",
        help="do only what is missing, partial, or from another recording, model or options",
    )
    sidecar = "write ep1.srt beside ep1.mp4, or in -o, unless it has subtitles"
    group.add_argument("--sidecar", action="store_const", const="plain", help=sidecar)
    parser.set_defaults(goes_beside=False)
    tagged = "the same, as ep1.en.srt"
    group.add_argument("--sidecar-language", action="store_const", const="language", dest="sidecar", help=tagged)
    where = group.add_mutually_exclusive_group()
    where.add_argument("--workers", type=int, metavar="N", help="processes (default: as many as help); 0 uses this one")
    where.add_argument(
        "--ray", nargs="?", const="local", metavar="ADDRESS", help="run on a Ray cluster, or start one here"
    )


def run_transcribe(arguments: argparse.Namespace) -> int:
    if arguments.ray not in (None, "local", "auto") and os.path.exists(arguments.ray):  # noqa: PTH110
        arguments.files = [arguments.ray, *arguments.files]  # argparse took the file after --ray for an address
        arguments.ray = "local"
    _settle_speakers(arguments)
    if not (arguments.files or arguments.files_from):
        raise wavo.UsageError("name a recording, a folder, or a list with --files-from")
    if arguments.sidecar:
        _settle_sidecars(arguments)
    has_folders = arguments.output_dir and any(map(os.path.isdir, arguments.files))
    if has_folders or arguments.files_from or arguments.skip_existing or arguments.ray or arguments.workers is not None:
        from wavo.cli import archive

        return archive.run(arguments, _keywords(arguments, arguments.output_format or [], arguments.output_dir))
    return _run_files(arguments)


def _settle_speakers(arguments: argparse.Namespace) -> None:
    """Turns `arguments.speakers` into the keyword's value. Names alone also ask for speakers."""
    given = arguments.speakers
    if isinstance(given, str) and re.fullmatch("-?[0-9]{1,9}", given):
        arguments.speakers = int(given)
    elif isinstance(given, str):  # argparse took the file after --speakers for their number
        if arguments.files and not os.path.exists(given):  # noqa: PTH110
            raise wavo.UsageError(f"--speakers takes their number, not {given!r}; --speaker-names takes names")
        arguments.files = [given, *arguments.files]
        arguments.speakers = True
    elif arguments.speaker_names and not arguments.split_channels:
        arguments.speakers = True


def _settle_sidecars(arguments: argparse.Namespace) -> None:
    """Without -o, the output folder is the one that holds all the recordings, and each output goes beside its own."""
    arguments.skip_existing = True
    arguments.output_format = arguments.output_format or ["srt"]
    arguments.goes_beside = not (arguments.output_dir or arguments.output or arguments.files_from)
    if arguments.goes_beside:
        paths = [Path(os.path.abspath(name)) for name in arguments.files]  # noqa: PTH100 (`resolve` follows links)
        folders = [path if path.is_dir() else path.parent for path in paths if path.exists()] or [Path.cwd()]
        common = Path(os.path.commonpath(folders))
        arguments.output_dir = common.relative_to(Path.cwd()) if common.is_relative_to(Path.cwd()) else common


def _keywords(arguments: argparse.Namespace, formats: Sequence[str], folder: Path | None) -> dict[str, Any]:
    names = ("channel", "split_channels", "speakers", "track", "start", "end", "vad", "single_pass")
    return options.decoding_keywords(arguments) | {
        **{name: getattr(arguments, name) for name in names},
        "word_timestamps": arguments.word_timestamps or not _WITH_WORD_TIMES.isdisjoint(formats),
        "checkpoints": folder and folder / _CHECKPOINTS,
    }


def _run_files(arguments: argparse.Namespace) -> int:
    prints_early = not (arguments.speakers or arguments.speaker_names)  # speakers are known only at the end
    destination = Destination(arguments, keeps_words=arguments.word_timestamps, prints_early=prints_early)
    keywords = _keywords(arguments, destination.formats, destination.folder)
    # Unbuffered: a thread still waiting on Python's own stdin would abort the interpreter at exit.
    audios = [open(0, "rb", buffering=0, closefd=False) if name == "-" else name for name in arguments.files]  # noqa: SIM115

    with options.load_speech(arguments) as model, _progress_bar() as bar:
        if arguments.output_dir:  # a later --skip-existing must know where these outputs came from
            from wavo.cli import archive

            destination.write = archive.writing_with_origins(arguments, keywords)
        began = time.perf_counter()
        results = _Results(arguments.files, destination, bar)
        keywords["progress"] = results.on_progress
        saving = transcribe_and_save(model, audios, keywords, results.save, results.on_stop, results.on_segment)
        try:
            are_done = list(saving)
        except KeyboardInterrupt:
            results.say_unfinished()
            raise
        if arguments.verbose:
            elapsed = time.perf_counter() - began
            speed = console.times_real_time(results.seconds / elapsed)
            console.say(f"wavo: {results.seconds:.1f} s of audio in {elapsed:.2f} s, {speed}")
    return int(not all(are_done))


class _Results:
    """Shows the progress of the named files, and saves their transcripts."""

    def __init__(self, files: list[str], destination: Destination, bar: "ProgressBar | None") -> None:
        self._files = files
        self._destination = destination
        self._bar = bar
        self._has_text = False  # whether the current recording has given a segment
        self._seconds_done = 0.0  # audio transcribed so far in the current recording
        self._last_saved = -1  # the index last given to `save`, which is called again if Ctrl-C interrupts it
        self.seconds = 0.0  # of audio in the finished recordings

    def on_progress(self, done: float, total: float | None) -> None:
        self._seconds_done = done
        if self._bar:
            self._bar.show(done, total, self._has_text)

    def on_segment(self, index: int, segment: wavo.Segment) -> None:
        self._destination.add(index, segment, is_first=not self._has_text)
        self._has_text = True

    def save(self, index: int, transcript: wavo.Transcript, error: str | None) -> bool:
        """Saves a transcript and prints its notices. Returns whether the recording was transcribed whole, and saved."""
        name = self._files[index]
        if index == self._last_saved and self._destination.is_stdout:  # a second try would print it twice
            return False
        self._last_saved = index
        self._has_text = False
        self.seconds += self._seconds_done
        self._seconds_done = 0.0
        if self._bar:
            self._bar.reset()
        if error:
            hint = "; for all that is in it, add -o FOLDER" if os.path.isdir(name) else ""  # noqa: PTH112
            console.say(f"wavo: error: {error}{hint}")
        is_worth_saving = bool(transcript.segments or not error)
        is_saved = is_worth_saving and self._destination.finish(index, transcript)
        console.say_notices("stdin" if name == "-" else name, transcript.notices)
        return is_saved and not error

    def on_stop(self, index: int, segments: list[wavo.Segment]) -> None:
        """Saves a partial transcript of the recording that Ctrl-C or a fault has stopped."""
        name = self._files[index]
        self._destination.finish(index, unfinished(segments, None if name == "-" else name))

    def say_unfinished(self) -> None:
        if left := self._files[self._last_saved + 1 :]:
            others = f", and {len(left) - 1} more after it" if left[1:] else ""
            console.say(f"wavo: stopped before the end of {'stdin' if left[0] == '-' else left[0]}{others}")


def _progress_bar() -> "contextlib.AbstractContextManager[ProgressBar | None]":
    if not sys.stderr.isatty():
        return contextlib.nullcontext()
    from wavo.cli.terminal.progress_bar import ProgressBar  # tqdm is slow to import

    return ProgressBar()
