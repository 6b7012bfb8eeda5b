"""The little that wavo knows of the layout of the Hugging Face hub's cache. Tests hold it to the real client.

The client cannot do these two jobs. Importing it takes longer than loading a model; and its scan leaves out a
repository whose branch names a revision with no files, which is what a request for an absent file leaves behind.
"""

import dataclasses
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import constants

from wavo.fs import writing


def repositories() -> list[str]:
    return [_repository(folder) for folder in _root().glob("models--*--*")]


def current_revision(repository: str) -> str | None:
    try:
        return (_folder(repository) / "refs" / "main").read_text().strip()
    except (OSError, ValueError):
        return None


def snapshots(repository: str) -> list[Path]:
    """The current revision's comes first. Pulling one file moves the branch on, and leaves the others behind."""
    current = current_revision(repository)
    return sorted(_folder(repository).glob("snapshots/*/"), key=lambda snapshot: (snapshot.name != current, snapshot))


def filenames(snapshot: Path) -> list[str]:
    return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]


def copies(repository: str, filename: str) -> list[Path]:
    return [snapshot / filename for snapshot in snapshots(repository) if (snapshot / filename).is_file()]


def find(repository: str, filename: str) -> Path | None:
    """In the current revision, or else in any."""
    return next(iter(copies(repository, filename)), None)


def contents(repository: str) -> list[Path]:
    """All that its folder holds, unfinished downloads included."""
    return list(_folder(repository).rglob("*"))


def origin(path: Path) -> tuple[str, str] | None:
    """The repository and the name of a file in a snapshot, or of the snapshot's own folder, which is empty."""
    match path.relative_to(_root()).parts if path.is_relative_to(_root()) else ():
        case (folder, "snapshots", _, *names) if folder.startswith("models--"):
            return _repository(Path(folder)), "/".join(names)
    return None


def remove_file(repository: str, filename: str) -> None:
    """From every revision."""
    folder = _folder(repository)
    with writing(folder):
        links = copies(repository, filename)
        # A link that leads out of the repository's blobs is to something that somebody else owns.
        blobs = {blob for blob in _blobs(links) if blob.parent == (folder / "blobs").resolve()}
        if blobs:
            _check_writable(folder / "blobs")
        for path in links:
            path.unlink()
        if unused := blobs - _blobs(_root().glob("*/snapshots/**/*")):
            _delete(blobs=unused)


def remove_repository(repository: str) -> None:
    folder = _folder(repository)
    with writing(folder):
        _check_writable(folder)
        _delete(folders={folder})
        if folder.exists():
            shutil.rmtree(folder)  # raises what the client passed over


def _root() -> Path:
    return Path(constants.HF_HUB_CACHE).resolve()


def _folder(repository: str) -> Path:
    return _root() / ("models--" + repository.replace("/", "--"))


def _repository(folder: Path) -> str:
    return folder.name.removeprefix("models--").replace("--", "/")


def _blobs(paths: Iterable[Path]) -> set[Path]:
    """One link on, and no further: a blob may in turn link to content that other repositories share."""
    targets = (path.parent / path.readlink() for path in paths if path.is_symlink())
    return {target.parent.resolve() / target.name for target in targets}


def _check_writable(folder: Path) -> None:
    """The client would only log a refusal, traceback and all."""
    tempfile.TemporaryFile(dir=folder).close()


def _delete(blobs: Iterable[Path] = (), folders: Iterable[Path] = ()) -> None:
    """Through the client, which also frees shared content once nothing links to it."""
    from huggingface_hub import scan_cache_dir

    # Not by revision, since a fork has the same revisions as its source.
    delete_nothing = scan_cache_dir(_root()).delete_revisions()
    dataclasses.replace(delete_nothing, blobs=frozenset(blobs), repos=frozenset(folders)).execute()
