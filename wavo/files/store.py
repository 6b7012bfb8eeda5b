"""Writing files so that each is either whole or absent, and the folder for those that wavo keeps."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from wavo.errors import OutputError, reason


def cache_folder() -> Path:
    if chosen := os.environ.get("WAVO_CACHE"):
        return Path(chosen)
    default = {"darwin": "Library/Caches", "win32": "AppData/Local"}.get(sys.platform, ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path(os.path.expanduser("~"), default), "wavo")  # noqa: PTH111


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file when the system refuses a write."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"{path}: cannot write: {reason(error)}") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` only if the block succeeds."""
    with writing(path):
        if path.exists() and not path.is_file():  # a rename would replace a device or a pipe, not write to it
            raise OutputError(f"{path}: cannot write: it is not a regular file")
        target = path.resolve()
        scratch = target.with_name(f".{os.urandom(8).hex()}.partial")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(data)
