"""Where `transcribe` and `render` put results: plain text, or one input in one format, can go to stdout."""

import argparse
import collections
import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import wavo
from wavo.cli.terminal import console
from wavo.cli.terminal.streams import utf8
from wavo.saving import Style

Write = Callable[[int, wavo.Transcript, Path, str, bool], None]  # as `Style.write`, after the input's index

_FORMATS = wavo.OUTPUT_FORMATS + wavo.DOCUMENT_FORMATS


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    documents = " or ".join(wavo.DOCUMENT_FORMATS)
    formats = f"{', '.join(wavo.OUTPUT_FORMATS)} or all; {documents} for a document; commas for several (default: txt)"
    parser.add_argument("-f", "--output-format", action="extend", type=_formats, metavar="FORMAT", help=formats)
    place = parser.add_mutually_exclusive_group()
    place.add_argument("-o", "--output-dir", type=Path, metavar="FOLDER", help="write files there, not to stdout")
    place.add_argument("--output", type=Path, metavar="FILE", help="write one file, in the format of its extension")
    add_overwrite_argument(parser)
    parser.add_argument("--max-line-width", type=int, metavar="N", help="subtitle columns (default: 42)")
    parser.add_argument("--max-line-count", type=int, metavar="N", help="subtitle lines (default: 2)")
    names = "of the speakers, in the order in which they first speak"
    parser.add_argument("--speaker-names", type=_names, default=[], metavar='"A, B"', help=names)


def add_overwrite_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", action="store_true", help="keep no backup (NAME.~1~) of a file that is replaced")


def _formats(text: str) -> list[str]:
    given = [name.strip() for name in text.lower().split(",")]
    names = [each for name in given for each in (wavo.OUTPUT_FORMATS if name == "all" else [name])]
    if not set(names) <= set(_FORMATS):
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_FORMATS)} or all")
    return names


def _names(text: str) -> list[str]:
    separator = ";" if ";" in text else ","  # as in "Lovelace, Ada; Hopper, Grace"
    return [" ".join(name.split()) for name in utf8(text).rstrip(",; ").split(separator)]


def checked_style(arguments: argparse.Namespace, keeps_words: bool) -> Style:
    limits = {"max_line_width": arguments.max_line_width, "max_line_count": arguments.max_line_count}
    layout = {name: limit for name, limit in limits.items() if limit is not None}
    style = Style(keeps_words=keeps_words, layout=layout, speaker_names=arguments.speaker_names)
    style.text(wavo.Transcript(segments=[], duration=0.0, language="en"), "txt")  # raises now if the layout is bad
    return style


class Destination:
    """Prints or saves each input's transcript. The options are checked and the folder is made before any work."""

    def __init__(
        self,
        arguments: argparse.Namespace,
        *,
        keeps_words: bool,
        prints_early: bool = False,  # whether plain text goes to stdout segment by segment, through `add`
        inputs_are_transcripts: bool = False,
        stems: Sequence[str] | None = None,  # of each input's outputs, within -o; by default those of the inputs
        also_read: Sequence[Path] = (),  # files that are as safe from --overwrite as the inputs
    ) -> None:
        self._files: list[str] = arguments.files
        if self._files.count("-") > 1:
            raise wavo.UsageError("stdin (-) can be read only once")
        self._overwrite = arguments.overwrite
        self._style = checked_style(arguments, keeps_words)
        self.write: Write = lambda index, *output: self._style.write(*output)
        self._input_ids = [_file_id(name) for name in self._files]
        self._input_id_set = {*self._input_ids, *map(_file_id, also_read)} - {None}
        self._prints_early = prints_early
        self._leaves_input = inputs_are_transcripts and not arguments.output  # `-f all` must not rewrite the input

        self.formats = list(dict.fromkeys(arguments.output_format or ["txt"]))
        self._paths: list[dict[str, Path]] = []  # each input's output paths, by format; empty if all goes to stdout
        fits_stdout = self.formats == ["txt"] or (
            len(self.formats) == len(self._files) == 1 and self.formats != ["docx"]
        )
        if arguments.output:
            self.formats = [_format_of_one_file(arguments)]
            _make_folder(arguments.output.parent)
            self._paths = [{self.formats[0]: arguments.output}]
        elif arguments.output_dir or not fits_stdout:
            folder = arguments.output_dir or Path()
            if _extension(folder) in _FORMATS:
                console.say(f"wavo: hint: -o names a folder; to write one file, use --output {folder}")
            _make_folder(folder)
            stems = stems or distinct_stems(self._files, folder, self.formats, may_be_own_input=inputs_are_transcripts)
            self._paths = [{name: folder / f"{stem}.{name}" for name in self.formats} for stem in stems]

    @property
    def is_stdout(self) -> bool:
        return not self._paths

    @property
    def folder(self) -> Path | None:
        return self._paths[0][self.formats[0]].parent if self._paths else None

    def add(self, index: int, segment: wavo.Segment, is_first: bool) -> None:
        """Prints a segment at once if plain text is going to stdout. Every other output waits for `finish`."""
        if self.is_stdout and self.formats == ["txt"] and self._prints_early:
            self._print(index, wavo.Transcript(segments=[segment], duration=0.0), "txt", is_first)

    def finish(self, index: int, transcript: wavo.Transcript) -> bool:
        """Writes the transcript in each format that `add` has not printed. Returns whether every file was saved."""
        file = self._files[index]
        transcript = self._style.named(transcript, file)
        titled = transcript if transcript.source or file == "-" else replace(transcript, source=file)
        is_saved = True
        for name in self.formats:
            version = titled if name in wavo.DOCUMENT_FORMATS else transcript
            if not self.is_stdout:
                is_saved &= self._save(index, version, name)
            elif name != "txt" or (transcript.segments and not self._prints_early):
                self._print(index, version, name, is_first=True)
        return is_saved

    def _print(self, index: int, transcript: wavo.Transcript, output_format: str, is_first: bool) -> None:
        if is_first and len(self._files) > 1:
            console.say(f"{self._files[index]}:")
        console.output(self._style.text(transcript, output_format))

    def _save(self, index: int, transcript: wavo.Transcript, output_format: str) -> bool:
        path = self._paths[index][output_format]
        existing_id = _file_id(path)
        if self._leaves_input and existing_id and existing_id == self._input_ids[index]:
            console.say(f"wavo: {path} is the input, and is left as it is; --output {path} would replace it")
            return True
        overwrite = self._overwrite and existing_id not in self._input_id_set  # an input always gets a backup
        try:
            self.write(index, transcript, path, output_format, overwrite)
        except wavo.OutputError as error:
            console.say(f"wavo: error: {error}; its text follows on stdout")
            console.output(self._style.text(transcript, output_format))
            return False
        source = f" from {self._files[index]}" if len(self._files) > 1 else ""
        console.say_progress(f"wavo: wrote {path}{source}" + (", which is unfinished" if transcript.partial else ""))
        return True


def _extension(path: Path) -> str:
    return path.suffix[1:].lower()


def _format_of_one_file(arguments: argparse.Namespace) -> str:
    path = arguments.output
    extension = _extension(arguments.output)
    if len(arguments.files) > 1:
        raise wavo.UsageError(f"--output takes one input, not {len(arguments.files)}; for several, use -o FOLDER")
    if extension not in _FORMATS:
        formats = ", ".join(_FORMATS)
        raise wavo.UsageError(f"--output {path}: its extension must be one of {formats}; for a folder, use -o")
    if set(arguments.output_format or []) - {extension}:
        raise wavo.UsageError(f"--output {path} writes {extension} alone; leave out -f, or use -o FOLDER")
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        raise wavo.OutputError(f"{path}: cannot write: it is a folder")
    return extension


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise wavo.OutputError(f"{folder}: cannot write: {error.strerror}") from error


def distinct_stems(files: Sequence[str], folder: Path, formats: Sequence[str], may_be_own_input: bool) -> list[str]:
    """An output stem for each input, such that no output replaces another or an input: a second `talk` is `talk-2`."""
    input_paths = list(map(_canonical_path, files))
    inputs = set(input_paths)
    outputs: set[str] = set()
    last_numbers: dict[str, int] = {}  # the last number tried for each stem, so that no name is tried twice
    stems = []
    for name, own_path in zip(files, input_paths, strict=True):
        stem = "stdin" if name == "-" else Path(name).stem
        while True:
            number = last_numbers[stem.casefold()] = last_numbers.get(stem.casefold(), 0) + 1
            candidate = stem if number == 1 else f"{stem}-{number}"
            wanted = {_canonical_path(folder / f"{candidate}.{extension}") for extension in formats}
            # When talk.json is rendered, an output of that same path is no reason to rename the others.
            must_not_be_inputs = wanted - {own_path} if may_be_own_input else wanted
            if outputs.isdisjoint(wanted) and inputs.isdisjoint(must_not_be_inputs):
                break
        outputs |= wanted
        stems.append(candidate)
    return stems


def folders_by_name(given: list[str]) -> dict[str, str]:
    """Maps the name of a subfolder of the outputs to the input folder that fills it. A lone folder's name is empty."""
    by_name = collections.defaultdict[str, dict[str, str]](dict)  # name -> real path -> the path as it was given
    for folder in given:
        by_name[Path(os.path.abspath(folder)).name].setdefault(os.path.realpath(folder), folder)  # noqa: PTH100
    roots = {}
    for name, namesakes in by_name.items():
        first, *others = namesakes.values()
        if others:
            raise wavo.UsageError(f"{first} and {others[0]} have the same name; give a folder that holds them both")
        roots[name if len(by_name) > 1 else ""] = first
    return roots


def _file_id(file: str | Path) -> tuple[int, int] | None:
    """The device and inode of a file, or of stdin for "-". None if there is no such file."""
    with contextlib.suppress(OSError):
        status = os.fstat(0) if file == "-" else Path(file).stat()
        return status.st_dev, status.st_ino
    return None


def _canonical_path(path: str | Path) -> str:
    return os.path.realpath(path).casefold()  # some file systems ignore case; Path.resolve raises at a link loop
