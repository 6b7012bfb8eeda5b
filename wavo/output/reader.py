"""Reads a saved transcript, which a person may have corrected: wavo's or openai-whisper's JSON, or subtitles."""

import collections
import io
import itertools
import json
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Annotated, Any

import msgspec

from wavo.errors import UsageError, WavoError, reason, warn
from wavo.fs import open_text
from wavo.languages import UNDETERMINED, language_code, marks_words
from wavo.notices import Notice, NoticeKind
from wavo.output import markers
from wavo.output.cues import has_cues, read_cues
from wavo.output.segment import LATEST_SECONDS, Segment, Word, is_reworded, reconciled
from wavo.output.transcript import Transcript, compression_ratio, printable

File = str | os.PathLike[str] | IO[bytes] | IO[str]

_MOST_MEGABYTES = 100  # days of speech, with word times
# No real transcript of that size comes near these. They bound the memory, since an empty object takes only 2 bytes.
_MOST_SEGMENTS, _MOST_BRACKETS = 500_000, 2_000_000
_HARMLESS_OVERLAP_SECONDS = 0.5  # one speaker's segments may overlap this much without a warning

# The JSON's shape. An optional key that is null counts as absent, and unknown keys are passed over.
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=LATEST_SECONDS)]


class _Span(msgspec.Struct):
    start: _Seconds
    end: _Seconds

    def __post_init__(self) -> None:
        if self.end < self.start:
            raise ValueError(f"The end is {self.end}, which is before the start, {self.start}")


class _Word(_Span):
    word: str
    probability: float | None = None


class _Segment(_Span):
    text: str
    tokens: list[Annotated[float, msgspec.Meta(multiple_of=1)]] | None = None  # some tools write 5.0 for 5
    avg_logprob: float | None = None
    no_speech_prob: float | None = None
    truncated: bool | None = None
    words: list[_Word] | None = None
    speaker: str | int | None = None
    language: str | None = None
    lines: list[str] | None = None
    id: Any = None  # this and the next are only compared, in `_shows_correction`, so no value is refused
    compression_ratio: Any = None


class _Notice(msgspec.Struct):
    kind: NoticeKind
    message: str
    start: _Seconds
    end: _Seconds
    remedy: dict[str, str | int | bool] | None = None


class _Document(msgspec.Struct):
    segments: Annotated[list[_Segment], msgspec.Meta(max_length=_MOST_SEGMENTS)]
    text: str | None = None
    language: str | None = None
    duration: _Seconds | None = None
    notices: list[_Notice] | None = None
    source: str | None = None
    partial: bool | None = None
    translated_from: str | None = None
    model: Any = None  # other programs have these two in shapes of their own, which are passed over
    options: Any = None


def read_transcript(source: File | Mapping[str, Any], /) -> Transcript:
    """Reads JSON, SRT or VTT from a path or an open file; or the dict that `Transcript.to_dict` gives.

    Where a segment's text or times disagree with its words, the words are changed to match.
    """
    name = _name_of(source)
    if isinstance(source, Mapping):
        return _of_json(source, name)
    text = _text_of(source, name)
    if text.lstrip().startswith(("{", "[")) or name.lower().endswith(".json"):
        return _of_json(_parsed(text, name), name)
    if not (has_cues(text) or name.lower().endswith((".srt", ".vtt"))):  # silence gives an empty SRT
        raise WavoError(f"{name}: it is not a transcript in JSON, SRT or VTT")
    is_partial = isinstance(source, str | os.PathLike) and markers.is_marked(name)
    return replace(read_cues(text, name, _MOST_SEGMENTS), partial=is_partial)


def _of_json(values: object, name: str) -> Transcript:
    try:
        document = msgspec.convert(values, _Document)
    except (msgspec.ValidationError, OverflowError, UnicodeError) as error:
        raise WavoError(f"{name}: {error}") from error
    language = _language(document.language, UNDETERMINED)
    segments = [_segment(entry, language) for entry in document.segments]
    last_end = max((segment.end for segment in segments), default=0.0)
    transcript = Transcript(
        segments=[reconciled(segment, language) for segment in sorted(segments, key=lambda each: each.start)],
        duration=last_end if document.duration is None else document.duration,
        language=language,
        notices=list(map(_notice, document.notices or ())),
        source=_printable(document.source) or None,
        partial=bool(document.partial),
        translated_from=_printable(document.translated_from) or None,
        model=printable(document.model) if isinstance(document.model, str) else None,
        options=_options(document.options),
    )
    if document.text and not any(map(_shows_correction, document.segments, segments, itertools.count())):
        _warn_of_unused_text(name, _printable(document.text), segments)
    _warn_of_overlap(name, transcript.segments)
    return transcript


def _name_of(source: File | Mapping[str, Any]) -> str:
    if isinstance(source, str) and source.lstrip().startswith('{"') and not os.path.exists(source):  # noqa: PTH110
        raise UsageError("a string is taken for a path; give the text of a transcript as io.StringIO(text)")
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if not (isinstance(source, Mapping) or hasattr(source, "read")):
        raise UsageError(f"a transcript is read from a path, an open file or a dict, not {source!r:.40}")
    name = getattr(source, "name", "transcript")
    return "stdin" if name == 0 else str(name)  # a file opened by descriptor is named by it


def _text_of(file: File, name: str) -> str:
    try:
        data = _contents(file)
        if len(data) > _MOST_MEGABYTES * 10**6:
            raise WavoError(f"{name}: a transcript may have at most {_MOST_MEGABYTES} MB")
        if data.startswith(b"PK\3\4"):
            raise WavoError(f"{name}: a document cannot be read back; correct the JSON, SRT or VTT")
        return open_text(io.BytesIO(data), "surrogatepass").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        needed = "a transcript in JSON, SRT or VTT is needed, saved as UTF-8"
        raise WavoError(f"{name}: line {line}: not UTF-8 text; {needed}") from error
    except (OSError, ValueError) as error:
        raise WavoError(f"{name}: {reason(error)}") from error


def _parsed(text: str, name: str) -> object:
    if text.count("{") + text.count("[") > _MOST_BRACKETS:
        raise WavoError(f"{name}: a JSON transcript may have at most {_MOST_BRACKETS:,} objects and lists")
    try:
        return json.loads(text, strict=False, object_pairs_hook=_with_unique_keys)  # a string may hold a raw line break
    except json.JSONDecodeError as error:
        raise WavoError(f"{name}: line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise WavoError(f"{name}: {reason(error)}") from error


def _contents(file: File) -> bytes:
    """The file's bytes, up to a little past the limit."""
    if isinstance(file, str | os.PathLike):
        with Path(file).open("rb") as opened:
            return _contents(opened)
    data = bytearray()
    while len(data) <= _MOST_MEGABYTES * 10**6 and (part := file.read(1 << 20)):
        data += part.encode(errors="surrogatepass") if isinstance(part, str) else part
    return bytes(data)


def _with_unique_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Returns a JSON object as a dict, and refuses a repeated key, as where an edit has run two segments together."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        key, _ = collections.Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f'one object has "{key}" twice, the second time as {fields[key]!r:.40}')
    return fields


def _segment(entry: _Segment, language: str) -> Segment:
    words = [
        Word(_printable(word.word), word.start, word.end, _finite(word.probability, 1.0)) for word in entry.words or ()
    ]
    return Segment(
        start=entry.start,
        end=entry.end,
        text=_printable(entry.text).strip(),
        tokens=list(map(int, entry.tokens or ())),
        avg_logprob=_finite(entry.avg_logprob, 0.0),
        truncated=bool(entry.truncated),
        words=words,
        speaker=_printable(entry.speaker).strip() or None,
        no_speech_prob=_finite(entry.no_speech_prob, 0.0),
        language=_language(entry.language, language),
        lines=[" ".join(printable(line).split()) for line in entry.lines or () if printable(line).strip()],
    )


def _language(stated: str | None, default: str) -> str:
    """The language as stated; or its code, if spaces do not mark its words.

    Whisper may write "Chinese", and the rules for such languages go by code.
    """
    language = default if stated is None else _printable(stated)
    return language if marks_words(language_code(language)) else language_code(language)


def _options(stated: object) -> dict[str, Any]:
    try:
        return dict(json.loads(msgspec.json.encode(msgspec.convert(stated, dict[str, str | int | float | bool]))))
    except (msgspec.ValidationError, UnicodeError):
        return {}


def _notice(entry: _Notice) -> Notice:
    message = _printable(entry.message)
    return Notice(kind=entry.kind, message=message, start=entry.start, end=entry.end, remedy=entry.remedy or {})


def _printable(value: str | int | None) -> str:
    return "" if value is None else printable(str(value))


def _finite(score: float | None, default: float) -> float:
    """The score, or else the default. Whisper can write NaN, which is not JSON and must not be passed on."""
    return score if score is not None and math.isfinite(score) else default


def _shows_correction(entry: _Segment, segment: Segment, index: int) -> bool:
    """Whether the segment was visibly edited or moved, which explains a top-level "text" that differs."""
    is_ours = entry.truncated is not None  # only wavo writes this key, and a compression ratio for each segment's text
    has_other_ratio = is_ours and entry.compression_ratio not in (None, compression_ratio(segment.text))
    return is_reworded(segment) or has_other_ratio or entry.id not in (None, index)


def _warn_of_unused_text(name: str, whole_text: str, segments: list[Segment]) -> None:
    """Warns if the top-level text differs from the segments'. Spaces are ignored, since languages and tools differ."""
    used = (letter for segment in segments for letter in segment.text if not letter.isspace())
    letters = ((place, letter) for place, letter in enumerate(whole_text) if not letter.isspace())
    # If either runs out first, the filler differs from any letter; for `letters`, it also points at the text's end.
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
