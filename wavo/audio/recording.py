"""Opens any recording as a stream of blocks and a list of notices, and chooses a decoder for each part of a file."""

from __future__ import annotations

import array
import contextlib
import functools
import io
import math
import os
import threading
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, BinaryIO, cast

import numpy as np
from numpy.typing import ArrayLike

from wavo.audio import wav
from wavo.audio.arrays import BlockReader, read_array
from wavo.audio.parts import HEAD_BYTES, Part, has_frame_sync, has_signature
from wavo.audio.samples import Block
from wavo.audio.sndfile import SoundFile
from wavo.audio.timeline import Item, Remark, Timeline, gathered
from wavo.audio.tracks import require_track
from wavo.errors import AudioError, reason
from wavo.notices import NoticeKind, Notices

if TYPE_CHECKING:
    from wavo.audio.ffmpeg import Container

Audio = ArrayLike | str | os.PathLike[str] | BinaryIO | bytes | bytearray | memoryview | Iterator[ArrayLike]

_HEADERLESS = {  # telephone systems' files, by extension: FFmpeg's name for the format, and the rate
    ".g722": ("g722", 16000),
    **dict.fromkeys((".ul", ".ulaw", ".mulaw"), ("mulaw", 8000)),
    **dict.fromkeys((".al", ".alaw"), ("alaw", 8000)),
    ".gsm": ("gsm", 8000),
}
_PROBE_BYTES = 8192  # how much of a stream FFmpeg is given, to find out whether it is encoded
_LOCK_WAIT_SECONDS = 0.1  # a thread that has waited this long for `_decoding_lock` decodes without it


class Recording:
    """A file, an array or an iterator of arrays, as blocks. Nothing is opened until the first block is asked for.

    With `raw`, a file is read as it arrives, and is taken for 16-bit PCM at `sample_rate` if it has no known format.
    Of several tracks, one in `languages` is read, unless `track` names another. `start` and `end` are in seconds.
    """

    def __init__(
        self,
        audio: Audio,
        sample_rate: int,
        *,
        raw: bool = False,
        track: int | None = None,
        languages: Sequence[str] = (),
        start: float = 0.0,
        end: float = math.inf,
    ) -> None:
        self._audio = io.BytesIO(audio) if is_encoded_file(audio) else audio  # type: ignore[arg-type]
        self._sample_rate = sample_rate
        self._raw = raw
        self._track = track
        self._start = start
        self._end = end
        self.is_file = isinstance(self._audio, str | os.PathLike) or hasattr(self._audio, "read")
        self.source = _source_of(audio) if self.is_file else None  # the file's path, if it has one
        is_stdin = self.is_file and getattr(audio, "name", None) == 0  # a file opened by descriptor is named by it
        self.name = self.source or ("stdin" if is_stdin else "audio")
        self.notices = Notices()
        self._decoder = _FileDecoder(self.name, track, languages)
        self._array_seconds: float | None = None

    @property
    def seconds(self) -> float | None:
        """The time at which the blocks will end, if known. It is unknown before opening, and a header may be wrong."""
        stated = self._decoder.seconds or self._array_seconds
        return min(stated, self._end) if stated else None

    def blocks(self) -> Iterator[Block]:
        timeline = Timeline(self.notices, self._start, self._end)
        is_empty = True
        with contextlib.closing(self._file_items() if self.is_file else self._sample_items()) as items:
            for block in timeline.blocks(items):
                is_empty = False
                yield block
        if is_empty and 0 < timeline.now <= self._start:
            raise AudioError(f"{self.name}: it ends at {timeline.now:.1f} s, before the start that was asked for")
        if not is_empty and not timeline.has_valid_samples:
            self.notices = Notices()  # nothing was repaired after all
            raise AudioError(f"{self.name}: all its samples are NaN, infinite or absurdly large")

    def _sample_items(self) -> Generator[Item, None, None]:
        require_track(self.name, self._track, 1)
        if isinstance(self._audio, Iterator):
            reader = BlockReader(self.name)
            blocks = (Block(reader.read(block), self._sample_rate) for block in self._audio)
            yield from gathered(block for block in blocks if len(block.samples))
        else:
            self._array_seconds, items = read_array(self._audio, self._sample_rate, self.name)
            yield from items

    def _file_items(self) -> Generator[Item, None, None]:
        try:
            with self._opened() as file:
                yield from self._decoder.items(file, self._sample_rate if self._raw else None)
        except (OSError, ValueError) as error:
            remark = " (wavo reads local files, not URLs)" if "://" in self.name else ""
            raise AudioError(f"{self.name}: {reason(error)}{remark}") from error

    def _opened(self) -> contextlib.AbstractContextManager[BinaryIO]:
        if isinstance(self._audio, io.TextIOBase):
            raise AudioError(f"{self.name}: the file must be opened in binary mode")
        if not isinstance(self._audio, str | os.PathLike):
            return contextlib.nullcontext(cast(BinaryIO, self._audio))
        if Path(self.name).is_dir():
            raise AudioError(f"{self.name}: is a folder, not an audio file")
        return Path(self.name).open("rb")


def is_encoded_file(audio: object) -> bool:
    """Whether `audio` is the bytes of a file. A memoryview of an array holds samples, even if they are 8-bit."""
    if isinstance(audio, memoryview):
        return audio.format in ("B", "c") and audio.ndim == 1 and not isinstance(audio.obj, np.ndarray | array.array)
    return isinstance(audio, bytes | bytearray)


def _source_of(file: object) -> str | None:
    name = os.fsdecode(file) if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return name if isinstance(name, str) else None


class _FileDecoder:
    """Gives each part of a file, which may be several files joined, to wavo's WAV reader, libsndfile or FFmpeg."""

    def __init__(self, name: str, track: int | None, languages: Sequence[str]) -> None:
        self._name = name
        self._track = track
        self._languages = languages
        self.seconds: float | None = None  # the total length that the headers so far state

    def items(self, file: BinaryIO, raw_rate: int | None) -> Iterator[Item]:
        """Decodes the file. With `raw_rate`, it is read as it arrives, and is 16-bit PCM unless it has a format."""
        pipe = wav.Pipe(file)
        is_live = raw_rate is not None
        if not pipe.peek(1):
            raise AudioError(f"{self._name}: the file is empty")
        is_first = True  # no part has been read yet
        while pcm := wav.read_header(pipe, self._name):
            require_track(self._name, self._track, 1)
            stated = pcm.seconds_in(pcm.size) if pcm.size else 0
            self.seconds = ((self.seconds or 0) + stated) or None
            yield from wav.Samples(pipe, pcm, eager=is_live).items()
            is_first = False
        if raw_rate and is_first:
            if not _is_encoded(pipe):
                yield from wav.Samples(pipe, wav.Pcm(raw_rate), eager=True).items()
                return
            # A WAV that is still unread here is of a kind that `wav.py` does not decode. It is let through.
            if not pipe.is_seekable and pipe.peek(12)[8:] != b"WAVE":  # nothing would be decoded until the pipe closed
                remedy = "give the file by name, use `wavo transcribe -`, or convert it with `ffmpeg -i - -f wav -`"
                raise AudioError(f"{self._name}: a live pipe must be WAV or raw PCM, and this is encoded; {remedy}")
        # Decode a file that is no plain WAV, or another file that is joined on after the WAVs.
        if is_first or has_signature(pipe.peek(HEAD_BYTES)):
            with pipe.rest() as (whole, start):
                part = Part(whole, start) if is_first else Part(whole, start).unless_only_tag()
                yield from _one_thread_at_a_time(gathered(self._parts(part, is_first)))

    def _parts(self, part: Part | None, is_first: bool) -> Iterator[Item]:
        while part:
            try:
                with contextlib.closing(self._open(part, is_first)) as reader:
                    before = self.seconds or 0
                    for item in reader.items():  # the reader may correct its length as it goes
                        self.seconds = (before + (reader.seconds or 0)) or None
                        yield item
                    part = part.following(reader.bytes_used)
                    yield from reader.remarks_on_rest()
            except AudioError as error:
                if is_first:
                    raise
                cause = str(error).removeprefix(f"{self._name}: ")
                yield Remark(NoticeKind.UNREAD, f"more follows that cannot be read ({cause})", seconds=0)
                return
            is_first = False

    def _open(self, part: Part, is_first: bool) -> SoundFile | Container:
        if sound := SoundFile.open(part, self._name):
            require_track(self._name, self._track, 1)
            return sound
        from wavo.audio.ffmpeg import Container  # FFmpeg is slow to import

        headerless = None if part.has_tag_or_signature else _HEADERLESS.get(PurePath(self._name).suffix.lower())
        return Container(part, self._name, self._track, self._languages, headerless, is_first)


def _is_encoded(pipe: wav.Pipe) -> bool:
    head = pipe.peek(HEAD_BYTES)
    if has_signature(head):
        return True
    # An encoded stream that begins in the middle of a frame has no signature, but as PCM it is very loud noise.
    magnitudes = np.abs(np.frombuffer(head, "<i2", len(head) // 2) / 32768)
    is_deafening = bool(magnitudes.sum() > 0.2 * HEAD_BYTES / 2)  # their mean is above a fifth of full scale
    if not (has_frame_sync(head) or head.startswith(b"G") or is_deafening):  # a transport stream begins with a G
        return False
    from wavo.audio.ffmpeg import is_decodable

    return is_decodable(pipe.peek(_PROBE_BYTES))


def _one_thread_at_a_time(items: Iterator[Item]) -> Iterator[Item]:
    """Decodes each item under a lock. FFmpeg releases the GIL for each packet, so threads would mostly fight for it."""
    lock = _decoding_lock(os.getpid())
    while True:
        is_locked = lock.acquire(timeout=_LOCK_WAIT_SECONDS)
        try:
            item = next(items, None)
        finally:
            if is_locked:
                lock.release()
        if item is None:
            return
        yield item


@functools.cache
def _decoding_lock(pid: int) -> threading.Lock:  # cached by process, so that a forked child gets a new lock
    return threading.Lock()
