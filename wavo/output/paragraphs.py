"""Divides a transcript into the paragraphs of a document, with a mark wherever something was not read."""

import bisect
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from wavo.languages import marks_words, space_of
from wavo.notices import NoticeKind
from wavo.output.breaks import break_strength, ends_sentence
from wavo.output.segment import Segment, Word, language_of, speaker_name, timed_words
from wavo.output.transcript import Transcript

_MOST_WORDS = 150  # in a paragraph; twice as many where each character counts as a word
_PAUSE_SECONDS = 2.0  # after a sentence, so long a pause ends a paragraph
_SILENCE_SECONDS = 5.0  # and this one does anywhere
_OFF_CENTRE_COST = 2.0  # in the unit of `break_strength`, of a paragraph that is twice as long as its fair share
_SPAN = re.compile(r" \((at|from) [^()]* s\)$")  # at the end of a notice's message


class Paragraph(NamedTuple):
    start: float
    text: str
    speaker: str | None = None  # as it is shown
    language: str | None = None  # None for a mark, which is wavo's remark and nobody's words


def paragraphs_of(transcript: Transcript) -> list[Paragraph]:
    marks = _marks(transcript)
    starts = [mark.start for mark in marks]
    spoken = [
        replace(segment, language=language_of(segment, transcript.language))
        for segment in transcript.segments
        if segment.text.strip()
    ]
    # A mark follows the segment in which it begins.
    turns = itertools.groupby(spoken, key=lambda segment: (segment.speaker, bisect.bisect_right(starts, segment.start)))
    paragraphs = [paragraph for _, turn in turns for paragraph in _of_turn(list(turn))]
    return sorted(marks + paragraphs, key=lambda paragraph: paragraph.start)


def clock(seconds: float) -> str:
    """The time as a player shows it: 0:05, or 1:02:03."""
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def _marks(transcript: Transcript) -> list[Paragraph]:
    losses = [
        (notice.start, notice.end, _SPAN.sub("", notice.message))
        for notice in transcript.notices
        if notice.kind in (NoticeKind.UNREAD, NoticeKind.DAMAGED)
    ]
    if not losses:  # a transcript of the first release, or one whose notices were deleted
        losses = [(each.start, each.end, "words may be missing") for each in transcript.segments if each.truncated]
    marks = [
        Paragraph(start, f"Unread{f' until {clock(end)}' if end - start >= 1 else ''}: {cause}.")
        for start, end, cause in losses
    ]
    if transcript.partial:
        end = max((segment.end for segment in transcript.segments), default=0.0)
        marks.append(Paragraph(end, "The transcript is unfinished."))
    return sorted(marks, key=lambda mark: mark.start)


def _of_turn(segments: Sequence[Segment]) -> Iterator[Paragraph]:
    """Yields the paragraphs of what one speaker says with nothing in between."""
    speaker = segments[0].speaker and speaker_name(segments[0].speaker)
    words: list[Word] = []
    languages: list[str] = []  # of each word
    for segment in segments:
        first, *rest = timed_words(segment, segment.language)
        words += [replace(first, word=space_of(segment.language) + first.word.lstrip()), *rest]
        languages += [segment.language] * (1 + len(rest))
    pauses = [at for at in range(1, len(words)) if _is_long_pause(words[at - 1], words[at], languages[at - 1])]
    for start, stop in itertools.pairwise([0, *pauses, len(words)]):
        while start < stop:
            end = _best_end(words, start, stop, languages[start])
            text = "".join(word.word for word in words[start:end]).strip()
            yield Paragraph(words[start].start, text, speaker, languages[start])
            start = end


def _is_long_pause(before: Word, after: Word, language: str) -> bool:
    pause = after.start - before.end
    return pause >= _SILENCE_SECONDS or (pause >= _PAUSE_SECONDS and ends_sentence(before.word, language, after.word))


def _best_end(words: Sequence[Word], start: int, stop: int, language: str) -> int:
    """Where the paragraph from `start` ends: after a sentence if it can, and so that those up to `stop` are even."""
    most = _MOST_WORDS if marks_words(language) else 2 * _MOST_WORDS
    if stop - start <= most:
        return stop
    share = (stop - start) / math.ceil((stop - start) / most)

    def merit(at: int) -> tuple[bool, float]:
        before, after = words[at - 1], words[at]
        strength = break_strength(before, after, language) - _OFF_CENTRE_COST * abs((at - start) / share - 1)
        return ends_sentence(before.word, language, after.word), strength

    return max(range(start + most // 4, start + most + 1), key=merit)
