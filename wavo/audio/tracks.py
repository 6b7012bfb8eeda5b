"""Chooses one of a file's audio tracks, and reports the choice."""

from collections.abc import Iterator, Sequence
from typing import Any

from wavo.arguments import whole_number
from wavo.audio.timeline import Remark
from wavo.errors import AudioError
from wavo.languages import AUTO, NAMES, language_code
from wavo.notices import NoticeKind

_NO_LANGUAGE = ("", "und", "unk", "mul", "mis", "zxx")  # tags that name no single language
_DEFAULT = 0x1  # FFmpeg's disposition flag for the default track
_COMMENTARY = 0x8 | 0x100  # FFmpeg's flags for a commentary, and for a description for the blind


def checked_track(track: object) -> int | None:
    return None if track is None else whole_number("track", track, 1)


def require_track(name: str, wanted: int | None, count: int) -> None:
    if not count:
        raise AudioError(f"{name}: it has no audio track")
    if wanted and wanted > count:
        raise AudioError(f"{name}: track {wanted} was asked for, but it has only {count}")


def best_track(tracks: Sequence[Any], languages: Sequence[str]) -> int:
    """Returns a track's number, from 1. It prefers, in order: decodable, in `languages`, no commentary, the default."""

    def merit(number: int) -> tuple[bool, ...]:
        track = tracks[number - 1]
        disposition = int(getattr(track, "disposition", 0))  # PyAV 14 lacks it
        is_in_language = language_code(_tag(track)) in languages
        return bool(track.codec_context), is_in_language, not disposition & _COMMENTARY, bool(disposition & _DEFAULT)

    return max(range(1, len(tracks) + 1), key=merit)


def remarks_on(tracks: Sequence[Any], number: int, was_asked_for: bool, languages: Sequence[str]) -> Iterator[Remark]:
    if len(tracks) > 1 and not was_asked_for:
        names = [f"{index} ({_tag(track)})" if _tag(track) else str(index) for index, track in enumerate(tracks, 1)]
        chosen = names.pop(number - 1)
        message = f"audio track {chosen} was read, and not {' or '.join(names)}"
        first_unread = 2 if number == 1 else 1
        yield Remark(NoticeKind.TRACK, message, remedy={"track": first_unread})
    tag = _tag(tracks[number - 1])
    if languages and AUTO not in languages and (code := language_code(tag)) in NAMES and code not in languages:
        message = f"the track is tagged {tag!r}, but the model's language is {' or '.join(map(repr, languages))}"
        yield Remark(NoticeKind.LANGUAGE, message, remedy={"language": code})


def _tag(track: Any) -> str:  # the track's language tag, or ""
    tag = (track.language or "").strip().lower()[:12]  # a generous bound, since messages quote the tag
    return "" if tag in _NO_LANGUAGE else tag
