"""Walks a folder for recordings, in memory that does not grow with it."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from wavo.archive import kinds
from wavo.archive.tasks import Found, Outcome, Task
from wavo.errors import reason

_SORTED_AT_ONCE = 2000


def walk(folder: Task, above: tuple[Path, ...] = ()) -> Iterator[Found]:
    """Links are followed, but for those that lead back to a folder that is being walked, or to one above it."""
    place = Path(os.path.realpath(folder.source))
    if any(each.is_relative_to(place) for each in above):
        return
    try:
        for entry in _entries(folder.source):
            task = Task(entry.path, f"{folder.name}/{entry.name}" if folder.name else entry.name, folder.formats)
            if kinds.is_hidden(entry.name):
                yield entry.path
            elif _is_folder(entry):
                yield from walk(task, (*above, place))
            else:
                yield task if kinds.may_be_a_recording(entry) else entry.path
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
