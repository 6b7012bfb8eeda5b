"""The results of transcription. Times are seconds from the start of the recording."""

import collections
import re
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from wavo.languages import UNDETERMINED, space_of
from wavo.notices import Notice
from wavo.output.segment import Segment, Word, language_of, reconciled


@dataclass(frozen=True, kw_only=True)
class Transcript:
    segments: list[Segment]
    duration: float
    language: str = UNDETERMINED  # of its text; if undetermined, the one in which the segments last longest
    notices: list[Notice] = field(default_factory=list)
    source: str | None = field(default=None, compare=False)  # the recording's path; `==` ignores it
    partial: bool = False  # the work ended before the recording did
    translated_from: str | None = None  # the language that was spoken, if the text is a translation
    model: str | None = field(default=None, compare=False)  # the name of the one that made it; of two, with a comma
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)  # those that changed its text

    def __post_init__(self) -> None:
        if self.language == UNDETERMINED and self.segments:
            seconds = collections.defaultdict[str, float](float)
            for segment in self.segments:
                seconds[segment.language] += segment.end - segment.start
            seconds[UNDETERMINED] = -1.0  # it counts only if no language is named
            object.__setattr__(self, "language", max(seconds, key=seconds.__getitem__))

    @property
    def text(self) -> str:
        spoken = [segment for segment in self.segments if segment.text]
        spaces = [space_of(language_of(segment, self.language)) for segment in spoken[1:]]  # before each
        return "".join(space + segment.text for space, segment in zip(["", *spaces], spoken, strict=False))

    @property
    def words(self) -> list[Word]:
        return [word for segment in self.segments for word in reconciled(segment, self.language).words]

    def to_dict(self) -> dict[str, Any]:
        """Returns the content of the JSON format. `read_transcript` turns it back into a transcript."""
        segments = [segment_fields(segment, index, self.language) for index, segment in enumerate(self.segments)]
        return {"language": self.language, "segments": segments} | closing_fields(self)


def segment_fields(segment: Segment, index: int, language: str) -> dict[str, Any]:
    """Returns a segment's JSON fields. As in openai-whisper, its text keeps the leading space of its first word."""
    segment = reconciled(segment, language)
    start = round(segment.start, 3)
    return {
        "id": index,
        "seek": round(100 * start),  # the start again, in Whisper's frames of 10 ms
        "start": start,
        "end": round(segment.end, 3),
        "speaker": segment.speaker,
        "language": segment.language,
        "text": segment.text and space_of(segment.language) + segment.text,
        "tokens": list(segment.tokens),
        "temperature": 0.0,  # only for programs that expect Whisper's fields
        "avg_logprob": round(segment.avg_logprob, 4),
        "compression_ratio": compression_ratio(segment.text),
        "no_speech_prob": round(segment.no_speech_prob, 4),
        "truncated": segment.truncated,
        **({"words": [asdict(word) for word in segment.words]} if segment.words else {}),
        **({"lines": list(segment.lines)} if segment.lines else {}),
    }


def closing_fields(transcript: Transcript) -> dict[str, Any]:
    """Returns the JSON fields that follow the segments, since a live transcript knows them last."""
    return {
        "duration": round(transcript.duration, 3),
        "source": transcript.source and valid_unicode(transcript.source),
        **({"model": valid_unicode(transcript.model), "options": dict(transcript.options)} if transcript.model else {}),
        "partial": transcript.partial,
        **({"translated_from": transcript.translated_from} if transcript.translated_from else {}),
        "notices": list(map(notice_fields, transcript.notices)),
        "text": transcript.text,
    }


def notice_fields(notice: Notice) -> dict[str, Any]:
    return {
        "kind": str(notice.kind),
        "message": valid_unicode(notice.message),
        "start": round(notice.start, 3),
        "end": round(notice.end, 3),
        **({"remedy": dict(notice.remedy)} if notice.remedy else {}),
    }


def compression_ratio(text: str) -> float:
    """Whisper's measure of how much a text repeats itself."""
    data = valid_unicode(text).encode()
    return round(len(data) / len(zlib.compress(data)), 4)


def valid_unicode(text: str) -> str:
    """Replaces lone surrogates, which hold a file name's stray bytes but which UTF-8 and strict JSON parsers refuse."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


def printable(text: str) -> str:
    """The text without control characters, which would break a subtitle, a row of a table or a document."""
    return re.sub("[\x00-\x1f\x7f-\x9f\ufffe\uffff]", " ", valid_unicode(text))
