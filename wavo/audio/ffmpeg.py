"""Compressed audio and the sound of videos, through FFmpeg."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

import av
import numpy as np

from wavo.audio import tracks
from wavo.audio.losses import BARE_FRAMES, TAGS, UNDECODABLE, Losses, seconds_of
from wavo.audio.parts import Part
from wavo.audio.samples import BLOCK_FRAMES, Block, as_floats, require_sane_format
from wavo.audio.timeline import Gap, Item, Remark
from wavo.errors import AudioError, reason
from wavo.graph.weights import Floats
from wavo.notices import NoticeKind

_ROUNDING_SECONDS = 0.04  # a smaller step of the clock is no gap
_DRIFT_SECONDS = 0.1  # a smaller gap, with no other in the second before it, is only clocks drifting apart
_PRIMING_SECONDS = 0.5  # for up to this long, a decoder's first packets may give no samples
_RESTART_SECONDS = 1  # a longer step back means that the clock began again
_GARBAGE_LEVEL = 8  # times full scale; a lossy codec overshoots this much only when it decodes garbage
_RATE_SWING = 1.5  # the factor by which a variable bit rate may differ from its mean, for a while
_CLOCK_FROM_ZERO = ("matroska", "mov")  # other formats begin at the time of their first packet


def is_decodable(head: bytes) -> bool:
    """Whether the first bytes of a stream hold at least three packets that decode. Raw samples do not."""
    try:
        with av.open(io.BytesIO(head), "r", container_options={"protocol_whitelist": "none"}) as container:
            if container.format.name not in (*BARE_FRAMES, "mpegts"):  # those that can be read from any point
                return False
            return sum(map(_decodes, container.demux(audio=0))) >= 3
    except (av.FFmpegError, ValueError, IndexError):
        return False


def _decodes(packet: Any) -> bool:
    try:
        return bool(packet.decode())
    except av.FFmpegError:
        return False


class Container:
    """Decodes one audio track of a part (a file, or one of several joined), and reports gaps and damage."""

    def __init__(
        self,
        part: Part,
        name: str,
        track: int | None,
        languages: Sequence[str],
        headerless: tuple[str, int] | None,  # FFmpeg's name for the format, and the rate, if the file has no header
        is_first: bool,  # no other part comes before this one
    ) -> None:
        self._name = name
        # With no protocol allowed, a playlist cannot make FFmpeg open another file or a URL.
        options = {"protocol_whitelist": "none"} | ({"sample_rate": str(headerless[1])} if headerless else {})
        part.seek(0)
        try:
            self._container: Any = av.open(
                part, "r", format=headerless and headerless[0], container_options=options, metadata_errors="replace"
            )
        except (av.FFmpegError, ValueError) as error:
            if part.head[4:8] == b"ftyp":  # MP4
                problem = "its index is missing or damaged; was it cut short, or never finished?"
                raise AudioError(f"{name}: {problem}") from error
            raise AudioError(f"{name}: not audio or video in a known format, or damaged at its start") from error
        audio = self._container.streams.audio
        tracks.require_track(name, track, len(audio))
        number = track or tracks.best_track(audio, languages)
        self._stream = audio[number - 1]
        if not self._stream.codec_context:
            raise AudioError(f"{name}: its audio is in a codec that FFmpeg cannot decode")
        self._frames = _FrameBuffer(is_lossy=not self._stream.codec_context.codec.lossless)
        self._remarks = list(tracks.remarks_on(audio, number, was_asked_for=bool(track), languages=languages))
        self._format = self._container.format.name.partition(",")[0]  # the first of its names, as in "mov,mp4,m4a"
        # A later part follows straight on from the one before, so the time before its first packet is no gap.
        is_from_zero = is_first and self._format in _CLOCK_FROM_ZERO
        self._origin = 0.0 if is_from_zero else (self._container.start_time or 0) / av.time_base
        self._clock = self._origin  # where the decoded audio ends, in seconds by the file's timestamps
        self._last_gap_time = -1e9  # by that clock; at first, long ago
        self._losses = Losses(self._container, self._stream, part)
        self._failure: str | None = None  # the error that stopped the reading of packets, if any
        self._first_packet_time: float | None = None
        self._has_decoded_audio = False
        self._part = part
        self._stated_seconds = (self._container.duration or 0) / av.time_base

    @property
    def seconds(self) -> float | None:
        """The part's length, if known. For bare frames, FFmpeg's guess from the first bit rate can be far too high."""
        if self._format in BARE_FRAMES and self.bytes_used:
            at_this_rate = (self._clock - self._origin) * self._part.size / self.bytes_used  # at the bit rate so far
            if self._stated_seconds > _RATE_SWING * at_this_rate > 0:
                return at_this_rate
        return self._stated_seconds or None

    @property
    def bytes_used(self) -> int:
        return self._losses.last_byte

    def items(self) -> Iterator[Item]:
        yield from self._remarks
        try:
            for packet in self._container.demux():  # of every stream, as `Losses` needs them all
                if lost := self._losses.before(packet, self._clock - self._origin):
                    yield from self._after_buffered_audio(lost)
                if packet.stream_index == self._stream.index:
                    yield from self._decoded(packet)
        except (av.FFmpegError, IndexError) as error:  # IndexError: a new track begins in the middle of the file
            self._failure = reason(error)
        yield from self._frames.flush()
        if not self._has_decoded_audio:
            raise AudioError(f"{self._name}: none of its audio can be decoded")

    def remarks_on_rest(self) -> Iterator[Item]:
        return self._losses.at_end(self._clock - self._origin, self._origin, self._failure)

    def close(self) -> None:
        self._container.close()

    def _decoded(self, packet: Any) -> Iterator[Item]:
        if self._first_packet_time is None and packet.pts is not None:
            self._first_packet_time = float(packet.pts * packet.time_base)
        has_clock = self._format not in BARE_FRAMES  # frames with no container, as in MP3, have no timestamps
        try:
            frames = packet.decode()
        except av.FFmpegError:
            frames = None
        is_corrupt = packet.is_corrupt and not self._losses.is_open_ended  # a CAF of unstated size only seems so
        if (frames is None or is_corrupt) and not bytes(packet).startswith(TAGS):  # tags look like bad frames
            yield from self._after_buffered_audio([Remark(NoticeKind.DAMAGED, UNDECODABLE, seconds_of(packet))])
            if not has_clock and not frames:
                yield Gap(seconds_of(packet))  # with a clock, the next frame's time shows the gap
        for frame in frames or ():
            if not self._frames.has_room_for(frame):
                yield from self._frames.flush()
                require_sane_format(self._name, frame.sample_rate, frame.layout.nb_channels)
            if has_clock and frame.time is not None and (skipped := self._advance_clock(frame.time)):
                yield from self._after_buffered_audio(skipped)
            self._clock += frame.samples / frame.sample_rate
            self._has_decoded_audio = True
            self._frames.add(frame)

    def _after_buffered_audio(self, items: list[Item]) -> list[Item]:
        return [*self._frames.flush(), *items]

    def _advance_clock(self, time: float) -> list[Item]:
        """Moves the clock to a frame's time. Returns the gap that was skipped, with a remark if it means damage."""
        gap = time - self._clock
        if gap < -_RESTART_SECONDS:
            self._clock = time
        if gap <= _ROUNDING_SECONDS:
            return []
        is_late_start = not self._has_decoded_audio and time - (self._first_packet_time or 0) < _PRIMING_SECONDS
        is_drift = gap < _DRIFT_SECONDS and self._clock - self._last_gap_time >= 1
        self._clock = time
        if self._has_decoded_audio:  # a gap before the first audio must not make drift just after it seem damage
            self._last_gap_time = time
        if is_late_start or is_drift or self._losses.is_edit(gap):
            return [Gap(gap)]
        return [Remark(NoticeKind.DAMAGED, "audio is missing, or its clock jumps", gap), Gap(gap)]


class _FrameBuffer:
    """Collects decoded frames of one format to convert together. For a single frame, NumPy is slower than FFmpeg."""

    def __init__(self, is_lossy: bool) -> None:
        self._is_lossy = is_lossy
        self._fifo = av.AudioFifo()
        self._format: tuple[object, ...] = ()
        self._ends: list[int] = []  # where each frame ends, in samples

    def has_room_for(self, frame: Any) -> bool:
        return bool(self._ends) and self._ends[-1] < BLOCK_FRAMES and _format_of(frame) == self._format

    def add(self, frame: Any) -> None:
        if not self._ends:
            self._format = _format_of(frame)
        frame.pts = None  # otherwise the FIFO would insist on a steady clock
        self._fifo.write(frame)
        self._ends.append(self._fifo.samples)

    def flush(self) -> list[Item]:
        """Empties the buffer, and returns its blocks. Each frame of garbage is replaced by silence and a remark."""
        whole = self._fifo.read()
        ends = self._ends
        self._fifo = av.AudioFifo()
        self._ends = []
        if whole is None:
            return []
        block = _block_of(whole)
        if not (self._is_lossy and _is_garbage(block.samples)):
            return [block]
        items: list[Item] = []
        for samples in np.split(block.samples, ends[:-1]):
            if _is_garbage(samples):
                samples.fill(0)
                items.append(Remark(NoticeKind.DAMAGED, UNDECODABLE, len(samples) / block.rate))
            items.append(block._replace(samples=samples))
        return items


def _format_of(frame: Any) -> tuple[object, ...]:
    return frame.sample_rate, frame.format.name, frame.layout.name


def _is_garbage(samples: Floats) -> bool:
    return not abs(samples).max(initial=0) < _GARBAGE_LEVEL  # negated so that NaN counts as garbage


def _block_of(frame: Any) -> Block:
    channels = frame.layout.nb_channels
    layout = tuple(channel.name for channel in frame.layout.channels) if channels > 2 else ()
    # PyAV has no array for 64-bit integers, and reads past its list of planes when there are many.
    if frame.format.name.startswith("s64") or (frame.format.is_planar and channels >= 8):
        (frame,) = av.AudioResampler(format="flt").resample(frame)
    values = frame.to_ndarray()
    samples = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    return Block(as_floats(samples), frame.sample_rate, layout)
