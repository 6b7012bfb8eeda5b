"""Finds and removes files in the Hugging Face hub's cache. Tests check the layout against the real client.

The client, huggingface_hub, is not used to find files. Importing it takes longer than loading a model, and its scan
omits a repository whose branch names a revision with no files, as happens after a request for an absent file.
"""

import dataclasses
import shutil
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import constants

from wavo.fs import require_writable, writing


def repositories() -> list[str]:
    return [_repository(folder) for folder in _root().glob("models--*--*")]


def current_revision(repository: str) -> str | None:
    try:
        return (_folder(repository) / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None


def snapshots(repository: str) -> list[Path]:
    """Returns each revision's folder, the current one first. A repository's files may be spread over several."""
    current = current_revision(repository)
    return sorted(_folder(repository).glob("snapshots/*/"), key=lambda snapshot: (snapshot.name != current, snapshot))


def filenames(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


def copies(repository: str, filename: str) -> list[Path]:
    return [snapshot / filename for snapshot in snapshots(repository) if (snapshot / filename).is_file()]


def find(repository: str, filename: str) -> Path | None:
    """Returns the file from the current revision, or else from any."""
    return next(iter(copies(repository, filename)), None)


def contents(repository: str) -> list[Path]:
    """Returns every path in the repository's folder, unfinished downloads included."""
    return list(_folder(repository).rglob("*"))


def origin(path: Path) -> tuple[str, str] | None:
    """Returns the repository and the filename of a path in a snapshot. For the snapshot's folder, the name is empty."""
    parts = path.relative_to(_root()).parts if path.is_relative_to(_root()) else ()
    match parts:
        case (folder, "snapshots", _, *names) if folder.startswith("models--"):
            return _repository(Path(folder)), "/".join(names)
    return None


def remove_file(repository: str, filename: str) -> None:
    """Removes a file from every revision."""
    folder = _folder(repository)
    with writing(folder):
        links = copies(repository, filename)
        # A link that leads out of the repository's blobs is to something that somebody else owns.
        blobs = {blob for blob in _blobs(links) if blob.parent == (folder / "blobs").resolve()}
        if blobs:
            require_writable(folder / "blobs")  # the client would only log the error, with a traceback
        for path in links:
            path.unlink()
        # A blob stays while any snapshot links to it, even one of another repository.
        if unused := blobs - _blobs(_root().glob("*/snapshots/**/*")):
            _delete(blobs=unused)


def remove_repository(repository: str) -> None:
    folder = _folder(repository)
    with writing(folder):
        require_writable(folder)  # the client would only log the error, with a traceback
        _delete(folders={folder})
        if folder.exists():
            shutil.rmtree(folder)  # raises the error that the client ignored


def _root() -> Path:
    return Path(constants.HF_HUB_CACHE).resolve()


def _folder(repository: str) -> Path:
    return _root() / ("models--" + repository.replace("/", "--"))


def _repository(folder: Path) -> str:
    return folder.name.removeprefix("models--").replace("--", "/")


def _blobs(paths: Iterable[Path]) -> set[Path]:
    """Returns the links' direct targets. A blob may in turn link to content that other repositories share."""
    targets = (path.parent / path.readlink() for path in paths if path.is_symlink())
    return {target.parent.resolve() / target.name for target in targets}


def _delete(blobs: Iterable[Path] = (), folders: Iterable[Path] = ()) -> None:
    """Deletes through the client, which also frees shared content once nothing links to it."""
    from huggingface_hub import scan_cache_dir

    # An empty plan is filled in by hand, since deleting by revision could hit a fork, which has the same revisions.
    delete_nothing = scan_cache_dir(_root()).delete_revisions()
    dataclasses.replace(delete_nothing, blobs=frozenset(blobs), repos=frozenset(folders)).execute()
