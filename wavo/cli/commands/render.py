"""`wavo render`: converts saved transcripts, and folders of them, to other formats."""

import argparse
import collections
import contextlib
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import wavo
from wavo.archive.origins import Origin
from wavo.cli.destination import Destination, add_output_arguments, distinct_stems, folders_by_name
from wavo.cli.terminal import console
from wavo.fs import is_among, is_hidden

_SUFFIXES = (".json", ".vtt", ".srt")  # those that hold more come first
_ONE_RUN_SECONDS = 2  # files whose dates are closer than this were written or copied together


def add_render_arguments(parser: argparse.ArgumentParser) -> None:
    files = "SRT, VTT, or JSON from wavo or openai-whisper; - for stdin; with -o, a folder"
    parser.add_argument("files", nargs="+", metavar="FILE", help=files)
    add_output_arguments(parser)


def run_render(arguments: argparse.Namespace) -> int:
    stems = None
    versions: dict[str, list[Path]] = {}  # for each transcript that is taken from a folder, all its formats there
    if folders := [name for name in arguments.files if os.path.isdir(name)]:  # noqa: PTH112 (it never raises)
        arguments.files, stems, versions = _mirrored(arguments, folders)
    also_read = [path for paths in versions.values() for path in paths]
    destination = Destination(
        arguments, keeps_words=True, inputs_are_transcripts=True, stems=stems, also_read=also_read
    )
    are_done = [_render(index, name, versions.get(name, []), destination) for index, name in enumerate(arguments.files)]
    return int(not all(are_done))


def _render(index: int, name: str, versions: list[Path], destination: Destination) -> bool:
    try:
        transcript = wavo.read_transcript(open(0, "rb", closefd=False) if name == "-" else name)  # noqa: SIM115
    except wavo.WavoError as error:
        console.say(f"wavo: error: {error}")
        return False
    fullest = versions[0] if versions and str(versions[0]) != name and versions[0].suffix.lower() == ".json" else None
    if whole := fullest and _quietly_read(fullest):  # subtitles hold no notices, and not the recording's name
        transcript = replace(whole, segments=transcript.segments, partial=transcript.partial)
    # For a file, `destination` says so as it writes.
    if transcript.partial and destination.is_stdout:
        console.say(f"wavo: note: {'stdin' if name == '-' else name}: the transcript is unfinished")
    return destination.finish(index, transcript)


def _mirrored(arguments: argparse.Namespace, folders: list[str]) -> tuple[list[str], list[str], dict[str, list[Path]]]:
    """The transcripts to render, the path of each one's outputs within -o without an extension, and its versions."""
    if not arguments.output_dir:
        raise wavo.UsageError(f"{folders[0]} is a folder; add -o FOLDER, which will mirror it")
    files = [name for name in arguments.files if name not in folders]
    stems = distinct_stems(files, arguments.output_dir, arguments.output_format or ["txt"], may_be_own_input=True)
    found = {}
    for name, folder in folders_by_name(folders).items():
        for versions in _transcripts_in(folder, arguments.output_dir):
            path = _most_corrected(versions)
            _note_unreadable_edits(path)
            found[str(path)] = versions
            files.append(str(path))
            stems.append(str(Path(name, path.relative_to(folder)).with_suffix("")))
    if not files:
        raise wavo.WavoError(f"there is no JSON, SRT or VTT in {', '.join(folders)}")
    return files, stems, found


def _transcripts_in(top: str, output_folder: Path) -> Iterator[list[Path]]:
    """Yields the files of each transcript, the fullest format first."""

    def refuse(error: OSError) -> None:
        raise wavo.WavoError(f"{error.filename}: cannot list the folder: {error.strerror}")

    for folder, inner, names in os.walk(top, onerror=refuse):
        inner[:] = sorted(
            name for name in inner if not (is_hidden(name) or is_among(output_folder, [Path(folder, name)]))
        )
        by_stem = collections.defaultdict[str, list[Path]](list)
        for path in (Path(folder, name) for name in sorted(names) if not is_hidden(name)):
            if path.suffix.lower() in _SUFFIXES:
                by_stem[path.stem].append(path)
        for versions in by_stem.values():
            yield sorted(versions, key=lambda path: _SUFFIXES.index(path.suffix.lower()))


def _most_corrected(versions: list[Path]) -> Path:
    """The fullest of a transcript's files, unless the latest has other words or speakers, or was changed afterwards."""
    if len(versions) == 1:
        return versions[0]
    transcripts = {}
    for path in versions:
        if not (transcript := _quietly_read(path)):
            return path  # it may hold corrections, so its error is shown
        transcripts[path] = transcript
    dates = {path: path.stat().st_mtime for path in versions}
    origins = {path: Origin(str(path)) for path in versions}
    edited = [path for path in versions if origins[path].is_edited]
    # Dates change with a copy or a rerun, so a file that is known to be as wavo wrote it never outranks an edited one.
    rivals = [path for path in versions if path in edited or not (edited and origins[path].is_recorded)]
    latest = max(rivals, key=dates.__getitem__)

    def is_as_good(path: Path) -> bool:
        if latest not in edited and dates[latest] - dates[path] < _ONE_RUN_SECONDS:
            return _wording(transcripts[path]) == _wording(transcripts[latest])
        output_format = latest.suffix[1:].lower()
        return len({wavo.format_transcript(transcripts[each], output_format) for each in (path, latest)}) == 1

    chosen = next(filter(is_as_good, versions))
    if others := [path.name for path in rivals if not is_as_good(path)]:
        console.say(f"wavo: note: {chosen} is used, since it is newer than {' and '.join(others)}, and differs")
    elif chosen != versions[0]:
        console.say(f"wavo: note: {chosen} is used, since it was edited")
    return chosen


def _note_unreadable_edits(path: Path) -> None:
    for output_format in (*wavo.OUTPUT_FORMATS, *wavo.DOCUMENT_FORMATS):
        other = path.with_suffix(f".{output_format}")
        if other.suffix not in _SUFFIXES and Origin(str(other)).is_edited:
            console.say(f"wavo: note: the edits in {other} are left out: only JSON, SRT and VTT can be read")


def _quietly_read(path: Path) -> wavo.Transcript | None:
    with contextlib.suppress(wavo.WavoError), warnings.catch_warnings(action="ignore"):
        return wavo.read_transcript(path)
    return None


def _wording(transcript: wavo.Transcript) -> dict[str | None, str]:
    """What each speaker says, whatever the lines and cues."""
    words = collections.defaultdict[str | None, list[str]](list)
    for segment in filter(lambda each: each.text, transcript.segments):
        words[segment.speaker] += segment.text.split()
    return {speaker: "".join(own) for speaker, own in words.items()}
