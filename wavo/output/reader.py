"""Opens a JSON transcript of wavo's or openai-whisper's, which a person may have corrected."""

import collections
import itertools
import json
import os
from pathlib import Path
from typing import BinaryIO

from wavo.errors import WavoError, reason, warn
from wavo.languages import UNDETERMINED, code_of, marks_words
from wavo.notices import Notice
from wavo.output.corrections import is_reworded, reconciled
from wavo.output.json_object import JsonObject
from wavo.output.transcript import Segment, Transcript, Word, compression_ratio

_MOST_MEGABYTES = 100  # days of speech, with word times
_HARMLESS_OVERLAP_SECONDS = 0.5


def read_transcript(path: str | os.PathLike[str] | BinaryIO, /) -> Transcript:
    """Reads a JSON transcript from a path or a binary file. A segment's text and times win over its words'."""
    name = _name_of(path)
    document = JsonObject(_parsed(path, name), name)
    language = document.text("language", UNDETERMINED)
    language = language if marks_words(code_of(language)) else code_of(language)  # Whisper may write its name
    entries = document.objects("segments", is_required=True)
    segments = [_segment(entry, language) for entry in entries]
    transcript = Transcript(
        segments=[reconciled(segment) for segment in sorted(segments, key=lambda it: it.start)],
        duration=document.seconds("duration", max((segment.end for segment in segments), default=0.0)),
        language=language,
        notices=list(map(_notice, document.objects("notices"))),
        source=document.text("source", "") or None,
        partial=document.flag("partial"),
        translated_from=document.text("translated_from", "") or None,
    )
    whole_text = document.text("text", "")
    if whole_text and not any(map(_shows_correction, entries, segments, range(len(entries)))):
        _warn_of_unused_text(name, whole_text, segments)
    _warn_of_overlap(name, transcript.segments)
    return transcript


def _name_of(file: str | os.PathLike[str] | BinaryIO) -> str:
    name = os.fspath(file) if isinstance(file, str | os.PathLike) else getattr(file, "name", "transcript")
    return "stdin" if name == 0 else str(name)


def _parsed(file: str | os.PathLike[str] | BinaryIO, name: str) -> object:
    try:
        data = _contents(file)
        if len(data) > _MOST_MEGABYTES * 10**6:
            raise WavoError(f"{name}: a JSON transcript may have at most {_MOST_MEGABYTES} MB")
        return json.loads(data, strict=False, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise WavoError(f"{name}: line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise WavoError(f"{name}: line {line}: not UTF-8 text; a JSON transcript is needed, saved as UTF-8") from error
    except (OSError, ValueError, RecursionError) as error:
        raise WavoError(f"{name}: {reason(error)}") from error


def _contents(file: str | os.PathLike[str] | BinaryIO) -> bytes:
    """Stops once it is past the limit."""
    if isinstance(file, str | os.PathLike):
        with Path(file).open("rb") as opened:
            return _contents(opened)
    data = bytearray()
    while len(data) <= _MOST_MEGABYTES * 10**6 and (part := file.read(1 << 20)):
        data += part
    return bytes(data)


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Deleting the braces between two segments would otherwise drop the first in silence."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'one object has "{key}" twice, the second time as {fields[key]!r:.40}')
    return fields


def _segment(entry: JsonObject, language: str) -> Segment:
    start, end = entry.span()
    return Segment(
        start=start,
        end=end,
        text=entry.text("text").strip(),
        tokens=entry.whole_numbers("tokens"),
        avg_logprob=entry.score("avg_logprob", 0.0),
        truncated=entry.flag("truncated"),
        words=[
            Word(word.text("word"), *word.span(), word.score("probability", 1.0)) for word in entry.objects("words")
        ],
        speaker=entry.name("speaker"),
        no_speech_prob=entry.score("no_speech_prob", 0.0),
        language=language,
    )


def _notice(entry: JsonObject) -> Notice:
    start, end = entry.seconds("start"), entry.seconds("end")
    return Notice(kind=entry.text("kind"), message=entry.text("message"), start=start, end=end)


def _shows_correction(entry: JsonObject, segment: Segment, index: int) -> bool:
    """Whether the segment was visibly edited or moved, which explains why the whole text differs."""
    ratio = compression_ratio(segment.text)
    is_ours = "truncated" in entry.fields  # Whisper's ratio is not of one segment
    has_other_ratio = is_ours and entry.fields.get("compression_ratio", ratio) != ratio
    is_numbered_otherwise = entry.fields.get("id", index) != index
    return is_reworded(segment) or has_other_ratio or is_numbered_otherwise


def _warn_of_unused_text(name: str, whole_text: str, segments: list[Segment]) -> None:
    """Spaces do not count, since scripts and programs differ in them."""
    used = (letter for segment in segments for letter in segment.text if not letter.isspace())
    letters = ((place, letter) for place, letter in enumerate(whole_text) if not letter.isspace())
    for (place, letter), other in itertools.zip_longest(letters, used, fillvalue=(len(whole_text), "")):
        if letter != other:
            near = " ".join(whole_text[max(place - 20, 0) : place + 20].split())
            warn(f'{name}: the top-level "text" differs from the segments near "{near}"; only the segments are used')
            return


def _warn_of_overlap(name: str, segments: list[Segment]) -> None:
    ends: dict[str | None, float] = {}
    for segment in segments:
        if segment.text:
            if segment.start < ends.get(segment.speaker, 0.0) - _HARMLESS_OVERLAP_SECONDS:
                advice = "subtitles show them in turn, unless they have different speakers"
                warn(f"{name}: the segment at {segment.start} s begins before the one before it ends; {advice}")
            ends[segment.speaker] = segment.end
