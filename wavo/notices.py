"""What a user should know about a recording, as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from wavo.errors import warn

Remedy = Mapping[str, str | int | bool]


class NoticeKind(StrEnum):
    DAMAGED = "damaged"  # audio is lost
    REPAIRED = "repaired"  # a fault was worked around
    UNREAD = "unread"  # some of the file was not read
    NO_SPEECH = "no_speech"
    TRACK = "track"  # which of several tracks was read
    CHANNELS = "channels"  # the channels may have been mixed, split or read wrongly
    SPEAKERS = "speakers"  # fewer were found than were stated
    LANGUAGE = "language"  # the speech or the track's tag is in another language


_WARNED_KINDS = (NoticeKind.DAMAGED, NoticeKind.REPAIRED, NoticeKind.UNREAD)
_MERGE_SECONDS = 2.0  # like notices this close together become one, since damage comes in bursts
_MOST_WARNINGS = 10  # for one recording


@dataclass(frozen=True, kw_only=True)
class Notice:
    kind: NoticeKind
    message: str  # one line, without the recording's name, and with no advice
    start: float  # in seconds
    end: float
    remedy: Remedy = field(default_factory=dict, hash=False)  # keywords of `transcribe` that may help, if any

    @property
    def is_warning(self) -> bool:
        """Whether it is also issued as a WavoWarning."""
        return self.kind in _WARNED_KINDS


def no_speech(start: float, end: float) -> Notice:
    return Notice(kind=NoticeKind.NO_SPEECH, message="no speech was found", start=round(start, 3), end=round(end, 3))


@dataclass
class _Entry:
    kind: NoticeKind
    message: str
    start: float | None
    end: float | None
    remedy: Remedy


class Notices:
    """Collects a recording's notices, and merges those of one kind and cause that lie close together."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._latest: dict[object, _Entry] = {}  # by kind and message, or by kind alone for damage

    def add(
        self,
        kind: NoticeKind,
        message: str,
        start: float | None = None,
        end: float | None = None,
        remedy: Remedy | None = None,
    ) -> None:
        """Adds a notice, or extends a recent one. A missing `start` or `end` stands for the recording's."""
        key = kind if kind == NoticeKind.DAMAGED else (kind, message)  # damage shows itself in several ways at once
        latest = self._latest.get(key)
        if not latest or (latest.end is not None and (start or 0) > latest.end + _MERGE_SECONDS):
            self._latest[key] = _Entry(kind, message, start, end, remedy or {})
            self._entries.append(self._latest[key])
        elif latest.end is not None:  # None means that it already lasts to the recording's end
            latest.end = None if end is None else max(latest.end, end)
            latest.message = message  # the last sign of damage says most: a torn packet comes before "cut short"

    def take(self, start: float = 0.0, end: float = 0.0) -> list[Notice]:
        """Removes and returns the notices, in order of time. `start` and `end` are the span that was read."""
        entries = self._entries
        self._entries = []
        self._latest = {}
        notices = []
        for entry in entries:
            first = float(start if entry.start is None else entry.start)
            last = float(max(end if entry.end is None else entry.end, first))
            message = f"{entry.message} {_span(first, last)}" if entry.kind in _WARNED_KINDS else entry.message
            notices.append(
                Notice(kind=entry.kind, message=message, start=round(first, 3), end=round(last, 3), remedy=entry.remedy)
            )
        return sorted(notices, key=lambda notice: notice.start)


def warn_of(notices: Sequence[Notice], name: str) -> None:
    warned = [notice for notice in notices if notice.is_warning]
    for notice in warned[:_MOST_WARNINGS]:
        warn(f"{name}: {notice.message}")
    if rest := warned[_MOST_WARNINGS:]:
        warn(f"{name}: {len(rest)} more places are damaged, repaired or unread {_span(rest[0].start, rest[-1].end)}")


def _span(start: float, end: float) -> str:
    return f"(at {start:.1f} s)" if end - start < 0.1 else f"(from {start:.1f} to {end:.1f} s)"
