"""Reads a list of recordings, one to a line, as a shell, an editor, a file manager or a spreadsheet leaves it."""

import codecs
import io
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path, PurePath
from urllib.parse import urlsplit
from urllib.request import url2pathname

from wavo.archive.tasks import Task
from wavo.errors import UsageError, reason

_LONGEST_LINE = 32_767  # characters: the longest path of any system
_BULLET = re.compile(r"^(?:[-*•]|\d+[.)])\s+")
_QUOTED = re.compile(r"""^["“'](.*)["”']$""")


def read_list(name: str, formats: tuple[str, ...]) -> Iterator[Task]:
    """From stdin if it is "-". It is read only as far as is asked for."""
    for line in _lines(name):
        source = next(filter(os.path.exists, _readings(line, Path(name).parent)), None)
        if source:
            yield Task(source, _mirrored(source), formats)
        elif (tidy := _tidied(line)) and not tidy.startswith("#"):
            yield Task(tidy, _mirrored(tidy), formats)  # to be reported as missing


def _lines(name: str) -> Iterator[str]:
    try:
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            is_utf16 = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            text = io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig", "surrogateescape")
            while line := text.readline(_LONGEST_LINE):
                if "\0" in line or len(line) == _LONGEST_LINE:
                    raise UsageError(f"{name}: a list must be plain text, with one path on each line")
                yield os.fsdecode(line.removesuffix("\n").encode(errors="surrogateescape"))  # whatever the locale
    except (OSError, UnicodeError) as error:
        raise UsageError(f"{name}: cannot read the list: {reason(error)}") from error


def _readings(line: str, beside: Path) -> Iterator[str]:
    """Any character may be part of a name, so the line as it stands comes first."""
    yield line
    if tidy := _tidied(line):
        for path in (tidy, tidy.replace("\\", "/"), *(unicodedata.normalize(form, tidy) for form in ("NFC", "NFD"))):
            yield path
            yield str(beside / path)


def _tidied(line: str) -> str:
    path = _BULLET.sub("", line.replace("\ufeff", "").strip()).rstrip(",;").rstrip()
    path = _QUOTED.sub(lambda found: found[1].replace('""', '"'), path)
    if path.startswith("file:///"):
        return url2pathname(urlsplit(path).path)
    return os.path.expanduser(path)


def _mirrored(source: str) -> str:
    """Its own path, which can never lead out of the output folder."""
    path = PurePath(os.path.normpath(source))
    if path.anchor or path.parts[:1] == ("..",):
        anchor, *parts = PurePath(os.path.abspath(source)).parts
        return "/".join([*re.findall(r"\w+", anchor), *parts])
    return path.as_posix()
