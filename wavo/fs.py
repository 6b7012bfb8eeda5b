"""Files on disk: atomic writes, numbered backups, opening text, and the cache folder.

Every new name is taken by a call that fails if the name exists, so runs that write at once need no lock.
"""

import contextlib
import filecmp
import io
import itertools
import json
import os
import re
import shutil
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

from wavo.errors import OutputError, reason, warn

_SCRATCH = re.compile(r"\.[0-9a-f]{16}\.partial")  # the name of a file that `replacing` is writing
_SCRATCH_SECONDS = 2  # a scratch file that does not change for this long is abandoned
_LONGEST_NAME_BYTES = 255
_SYSTEM_FOLDERS = ("$RECYCLE.BIN", "$Recycle.Bin", "System Volume Information", "lost+found", "__MACOSX", "@eaDir")
_BACKUP_SUFFIX = re.compile(r"\.~([0-9]{1,9})~\Z")  # as in "talk.srt.~1~"
_LISTING_REUSE = 20  # times as long as it took to make

_backup_numbers: dict[
    Path, tuple[float, dict[str, int]]
] = {}  # of the last folder: until when, and each name's highest


def cache_folder() -> Path:
    if chosen := os.environ.get("WAVO_CACHE"):
        return Path(chosen)
    if base := os.environ.get("XDG_CACHE_HOME"):  # on every system
        return Path(base, "wavo")
    import platformdirs  # slow to import

    return platformdirs.user_cache_path("wavo", appauthor=False, opinion=False)


def open_text(file: BinaryIO, errors: str = "strict", newline: str | None = None) -> io.TextIOWrapper:
    """Reads a binary file as text: UTF-8 whatever the locale, or UTF-16, as Windows' programs write it."""
    buffered = file if isinstance(file, io.BufferedReader) else io.BufferedReader(cast(io.RawIOBase, file))
    return io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)), errors, newline)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError in the block into an OutputError that names the file."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"{path}: cannot write: {reason(error)}") from error


def target_of(path: Path) -> Path:
    """The file that a write to `path` makes or replaces: a symbolic link is followed, and stays a link."""
    with writing(path), contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(path.stat().st_mode):  # a rename would replace a device or a pipe, not write to it
            raise OutputError(f"{path}: cannot write: it is not a regular file")
    return Path(os.path.realpath(path))


def is_hidden(name: str) -> bool:
    """Whether a name is the system's own, or begins with one dot. Several dots are an ellipsis."""
    return name in _SYSTEM_FOLDERS or (name.startswith(".") and not name.startswith(".."))


def is_among(path: Path, files: Iterable[str | os.PathLike[str] | int]) -> bool:
    """Whether `path` is one of these files or descriptors, under any name."""
    for file in files:
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.stat(file)):  # noqa: PTH116
                return True
    return False


@contextlib.contextmanager
def replacing(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yields a scratch path that becomes `path`, with its permissions, only if the block succeeds.

    Without `overwrite`, an existing file with different content is kept as a backup.
    """
    with writing(path):
        target = target_of(path)
        scratch = _scratch_in(target.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            create(scratch, [], is_private=target.exists()).close()
            yield scratch
            with scratch.open("r+b") as file:  # Windows syncs only a file that is open for writing
                os.fsync(file.fileno())
            with unprotected(target):
                copy_permissions(target, scratch)
                if overwrite:
                    scratch.replace(target)
                elif is_same_content(scratch, target):
                    with contextlib.suppress(OSError):
                        os.utime(target)  # the file stays, but must look new to tools such as make
                elif backup := take_name(target, lambda: _link(scratch, target)):
                    keep_if_different(path, backup, scratch)
                scratch.unlink(missing_ok=True)  # now, since a link to a protected file is protected too
        finally:
            scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def unprotected(path: Path) -> Iterator[None]:
    """Windows neither replaces nor deletes a read-only file. So the flag is off for the block, and then set again."""
    is_protected = os.name == "nt" and path.exists() and not os.access(path, os.W_OK)
    if is_protected:
        path.chmod(stat.S_IWRITE)
    try:
        yield
    finally:
        if is_protected:
            path.chmod(stat.S_IREAD)


def require_writable(folder: Path) -> None:
    """Raises OSError unless a file can be made there. On Windows, `tempfile` would try 2³¹ names before it gave up."""
    scratch = _scratch_in(folder)
    scratch.touch(exist_ok=False)
    scratch.unlink()


def _scratch_in(folder: Path) -> Path:
    return folder / f".{os.urandom(8).hex()}.partial"


def remove_abandoned_scratch(folders: Iterable[Path]) -> None:
    """Deletes the scratch files that a killed `replacing` left. A file that changes during a short wait is in use."""
    found = {}
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            found.update({Path(each): each.stat().st_mtime_ns for each in entries if _SCRATCH.fullmatch(each.name)})
    time.sleep(_SCRATCH_SECONDS if found else 0)
    for path, changed in found.items():
        with contextlib.suppress(OSError):
            if path.stat().st_mtime_ns == changed:
                path.unlink()


def write_atomically(path: Path, data: bytes, *, overwrite: bool = True) -> None:
    with replacing(path, overwrite=overwrite) as scratch:
        scratch.write_bytes(data)


def create(path: Path, parts: Iterable[bytes], *, is_private: bool) -> BinaryIO:
    """Makes a file that must not exist yet, with all of these parts or not at all, and leaves it open, unbuffered.

    With `is_private`, only its owner may read it. That is for a file that will get another file's permissions later.
    """
    mode = 0o600 if is_private else 0o666
    file = open(path, "xb", buffering=0, opener=lambda name, flags: os.open(name, flags, mode))  # noqa: SIM115
    try:
        for part in parts:
            write_all(file, part)
    except BaseException:
        file.close()
        path.unlink()
        raise
    return file


def write_all(file: BinaryIO, data: bytes | memoryview) -> None:
    """Writes all the data, although an unbuffered file may take only a part at a time."""
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


def copy_permissions(old: Path, new: Path) -> None:
    """Copies the owner, group, mode and access lists, as far as the user and the file system allow."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            status = old.stat()
            os.chown(new, -1, status.st_gid)  # the group goes first and alone, since only root may change the owner
            os.chown(new, status.st_uid, -1)
    with contextlib.suppress(OSError):
        shutil.copystat(old, new)
        os.utime(new)  # `copystat` has copied the old times too


def _link(scratch: Path, target: Path) -> None:
    """Hard-links or copies `scratch` to `target`. Unlike a rename, this fails if the name is taken."""
    try:
        target.hardlink_to(scratch)
    except FileExistsError:
        raise
    except OSError:  # the file system has no hard links
        with scratch.open("rb") as original:
            parts = iter(lambda: original.read(1 << 20), b"")
            with create(target, parts, is_private=True) as copy:
                os.fsync(copy.fileno())
        copy_permissions(scratch, target)


def with_suffix_added(name: str, suffix: str) -> str:
    """Returns `name + suffix`. A name too long for that is cut, and gets a checksum to keep it distinct."""
    if len(os.fsencode(name + suffix)) > _LONGEST_NAME_BYTES:
        return _shortened(name) + suffix
    return name + suffix


def _shortened(name: str) -> str:
    return f"{name[:50]}-{zlib.crc32(os.fsencode(name)):08x}"  # 50 characters are at most 200 bytes


def take_name(target: Path, create: Callable[[], object]) -> Path | None:
    """Calls `create`. Any file at `target` is renamed as a backup, which is returned, or put back if `create` fails.

    `create` makes `target` or leaves nothing, and raises FileExistsError if the name is taken.
    """
    backup = None
    try:
        while True:
            with contextlib.suppress(FileExistsError):
                create()
                return backup
            if backup:  # another run has taken the name in the meantime
                announce(target, backup)
            backup = set_aside(target)
    except BaseException:
        if backup and not target.exists():
            backup.rename(target)
        raise


def set_aside(target: Path) -> Path | None:
    """Renames a file to its next backup name. Returns that, or None if another run has just moved the file."""
    for number in itertools.count(_last_number(target) + 1):
        backup = target.with_name(with_suffix_added(target.name, f".~{number}~"))
        with contextlib.suppress(FileExistsError):
            backup.touch(exist_ok=False)  # reserves the name against other runs
            break
    try:
        return target.replace(backup)
    except OSError as error:
        backup.unlink()
        if isinstance(error, FileNotFoundError):
            return None
        raise


def _last_number(target: Path) -> int:
    """The highest backup number in use, or 0. Gaps are not filled, so a higher number is always a later backup."""
    began = time.monotonic()
    valid_until, numbers = _backup_numbers.get(target.parent, (0.0, {}))
    if began >= valid_until:
        numbers = {}
        with contextlib.suppress(PermissionError):  # a folder may allow writing but not listing
            for suffix in filter(None, map(_BACKUP_SUFFIX.search, os.listdir(target.parent))):  # noqa: PTH208
                name = suffix.string[: suffix.start()]
                numbers[name] = max(numbers.get(name, 0), int(suffix[1]))
        # A large folder's listing is reused for a while, or replacing all of its files would take quadratic time.
        _backup_numbers.clear()
        _backup_numbers[target.parent] = began + _LISTING_REUSE * (time.monotonic() - began), numbers
    return max(numbers.get(target.name, 0), numbers.get(_shortened(target.name), 0))


def keep_if_different(path: Path, backup: Path, new: Path) -> None:
    if is_same_content(backup, new):
        backup.unlink()
    else:
        announce(path, backup)


def is_same_content(first: Path, second: Path) -> bool:
    """Whether two files hold the same bytes. An absent or unreadable file counts as different."""
    filecmp.clear_cache()  # it would trust a file's size and time
    try:
        return filecmp.cmp(first, second, shallow=False)
    except OSError:
        return False


def announce(path: Path, backup: Path) -> None:
    # The backup is named in the way that `path` was given, unless that is a link: it lies beside the link's target.
    warn(f"{path}: what it held is kept as {backup if path.is_symlink() else path.with_name(backup.name)}")
