"""The conversions that wavo keeps in its own cache. Each is LABEL-VARIANT.gguf.

For a repository, LABEL is OWNER--NAME and VARIANT is a tensor type. For a folder, LABEL is its name and a hash of its
path, and VARIANT is a hash of its files' names, sizes and times.
"""

import contextlib
import re
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from wavo.errors import ModelError, OutputError, reason
from wavo.formats.gguf import parse_gguf, read_gguf
from wavo.formats.language import labelled, language_of
from wavo.formats.model_file import ModelFile
from wavo.fs import cache_folder, require_writable, writing
from wavo.hub import hf_cache
from wavo.hub.catalog import TYPES

DEFAULT_TYPE = "default"  # stands for the source's default tensor type, which is not known until it is read
_OF_REPOSITORY = re.compile(rf"(\w[\w.-]*?)--(\w[\w.-]*)-({'|'.join((*TYPES, DEFAULT_TYPE))})\.gguf")
_OF_FOLDER = re.compile(r"([\w.-]*-[0-9a-f]{8})-[0-9a-f]{8}\.gguf")


class Conversion(NamedTuple):
    path: Path
    source: str  # OWNER/NAME, or a folder's label
    tensor_type: str


def conversions() -> list[Conversion]:
    """Returns the conversions in the cache. A file that wavo would not have named so is somebody else's."""
    found = []
    for path in sorted(_folder().glob("*.gguf")):
        if parts := _OF_REPOSITORY.fullmatch(path.name):
            found.append(Conversion(path, f"{parts[1]}/{parts[2]}", parts[3]))
        elif parts := _OF_FOLDER.fullmatch(path.name):
            found.append(Conversion(path, parts[1], DEFAULT_TYPE))
    return found


def paths_of(source: str) -> list[Path]:
    return [conversion.path for conversion in conversions() if conversion.source == source]


def path_for(label: str, variant: str | None) -> Path:
    return _folder() / f"{_plain(label)}-{variant or DEFAULT_TYPE}.gguf"


def label_of(folder: Path) -> str:
    # A file's name has a limited length, so the folder's is cut to a round 60 characters. The hash keeps it distinct.
    return _plain(f"{folder.resolve().name[:60]}-{zlib.crc32(bytes(folder.resolve())):08x}")


def from_repository(repository: str, tensor_type: str | None) -> Path:
    def folder() -> Path:
        from wavo.hub.checkpoints import download_source

        return download_source(repository)

    return _converted(path_for(repository, tensor_type), folder, repository, tensor_type)


def from_folder(folder: Path) -> Path:
    """Returns a folder's conversion. If a file in the folder has changed, converts again and drops the older result."""
    try:
        paths = [path for path in folder.iterdir() if path.is_file()]
        if not any(path.suffix in (".safetensors", ".ort") for path in paths):  # .ort: Moonshine Voice's weights
            paths += folder.glob("onnx/*.onnx")  # they are read only when there are no other weights
        files = sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)
    except OSError as error:
        raise ModelError(f"{folder}: {reason(error)}") from error
    label = label_of(folder)
    variant = f"{zlib.crc32(ascii(files).encode()):08x}"
    path = _converted(path_for(label, variant), lambda: folder, str(folder), tensor_type=None)
    for older in paths_of(label):
        if older != path:
            with contextlib.suppress(OutputError):  # Windows keeps a file that is in use; a later load removes it
                remove(older)
    return path


def migrated(path: Path, name: str, folder: Path | None) -> ModelFile:
    """Rewrites an old conversion, which may wrongly claim English, with its source's language, and returns it.

    `folder` is the source folder, or None for a repository. A file that is not in wavo's cache is left as it is.
    """
    source = next((conversion.source for conversion in conversions() if conversion.path == path), None)
    if source is None:
        return read_gguf(path, name)
    from wavo.formats.convert.writer import write_gguf

    language = language_of(source, folder or next(iter(hf_cache.snapshots(source)), None))
    # The file is read whole, and not mapped, since it is about to be replaced.
    file = labelled(parse_gguf(path.read_bytes(), name), language or "en")
    with contextlib.suppress(OutputError):  # a read-only cache is corrected at each load instead
        write_gguf(file, path, file.main_type)
    return replace(file, path=path)


def remove(path: Path) -> None:
    with writing(path):
        path.unlink(missing_ok=True)


def _folder() -> Path:
    return cache_folder() / "models"


def _plain(label: str) -> str:
    return re.sub(r"[^\w.-]", "--", label)


def _converted(path: Path, folder: Callable[[], Path], name: str, tensor_type: str | None) -> Path:
    if not path.exists():  # only then is `folder` called, which may download the source
        from wavo.formats.convert import read_source
        from wavo.formats.convert.writer import write_gguf

        try:  # an unwritable cache should fail now, and not after a download
            path.parent.mkdir(parents=True, exist_ok=True)
            require_writable(path.parent)
        except OSError as error:
            advice = "set WAVO_CACHE to another folder"
            raise OutputError(f"{path.parent}: cannot write: {reason(error)}; {advice}") from error
        write_gguf(read_source(folder(), name), path, tensor_type)
    return path
