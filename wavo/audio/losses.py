"""Finds the audio that FFmpeg skips without an error, by comparing its packets with the file's bytes."""

import math
import re
import struct
from collections.abc import Iterator
from typing import Any

import av

from wavo.audio.parts import SLACK_BYTES, Part
from wavo.audio.timeline import Gap, Item, Remark, cut_short
from wavo.notices import NoticeKind

# Formats with no container. FFmpeg makes up their times and length, and wrongly if their bit rate varies.
BARE_FRAMES = ("mp3", "aac", "loas", "ac3", "eac3", "amr")
UNDECODABLE = "part of the audio is damaged, and cannot be decoded"
TAGS = (b"TAG", b"LYRICSBEGIN")  # how ID3v1 and Lyrics3 tags begin; they follow the last frame

_NO_STATED_LENGTH = ("ogg", "mpegts", "mpeg")  # FFmpeg takes their length from their last packets
_HEADER_BYTES = 2048  # bytes that may come before the first packet, besides the codec's own header and the tags
_TAG_BYTES = 128  # of an ID3v1 tag; more bytes than this between two packets count as skipped
_MIN_LOSS_SECONDS = 0.3  # a smaller loss cannot be proved by counting bytes
_LONGEST_EDIT_SECONDS = 1.0  # the longest gap in a video's sound that may come from joining two clips
_RECENT_SKIP_SECONDS = 2  # in Matroska, a gap this soon after FFmpeg has skipped bytes is taken for damage
_REORDERED_SECONDS = 2.0  # video frames are stored out of order by less than this
_LENGTH_TOLERANCE = {"flac": 0.01, "mov": 0.1, "matroska": 0.1}  # seconds that a whole file with one stream may lack

# The stated size in a Xing or Info header whose flags announce a frame count and a size, or in a VBRI header.
_MP3_SIZE = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})|VBRI.{6}(.{4})", re.DOTALL)
_MP3_KILOBITS = (  # kilobits a second, by the index in a frame's header; the first row is MPEG-2, the second MPEG-1
    (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
    (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
)
_ASF_PROPERTIES = re.compile(rb"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{56}(.{24})", re.DOTALL)  # the header's stated length
_MATROSKA_BLOCK_HEADER_BYTES = 4  # a packet's position is that of this header, but its size leaves the header out
_MATROSKA_BLOCK = (b"\xa3", b"\xa0", b"\x1f")  # the ID of a block, a block group or a cluster
_MATROSKA_TRAILER = re.compile(rb"\x1c\x53\xbb\x6b|\x12\x54\xc3\x67|\x11\x4d\x9b\x74")  # cues, tags, or their index
_OGG_HEADER = struct.Struct("<4sxBqII4xB")  # magic, flags, time, stream, page number, count of segment sizes
_OGG_CONTINUED, _OGG_LAST = 1, 4  # a page's flags: it continues a packet; it is its stream's last
_FLAC_SYNC_CODES = b"\xff\xf8", b"\xff\xf9"  # how a frame begins, with blocks of a fixed or a varying size


class Losses:
    """Follows the packets of one part (a file, or one of several joined), and reports audio that is missing."""

    def __init__(self, container: Any, stream: Any, part: Part) -> None:
        self._part = part
        self._stream = stream
        self._format = container.format.name.partition(",")[0]  # the first of its names, as in "mov,mp4,m4a"
        self._is_only_stream = len(container.streams) == 1
        # A CAF file may leave its size unstated. FFmpeg then calls its last packet corrupt, for being short.
        self.is_open_ended = self._format == "caf" and b"data" + b"\xff" * 8 in part.head
        self._has_picture = bool(container.streams.video)
        tags = [*container.metadata.values(), *stream.metadata.values()]
        self._header_bytes = _HEADER_BYTES + len(stream.codec_context.extradata or b"") + sum(map(len, tags))
        self._bytes_per_second = (container.bit_rate or 0) / 8
        self._stated_seconds = self._length_stated_by(container)
        # As integers, since arithmetic on fractions would take as long as decoding.
        self._time_bases = [(each.time_base or 0).as_integer_ratio() for each in container.streams]
        self._ogg_pages = _OggPages(part)
        self._last_time = 0.0  # the latest time that any stream's packets reach
        self.last_byte = 0  # the furthest byte that any stream's packets reach
        self._last_packet: Any = None  # of the audio
        self._audio_bytes = self._last_frame_end = 0  # for bare frames: their bytes without junk, and where they end
        self._other_times: dict[int, float] = {}  # the latest time of each other stream
        self._restart_byte = 0  # where another stream's clock last began again, as it does in an appended recording
        self._last_skip_time = -math.inf  # when FFmpeg last skipped bytes

    def before(self, packet: Any, seconds_read: float) -> list[Item]:
        """Returns the audio that was lost just before this packet. Call it with the packets of every stream."""
        stream = packet.stream_index
        position = packet.pos
        numerator, denominator = self._time_bases[stream]
        time = (packet.pts or 0) * numerator / denominator
        self._last_time = max(self._last_time, time + (packet.duration or 0) * numerator / denominator)
        is_audio = stream == self._stream.index
        if not is_audio and packet.pts is not None and self._format in _NO_STATED_LENGTH:
            if time < self._other_times.get(stream, time) - _REORDERED_SECONDS:
                self._restart_byte = position or self.last_byte
            self._other_times[stream] = time
        if position is None or not packet.size:
            return []
        lost = []
        if is_audio:
            if self._format == "aac" and self.last_byte:  # FFmpeg's position leaves out the bytes that it skipped
                position = self._part.find(bytes(packet), self.last_byte)
            lost = self._audio_lost(packet, position, time, seconds_read)
            self._last_packet = packet
        if self.last_byte and position - self.last_byte > _TAG_BYTES:
            self._last_skip_time = self._last_time
        self.last_byte = max(self.last_byte, position + packet.size)
        return lost

    def is_edit(self, gap: float) -> bool:
        """Whether a gap in the clock is where two clips were joined, the first with more picture than sound."""
        has_recent_skip = self._last_time - self._last_skip_time <= _RECENT_SKIP_SECONDS
        is_whole = self._format == "mov" or (self._format == "matroska" and not has_recent_skip)
        return gap < _LONGEST_EDIT_SECONDS and self._has_picture and is_whole

    def at_end(self, seconds_read: float, origin: float, failure: str | None) -> Iterator[Remark]:
        """Reports a lost end. `origin` is the packets' time at the start; `failure` is any error that ended reading."""
        packet_seconds = self._last_time - (0 if self._format == "flac" else origin)  # FLAC's length counts from time 0
        missing = self._stated_seconds - max(packet_seconds, seconds_read)
        if self._format == "mp3" and self._audio_bytes:
            missing_bytes = _mp3_size(self._part) - self._last_frame_end - SLACK_BYTES
            missing = seconds_read * missing_bytes / self._audio_bytes
        # Other formats, and files with several streams, get round allowances for a stated length that is inexact.
        tolerance = _LENGTH_TOLERANCE.get(self._format, 0.2) if self._is_only_stream else 0.5  # in seconds
        if failure:
            yield Remark(NoticeKind.UNREAD, f"the rest of the file cannot be read: {failure}", max(missing, 0))
        elif self._last_packet is not None and self._restart_byte > self._last_packet.pos:
            yield Remark(NoticeKind.UNREAD, "another recording follows, whose sound cannot be read", 0)
        elif missing > tolerance or self._has_broken_end():
            yield cut_short(max(missing, 0))

    def _length_stated_by(self, container: Any) -> float:
        """The seconds that the file itself states, or 0. The length that FFmpeg gives is often only a guess."""
        if self._format == "asf":
            return _asf_seconds(self._part)
        if self._format == "avi":  # FFmpeg scales the duration to the bytes that are present
            is_stated = self._part.head[4:8] not in (b"\0" * 4, b"\xff" * 4)  # the RIFF size is no placeholder
            return max(float(each.frames * (each.time_base or 0)) for each in container.streams) if is_stated else 0.0
        if self._format == "caf" and self._stream.codec_context.name.startswith("pcm"):
            return float(self._stream.frames / max(self._stream.rate, 1))  # FFmpeg's duration omits what is cut
        bit_rates = [stream.codec_context.bit_rate or 0 for stream in container.streams if stream.codec_context]
        is_guessed = container.bit_rate and container.bit_rate == sum(bit_rates)  # FFmpeg divided the size by this rate
        is_fragmented = self._format == "mov" and b"mvex" in self._part.head  # this box announces an MP4 in fragments
        if is_guessed or is_fragmented or self._format in (*BARE_FRAMES, *_NO_STATED_LENGTH):
            return 0.0
        return float((container.duration or 0) / av.time_base)

    def _audio_lost(self, packet: Any, position: int, time: float, seconds_read: float) -> list[Item]:
        if self._format == "ogg" and not self._ogg_pages.is_whole_up_to(position):
            return [Remark(NoticeKind.DAMAGED, UNDECODABLE, 0)]
        least = 0 if self._format == "flac" else _MIN_LOSS_SECONDS  # FLAC's frames are numbered, so any loss shows
        if not self.last_byte and (seconds := self._lost_at_start(packet, position, time)) > least:
            return [Remark(NoticeKind.DAMAGED, UNDECODABLE, seconds)]
        if self._format in BARE_FRAMES and (seconds := self._lost_to_junk(packet, position, seconds_read)):
            return [Remark(NoticeKind.DAMAGED, UNDECODABLE, seconds), Gap(seconds)]
        return []

    def _lost_at_start(self, packet: Any, position: int, time: float) -> float:
        if self._format == "flac":
            # A late start is no loss if the frames were copied from the middle of another file, and kept their numbers.
            # But FFmpeg also gives damaged opening frames as one packet with a late time; that one is still numbered 0.
            first = self._part.bytes_at(self._part.header_size, packet.size)
            is_numbered_zero = first[4:5] == b"\0"  # this byte of a frame's header begins its number
            is_copied = first == bytes(packet) and first.startswith(_FLAC_SYNC_CODES) and not is_numbered_zero
            return 0.0 if is_copied else time
        if self._format == "asf":
            return time
        if not self._is_only_stream or not self._bytes_per_second:
            return 0.0
        skipped_seconds = (position - self._header_bytes) / self._bytes_per_second  # had those bytes been audio
        # Whole Matroska may start late or have a large header, so skipped bytes must explain a quarter of the delay.
        if self._format == "matroska":
            return time if skipped_seconds > time / 4 else 0.0
        return skipped_seconds if self._format in (*BARE_FRAMES, "mpegts") else 0.0

    def _lost_to_junk(self, packet: Any, position: int, seconds_read: float) -> float:
        """Estimates the seconds of audio that junk before this frame has replaced. Leading zeros count as junk."""
        frame_bytes = len(bytes(packet).lstrip(b"\0"))
        junk_bytes = position + packet.size - frame_bytes - self.last_byte
        bytes_before = self._audio_bytes
        self._audio_bytes += frame_bytes
        self._last_frame_end = position + packet.size if frame_bytes else self._last_frame_end
        is_loss = junk_bytes > _TAG_BYTES and frame_bytes and bytes_before
        return float(seconds_read * junk_bytes / bytes_before) if is_loss else 0.0

    def _has_broken_end(self) -> bool:
        """Whether the file's last bytes show that it was cut short. Only for Ogg, and files that state no length."""
        if self._format == "ogg":
            return not self._ogg_pages.is_whole_to_end()
        if self._stated_seconds or self._last_packet is None:
            return False
        rest = self._part.bytes_at(self.last_byte, SLACK_BYTES)
        data = bytes(self._last_packet)
        seconds = seconds_of(self._last_packet)
        codec = self._last_packet.stream.codec_context
        match self._format:
            case "mpegts":  # a whole file ends with a whole packet, whose sync byte is "G"
                layouts = ((188, 188), (192, 188), (204, 204))  # packet size, and the sync byte's offset from the end
                end = self._part.size
                return all(end % size or self._part.bytes_at(end - mark, 1) != b"G" for size, mark in layouts)
            case "matroska":  # what follows the last packet is junk, or the start of an unfinished block
                is_junk = len(rest) == SLACK_BYTES and not _MATROSKA_TRAILER.search(rest)
                return is_junk or rest[_MATROSKA_BLOCK_HEADER_BYTES:].startswith(_MATROSKA_BLOCK)
            case "mov":  # bytes 4 to 8 name the next box; "moof" begins a fragment, whose packets are then missing
                return bool(rest) and (rest[4:8] == b"moof" or not rest[4:8].isalpha())
            case "mp3" if len(data) > 2 and data[0] == 0xFF and data[1] & 0xE6 == 0xE2:  # the header of a layer 3 frame
                is_mpeg1, rate_index = data[1] >> 3 & 1, data[2] >> 4
                return len(data) < int(_MP3_KILOBITS[is_mpeg1][rate_index] * 1000 / 8 * seconds)
            case "ac3" if len(data) < 0.9 * (codec.bit_rate or 0) / 8 * seconds:  # the last frame is too short
                return True
            case "flac" if len(data) > SLACK_BYTES + seconds * codec.rate * codec.channels * codec.format.bytes:
                return True  # no frame is larger than its samples, so junk has been added to this one
            case "mp3" | "aac" | "ac3" | "eac3" | "flac":  # only zeros or a tag may follow the last frame
                return any(rest) and not rest.startswith((*TAGS, b"ID3", b"APETAGEX"))
        return False


def seconds_of(packet: Any) -> float:
    return float((packet.duration or 0) * (packet.time_base or 0))


def _mp3_size(part: Part) -> int:
    """The size in bytes that an MP3's first frame states, or 0."""
    found = _MP3_SIZE.search(part.head[:200])  # a generous bound: the size is near the start of the first frame
    return int.from_bytes(found[1] or found[2], "big") if found else 0


def _asf_seconds(part: Part) -> float:
    found = _ASF_PROPERTIES.search(part.head)
    hundreds_of_nanoseconds, preroll_milliseconds = struct.unpack("<Q8xQ", found[1]) if found else (0, 0)
    return float(max(hundreds_of_nanoseconds / 1e7 - preroll_milliseconds / 1e3, 0))


class _OggPages:
    """Follows an Ogg stream's numbered pages. FFmpeg drops damaged pages, often with no gap in its timestamps."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self._position = 0  # of the page in which the latest packet began

    def is_whole_up_to(self, position: int) -> bool:
        """Whether no packet was lost before one that begins in the page at this position."""
        before = self._position
        self._position = position
        return position <= before or self._is_whole(before, position, stream_at=position)

    def is_whole_to_end(self) -> bool:
        """Whether no page is lost or cut after the latest packet. `_OGG_LAST` is not required: many phones omit it."""
        return self._is_whole(self._position, self._part.size, stream_at=self._position)

    def _is_whole(self, start: int, stop: int, stream_at: int) -> bool:
        wanted = self._part.bytes_at(stream_at + 14, 4)  # the ID of our stream, from the header of one of its pages
        expected = None  # the number that our stream's next page should have
        position = start
        while position <= stop and position < self._part.size:
            page = self._part.bytes_at(position, _OGG_HEADER.size + 255)
            magic, flags, time, stream, number, segments = _OGG_HEADER.unpack_from(page.ljust(_OGG_HEADER.size))
            sizes = page[_OGG_HEADER.size :][:segments]
            if magic != b"OggS":
                return False
            is_ours = stream.to_bytes(4, "little") == wanted
            # A segment below 255 bytes ends a packet, perhaps one continued from the page before. Headers have time 0.
            begins_packets = time > 0 and sum(size < 255 for size in sizes) > (flags & _OGG_CONTINUED)
            was_skipped = start < position < stop and begins_packets  # FFmpeg gave none of this page's packets
            if is_ours and (expected not in (None, number) or was_skipped):
                return False
            if position == stop:
                return True
            expected = number + 1 if is_ours else expected
            position += _OGG_HEADER.size + segments + sum(sizes)
            if is_ours and flags & _OGG_LAST and stop == self._part.size:
                return bool(position <= stop)
        return position == stop
