"""Models on this machine: those downloaded as they are, and those converted once and kept."""

import glob
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from wavo.errors import ModelError, reason, warn
from wavo.files import hub
from wavo.files.catalog import Entry
from wavo.files.store import cache_folder, writing


def find(entry: Entry, tensor_type: str | None) -> Path | None:
    """Without a type, whichever is here. Never touches the network."""
    for each in [tensor_type] if tensor_type else entry.types:
        place = entry.repository, entry.filename(each)
        paths = [hub.cached(*place), *hub.copies(*place)] if entry.is_speech else [_kept(entry.repository, each)]
        if found := next((path for path in paths if path and path.exists()), None):
            return found
    return None


def pull(entry: Entry, tensor_type: str | None) -> Path:
    tensor_type = tensor_type or entry.types[0]
    if path := find(entry, tensor_type):
        return path
    if entry.checkpoint:
        return from_repository(entry.checkpoint, tensor_type)
    is_first = not find(entry, None)
    path = hub.download(entry.repository, entry.filename(tensor_type))
    if is_first and entry.language != "en":
        warn(f"{entry.name} is under Moonshine AI's Community License, which is non-commercial")
    return path


def remove(entry: Entry, tensor_type: str | None) -> bool:
    """Returns whether there was anything to remove."""
    converted = [_kept(entry.repository, each) for each in ([tensor_type] if tensor_type else entry.types)]
    was_converted = any(path.exists() for path in converted)
    for path in converted:
        with writing(path):
            path.unlink(missing_ok=True)
    return hub.remove(entry.repository, entry.filename(tensor_type) if tensor_type else None) or was_converted


def from_repository(repository: str, tensor_type: str | None) -> Path:
    def folder() -> Path:
        from wavo.files.convert.checkpoint import download_checkpoint

        return download_checkpoint(repository)

    return _converted(_kept(repository, tensor_type or "default"), folder, repository, tensor_type)


def from_folder(folder: Path) -> Path:
    """Converts again when a file in the folder has changed, and then drops the older result."""
    try:
        files = sorted(
            (path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in folder.iterdir() if path.is_file()
        )
    except OSError as error:
        raise ModelError(f"{folder}: {reason(error)}") from error
    label = f"{folder.resolve().name[:60]}-{zlib.crc32(bytes(folder.resolve())):08x}"
    path = _converted(_kept(label, f"{zlib.crc32(ascii(files).encode()):08x}"), lambda: folder, str(folder), None)
    for older in path.parent.glob(glob.escape(path.name.rpartition("-")[0]) + "-*.gguf"):
        if older != path:
            with writing(older):
                older.unlink(missing_ok=True)
    return path


def _kept(label: str, variant: str) -> Path:
    return cache_folder() / "models" / (re.sub(r"[^\w.-]", "--", label) + f"-{variant}.gguf")


def _converted(path: Path, folder: Callable[[], Path], name: str, tensor_type: str | None) -> Path:
    if not path.exists():
        from wavo.files.convert import read_source
        from wavo.files.convert.writer import write_gguf

        write_gguf(read_source(folder(), name), path, tensor_type)
    return path
