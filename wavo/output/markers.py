"""The marker of an unfinished transcript: an empty file, NAME.partial, that lies beside it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from wavo import fs
from wavo.errors import OutputError


@contextlib.contextmanager
def marking(path: Path) -> Iterator[None]:
    """Marks `path` as unfinished before the block writes it. If the write fails, a new marker is removed again."""
    marker = Path(_marker_name(path))
    was_marked = is_marked(path)
    if not was_marked:
        with fs.writing(path):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
    try:
        yield
    except OutputError:
        if not was_marked:
            unmark(path)
        raise


def is_marked(path: str | Path) -> bool:
    return os.path.lexists(_marker_name(path))


def unmark(path: Path) -> None:
    marker = Path(_marker_name(path))
    with fs.writing(marker), contextlib.suppress(FileNotFoundError):  # another run may remove it
        if not os.path.isfile(marker):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
            return
        if not marker.stat().st_size:
            marker.unlink()
        elif backup := fs.set_aside(marker):  # a file with content is not wavo's marker
            fs.announce(marker, backup)


def _marker_name(path: str | Path) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, fs.with_suffix_added(name, ".partial"))  # noqa: PTH118 (Path is slow for archives)
