"""The audio and the transcript of a live transcription, as files that are valid at every moment."""

import contextlib
import os
import struct
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from wavo import fs
from wavo.audio.samples import Block
from wavo.errors import OutputError, UsageError
from wavo.languages import UNDETERMINED
from wavo.notices import Notice
from wavo.output import markers
from wavo.output.segment import Segment
from wavo.output.transcript import Transcript
from wavo.output.writers import OUTPUT_FORMATS, Formatter, format_of

_UNKNOWN_SIZE = 0xFFFFFFFF  # the largest size that a WAV's header can hold; readers take it as unknown


class AudioFile:
    """A growing 16-bit WAV, at the source's own rate and channels."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        if path.suffix.lower() != ".wav":
            raise UsageError(f"{path}: audio is saved as WAV, which survives a crash; its name must end in .wav")
        self._file = _GrowingFile(path, overwrite)
        self._path = path
        self._sample_bytes = 0
        self._format: tuple[int, int] | None = None  # the rate and the number of channels

    def add(self, block: Block) -> None:
        self._format = self._format or (block.rate, block.samples.shape[1])
        if self._format != (block.rate, block.samples.shape[1]):
            raise OutputError(f"{self._path}: cannot write: the audio changes its rate or channels, and a WAV cannot")
        data = np.clip(np.rint(block.samples * 32768), -32768, 32767).astype("<i2").tobytes()
        self._sample_bytes += len(data)
        channels = block.samples.shape[1]
        riff_size = min(self._sample_bytes + 36, _UNKNOWN_SIZE)  # 36 bytes of the header follow this field
        data_size = min(self._sample_bytes, _UNKNOWN_SIZE)
        # The format chunk: its size, 1 for PCM, channels, rate, bytes a second, bytes a frame, and bits a sample.
        layout = struct.pack("<IHHIIHH", 16, 1, channels, block.rate, 2 * channels * block.rate, 2 * channels, 16)
        header = struct.pack("<4sI8s20s4sI", b"RIFF", riff_size, b"WAVEfmt ", layout, b"data", data_size)
        self._file.append(data, header=header)

    def close(self) -> None:
        self._file.close()


class TranscriptFile:
    """A growing transcript, marked partial until it is closed as complete. After a failed write, it changes no more."""

    def __init__(self, path: Path, overwrite: bool, language: str, source: str | None, is_translation: bool) -> None:
        self._formatter = Formatter(format_of(path, OUTPUT_FORMATS), language)
        self._path = path.absolute()
        self._file = _GrowingFile(path, overwrite)
        self._transcript = Transcript(segments=[], duration=0.0, language=language, source=source, partial=True)
        self._first_opening = self._formatter.opening()  # an unknown language is "und" here, and no code is longer
        self._is_translation = is_translation
        self._has_failed = False

    def add(self, finals: Sequence[Segment], seconds_heard: float, spoken_language: str) -> None:
        original = spoken_language if self._is_translation else None
        self._transcript = replace(self._transcript, duration=seconds_heard, translated_from=original)
        self._transcript.segments.extend(finals)
        if finals:
            self._transcript = replace(self._transcript, language=UNDETERMINED)  # so it takes the one most spoken
            self._formatter.language = self._transcript.language
        if self._has_failed:
            return
        if not self._file.is_open:
            with markers.marking(self._path):
                self._write(self._formatter.add(finals))
        elif finals:
            self._write(self._formatter.add(finals))

    def close(self, notices: Sequence[Notice], is_complete: bool) -> None:
        with contextlib.closing(self._file):
            if self._has_failed or not self._file.is_open:
                return
            self._transcript = replace(self._transcript, notices=list(notices), partial=not is_complete)
            self._write("")
            is_marker_ours = self._file.is_still_at_path
        if is_complete and is_marker_ours:
            markers.unmark(self._path)

    def _write(self, text: str) -> None:
        header = self._formatter.opening().ljust(len(self._first_opening)).encode()  # a header must keep its length
        try:
            self._file.append(text.encode(), header=header, ending=self._formatter.closing(self._transcript).encode())
        except BaseException:
            self._has_failed = True
            raise


class _GrowingFile:
    """A file that grows in place, and is whole after every write, even one that fails.

    Each write extends the body, and replaces the header and the ending. Nothing is touched before the first write,
    which keeps an existing file as a backup unless `overwrite` is set.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path = path
        self._target = fs.target_of(path)  # with any symbolic link followed
        self._overwrite = overwrite
        self._file: BinaryIO | None = None
        self._header = b""
        self._body_size = 0
        self._ending = b""
        self._pending_backup: Path | None = None  # the old file, until the new one differs and the user is told

    @property
    def is_open(self) -> bool:
        return self._file is not None

    @property
    def is_still_at_path(self) -> bool:
        """Whether the path still names the open file. Another run may have renamed it as a backup."""
        return self._file is not None and fs.is_among(self._target, [self._file.fileno()])

    def append(self, data: bytes, *, header: bytes = b"", ending: bytes = b"") -> None:
        """Appends `data`, and replaces the header and the ending. Every header must have the same length."""
        offset = len(header) + self._body_size
        with fs.writing(self._path):
            if self._file:
                self._extend(self._file, data, header, ending)
            else:
                self._begin(header + data + ending)
        self._header = header
        self._body_size += len(data)
        self._ending = ending
        if (backup := self._pending_backup) and not _holds(backup, offset, data):
            self._pending_backup = None
            fs.announce(self._path, backup)

    def close(self) -> None:
        if self._file:
            file = self._file
            self._file = None
            with fs.writing(self._path):
                with file:
                    os.fsync(file.fileno())
                if self._pending_backup:
                    fs.keep_if_different(self._path, self._pending_backup, self._target)

    def _begin(self, content: bytes) -> None:
        is_replacement = self._target.exists()

        def start() -> None:
            self._file = fs.create(self._target, [content], is_private=is_replacement)  # until it gets the old mode

        self._target.parent.mkdir(parents=True, exist_ok=True)
        with fs.unprotected(self._target):
            if backup := fs.take_name(self._target, start):
                fs.copy_permissions(backup, self._target)
                if self._overwrite:
                    backup.unlink()
                else:
                    self._pending_backup = backup

    def _extend(self, file: BinaryIO, data: bytes, header: bytes, ending: bytes) -> None:
        try:
            self._write(file, data + ending, header)
        except BaseException:
            with contextlib.suppress(OSError):
                self._write(file, self._ending, self._header)  # restores the file, which needs no new room on disk
            raise

    def _write(self, file: BinaryIO, tail: bytes, header: bytes) -> None:
        body_end = len(header) + self._body_size
        file.seek(body_end)
        fs.write_all(file, tail.ljust(len(self._ending)))  # a crash before `truncate` then leaves only extra spaces
        file.truncate(body_end + len(tail))
        file.seek(0)
        fs.write_all(file, header)


def _holds(path: Path, offset: int, data: bytes) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(offset)
        return file.read(len(data)) == data
    return False
