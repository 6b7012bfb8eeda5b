"""The empty file, NAME.partial, that lies beside a transcript for as long as that is unfinished."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from wavo import fs
from wavo.errors import OutputError
from wavo.fs import writing


@contextlib.contextmanager
def marking(path: Path) -> Iterator[None]:
    """Marks the file that the block writes, beforehand. If it cannot be written, the old one is not left marked."""
    marker = _marker_of(path)
    was_marked = is_marked(path)
    if not was_marked:
        with writing(path):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
    try:
        yield
    except OutputError:
        if not was_marked:
            unmark(path)
        raise
    with contextlib.suppress(OSError):
        os.utime(marker)  # so that a later edit of the file shows


def is_marked(path: str | Path) -> bool:
    return os.path.lexists(_marker_name(path))


def is_as_marked(path: Path) -> bool:
    """Whether the file is unfinished, and nobody has changed it since."""
    try:
        marker = _marker_of(path).stat()
        return not marker.st_size and marker.st_mtime_ns >= path.stat().st_mtime_ns
    except OSError:
        return False


def unmark(path: Path) -> None:
    marker = _marker_of(path)
    with writing(marker), contextlib.suppress(FileNotFoundError):  # another run may remove it
        if not os.path.isfile(marker):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
            return
        if not marker.stat().st_size:
            marker.unlink()
        elif backup := fs.set_aside(marker):  # someone else wrote that
            fs.announce(marker, backup)


def _marker_of(path: Path) -> Path:
    return Path(_marker_name(path))


def _marker_name(path: str | Path) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, fs.with_suffix_added(name, ".partial"))  # noqa: PTH118 (archives ask of millions)
