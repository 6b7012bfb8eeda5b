"""Gives each part of a file to the decoder that suits it."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from wavo.audio import wav
from wavo.audio.parts import HEAD_BYTES, Part, has_frame_sync, has_signature
from wavo.audio.pipe import Pipe
from wavo.audio.sndfile import SoundFile
from wavo.audio.timeline import Item, Remark, gathered
from wavo.audio.tracks import require_track
from wavo.errors import AudioError

if TYPE_CHECKING:
    from wavo.audio.container import Container

_HEADERLESS = {  # telephone systems' files, by extension: FFmpeg's name for the format, and the rate
    ".g722": ("g722", 16000),
    **dict.fromkeys((".ul", ".ulaw", ".mulaw"), ("mulaw", 8000)),
    **dict.fromkeys((".al", ".alaw"), ("alaw", 8000)),
    ".gsm": ("gsm", 8000),
}
_PROBE_BYTES = 8192

_TURN_SECONDS = 0.1  # after which a thread decodes out of turn


class Decoder:
    def __init__(self, name: str, track: int | None, language: str | None) -> None:
        self._name, self._track, self._language = name, track, language
        self.seconds: float | None = None  # as the headers so far state it

    def items(self, file: BinaryIO, raw_rate: int | None) -> Iterator[Item]:
        """With `raw_rate`, the file is read as it arrives, and is 16-bit PCM unless it shows itself to be more."""
        pipe, is_live = Pipe(file), raw_rate is not None
        if not pipe.peek(1):
            raise AudioError(f"{self._name}: the file is empty")
        is_first = True
        while pcm := wav.read_header(pipe, self._name):
            require_track(self._name, self._track, 1)
            self.seconds = (self.seconds or 0) + (pcm.seconds_in(pcm.size) if pcm.size else 0) or None
            yield from wav.Samples(pipe, pcm, eager=is_live).items()
            is_first = False
        if raw_rate and is_first:
            if not _is_encoded(pipe):
                yield from wav.Samples(pipe, wav.Pcm(raw_rate), eager=True).items()
                return
            if not pipe.is_seekable and pipe.peek(12)[8:] != b"WAVE":  # it would be silent until the pipe closed
                remedy = "give the file by name, use `wavo transcribe -`, or convert it with `ffmpeg -i - -f wav -`"
                raise AudioError(f"{self._name}: a live pipe must be WAV or raw PCM, and this is encoded; {remedy}")
        if is_first or has_signature(pipe.peek(HEAD_BYTES)):
            with pipe.rest() as (whole, start):
                part = Part(whole, start)
                yield from _in_turns(gathered(self._parts(part if is_first else part.or_following(), is_first)))

    def _parts(self, part: Part | None, is_first: bool) -> Iterator[Item]:
        while part:
            try:
                with contextlib.closing(self._open(part, is_first)) as reader:
                    before = self.seconds or 0
                    for item in reader.items():  # it may correct its length as it goes
                        self.seconds = before + (reader.seconds or 0) or None
                        yield item
                    part = part.following(reader.bytes_used)
                    yield from reader.remarks_on_rest()
            except AudioError as error:
                if is_first:
                    raise
                cause = str(error).removeprefix(f"{self._name}: ")
                yield Remark("unread", f"more follows that cannot be read ({cause})", 0)
                return
            is_first = False

    def _open(self, part: Part, is_first: bool) -> "SoundFile | Container":
        if sound := SoundFile.open(part, self._name):
            require_track(self._name, self._track, 1)
            return sound
        from wavo.audio.container import Container  # FFmpeg is slow to import

        headerless = None if part.is_marked else _HEADERLESS.get(PurePath(self._name).suffix.lower())
        return Container(part, self._name, self._track, self._language, headerless, is_first)


def _is_encoded(pipe: Pipe) -> bool:
    head = pipe.peek(HEAD_BYTES)
    if has_signature(head):
        return True
    # Taken for samples, a stream that was joined in the middle of a frame is a deafening noise.
    is_deafening = bool(np.abs(np.frombuffer(head, "<i2", len(head) // 2) / 32768).sum() > 0.2 * HEAD_BYTES / 2)
    if not (has_frame_sync(head) or head.startswith(b"G") or is_deafening):  # a transport stream begins with a G
        return False
    from wavo.audio.container import is_decodable

    return is_decodable(pipe.peek(_PROBE_BYTES))


def _in_turns(items: Iterator[Item]) -> Iterator[Item]:
    """FFmpeg lets go of the GIL for each packet, so threads that decode at once would mostly be handing it over."""
    turn = _turn(os.getpid())
    while True:
        has_turn = turn.acquire(timeout=_TURN_SECONDS)
        try:
            item = next(items, None)
        finally:
            if has_turn:
                turn.release()
        if item is None:
            return
        yield item


@functools.cache
def _turn(process: int) -> threading.Lock:
    """A forked child has its own."""
    return threading.Lock()
