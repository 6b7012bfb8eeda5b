"""`wavo render`: converts saved transcripts, and folders of them, to other formats."""

import argparse
import collections
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import wavo
from wavo.cli.destination import Destination, add_output_arguments, distinct_stems, folders_by_name
from wavo.cli.terminal import console
from wavo.fs import is_among, is_hidden

_SUFFIXES = (".json", ".vtt", ".srt")  # those that hold more come first


def add_render_arguments(parser: argparse.ArgumentParser) -> None:
    files = "SRT, VTT, or JSON from wavo or openai-whisper; - for stdin; with -o, a folder"
    parser.add_argument("files", nargs="+", metavar="FILE", help=files)
    add_output_arguments(parser)


def run_render(arguments: argparse.Namespace) -> int:
    stems = None
    if folders := [name for name in arguments.files if os.path.isdir(name)]:  # noqa: PTH112 (it never raises)
        arguments.files, stems = _mirrored(arguments, folders)
    destination = Destination(arguments, keeps_words=True, inputs_are_transcripts=True, stems=stems)
    are_done = [_render(index, name, destination) for index, name in enumerate(arguments.files)]
    return int(not all(are_done))


def _render(index: int, name: str, destination: Destination) -> bool:
    try:
        transcript = wavo.read_transcript(open(0, "rb", closefd=False) if name == "-" else name)  # noqa: SIM115
    except wavo.WavoError as error:
        console.say(f"wavo: error: {error}")
        return False
    # For a file, `destination` says so as it writes.
    if transcript.partial and destination.is_stdout:
        console.say(f"wavo: note: {'stdin' if name == '-' else name}: the transcript is unfinished")
    if not transcript.source and name != "-" and set(destination.formats) <= set(wavo.DOCUMENT_FORMATS):
        transcript = replace(transcript, source=name)  # for the title
    return destination.finish(index, transcript)


def _mirrored(arguments: argparse.Namespace, folders: list[str]) -> tuple[list[str], list[str]]:
    """The transcripts to render, and the path of each one's outputs within -o, without an extension."""
    if not arguments.output_dir:
        raise wavo.UsageError(f"{folders[0]} is a folder; add -o FOLDER, which will mirror it")
    files = [name for name in arguments.files if name not in folders]
    stems = distinct_stems(files, arguments.output_dir, arguments.output_format or ["txt"], may_be_own_input=True)
    for name, folder in folders_by_name(folders).items():
        for path in _transcripts_in(folder, arguments.output_dir):
            files.append(str(path))
            stems.append(str(Path(name, path.relative_to(folder)).with_suffix("")))
    if not files:
        raise wavo.WavoError(f"there is no JSON, SRT or VTT in {', '.join(folders)}")
    return files, stems


def _transcripts_in(top: str, output_folder: Path) -> Iterator[Path]:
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
        yield from map(_most_corrected, by_stem.values())


def _most_corrected(versions: list[Path]) -> Path:
    """Of one transcript in several formats, the fullest among those that say what the latest says."""
    if len(versions) == 1:
        return versions[0]
    versions = sorted(versions, key=lambda path: _SUFFIXES.index(path.suffix.lower()))
    wordings = {path: _wording(path) for path in versions}
    if unreadable := next((path for path in versions if wordings[path] is None), None):
        return unreadable  # it may hold corrections, so its error is shown
    latest = max(versions, key=lambda path: path.stat().st_mtime)
    chosen = next(path for path in versions if wordings[path] == wordings[latest])
    if others := [path.name for path in versions if wordings[path] != wordings[latest]]:
        console.say(f"wavo: note: {chosen} is used, since it is newer than {' and '.join(others)}, and differs")
    return chosen


def _wording(path: Path) -> dict[str | None, str] | None:
    """What each speaker says, whatever the lines and cues. None if the file cannot be read."""
    try:
        with warnings.catch_warnings(action="ignore"):
            segments = wavo.read_transcript(path).segments
    except wavo.WavoError:
        return None
    words = collections.defaultdict[str | None, list[str]](list)
    for segment in filter(lambda each: each.text, segments):
        words[segment.speaker] += segment.text.split()
    return {speaker: "".join(own) for speaker, own in words.items()}
