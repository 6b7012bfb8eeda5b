"""Reads WAV and raw PCM as they arrive.

libsndfile trusts the sizes in a header, which are wrong if the file comes from a pipe or a recorder that crashed.
"""

import contextlib
import io
import re
import shutil
import struct
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from wavo.audio.parts import HEAD_BYTES, has_signature
from wavo.audio.samples import Block, as_floats, require_sane_format
from wavo.audio.timeline import Item, Remark, cut_short
from wavo.graph.weights import Floats
from wavo.notices import NoticeKind

_ENCODINGS = {  # from a header's format tag and bytes per sample, to libsndfile's name for the encoding
    (1, 1): "PCM_U8", (1, 2): "PCM_16", (1, 3): "PCM_24", (1, 4): "PCM_32", (1, 8): "PCM_64",
    (3, 4): "FLOAT", (3, 8): "DOUBLE", (6, 1): "ALAW", (7, 1): "ULAW",
}  # fmt: skip
_ARRAY_TYPES = {"PCM_16": "<i2", "PCM_64": "<i8"}  # libsndfile is slow at 16 bits, and lacks 64
_LOUDSPEAKERS = ("FL", "FR", "FC", "LFE", "BL", "BR", "FLC", "FRC", "BC", "SL", "SR")  # by bit of the channel mask
_EXTENSIBLE = 0xFFFE  # a format tag which says that a channel mask and the real tag come later
_MAX_HEADER_BYTES, _MAX_HEADER_CHUNKS = 64 << 20, 1000  # generous round bounds on what comes before the samples
_READ_BYTES = 1 << 18
_ENDLESS_BYTES = 1 << 62  # more than any file holds
_NEXT_FILE = re.compile(rb"RIFF.{4}WAVE", re.DOTALL)
_CHUNK = re.compile(rb"(\w[\w ]{3})(.{4})", re.DOTALL)  # a RIFF chunk's ID and size
_ID3V1_BYTES = 128  # of an ID3v1 tag, which begins with "TAG"


class Pipe:
    """A binary file or a pipe that is read forwards. Bytes can be pushed back, to be read again."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._pushed_back = b""
        self.is_seekable = hasattr(file, "seekable") and file.seekable()

    def read(self, count: int) -> bytes:
        """Reads `count` bytes, or fewer only at the end, even from a raw pipe that gives short reads."""
        parts = []
        while count and (part := self.read_available(count)):
            parts.append(part)
            count -= len(part)
        return b"".join(parts)

    def read_available(self, most: int) -> bytes:
        if self._pushed_back:
            data = self._pushed_back[:most]
            self._pushed_back = self._pushed_back[most:]
            return data
        return getattr(self._file, "read1", self._file.read)(most) or b""

    def push_back(self, data: bytes) -> None:
        self._pushed_back = data + self._pushed_back

    def peek(self, count: int) -> bytes:
        data = self.read(count)
        self.push_back(data)
        return data

    @contextlib.contextmanager
    def rest(self) -> Iterator[tuple[BinaryIO, int]]:
        """Yields a seekable file and the offset of the unread bytes, since a format may keep its index at the end."""
        if self.is_seekable:
            yield self._file, self._file.tell() - len(self._pushed_back)
            return
        with tempfile.TemporaryFile() as copy:
            copy.write(self._pushed_back)
            shutil.copyfileobj(self._file, copy)
            yield copy, 0


@dataclass(frozen=True)
class Pcm:
    rate: int
    channels: int = 1
    encoding: str = "PCM_16"
    frame_bytes: int = 2  # a frame is one sample from each channel
    size: int | None = None  # bytes of samples, if the header knows
    layout: tuple[str, ...] = ()  # each channel's loudspeaker, if the header names them

    def seconds_in(self, size: int) -> float:
        return size / self.frame_bytes / self.rate


def read_header(pipe: Pipe, name: str) -> Pcm | None:
    """Reads a plain WAV's header, up to its samples. Any other file is left unread, and gives None."""
    header = bytearray(pipe.read(12))
    chunks = dict[bytes, bytes]()
    pcm = None
    is_wav = header.startswith((b"RIFF", b"RF64")) and header[8:] == b"WAVE"
    while is_wav and len(chunks) < _MAX_HEADER_CHUNKS:
        entry = pipe.read(8)
        header += entry
        kind, size = struct.unpack("<4sI", entry.ljust(8, b"\0"))
        if kind == b"data":
            pcm = _format(chunks, size, name)
        is_padding = size == 0 and kind[0] == 0  # zeros or the file's end, where a chunk should begin
        if kind == b"data" or is_padding or len(header) + size > _MAX_HEADER_BYTES:
            break
        chunks[kind] = pipe.read(size + size % 2)  # a chunk of odd size is followed by a byte of padding
        header += chunks[kind]
    if not pcm:
        pipe.push_back(bytes(header))
    return pcm


def _format(chunks: dict[bytes, bytes], size: int, name: str) -> Pcm | None:
    fields = chunks.get(b"fmt ", b"")
    mask = 0
    if len(fields) < 16:
        return None
    tag, channels, rate, _, frame_bytes, bits = struct.unpack_from("<HHIIHH", fields)
    if tag == _EXTENSIBLE:
        mask = int.from_bytes(fields[20:24], "little")
        tag = int.from_bytes(fields[24:26], "little")
    sample_bytes = -(-bits // 8)
    if (tag, sample_bytes) not in _ENCODINGS or frame_bytes != channels * sample_bytes:
        return None
    require_sane_format(name, rate, channels)
    if b"ds64" in chunks:  # RF64 keeps the size here, in 64 bits
        size = int.from_bytes(chunks[b"ds64"][8:16], "little")
    # A program that cannot go back to fill in the size writes 0, or a number near the largest that it can store.
    is_near_32_bit_limit = 0x7FFF0000 <= size <= 0x80000000 or 0xFFFF0000 <= size <= 0xFFFFFFFF
    is_unknown = size == 0 or is_near_32_bit_limit or size >= _ENDLESS_BYTES
    named = [loudspeaker for bit, loudspeaker in enumerate(_LOUDSPEAKERS) if mask >> bit & 1]
    layout = tuple((named + [""] * channels)[:channels]) if named else ()  # "" for a channel that has no name
    return Pcm(rate, channels, _ENCODINGS[tag, sample_bytes], frame_bytes, None if is_unknown else size, layout)


class Samples:
    """Reads PCM samples to the end of the file, or to the start of another file that was appended to it."""

    def __init__(self, pipe: Pipe, pcm: Pcm, eager: bool) -> None:
        self._pipe = pipe
        self._pcm = pcm
        self._read = pipe.read_available if eager else pipe.read  # eager: do not wait for a full block
        self._bytes_read = 0
        self._partial_frame = b""

    def items(self) -> Iterator[Item]:
        data_bytes = self._pcm.size
        if data_bytes is None:
            yield from self._blocks(_ENDLESS_BYTES)
            return
        while data_bytes is not None:  # once for each data chunk
            end = self._bytes_read + data_bytes
            yield from self._blocks(data_bytes)
            if self._bytes_read < end:
                yield cut_short(self._pcm.seconds_in(end - self._bytes_read))
                return
            data_bytes = self._skip_to_next_data(padding=data_bytes % 2)
        zeros = self._skip_zeros()
        head = self._pipe.peek(HEAD_BYTES)
        # A tail shorter than `HEAD_BYTES` is too little to count as audio.
        if len(head) == HEAD_BYTES and not has_signature(head):  # more follows, and it is not another file
            yield Remark(NoticeKind.REPAIRED, "there is more audio than its header says, and all of it was read")
            for zeros_left in range(zeros, 0, -_READ_BYTES):  # the skipped zeros were silence after all
                yield from self._decoded(bytes(min(zeros_left, _READ_BYTES)))
            yield from self._blocks(_ENDLESS_BYTES)

    def _blocks(self, bytes_left: int) -> Iterator[Block]:
        while bytes_left and (data := self._read(min(bytes_left, _READ_BYTES))):
            if found := _NEXT_FILE.search(data):
                self._pipe.push_back(data[found.start() :])
                data = data[: found.start()]
                bytes_left = len(data)  # so this block is the last
            bytes_left -= len(data)
            yield from self._decoded(data)

    def _decoded(self, data: bytes) -> Iterator[Block]:
        self._bytes_read += len(data)
        data = self._partial_frame + data
        whole = len(data) - len(data) % self._pcm.frame_bytes
        self._partial_frame = data[whole:]
        if whole:
            yield Block(_as_floats(data[:whole], self._pcm), self._pcm.rate, self._pcm.layout)

    def _skip_to_next_data(self, padding: int) -> int | None:
        """Skips the RIFF chunks and tags after the samples. Returns the size of the next data chunk, if any."""
        while True:
            head = self._pipe.peek(HEAD_BYTES)
            if has_signature(head[padding:]):  # another file begins, after the 0 or 1 bytes that pad the last chunk
                self._pipe.read(padding)
                return None
            if has_signature(head):  # or with no padding, which Python's `wave` leaves out
                return None
            found = _CHUNK.match(head, padding) or _CHUNK.match(head)  # some writers leave out the padding
            size = int.from_bytes(found[2], "little") if found else 0
            if head[padding:].startswith(b"TAG") or head.startswith(b"TAG"):
                self._pipe.read(_ID3V1_BYTES)  # after padding, this leaves the tag's last byte to pass for the padding
            elif found and found[1] == b"data" and size:
                self._pipe.read(found.end())
                return size
            elif found and size < 1 << 24:  # samples may look like an ID, but seldom with so small a size next
                self._pipe.read(found.end() + size)
                padding = size % 2
            else:
                return None

    def _skip_zeros(self) -> int:
        """Skips zero bytes and returns their count. What follows shows whether they were silence or padding."""
        count = 0
        while not has_signature(self._pipe.peek(HEAD_BYTES)) and (data := self._read(_READ_BYTES)):
            rest = data.lstrip(b"\0")
            count += len(data) - len(rest)
            if rest:
                self._pipe.push_back(rest)
                break
        return count


def _as_floats(data: bytes, pcm: Pcm) -> Floats:
    if array_type := _ARRAY_TYPES.get(pcm.encoding):
        return as_floats(np.frombuffer(data, array_type).reshape(-1, pcm.channels))
    import soundfile

    layout = {"samplerate": pcm.rate, "channels": pcm.channels, "subtype": pcm.encoding, "endian": "LITTLE"}
    samples: Floats = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True, format="RAW", **layout)[0]
    return samples
