"""AIFF, CAF, AU and the rarer kinds of WAV, through libsndfile, which knows codecs that FFmpeg lacks."""

import re
from collections.abc import Iterator
from typing import Any

from wavo.audio.parts import Part
from wavo.audio.samples import BLOCK_FRAMES, Block, require_sane_format
from wavo.audio.timeline import Item, Remark, cut_short
from wavo.notices import NoticeKind

_MAGICS = (b"FORM", b"caff", b"RIFF", b"RIFX", b"RF64", b"riff", b".snd", b"NIST")
_LEFT_TO_FFMPEG = ("MPEG", "ALAC")  # libsndfile garbles MP3 that is read in blocks, and stops at any damage
_SHORT_CHUNK = re.compile(r"(?:SSND|data|riff|Data Size) *: (\d+) \(should be (\d+)\)")


class SoundFile:
    def __init__(self, sound: Any, part: Part) -> None:
        self._sound = sound
        self._part = part
        self.seconds: float | None = sound.frames / sound.samplerate
        self.bytes_used = 0  # how far into the part the samples so far reach

    @classmethod
    def open(cls, part: Part, name: str) -> "SoundFile | None":
        """Returns a decoder for the part, or None if the part is better left to FFmpeg."""
        if not part.head.startswith(_MAGICS):
            return None
        import soundfile

        part.find_end()  # libsndfile measures a file as it opens it
        try:
            sound = soundfile.SoundFile(part)
        except (soundfile.SoundFileError, MemoryError):  # MemoryError: its callbacks need executable memory
            return None
        if 0 < sound.frames < 1 << 40 and not sound.subtype.startswith(_LEFT_TO_FFMPEG):  # a larger count is false
            require_sane_format(name, sound.samplerate, sound.channels)
            return cls(sound, part)
        sound.close()
        return None

    def items(self) -> Iterator[Item]:
        sound = self._sound
        frames_left = sound.frames
        while frames_left > 0 and len(samples := self._read()):
            frames_left -= len(samples)
            self.bytes_used = self._part.tell()
            yield Block(samples, sound.samplerate)
        found = _SHORT_CHUNK.search(sound.extra_info)  # libsndfile tells of a data chunk that is cut only in this log
        stated, present = map(int, found.groups()) if found else (0, 0)  # the chunk's sizes, in bytes
        if frames_left > 0:
            yield cut_short(frames_left / sound.samplerate)
        elif 0 < present < stated < 0x7F000000:  # a larger size is the placeholder of a writer that could not seek
            yield cut_short(sound.frames / sound.samplerate * (stated / present - 1))

    def remarks_on_rest(self) -> Iterator[Item]:
        if self._part.has_data_at(self.bytes_used):
            message = "more data follows the end that its header states, and was not read"
            yield Remark(NoticeKind.UNREAD, message, seconds=0)

    def close(self) -> None:
        self._sound.close()

    def _read(self) -> Any:
        try:
            return self._sound.read(BLOCK_FRAMES, dtype="float32", always_2d=True)
        except RuntimeError:  # libsndfile can decode no further; `items` reports the rest as cut short
            return ()
