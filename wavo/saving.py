"""Transcribes recordings and saves each as it finishes. Named files and archives share this loop."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import wavo

T = TypeVar("T")


def transcribe_and_save(
    model: wavo.Transcriber,
    audios: Iterable[Any],
    keywords: Mapping[str, Any],  # for `iter_transcripts`
    save: Callable[[int, wavo.Transcript, str | None], T],
    on_stop: Callable[[int, list[wavo.Segment]], object] | None,
    on_segment: Callable[[int, wavo.Segment], object] | None = None,
) -> Iterator[T]:
    """Yields what `save` returns for each recording, given its index, its transcript and any error in reading it.

    If Ctrl-C or a fault ends the work, `on_stop` gets the segments of the recording that was under way.
    """
    errors: dict[int, str] = {}
    unsaved: dict[int, list[wavo.Segment]] = {}

    def keep(index: int, segment: wavo.Segment) -> None:
        unsaved.setdefault(index, []).append(segment)
        if on_segment:
            on_segment(index, segment)

    def on_error(index: int, error: wavo.AudioError) -> None:
        errors[index] = str(error)

    segment_callback = keep if on_stop else on_segment
    transcripts = model.iter_transcripts(audios, on_error=on_error, on_segment=segment_callback, **keywords)
    try:
        for index, transcript in transcripts:
            unsaved.pop(index, None)
            error = errors.pop(index, None)
            try:
                saved = save(index, transcript, error)
            except KeyboardInterrupt:  # the transcript is complete, so save it again before stopping
                save(index, transcript, error)
                raise
            yield saved
    finally:
        if on_stop and unsaved:
            on_stop(*unsaved.popitem())


def unfinished(segments: list[wavo.Segment], source: str | None) -> wavo.Transcript:
    """The partial transcript of a recording that was stopped after these segments."""
    duration = max(segment.end for segment in segments)
    return wavo.Transcript(segments=segments, duration=duration, source=source, partial=True)


@dataclass(frozen=True, kw_only=True)
class Style:
    """The command line's options for the content of every output file."""

    keeps_words: bool = False  # whether JSON has the words' times; subtitles always use them
    layout: Mapping[str, int] = field(default_factory=dict)  # any `max_line_width` and `max_line_count`
    speaker_names: Sequence[str] = ()

    def named(self, transcript: wavo.Transcript, name: str) -> wavo.Transcript:
        """The transcript with its speakers' names. Speaker "2" gets the second; unnumbered ones go by first word."""
        found = list(dict.fromkeys(segment.speaker for segment in transcript.segments if segment.speaker))
        is_numbered = any(speaker.isdecimal() for speaker in found)
        speakers = map(str, range(1, len(self.speaker_names) + 1)) if is_numbered else found
        names = {speaker: new for speaker, new in zip(speakers, self.speaker_names, strict=False) if new}
        if self.speaker_names and len(found) != len(self.speaker_names) and transcript.text and not transcript.partial:
            speakers_found = f"its speakers are {', '.join(found):.100}" if found else "it has no speakers"
            warnings.warn(
                f"{name}: {speakers_found}, but the names are for {len(self.speaker_names)}", wavo.WavoWarning, 1
            )
        segments = [replace(each, speaker=names.get(each.speaker or "", each.speaker)) for each in transcript.segments]
        return replace(transcript, segments=segments) if names else transcript

    def text(self, transcript: wavo.Transcript, output_format: str) -> str:
        """What is printed for the format. Markdown stands in for DOCX."""
        output_format = "md" if output_format == "docx" else output_format
        return wavo.format_transcript(self._shown(transcript, output_format), output_format, **self.layout)

    def encoded(self, transcript: wavo.Transcript, output_format: str) -> bytes:
        shown = self._shown(transcript, output_format)
        wavo.write_transcript(shown, file := io.BytesIO(), output_format, overwrite=True, **self.layout)
        return file.getvalue()

    def settings_for(self, output_format: str) -> dict[str, Any]:
        """Those of these options that change an output in this format."""
        settings: dict[str, Any] = {"speaker_names": list(self.speaker_names)} if self.speaker_names else {}
        if output_format == "json" and self.keeps_words:
            settings["word_timestamps"] = True
        return settings | (dict(self.layout) if output_format in ("srt", "vtt") else {})

    def write(self, transcript: wavo.Transcript, path: Path, output_format: str, overwrite: bool) -> None:
        shown = self._shown(transcript, output_format)
        wavo.write_transcript(shown, path, output_format, overwrite=overwrite, **self.layout)

    def _shown(self, transcript: wavo.Transcript, output_format: str) -> wavo.Transcript:
        if output_format != "json" or self.keeps_words:
            return transcript
        return replace(transcript, segments=[replace(segment, words=[]) for segment in transcript.segments])
