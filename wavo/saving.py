"""Transcribes recordings and saves each as it finishes. Named files and archives share this loop."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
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

    keeps_words: bool  # whether JSON has the words' times; subtitles always use them
    layout: Mapping[str, int]  # the keywords `max_line_width` and `max_line_count`, for subtitles

    def text(self, transcript: wavo.Transcript, output_format: str) -> str:
        return wavo.format_transcript(self._shown(transcript, output_format), output_format, **self.layout)

    def write(self, transcript: wavo.Transcript, path: Path, output_format: str, overwrite: bool) -> None:
        shown = self._shown(transcript, output_format)
        wavo.write_transcript(shown, path, output_format, overwrite=overwrite, **self.layout)

    def _shown(self, transcript: wavo.Transcript, output_format: str) -> wavo.Transcript:
        if output_format != "json" or self.keeps_words:
            return transcript
        return replace(transcript, segments=[replace(segment, words=[]) for segment in transcript.segments])
