"""Splits a concatenation of audio files into parts, since a decoder stops at the first file or garbles the rest."""

import io
import re
from typing import BinaryIO

_SIGNATURES = [  # the bytes with which a file of each format begins
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"RIFF.{4}WAVE",
        rb"RF64.{4}WAVE",
        rb"riff\x2e\x91\xcf\x11",  # Wave64
        rb"FORM.{4}AIF[FC]",
        rb"\.snd\0\0.{6}\0\0\0[\x01-\x1b]",  # AU
        rb"caff\0\x01\0\0desc",
        rb"fLaC[\0\x80]\0\0\x22",
        rb"OggS\0\x02\0{8}",  # an Ogg stream's first page
        rb"\0\0\0[\x10-\x7f]ftyp",  # MP4
        rb"\x1a\x45\xdf\xa3.{1,32}?\x42\x82.{1,8}?(?:matroska|webm)",
        rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",  # ASF
        rb"FLV\x01[\x01\x04\x05]\0\0\0\x09",
        rb"#!AMR(?:-WB)?\n",
    )
]
_TAG = re.compile(rb"ID3[\x02-\x04]\0.[\0-\x7f]{4}|APETAGEX", re.DOTALL)
_SIGNATURE_OR_TAG = re.compile(b"|".join(pattern.pattern for pattern in (*_SIGNATURES, _TAG)), re.DOTALL)
_FRAME_SYNC = re.compile(rb"\xff[\xe2-\xfd]|\x0b\x77")  # MP3, MP2, AAC, AC-3: frames with no container
_LATER_OGG_PAGE = re.compile(rb"OggS\0[^\x02]")  # a page that is not its stream's first
_CHUNK_NAME = re.compile(rb"\0?[A-Za-z_][ -~]{2}")  # the ID of a RIFF chunk or a tag, perhaps after a byte of padding

HEAD_BYTES = 64  # enough for any signature
_ID3V1_BYTES = 128  # of an ID3v1 tag, which ends a file and begins with "TAG"
_SCAN_BYTES = 1 << 20
SLACK_BYTES = 1024  # too few bytes to hold a spoken word


def has_signature(head: bytes) -> bool:
    return bool(_SIGNATURE_OR_TAG.match(head))


def has_frame_sync(head: bytes) -> bool:
    """Whether the bytes begin like an MP3, AAC or AC-3 frame. Raw samples can match by chance."""
    return bool(_FRAME_SYNC.match(head))


class Part:
    """A file-like view of one of the concatenated files. It has no name, so decoders judge its format by content.

    The part ends where the next file begins. That place is found during reading, so a large file needs no extra scan.
    """

    def __init__(self, file: BinaryIO, start: int) -> None:
        self._file = file
        self._file_size = self._stop = file.seek(0, io.SEEK_END)
        self._start = self._position = self._after_tags(start)  # these and `_stop` are offsets in the whole file
        self.head = self.bytes_at(0, 4096)
        self.has_tag_or_signature = self._start > start or has_signature(self.head)
        self.header_size = self._flac_header_size() if self.head.startswith(b"fLaC") else 0  # known only for FLAC
        if self.header_size and self.bytes_at(self.size - _ID3V1_BYTES, 3) == b"TAG":
            self._stop -= _ID3V1_BYTES  # FFmpeg 7 takes an ID3v1 tag for part of the last frame, and loses both
        self._next_signature = next((known for known in _SIGNATURES if known.match(self.head)), None)
        # A container may embed other formats, so only its own signature ends it. Any ends FLAC, or frames such as MP3.
        if self.header_size or has_frame_sync(self.head.lstrip(b"\0")):  # zeros may come before the first frame
            self._next_signature = _SIGNATURE_OR_TAG
        later_page = self.head.startswith(b"OggS") and _LATER_OGG_PAGE.search(self.head)
        # The search for the next file skips this one's own signatures, of which Ogg has one for each track.
        self._scan_from = self._start + (later_page.start() if later_page else max(self.header_size, 1))

    @property
    def size(self) -> int:
        return max(self._stop - self._start, 0)

    def bytes_at(self, offset: int, count: int) -> bytes:
        return self._file_bytes(self._start + offset, min(count, self.size - offset))

    def find(self, data: bytes, offset: int) -> int:
        """Returns the position of `data` at or after `offset`, or `offset` itself if `data` is not found."""
        if self.bytes_at(offset, len(data)) == data:
            return offset
        for start in range(offset, self.size, _SCAN_BYTES):
            if (found := self.bytes_at(start, _SCAN_BYTES + len(data)).find(data)) >= 0:
                return start + found
        return offset

    def find_end(self) -> None:  # reading finds the next file, and so makes `size` exact
        while self.read(_SCAN_BYTES):
            pass
        self.seek(0)

    def unless_only_tag(self) -> "Part | None":
        """Returns this part, or the following one if this part holds only a tag."""
        return self if has_signature(self.head) or self.has_data_at(0) else self.following(0)

    def following(self, offset: int) -> "Part | None":
        """Returns the first part that begins after `offset`, if any, and ends this part there."""
        position = max(self._start + offset, self._scan_from)
        while position < self._file_size:
            found = _SIGNATURE_OR_TAG.search(self._file_bytes(position, _SCAN_BYTES + HEAD_BYTES))
            if not found:
                position += _SCAN_BYTES
                continue
            part = Part(self._file, position + found.start())
            if has_signature(part.head) or part.has_data_at(0):
                self._stop = min(self._stop, position + found.start())
                return part
            position = max(part._start, position + found.start() + 1)  # it was only a tag
        return None

    def has_data_at(self, offset: int) -> bool:
        """Whether the bytes from `offset` on are more than a metadata chunk, a tag or padding."""
        if self.size - offset < SLACK_BYTES or _CHUNK_NAME.match(self.bytes_at(offset, 4)):
            return False
        return any(self.bytes_at(at, _SCAN_BYTES).strip(b"\0") for at in range(offset, self.size, _SCAN_BYTES))

    def read(self, count: int) -> bytes:
        count = min(count, self._stop - self._position)
        data = self._file_bytes(self._position, count + HEAD_BYTES) if count > 0 else b""
        found = self._next_signature and self._next_signature.search(data, max(self._scan_from - self._position, 0))
        if found and found.start() < count:
            self._stop = self._position + found.start()
            count = found.start()
        self._position += min(len(data), max(count, 0))
        return data[:count]

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: self._start, io.SEEK_CUR: self._position, io.SEEK_END: self._stop}[whence]
        # The upper limit is a round bound, safely within the 64-bit offsets that files and C callers take.
        if not self._start <= position < 1 << 62:  # a damaged file points anywhere, and C callers expect -1
            return -1
        self._position = position
        return self.tell()

    def tell(self) -> int:
        return self._position - self._start

    def _file_bytes(self, position: int, count: int) -> bytes:
        if count <= 0 or not 0 <= position < self._file_size:
            return b""
        self._file.seek(position)
        return self._file.read(count)

    def _flac_header_size(self) -> int:
        """The size of FLAC's metadata. It may embed the source file's header, which must not start a new part."""
        size = 4  # of "fLaC"; each block after it begins with a byte of flags and three bytes of size
        is_last = False
        # Four zeros are no real block's header, so a zeroed region ends the walk.
        while not is_last and len(block := self.bytes_at(size, 4)) == 4 and any(block):
            size = size + 4 + int.from_bytes(block[1:], "big")
            is_last = block[0] >= 0x80
        return size if is_last and size <= self.size else 4  # if the metadata is damaged, only "fLaC" counts

    def _after_tags(self, position: int) -> int:
        while _TAG.match(header := self._file_bytes(position, 32).ljust(32, b"\0")):
            if header.startswith(b"ID3"):
                has_footer = header[5] & 0x10
                body_size = sum(byte << 7 * (3 - i) for i, byte in enumerate(header[6:10]))  # 7 bits to a byte
                position += (20 if has_footer else 10) + body_size  # the header and the footer have 10 bytes each
            else:
                is_header = header[23] & 0x20  # an APE tag may have only a footer, which looks like a header
                position += 32 + (int.from_bytes(header[12:16], "little") if is_header else 0)
        return position
