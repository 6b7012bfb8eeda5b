"""Where each output came from: its recording, model and options, and a checksum of what wavo wrote.

The record of `x/a.txt` is `x/.wavo/a.txt.origin`, so it moves with its folder. It has a line of JSON for each event,
and is only appended to, so runs need no lock. A content is noted before it is written: after a kill, the checksum tells
whose it is.
"""

import contextlib
import enum
import functools
import hashlib
import os
import stat
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from wavo.errors import warn
from wavo.fs import with_suffix_added, writing
from wavo.output import markers
from wavo.output.writers import write_output

_FOLDER = ".wavo"
_TICK_SECONDS = 2  # of FAT's clock, the coarsest: a change so soon after another may leave a file's dates alone


class Recording:
    """A recording's identity, which is its content. Its stamp, from `os.stat`, only saves reading it again."""

    def __init__(self, path: str) -> None:
        """Make it before the recording is read, so that a change meanwhile is noticed."""
        self._path = path
        self._status = _status_of(path)
        self.stamp = None
        if status := self._status:
            changed = status.st_mtime if sys.platform == "win32" else status.st_ctime  # no program can set the latter
            self.stamp = _stamp_of(status) if time.time() - changed > _TICK_SECONDS else None

    @property
    def has_changed(self) -> bool:
        before, now = self._status, _status_of(self._path)
        if not (before and now):
            return before != now
        return (before.st_size, before.st_mtime_ns, before.st_ino) != (now.st_size, now.st_mtime_ns, now.st_ino)

    @functools.cached_property
    def checksum(self) -> str | None:
        """None for a pipe, and for a file that is no longer as it was."""
        checksum = self._status and _checksum_of(self._path)
        status = _status_of(self._path)
        return checksum if self._status and status and _stamp_of(status) == _stamp_of(self._status) else None


class Standing(enum.Enum):
    MISSING = enum.auto()
    UNRECORDED = enum.auto()  # another program made it, or a release that kept no records
    CURRENT = enum.auto()  # whole, unedited, and from this recording, model and options
    EDITED = enum.auto()  # and from this recording
    STALE = enum.auto()


class _Entry(msgspec.Struct):
    # The first three tell of a content. "restored" says that an earlier one is back, and "seen" only adds a stamp.
    event: Literal["writing", "written", "edited", "restored", "seen"]
    checksum: str  # of the output
    recording: str | None = None  # its checksum
    stamp: str | None = None
    settings: dict[str, Any] | None = None  # the model, and the options that change this output
    is_partial: bool = False


_decode_entry = msgspec.json.Decoder(_Entry).decode


class Origin:
    """One output and its record, as they are when it is made."""

    def __init__(self, path: str) -> None:
        folder, name = os.path.split(path)
        self.path = path
        self._record = os.path.join(folder, _FOLDER, with_suffix_added(name, ".origin"))
        self._entries: list[_Entry] = []
        with contextlib.suppress(OSError), open(self._record, "rb") as file:
            for line in file:
                with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):  # a crash may have torn it
                    self._entries.append(_decode_entry(line))

    @property
    def is_recorded(self) -> bool:
        return bool(self._entries)

    @property
    def is_edited(self) -> bool:
        return bool(self._entries and self._checksum) and all(entry.event == "edited" for entry in self._versions)

    def standing(self, recording: Recording, settings: Mapping[str, Any]) -> Standing:
        if not self._entries:
            return Standing.UNRECORDED if os.path.isfile(self.path) else Standing.MISSING
        if not self._checksum:
            return Standing.MISSING
        if self._versions and [entry.checksum for entry in self._latest] != [self._checksum]:
            self._append(msgspec.structs.replace(self._versions[-1], event="restored"))  # the next edit is made to it
        if self.is_edited:
            return Standing.EDITED if self.is_of(recording) else Standing.STALE
        fitting = (entry for entry in self._versions if entry.settings == settings and not entry.is_partial)
        is_current = any(self._has(entry, recording) for entry in fitting) and not markers.is_marked(self.path)
        return Standing.CURRENT if is_current else Standing.STALE

    def is_of(self, recording: Recording) -> bool:
        """Whether the output is known to be from this recording."""
        are_of_it = (self._has(entry, recording) for entry in self._versions or self._latest)
        return any(are_of_it) if self._versions else bool(self._latest) and all(are_of_it)

    def is_of_another(self, recording: Recording) -> bool:
        return bool(self._entries and self._checksum and recording.checksum) and not self.is_of(recording)

    def is_superseded_by(self, recording: Recording, settings: Mapping[str, Any]) -> bool:
        """Whether wavo made it of another recording, or as an earlier try at the same task that nobody has edited."""
        tasks = {entry.settings.get("task") for entry in self._versions if entry.settings}
        return self.is_of_another(recording) or (tasks == {settings["task"]} and not self.is_edited)

    def shortfall(self, settings: Mapping[str, Any]) -> str | None:
        """Why an edited output would have been made again, if it would."""
        entries = self._versions or self._latest
        if any(entry.is_partial for entry in entries):
            return "it is unfinished"
        return "its model or options differ" if any(entry.settings != settings for entry in entries) else None

    def drop_false_marker(self) -> None:
        """A whole output that was moved back over a partial one is left with that one's marker."""
        if self._versions and not any(entry.is_partial for entry in self._versions):
            markers.unmark(Path(self.path))

    def write(
        self,
        data: bytes,
        recording: Recording,
        settings: Mapping[str, Any],
        *,
        is_partial: bool,
        overwrite: bool,
        is_resuming: bool,  # whether an unedited partial output of this recording needs no backup
    ) -> None:
        was_edited = self.is_edited and any(entry.recording for entry in self._entries)
        if self.is_edited and not self._versions and len(self._latest) == 1:  # so it is known if it is moved back
            self._append(msgspec.structs.replace(self._latest[0], event="edited", checksum=self._checksum))
        is_superseded = is_resuming and any(entry.is_partial for entry in self._versions) and self.is_of(recording)
        overwrite = (overwrite or is_superseded) and not self.is_edited
        checksum = hashlib.sha256(data).hexdigest()
        entry = _Entry("writing", checksum, recording.checksum, recording.stamp, dict(settings), is_partial)
        self._append(entry)
        write_output(Path(self.path), data, is_partial, overwrite)
        self._append(msgspec.structs.replace(entry, event="written"))
        if was_edited and checksum != self._checksum:
            warn(f"{self.path} had been edited, and is made again; the edits are in its backup")

    def disown(self) -> None:
        """Notes that an unrecorded output is of another recording, before the evidence of that is replaced."""
        if not self._entries and self._checksum:
            self._append(_Entry("edited", self._checksum))  # it may be, for all that is known

    @functools.cached_property
    def _checksum(self) -> str | None:
        return _checksum_of(self.path) if os.path.isfile(self.path) else None

    @functools.cached_property
    def _versions(self) -> list[_Entry]:
        """The entries for what the output holds now."""
        alike = (entry for entry in self._entries if entry.checksum == self._checksum)
        return [entry for entry in alike if entry.event in ("writing", "written", "edited")]

    @functools.cached_property
    def _latest(self) -> list[_Entry]:
        """What a new edit may have been made to: the last content that was written, or one whose writing was begun."""
        writes = [entry for entry in self._entries if entry.event in ("writing", "written", "restored")]
        finished = [index for index, entry in enumerate(writes) if entry.event != "writing"]
        return writes[finished[-1] :] if finished else []

    def _has(self, entry: _Entry, recording: Recording) -> bool:
        if not entry.recording:
            return False
        known = [each.recording for each in self._entries if each.recording and each.stamp == recording.stamp]
        if recording.stamp and known:
            return entry.recording == known[-1]
        if entry.recording == recording.checksum and recording.stamp:  # it was moved or copied, and is read only once
            self._append(_Entry("seen", entry.checksum, entry.recording, recording.stamp))
        return entry.recording == recording.checksum

    def _append(self, entry: _Entry) -> None:
        with writing(Path(self.path)):
            os.makedirs(os.path.dirname(self._record), exist_ok=True)
            with open(self._record, "ab") as file:
                file.write(b"\n" + msgspec.json.encode(entry))  # the break comes first, to end any torn line
        self._entries.append(entry)


def _status_of(path: str) -> os.stat_result | None:
    """None for a missing file, and for a pipe."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _checksum_of(path: str) -> str | None:
    try:
        with open(path, "rb", buffering=0) as file:
            checksum = hashlib.sha256()
            while part := file.read(1 << 16):  # `hashlib.file_digest` clears a buffer that dwarfs most outputs
                checksum.update(part)
            return checksum.hexdigest()
    except OSError:
        return None
