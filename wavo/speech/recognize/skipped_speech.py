"""Finds speech that the model skipped between a hypothesis's words, and merges in the words decoded from it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from wavo.audio.samples import SAMPLE_RATE
from wavo.graph.weights import Floats
from wavo.models.silero import VAD_FRAME
from wavo.output.breaks import ends_sentence, mark_strength
from wavo.speech.chunking.chunk import CLEAR_SPEECH, Chunk, level_of, stretches, vad_frames
from wavo.speech.chunking.vad import CERTAIN, POSSIBLE, PROBABLE, voice_in
from wavo.speech.recognize.hypothesis import LEAST_GUESSED_LOGPROB, Hypothesis
from wavo.speech.words.timed import TimedWord, in_sequence, mean_logprob

_EDGE = vad_frames(0.25)  # VAD frames by which the words on either side may reach into a gap
_MARGIN = vad_frames(0.4)  # VAD frames kept on each side of the speech that is found
_QUIETER_DECIBELS = 10  # speech that is further below the decoded words counts as quiet
_FAINTEST_DECIBELS = 40  # anything further below the words is an echo, or in another room
_LEAST_QUIET_SPEECH = vad_frames(0.25)  # VAD frames of quiet speech in a gap that are worth decoding
_LEAST_LOUD_SPEECH = vad_frames(1.0)  # the same for other speech; less is a hesitation, or a word whose time is wrong
_LEAST_PHRASE = vad_frames(0.15)  # the same for a phrase that stands apart, such as "Hello?"
_APART = vad_frames(0.4)  # VAD frames of pause between such a phrase and any word
_LEAST_UNTRANSLATED = vad_frames(2.5)  # VAD frames worth decoding in a translation, whose word times are only loose
_LEAST_LOGPROB = -1.0  # the mean for each token, above which found words are credible
_STRAY_LEAD = 1.0  # seconds; a word that starts this long before the next may be misplaced
_MOST_STRAYS = 2  # words at the start of a sentence that may be misplaced
_WORD_SECONDS, _LETTER_SECONDS = 0.4, 0.1  # the most that a word takes to say, and that each letter adds
_STRAY_SECONDS = 0.1  # the length that such a word is given, just before the next


def with_word_times_fixed(hypothesis: Hypothesis) -> Hypothesis:
    """Takes words off the skipped speech that cross-attention has put them on, where they would hide it."""
    chunk = hypothesis.chunk
    words = list(hypothesis.words)
    for index in reversed(range(len(words))):  # backwards, since a word that moves may leave the one before it stranded
        word = words[index]
        until = words[index + 1].start if index + 1 < len(words) else chunk.end
        if until - word.start <= _STRAY_LEAD:
            continue
        longest = _WORD_SECONDS + _LETTER_SECONDS * len(word.letters)
        if index + 1 < len(words) and _is_stray(chunk, words, index, longest):
            words[index] = _moved(word, until - _STRAY_SECONDS, until)
        elif _clear_speech_in(chunk, word.start + longest, word.end) >= CLEAR_SPEECH:
            words[index] = _moved(word, word.start, word.start + longest)
    return replace(hypothesis, words=words)


def _is_stray(chunk: Chunk, words: Sequence[TimedWord], index: int, longest: float) -> bool:
    """Whether a word belongs just before the far-off next one: it opens a sentence, or lies on a quieter voice."""
    word, following = words[index : index + 2]
    quiet = chunk.level() - _QUIETER_DECIBELS

    def is_quiet(each: TimedWord) -> bool:
        return level_of(chunk.decibels[_vad_frame(chunk, each.start) : _vad_frame(chunk, each.end) + 1]) < quiet

    if mark_strength(word.text):  # it ends a clause or a sentence, so it belongs with the words before it
        return False
    is_lone_quiet_word = is_quiet(word) and not is_quiet(following) and not (index and is_quiet(words[index - 1]))
    if is_lone_quiet_word:
        between = chunk.part(_vad_frame(chunk, word.start), _vad_frame(chunk, following.start))
        return bool((voice_in(between.samples) > PROBABLE).sum() >= CLEAR_SPEECH)
    before = words[max(index - _MOST_STRAYS, 0) : index]
    opens_sentence = index < _MOST_STRAYS or any(ends_sentence(each.text, each.language) for each in before)
    return opens_sentence and _clear_speech_in(chunk, word.start + longest, following.start) >= _LEAST_LOUD_SPEECH


def _clear_speech_in(chunk: Chunk, start: float, end: float) -> int:  # in VAD frames
    return int((chunk.voice[_vad_frame(chunk, start) : _vad_frame(chunk, end)] > CERTAIN).sum())


def _moved(word: TimedWord, start: float, end: float) -> TimedWord:
    return replace(word, start=start, end=end, attended=(start, end))


def find_skipped_speech(hypothesis: Hypothesis, is_translated: bool) -> Iterator[Chunk]:
    """Yields the speech in the gaps between words. VAD runs afresh on each gap, so louder speech cannot mask it."""
    chunk = hypothesis.chunk
    words = hypothesis.words
    # A chunk with no words is searched only if the VAD did not run, which leaves `voice` all zeros, and it has sound.
    if not words and (chunk.voice.any() or chunk.is_silent):  # one that the VAD judged has had its retries
        return
    decibels = chunk.decibels  # of whole VAD frames only, so it may be one shorter than `chunk.voice`
    times = np.array([(word.start, word.end, *word.attended) for word in words]).reshape(-1, 4)
    bounds = np.maximum(np.round((times - chunk.start) * SAMPLE_RATE / VAD_FRAME), 0).astype(int).tolist()
    is_attended, is_spoken = np.zeros((2, len(chunk.voice)), bool)  # by VAD frame: in a word's attention; in a word
    for first, last, first_attended, stop_attended in bounds:
        is_attended[first_attended:stop_attended] = True
        is_spoken[first : last + 1] = True
    is_attended[len(chunk.voice) - chunk.overlap :] = True  # the next chunk covers the overlap
    words_level = level_of(decibels[is_spoken[: len(decibels)]])
    gap_edges = [0, *(edge for each in bounds for edge in each[:2]), len(decibels)]
    for first, stop in zip(gap_edges[::2], gap_edges[1::2], strict=True):
        stop = min(stop, len(decibels))
        # The VAD is worth running where no word attends, or where a loud sound lies apart from the words.
        apart = decibels[first + _APART if first else 0 : max(stop - _APART, 0)]
        has_loud_sound = apart.max(initial=-np.inf) > words_level - _QUIETER_DECIBELS
        if not has_loud_sound and (~is_attended[first:stop]).sum() < _LEAST_QUIET_SPEECH:
            continue
        if first:  # begin and end at the quietest VAD frames near the neighbouring words
            first += int(decibels[first:stop][:_EDGE].argmin())
        if stop < len(decibels):
            stop -= int(decibels[first:stop][::-1][:_EDGE].argmin())
        gap = chunk.part(first, stop)
        gap = replace(gap, voice=voice_in(gap.samples))
        # The part of the gap that a pause keeps apart from the words, and that no later chunk covers.
        apart_from = _APART if first else 0
        apart_until = min(stop - (_APART if stop < len(decibels) else 0), len(chunk.voice) - chunk.overlap) - first
        for start, end in _sounds(gap.voice):
            sound = gap.part(max(start - _MARGIN, 0), end + _MARGIN)
            quieter = words_level - sound.level()
            is_quiet = quieter > _QUIETER_DECIBELS
            # A chunk has a speaker if the channels are split, and then quiet speech is another channel's voice.
            if quieter > _FAINTEST_DECIBELS or (is_quiet and chunk.speaker):
                continue
            voice = gap.voice[start:end]
            unattended = voice[~is_attended[first + start : first + end]]
            threshold, least = (PROBABLE, _LEAST_QUIET_SPEECH) if is_quiet else (CERTAIN, _LEAST_LOUD_SPEECH)
            is_long = (unattended > threshold).sum() >= (_LEAST_UNTRANSLATED if is_translated else least)
            is_lone = apart_from <= start and end < apart_until and (voice > PROBABLE).sum() >= _LEAST_PHRASE
            if is_long or (is_lone and not is_translated):
                yield sound


def _sounds(voice: Floats) -> list[tuple[int, int]]:
    """The start and stop of each run of possible speech, with its short pauses."""
    sounds: list[tuple[int, int]] = []
    for start, stop in stretches(voice > POSSIBLE):
        if sounds and start - sounds[-1][1] < 2 * _MARGIN:  # so the margins of two sounds never overlap
            start, _ = sounds.pop()
        sounds.append((start, stop))
    return sounds


def merged(hypothesis: Hypothesis, stretch: Chunk, parts: Sequence[Hypothesis]) -> Hypothesis:
    """Adds the credible words decoded from a skipped stretch, and marks the rest of its clear speech as unread."""
    credible = [part for part in parts if _is_credible(part.words)]
    failed = [part.chunk for part in parts if part.truncated or not any(part is other for other in credible)]
    unread = [(chunk.start, chunk.end) for chunk in failed if chunk.has_clear_speech]
    before = [word for word in hypothesis.words if word.start + word.end < stretch.start + stretch.end]  # by middles
    after = hypothesis.words[len(before) :]
    found = _without_repeats(before, [word for part in credible for word in part.words], after)
    unread += [*hypothesis.unread, *(span for part in credible for span in part.unread)]
    return replace(hypothesis.with_words(in_sequence([*before, *found, *after])), unread=sorted(unread))


def _is_credible(words: Sequence[TimedWord]) -> bool:
    """A model is never sure of a word or two that it hears alone, so less is asked of those."""
    return bool(words) and mean_logprob(words) > (_LEAST_LOGPROB if len(words) > 2 else LEAST_GUESSED_LOGPROB)


def _without_repeats(before: list[TimedWord], found: list[TimedWord], after: list[TimedWord]) -> list[TimedWord]:
    """Drops found words that repeat their neighbours: a word that was given the wrong time is decoded twice."""
    found = found[_shared(before, found) :]
    return found[: len(found) - _shared(found, after)]


def _shared(first: Sequence[TimedWord], second: Sequence[TimedWord]) -> int:
    """The number of words that both end `first` and begin `second`."""
    ending, beginning = [word.letters for word in first], [word.letters for word in second]
    counts = range(min(len(first), len(second)), 0, -1)
    return next((count for count in counts if ending[-count:] == beginning[:count]), 0)


def _vad_frame(chunk: Chunk, time: float) -> int:
    return max(vad_frames(time - chunk.start), 0)
