"""Finds the audio that FFmpeg passes over without an error, by setting its packets against the file's bytes."""

import math
from collections.abc import Iterator
from typing import Any

import av

from wavo.audio import endings, ogg
from wavo.audio.parts import SLACK_BYTES, Part
from wavo.audio.timeline import Gap, Item, Remark, cut_short

# These have no container, so FFmpeg makes up their times and length, and wrongly if their rate varies.
BARE_FRAMES = ("mp3", "aac", "loas", "ac3", "eac3", "amr")
UNDECODABLE = "part of the audio is damaged, and cannot be decoded"

_MEASURED = ("ogg", "mpegts", "mpeg")  # their length is not stated, but taken from their last packets
_HEADER_BYTES = 2048  # besides the codec's own and the tags, in a file with one stream
_TAG_BYTES = 128
_LEAST_SECONDS = 0.3  # that a count of bytes can vouch for
_LONGEST_EDIT_SECONDS = 1.0
_REORDERED_SECONDS = 2.0  # pictures are stored out of order by less
_LENGTH_TOLERANCE = {"flac": 0.01, "mov": 0.1, "matroska": 0.1}  # in seconds, for a file with one stream


class Losses:
    def __init__(self, container: Any, stream: Any, part: Part) -> None:
        self._part, self._stream, self._format = part, stream, container.format.name.partition(",")[0]
        self._is_alone = len(container.streams) == 1
        # FFmpeg calls the last packet of such a file corrupt, for being short.
        self.is_open_ended = self._format == "caf" and b"data" + b"\xff" * 8 in part.head
        self._has_picture = bool(container.streams.video)
        tags = [*container.metadata.values(), *stream.metadata.values()]
        self._header_bytes = _HEADER_BYTES + len(stream.codec_context.extradata or b"") + sum(map(len, tags))
        self._bytes_per_second = (container.bit_rate or 0) / 8
        self._stated_seconds = self._length_stated_by(container)
        # As integers, since arithmetic on fractions would take as long as decoding.
        self._time_bases = [(each.time_base or 0).as_integer_ratio() for each in container.streams]
        self._pages = ogg.Pages(part)
        self._last_time = 0.0  # that any stream's packets reach
        self.last_byte = 0  # likewise
        self._last_packet: Any = None  # of the audio
        self._audio_bytes = self._last_frame_end = 0  # of bare frames, without junk
        self._other_times: dict[int, float] = {}  # the latest of each other stream
        self._restart_byte = 0  # where another stream's clock last began again
        self._hole_time = -math.inf  # when bytes were last passed over

    def before(self, packet: Any, seconds_read: float) -> list[Item]:
        """Takes every stream's packets. Returns the audio that was lost just before this one."""
        stream, position = packet.stream_index, packet.pos
        numerator, denominator = self._time_bases[stream]
        time = (packet.pts or 0) * numerator / denominator
        self._last_time = max(self._last_time, time + (packet.duration or 0) * numerator / denominator)
        is_audio = stream == self._stream.index
        if not is_audio and packet.pts is not None and self._format in _MEASURED:
            if time < self._other_times.get(stream, time) - _REORDERED_SECONDS:
                self._restart_byte = position or self.last_byte
            self._other_times[stream] = time
        if position is None or not packet.size:
            return []
        lost = []
        if is_audio:
            if self._format == "aac" and self.last_byte:  # FFmpeg's count leaves out the bytes that it passed over
                position = self._part.find(bytes(packet), self.last_byte)
            lost = self._audio_lost(packet, position, time, seconds_read)
            self._last_packet = packet
        if self.last_byte and position - self.last_byte > _TAG_BYTES:
            self._hole_time = self._last_time
        self.last_byte = max(self.last_byte, position + packet.size)
        return lost

    def is_edit(self, gap: float) -> bool:
        """Whether a gap in the clock is where two clips were joined, the first with more picture than sound."""
        is_whole = self._format == "mov" or (self._format == "matroska" and self._last_time - self._hole_time > 2)
        return gap < _LONGEST_EDIT_SECONDS and self._has_picture and is_whole

    def at_end(self, seconds_read: float, origin: float, failure: str | None) -> Iterator[Remark]:
        missing = self._stated_seconds - max(self._last_time - (0 if self._format == "flac" else origin), seconds_read)
        if self._format == "mp3" and self._audio_bytes:
            missing_bytes = endings.mp3_size(self._part) - self._last_frame_end - SLACK_BYTES
            missing = seconds_read * missing_bytes / self._audio_bytes
        tolerance = _LENGTH_TOLERANCE.get(self._format, 0.2) if self._is_alone else 0.5
        if failure:
            yield Remark("unread", f"the rest of the file cannot be read: {failure}", max(missing, 0))
        elif self._last_packet is not None and self._restart_byte > self._last_packet.pos:
            yield Remark("unread", "another recording follows, whose sound cannot be read", 0)
        elif missing > tolerance or self._has_broken_end():
            yield cut_short(max(missing, 0))

    def _length_stated_by(self, container: Any) -> float:
        if self._format == "asf":
            return endings.asf_seconds(self._part)
        if self._format == "avi":  # its duration is scaled to the bytes that are there
            is_stated = self._part.head[4:8] not in (b"\0" * 4, b"\xff" * 4)
            return max(float(each.frames * (each.time_base or 0)) for each in container.streams) if is_stated else 0.0
        if self._format == "caf" and self._stream.codec_context.name.startswith("pcm"):
            return float(self._stream.frames / max(self._stream.rate, 1))  # its duration is of what is there
        bit_rates = [stream.codec_context.bit_rate or 0 for stream in container.streams if stream.codec_context]
        is_guessed = container.bit_rate and container.bit_rate == sum(bit_rates)
        is_fragmented = self._format == "mov" and b"mvex" in self._part.head
        if is_guessed or is_fragmented or self._format in (*BARE_FRAMES, *_MEASURED):
            return 0.0
        return float((container.duration or 0) / av.time_base)

    def _audio_lost(self, packet: Any, position: int, time: float, seconds_read: float) -> list[Item]:
        if self._format == "ogg" and not self._pages.is_whole_up_to(position):
            return [Remark("damaged", UNDECODABLE, 0)]
        least = 0 if self._format == "flac" else _LEAST_SECONDS
        if not self.last_byte and (seconds := self._lost_at_start(packet, position, time)) > least:
            return [Remark("damaged", UNDECODABLE, seconds)]
        if self._format in BARE_FRAMES and (seconds := self._lost_to_junk(packet, position, seconds_read)):
            return [Remark("damaged", UNDECODABLE, seconds), Gap(seconds)]
        return []

    def _lost_at_start(self, packet: Any, position: int, time: float) -> float:
        if self._format == "flac":  # frames that were copied from the middle of another file keep their times
            first = self._part.bytes_at(self._part.header_size, packet.size)
            is_numbered_zero = first[4:5] == b"\0"
            return 0.0 if first == bytes(packet) and not is_numbered_zero else time
        if self._format == "asf":
            return time
        if not self._is_alone or not self._bytes_per_second:
            return 0.0
        unexplained = (position - self._header_bytes) / self._bytes_per_second
        if self._format == "matroska":  # it may start late, or after a large header; only both together are a loss
            return time if 4 * unexplained > time else 0.0
        return unexplained if self._format in (*BARE_FRAMES, "mpegts") else 0.0

    def _lost_to_junk(self, packet: Any, position: int, seconds_read: float) -> float:
        """About how much audio the bytes between two frames stand in place of. The decoder skips zeros."""
        frame_bytes = len(bytes(packet).lstrip(b"\0"))
        junk_bytes = position + packet.size - frame_bytes - self.last_byte
        bytes_before, self._audio_bytes = self._audio_bytes, self._audio_bytes + frame_bytes
        self._last_frame_end = position + packet.size if frame_bytes else self._last_frame_end
        is_loss = junk_bytes > _TAG_BYTES and frame_bytes and bytes_before
        return float(seconds_read * junk_bytes / bytes_before) if is_loss else 0.0

    def _has_broken_end(self) -> bool:
        if self._format == "ogg":
            return not self._pages.is_whole_to_end()
        if self._stated_seconds or self._last_packet is None:
            return False
        return endings.has_broken_end(self._format, self._part, self.last_byte, self._last_packet)
