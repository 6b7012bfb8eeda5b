"""Writes a transcript in any format: text, JSON, SRT, VTT and TSV here, and documents through their own module."""

import html
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from wavo.arguments import whole_number
from wavo.errors import UsageError
from wavo.fs import write_atomically
from wavo.output import documents, markers
from wavo.output.captions import Layout
from wavo.output.segment import Segment, checked, speaker_name
from wavo.output.subtitles import Cue, Subtitles, as_they_were
from wavo.output.transcript import Transcript, closing_fields, segment_fields

OUTPUT_FORMATS = ("txt", "json", "srt", "vtt", "tsv")
DOCUMENT_FORMATS = ("md", "docx")
_SUBTITLE_FORMATS = ("srt", "vtt")
_LINE_WIDTH, _LINE_COUNT = 42, 2  # a subtitle's default limits: columns in a line, and lines in a cue
_FORMULA_STARTS = tuple("=+-@＝＋－＠")  # a spreadsheet would run such a cell


def format_transcript(
    transcript: Transcript,
    /,
    output_format: str = "txt",
    *,
    max_line_width: int | None = None,
    max_line_count: int | None = None,
) -> str:
    """The transcript as "txt", "json", "srt", "vtt", "tsv" or "md". Subtitles are best with word times.

    Their limits are 42 columns and 2 lines by default. Cues that were read from subtitles stay, unless one is given.
    """
    _require_one_of(OUTPUT_FORMATS + DOCUMENT_FORMATS, "output_format", output_format)
    if output_format == "docx":
        raise UsageError("docx is not text; write_transcript writes it to a path or a binary file")
    transcript = _in_order(transcript)
    if output_format == "md":
        return documents.markdown(transcript)
    has_speakers = any(segment.speaker for segment in transcript.segments)
    formatter = Formatter(output_format, transcript.language, max_line_width, max_line_count, has_speakers)
    keeps_cues = output_format in _SUBTITLE_FORMATS and not (max_line_width or max_line_count)
    if keeps_cues and any(segment.lines for segment in transcript.segments):
        return formatter.opening() + formatter.cues_as_they_were(transcript.segments)
    return formatter.opening() + formatter.add(transcript.segments) + formatter.closing(transcript)


def write_transcript(
    transcript: Transcript,
    path: str | os.PathLike[str] | IO[bytes],
    /,
    output_format: str | None = None,
    *,
    max_line_width: int | None = None,
    max_line_count: int | None = None,
    overwrite: bool = True,
) -> None:
    """Writes any format, "docx" too, to a binary file; or atomically to a path, by default as its extension says.

    With `overwrite=False`, an existing file with different content is kept as `path.~1~`, and a warning says so.
    `path.partial` lies beside the file for as long as the file holds a partial transcript.
    """
    if not output_format:
        if not isinstance(path, str | os.PathLike):
            raise UsageError("writing to an open file needs an output_format")
        output_format = format_of(Path(path), OUTPUT_FORMATS + DOCUMENT_FORMATS)
    if output_format == "docx":
        data = documents.docx(_in_order(transcript))
    else:
        layout = {"max_line_width": max_line_width, "max_line_count": max_line_count}
        data = format_transcript(transcript, output_format, **layout).encode()
    if isinstance(path, str | os.PathLike):
        write_output(Path(path), data, transcript.partial, overwrite)
    else:
        path.write(data)


def write_output(path: Path, data: bytes, is_partial: bool, overwrite: bool) -> None:
    if is_partial:
        with markers.marking(path):
            write_atomically(path, data, overwrite=overwrite)
    else:
        write_atomically(path, data, overwrite=overwrite)
        markers.unmark(path)


def format_of(path: Path, formats: Sequence[str]) -> str:
    return _require_one_of(formats, f"{path}: its extension", path.suffix[1:].lower())


def _require_one_of(formats: Sequence[str], subject: str, given: str) -> str:
    if given not in formats:
        raise UsageError(f"{subject} must be one of {', '.join(formats)}, not {given!r:.40}")
    return given


def _in_order(transcript: Transcript) -> Transcript:
    return replace(transcript, segments=sorted(map(checked, transcript.segments), key=lambda each: each.start))


class Formatter:
    """Formats segments as they come. The opening, all that was added, and the closing make a whole file.

    The last cues are part of the closing, since their times depend on what is said next.
    """

    def __init__(
        self,
        output_format: str,
        language: str,
        width: int | None = None,
        line_count: int | None = None,
        has_speakers: bool = False,
    ) -> None:
        self._format = output_format
        self._has_speakers = has_speakers
        label = _label if output_format == "srt" else lambda speaker: ""  # VTT names speakers in a hidden tag
        width = _LINE_WIDTH if width is None else whole_number("max_line_width", width, 1)
        line_count = _LINE_COUNT if line_count is None else whole_number("max_line_count", line_count, 1)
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

    def cues_as_they_were(self, segments: Sequence[Segment]) -> str:
        return self._format_cues(list(as_they_were(segments, self._subtitles.layout)), first_number=1)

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
                voice = f"<v {html.escape(speaker_name(cue.speaker), quote=False)}>" if cue.speaker else ""
                blocks.append(f"{times}\n{voice}{html.escape(text, quote=False)}\n\n")
            else:
                blocks.append(f"{number}\n{times.replace('.', ',')}\n{_srt_safe(text)}\n\n")
        return "".join(blocks)


def _embedded(line: str) -> str:
    """The line, marked as right-to-left. Players assume left-to-right, and put its last mark at the wrong end."""
    return "\u202b" + line.strip("\u202b\u202c") + "\u202c"


def _flat(text: str) -> str:
    return " ".join(text.split())


def _label(speaker: str | None) -> str:
    return f"{speaker_name(speaker)}: " if speaker else ""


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
    """Puts an invisible word joiner into an arrow or the start of a tag, which may end in a later cue."""
    return re.sub(r"--(?=>)|<(?=/?[A-Za-z])|\{(?=\\)", lambda found: found[0] + "\u2060", text)  # SRT has no escapes
