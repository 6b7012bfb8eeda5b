"""Lists an archive's recordings, from a folder or from a list, in memory that does not grow with it."""

import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from urllib.parse import urlsplit
from urllib.request import url2pathname

from wavo.archive.tasks import Found, Outcome, Task
from wavo.errors import UsageError, reason
from wavo.fs import is_hidden, open_text

_SORTED_AT_ONCE = 2000  # entries; a larger folder is sorted in parts of this size, to bound the memory
_LONGEST_LINE = 32_767  # characters: the longest path of any system
_BULLET = re.compile(r"^[-*•]\s+")
_NUMBER = re.compile(r"^\s*([1-9]\d*)[.)]\s+")
_QUOTED = re.compile(r"""^["“'](.*)["”']$""")

_MEDIA = re.compile(
    r"\.(wave?|w64|rf64|bwf|aif[fc]?|au|caf|flac|mp[234]|m4[abv]|aac|og[agv]|opus|spx|wm[av]|amr|3gp|ac3|mk[av]|webm|mov"
    r"|avi|flv|mpe?g|m2?ts|g722|[au]l|(a|u|mu)law|gsm)\Z",
    re.IGNORECASE,
)
_TEXT = "txt|json|jsonl|srt|vtt|tsv|csv|md|html?|xml|log|ini|cue|m3u8?|textgrid|eaf|partial|~[0-9]+~"
_DOCUMENTS = "pdf|rtf|docx?|xlsx?|pptx?|od[tsp]|pages|numbers|key|epub|db|sqlite3?|parquet|npy|npz|gguf"
_PICTURES = "jpe?g|png|gif|bmp|tiff?|webp|heic|ico|psd|thm"
_OTHERS = "zip|gz|tgz|bz2|xz|zst|tar|7z|rar|iso|dmg|exe|dll|pyc|lnk|aup3?|pkf?|sfk|asd|reapeaks|part|crdownload"
_NOT_MEDIA = re.compile(rf"(\.({_TEXT}|{_DOCUMENTS}|{_PICTURES}|{_OTHERS})|~)\Z", re.IGNORECASE)
_BINARY = re.compile(rb"[\x00-\x08\x0e-\x1a]")  # control characters that a text file does not have


def walk(folder: Task, ancestors: tuple[Path, ...] = ()) -> Iterator[Found]:
    """Yields a task for each recording under `folder.source`, and a bare path for what is passed over."""
    real_path = Path(os.path.realpath(folder.source))
    if any(each.is_relative_to(real_path) for each in ancestors):  # a link led to or above a folder being walked
        return
    try:
        for entry in _entries(folder.source):
            task = Task(entry.path, f"{folder.name}/{entry.name}" if folder.name else entry.name, folder.formats)
            if is_hidden(entry.name):
                yield entry.path
            elif _is_folder(entry):
                yield from walk(task, (*ancestors, real_path))
            else:
                yield task if _may_be_a_recording(entry) else entry.path
    except OSError as error:
        yield Outcome(folder, error=f"{folder.source}: cannot list the folder: {reason(error)}")


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        while some := sorted(itertools.islice(entries, _SORTED_AT_ONCE), key=lambda entry: entry.name):
            yield from some


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that leads to itself, or to where the user may not look
        return False


def _may_be_a_recording(entry: os.DirEntry[str]) -> bool:
    """Whether to try a file. In doubt it is tried, so that one that cannot be opened is reported."""
    is_office_lock = entry.name.startswith("~$") and not _MEDIA.search(entry.name)
    if is_office_lock or _NOT_MEDIA.search(entry.name):
        return False
    try:
        if not entry.is_file():  # a pipe or a device would never end
            return not os.path.exists(entry) and bool(_MEDIA.search(entry.name))  # but a broken link is reported
        return bool(_MEDIA.search(entry.name)) or not _is_text(entry)
    except OSError:
        return True


def _is_text(entry: os.DirEntry[str]) -> bool:
    with open(entry, "rb") as file:
        return not _BINARY.search(file.read(4096))


def read_list(name: str, formats: tuple[str, ...]) -> Iterator[Task]:
    """Lazily yields a task for each path in the list `name` ("-" is stdin). A path may be relative to the list."""

    def existing(line: str) -> str | None:
        # Any character may be part of a name, so the line as written is tried before its tidied forms.
        tidy = _tidied(line), _tidied(_BULLET.sub("", line.replace("\ufeff", "").strip()))
        spellings = filter(None, (line, *tidy, *(unicodedata.normalize("NFC", each) for each in tidy)))  # for macOS
        paths = (os.path.join(base, path) for path in spellings for base in ("", os.path.dirname(name)))
        return next(filter(os.path.exists, paths), None)

    lines = (line for line in _lines(name) if _tidied(line)[:1] not in ("", "#") or existing(line))
    for line in _without_numbering(lines, existing):
        source = existing(line) or _tidied(line)  # a missing one is reported later
        yield Task(source, _output_name(source), formats)


def _without_numbering(lines: Iterator[str], existing: Callable[[str], object]) -> Iterator[str]:
    """Drops the numbers of a list that begins "1." and "2.", unless they belong to the names, as on an album."""
    opening = list(itertools.islice(lines, 1))
    if opening and _NUMBER.match(opening[0]):
        opening += itertools.islice(lines, 1)
    numbers = [number[1] for line in opening if (number := _NUMBER.match(line)) and not existing(line)]
    for line in itertools.chain(opening, lines):
        yield _NUMBER.sub("", line) if numbers == ["1", "2"] and not existing(line) else line


def _lines(name: str) -> Iterator[str]:
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            text = open_text(file, "surrogateescape")
            while line := text.readline(_LONGEST_LINE):
                if "\0" in line or len(line) == _LONGEST_LINE:
                    raise UsageError(f"{name}: a list must be plain text, with one path on each line")
                yield os.fsdecode(line.removesuffix("\n").encode(errors="surrogateescape"))  # whatever the locale
    except (OSError, UnicodeError) as error:
        raise UsageError(f"{name}: cannot read the list: {reason(error)}") from error


def _tidied(line: str) -> str:
    """The path without what an editor, a spreadsheet or a file manager puts around it."""
    path = line.replace("\ufeff", "").strip().rstrip(",;").rstrip()
    path = _QUOTED.sub(lambda found: found[1].replace('""', '"'), path)
    if path.startswith("file:///"):
        return url2pathname(urlsplit(path).path)
    return os.path.expanduser(path.replace("\\", "/"))


def _output_name(source: str) -> str:
    """The name of a listed recording's outputs: its own path, changed so that it cannot leave the output folder."""
    path = PurePath(os.path.normpath(source))
    if path.anchor or path.parts[:1] == ("..",):
        anchor, *parts = PurePath(os.path.abspath(source)).parts
        return "/".join([*re.findall(r"\w+", anchor), *parts])  # a drive such as C:\ becomes the folder C
    return path.as_posix()
