"""Finds speech between a hypothesis's words, and puts its own words among them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from wavo.audio.samples import SAMPLE_RATE
from wavo.models.silero import CHUNK
from wavo.output.breaks import mark_strength
from wavo.speech.chunking.chunk import CLEAR_SPEECH, Piece, chunks, level_of
from wavo.speech.chunking.vad import CERTAIN, POSSIBLE, SURE, voice_in
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.words.timed import SpeltWord, in_sequence, mean_logprob

_EDGE = chunks(0.25)  # the words on either side may reach so far into a gap
_MARGIN = chunks(0.4)
_QUIETER_DECIBELS = 10
_FAINTEST_DECIBELS = 40  # below the words: an echo, or another room
_LEAST_QUIET_SPEECH = chunks(0.25)
_LEAST_LOUD_SPEECH = chunks(1.0)  # less is a hesitation, or a word whose time is wrong
_LEAST_UNTRANSLATED = chunks(2.5)  # the words of a translation keep only loosely to the sounds
_LEAST_LOGPROB = -1.0
_STRAY_LEAD, _STRAY_SECONDS = 1.0, 0.1  # by which it comes before the next word; and what it is given there


def with_strays_returned(hypothesis: Hypothesis) -> Hypothesis:
    """The first word after a voice that the model passed over looks at that voice, and so takes its time."""
    piece, words = hypothesis.piece, list(hypothesis.words)
    quiet = piece.level() - _QUIETER_DECIBELS

    def is_quiet(index: int) -> bool:
        word = hypothesis.words[index]
        return level_of(piece.decibels[_chunk(piece, word.start) : _chunk(piece, word.end) + 1]) < quiet

    for index, (word, following) in enumerate(itertools.pairwise(hypothesis.words)):
        is_early = following.start - word.start > _STRAY_LEAD and not mark_strength(word.text)
        if is_early and is_quiet(index) and not is_quiet(index + 1) and not (index and is_quiet(index - 1)):
            between = piece.part(_chunk(piece, word.start), _chunk(piece, following.start))
            if (voice_in(between.samples) > SURE).sum() >= CLEAR_SPEECH:
                start, end = following.start - _STRAY_SECONDS, following.start
                words[index] = replace(word, start=start, end=end, attended=(start, end))
    return replace(hypothesis, words=words)


def passed_over(hypothesis: Hypothesis, is_translated: bool) -> Iterator[Piece]:
    """Each is judged by a detector that has heard nothing louder."""
    piece, words = hypothesis.piece, hypothesis.words
    if not words:
        return
    decibels = piece.decibels
    times = np.array([(word.start, word.end, *word.attended) for word in words])
    bounds = np.maximum(np.round((times - piece.start) * SAMPLE_RATE / CHUNK), 0).astype(int).tolist()
    is_attended, is_spoken = np.zeros((2, len(piece.voice)), bool)
    for first, last, first_attended, stop_attended in bounds:
        is_attended[first_attended:stop_attended] = is_spoken[first : last + 1] = True
    is_attended[len(piece.voice) - piece.overlap :] = True  # by the next piece
    spoken = decibels[is_spoken[: len(decibels)]]
    edges = [0, *(edge for each in bounds for edge in each[:2]), len(decibels)]
    for first, stop in zip(edges[::2], edges[1::2], strict=True):
        stop = min(stop, len(decibels))
        if stop - first < _LEAST_QUIET_SPEECH or (~is_attended[first:stop]).sum() < _LEAST_QUIET_SPEECH:
            continue
        first += int(decibels[first:stop][:_EDGE].argmin()) if first else 0
        stop -= int(decibels[first:stop][::-1][:_EDGE].argmin()) if stop < len(decibels) else 0
        quieter = level_of(spoken) - level_of(decibels[first:stop])
        is_quiet = quieter > _QUIETER_DECIBELS
        if quieter > _FAINTEST_DECIBELS or (is_quiet and piece.speaker):  # in a channel, it is another's voice
            continue
        gap = piece.part(first, stop)
        voice = voice_in(gap.samples)
        threshold, least = (SURE, _LEAST_QUIET_SPEECH) if is_quiet else (CERTAIN, _LEAST_LOUD_SPEECH)
        if ((voice > threshold) & ~is_attended[first:stop]).sum() >= (_LEAST_UNTRANSLATED if is_translated else least):
            voiced = np.flatnonzero(voice > POSSIBLE).tolist()
            yield replace(gap, voice=voice).part(max(voiced[0] - _MARGIN, 0), voiced[-1] + _MARGIN)


def merged(hypothesis: Hypothesis, stretch: Piece, parts: Sequence[Hypothesis]) -> Hypothesis:
    """With the credible words of a stretch that it had passed over, and with the rest as unread."""
    credible = [part for part in parts if part.words and mean_logprob(part.words) > _LEAST_LOGPROB]
    failed = [part.piece for part in parts if part.truncated or not any(part is other for other in credible)]
    unread = [(piece.start, piece.end) for piece in failed if piece.has_clear_speech]
    before = [word for word in hypothesis.words if word.start + word.end < stretch.start + stretch.end]
    after = hypothesis.words[len(before) :]
    found = _without_echoes(before, [word for part in credible for word in part.words], after)
    words = in_sequence([*before, *found, *after])
    return replace(
        hypothesis,
        tokens=list(itertools.chain.from_iterable(word.tokens for word in words)),
        logprobs=list(itertools.chain.from_iterable(word.logprobs for word in words)),
        words=words,
        unread=sorted([*hypothesis.unread, *unread, *(span for part in credible for span in part.unread)]),
    )


def _without_echoes(before: list[SpeltWord], found: list[SpeltWord], after: list[SpeltWord]) -> list[SpeltWord]:
    """A word that was read, but given the wrong time, is found again."""
    found = found[_shared(before, found) :]
    return found[: len(found) - _shared(found, after)]


def _shared(first: Sequence[SpeltWord], second: Sequence[SpeltWord]) -> int:
    """How many words end the one and begin the other."""
    ending, beginning = [word.letters for word in first], [word.letters for word in second]
    counts = range(min(len(first), len(second)), 0, -1)
    return next((count for count in counts if ending[-count:] == beginning[:count]), 0)


def _chunk(piece: Piece, time: float) -> int:
    return max(chunks(time - piece.start), 0)
