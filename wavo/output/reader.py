"""Opens a JSON transcript of wavo's or openai-whisper's, which a person may have corrected."""

import collections
import itertools
import json
import math
import os
import re
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, Self

from wavo.errors import WavoError, reason, warn
from wavo.languages import UNDETERMINED, code_of, marks_words
from wavo.notices import Notice
from wavo.output.corrections import is_reworded, reconciled
from wavo.output.transcript import Segment, Transcript, Word, compression_ratio, valid_unicode

# Takes values out of JSON that a person may have edited, and names the place of any that is wrong.

_LATEST_SECONDS = 10**9
_REQUIRED: Any = object()


class JsonObject:
    """A key that is null counts as absent."""

    def __init__(self, value: object, file_name: str, place: str = "") -> None:
        if not isinstance(value, dict):
            raise WavoError(f"{file_name}: {place or 'a transcript'} must be an object, {{…}}, not {_shown(value)}")
        self.fields: dict[str, Any] = value
        self._file_name, self.place = file_name, place

    def text(self, key: str, default: str = _REQUIRED) -> str:
        return _printable(self._get(key, (str,), "text in quotes", default))

    def name(self, key: str) -> str | None:
        """Text or a whole number, if there is any."""
        return _printable(str(self._get(key, (str, int), "text in quotes", ""))).strip() or None

    def flag(self, key: str) -> bool:
        return bool(self._get(key, (bool,), "true or false", False))

    def score(self, key: str, default: float) -> float:
        """Whisper can write NaN, which is not JSON and must not be passed on."""
        value = float(str(self._get(key, (int, float), "a number", default)))  # by way of text, nothing overflows
        return value if math.isfinite(value) else default

    def seconds(self, key: str, default: float = _REQUIRED) -> float:
        value = self._get(key, (int, float), "a number of seconds", default)
        if not 0 <= value <= _LATEST_SECONDS:
            self._refuse(key, f"must be from 0 to {_LATEST_SECONDS:,} seconds, not {_shown(value)}")
        return float(value)

    def span(self) -> tuple[float, float]:
        start, end = self.seconds("start"), self.seconds("end")
        if end < start:
            self._refuse("end", f"is {end}, which is before its start, {start}")
        return start, end

    def whole_numbers(self, key: str) -> list[int]:
        values = self._get(key, (list,), "a list", [])
        if any(type(value) not in (int, float) or value % 1 for value in values):
            self._refuse(key, f"must hold whole numbers, not {_shown(values)}")
        return list(map(int, values))

    def objects(self, key: str, *, is_required: bool = False) -> list[Self]:
        values = self._get(key, (list,), "a list", _REQUIRED if is_required else [])
        place = self._place_of(key)
        return [type(self)(value, self._file_name, f"{place}[{index}]") for index, value in enumerate(values)]

    def _get(self, key: str, types: tuple[type, ...], wanted: str, default: object) -> Any:
        value = self.fields.get(key)
        if value is None:
            return self._refuse(key, "is missing") if default is _REQUIRED else default
        if type(value) not in types:
            self._refuse(key, f"must be {wanted}, not {_shown(value)}")
        return value

    def _place_of(self, key: str) -> str:
        return f"{self.place}.{key}" if self.place else key

    def _refuse(self, key: str, fault: str) -> NoReturn:
        raise WavoError(f"{self._file_name}: {self._place_of(key)} {fault}")


def _printable(text: str) -> str:
    """A control character would break a subtitle or a row of a table."""
    return re.sub("[\x00-\x1f\x7f-\x9f]", " ", valid_unicode(text))


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return valid_unicode(text if len(text) <= 40 else text[:40] + "…")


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
