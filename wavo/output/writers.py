"""Transcripts as text, JSON, SRT, VTT and TSV."""

import html
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from wavo.arguments import whole_number
from wavo.errors import UsageError
from wavo.fs import write_atomically
from wavo.output import markers
from wavo.output.captions import Layout
from wavo.output.segment import Segment, checked
from wavo.output.subtitles import Cue, Subtitles
from wavo.output.transcript import Transcript, closing_fields, segment_fields

OUTPUT_FORMATS = ("txt", "json", "srt", "vtt", "tsv")
_SUBTITLE_FORMATS = ("srt", "vtt")
_LINE_WIDTH, _LINE_COUNT = 42, 2  # a subtitle's default limits: columns in a line, and lines in a cue
_FORMULA_STARTS = tuple("=+-@＝＋－＠")  # a spreadsheet would run such a cell


def format_transcript(
    transcript: Transcript,
    /,
    output_format: str = "txt",
    *,
    max_line_width: int = _LINE_WIDTH,
    max_line_count: int = _LINE_COUNT,
) -> str:
    """The transcript as "txt", "json", "srt", "vtt" or "tsv". Subtitles are best with word times."""
    transcript = replace(transcript, segments=sorted(map(checked, transcript.segments), key=lambda each: each.start))
    has_speakers = any(segment.speaker for segment in transcript.segments)
    formatter = Formatter(output_format, transcript.language, max_line_width, max_line_count, has_speakers)
    return formatter.opening() + formatter.add(transcript.segments) + formatter.closing(transcript)


def write_transcript(
    transcript: Transcript,
    path: str | os.PathLike[str],
    /,
    output_format: str | None = None,
    *,
    max_line_width: int = _LINE_WIDTH,
    max_line_count: int = _LINE_COUNT,
    overwrite: bool = True,
) -> None:
    """Writes UTF-8, atomically, by default in the format of the path's extension.

    With `overwrite=False`, an existing file with different content is kept as `path.~1~`, and a warning says so.
    `path.partial` lies beside the file for as long as the file holds a partial transcript.
    """
    path = Path(path)
    output_format = output_format or format_of(path)
    text = format_transcript(transcript, output_format, max_line_width=max_line_width, max_line_count=max_line_count)
    if transcript.partial:
        with markers.marking(path):
            write_atomically(path, text.encode(), overwrite=overwrite)
    else:
        write_atomically(path, text.encode(), overwrite=overwrite)
        markers.unmark(path)


def format_of(path: Path) -> str:
    if path.suffix[1:].lower() not in OUTPUT_FORMATS:
        raise UsageError(f"{path}: its extension must be one of {', '.join(OUTPUT_FORMATS)}")
    return path.suffix[1:].lower()


class Formatter:
    """Formats segments as they come. The opening, all that was added, and the closing make a whole file.

    The last cues are part of the closing, since their times depend on what is said next.
    """

    def __init__(
        self,
        output_format: str,
        language: str,
        width: int = _LINE_WIDTH,
        line_count: int = _LINE_COUNT,
        has_speakers: bool = False,
    ) -> None:
        if output_format not in OUTPUT_FORMATS:
            raise UsageError(f"output_format must be one of {', '.join(OUTPUT_FORMATS)}, not {output_format!r}")
        self._format = output_format
        self._has_speakers = has_speakers
        label = _label if output_format == "srt" else lambda speaker: ""  # VTT names speakers in a hidden tag
        width = whole_number("max_line_width", width, 1)
        line_count = whole_number("max_line_count", line_count, 1)
        self._subtitles = Subtitles(Layout(language, width, line_count, label))
        self._count = 0  # how many cues, or JSON segments, `add` has given out

    @property
    def language(self) -> str:
        return self._subtitles.layout.language

    @language.setter
    def language(self, language: str) -> None:
        self._subtitles.layout = replace(self._subtitles.layout, language=language)

    def opening(self) -> str:
        return {
            "json": f'{{"language": {_json(self.language)}, "segments": [',
            "vtt": "WEBVTT\n\n",
            "tsv": "start\tend\ttext\tspeaker\n" if self._has_speakers else "start\tend\ttext\n",
        }.get(self._format, "")

    def add(self, segments: Sequence[Segment]) -> str:
        if self._format == "json":
            return "".join(map(self._json_entry, segments))
        if self._format in _SUBTITLE_FORMATS:
            settled = self._subtitles.add(segments)
            first_number = self._count + 1
            self._count += len(settled)
            return self._format_cues(settled, first_number)
        spoken = [segment for segment in segments if segment.text.strip()]
        if self._format == "tsv":
            return "".join(map(self._tsv_row, spoken))
        return "".join(f"{_label(segment.speaker)}{_flat(segment.text)}\n" for segment in spoken)

    def closing(self, transcript: Transcript) -> str:
        if self._format in _SUBTITLE_FORMATS:
            # The recording may go on after a partial transcript, so nothing cuts its last cue short.
            recording_end = math.inf if transcript.partial else transcript.duration
            return self._format_cues(self._subtitles.unsettled(recording_end), self._count + 1)
        if self._format != "json":
            return ""
        return f"\n], {_json(closing_fields(transcript)).removeprefix('{')}\n"  # the fields join the open object

    def _json_entry(self, segment: Segment) -> str:
        fields = segment_fields(segment, self._count, self.language)
        self._count += 1
        return ("\n" if self._count == 1 else ",\n") + _json(fields)

    def _tsv_row(self, segment: Segment) -> str:
        cells = [str(round(1000 * segment.start)), str(round(1000 * segment.end)), _tsv_cell(segment.text)]
        if self._has_speakers:
            cells.append(_tsv_cell(segment.speaker or ""))
        return "\t".join(cells) + "\n"

    def _format_cues(self, cues: Sequence[Cue], first_number: int) -> str:
        blocks = []
        for number, cue in enumerate(cues, first_number):
            times = f"{_timestamp(cue.start)} --> {_timestamp(cue.end)}"
            text = "\n".join(map(_embedded, cue.lines) if cue.is_right_to_left else cue.lines)
            if self._format == "vtt":
                voice = f"<v {html.escape(_speaker_name(cue.speaker), quote=False)}>" if cue.speaker else ""
                blocks.append(f"{times}\n{voice}{html.escape(text, quote=False)}\n\n")
            else:
                blocks.append(f"{number}\n{times.replace('.', ',')}\n{_srt_safe(text)}\n\n")
        return "".join(blocks)


def _embedded(line: str) -> str:
    """The line, marked as right-to-left. Players assume left-to-right, and put its last mark at the wrong end."""
    return "\u202b" + line.strip("\u202b\u202c") + "\u202c"


def _flat(text: str) -> str:
    return " ".join(text.split())


def _speaker_name(speaker: str) -> str:
    return f"Speaker {speaker}" if speaker.isdecimal() else _flat(speaker)


def _label(speaker: str | None) -> str:
    return f"{_speaker_name(speaker)}: " if speaker else ""


def _json(value: object) -> str:
    """Returns the value as JSON. DEL and the C1 controls are escaped too, since they are not safe to print."""
    text = json.dumps(value, ensure_ascii=False, default=float)  # a caller's times may be NumPy's numbers
    return re.sub("[\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", text)


def _tsv_cell(text: str) -> str:
    """Returns the text as a TSV cell, escaping a leading quote or formula sign. Other quotes need no escape."""
    text = _flat(text)
    if text.startswith('"'):
        return '"' + text.replace('"', '""') + '"'
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def _timestamp(milliseconds: int) -> str:
    minutes, rest = divmod(milliseconds, 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02}.{rest % 1000:03}"


def _srt_safe(text: str) -> str:
    """Puts an invisible word joiner into text that looks like an arrow or a tag, since SRT has no escapes."""
    return re.sub(r"--(?=>)|<(?=/?[A-Za-z][^<>]*>)|\{(?=\\)", lambda found: found[0] + "\u2060", text)
