"""Groups words into segments: sentences, or parts of long ones."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from wavo.output.breaks import break_strength, ends_sentence, surely_ends_sentence
from wavo.output.segment import Segment
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.words.timed import TimedWord, mean_logprob, text_of

_PAUSE_SECONDS = 1.0  # a pause this long ends a segment, whatever the punctuation
_LONGEST_SECONDS = 12.0  # a longer sentence is split
_FIRST_LETTER = re.compile(r"(\W*)([^\W\d_])(.*)", re.DOTALL)  # opening marks, the first letter, and the rest


def whole(hypothesis: Hypothesis) -> Segment:
    """The chunk as one segment."""
    chunk = hypothesis.chunk
    return Segment(
        start=chunk.start,
        end=chunk.end,
        text=text_of(hypothesis.words),
        tokens=hypothesis.tokens,
        avg_logprob=sum(hypothesis.logprobs) / max(len(hypothesis.logprobs), 1),
        truncated=hypothesis.truncated,
        words=[timed.word for timed in hypothesis.words],
        speaker=chunk.speaker,
        no_speech_prob=chunk.no_speech_probabilities([(0.0, chunk.seconds)])[0],
        language=hypothesis.language,
    )


def of_words(words: Sequence[TimedWord]) -> Segment:
    public = [timed.word for timed in words]
    return Segment(
        start=public[0].start,
        end=public[-1].end,
        text=text_of(words),
        tokens=[token for timed in words for token in timed.tokens],
        avg_logprob=mean_logprob(words),
        truncated=any(timed.precedes_loss for timed in words),
        words=public,
        speaker=words[0].speaker,
        no_speech_prob=min(timed.no_speech_probability for timed in words),  # it has speech if any word has
        language=words[0].language,
    )


def sentences(words: Sequence[TimedWord]) -> Iterator[Sequence[TimedWord]]:
    first = 0
    for stop, word in enumerate(words, 1):
        if stop == len(words) or _is_break(word, words[stop]):
            yield from _phrases(words[first:stop])
            first = stop


def _is_break(word: TimedWord, following: TimedWord) -> bool:
    """Whether a segment ends here. A small letter shows that the sentence goes on, as in '"Why?" he asked.'"""
    goes_on = following.text.strip()[0].islower() and not following.is_fixed  # a key term's case says nothing
    is_pause = following.start - word.end >= _PAUSE_SECONDS
    is_relabelled = (word.language, word.speaker) != (following.language, following.speaker)
    return (
        is_pause
        or is_relabelled
        or word.precedes_loss
        or (ends_sentence(word.text, word.language, following.text) and not goes_on)
    )


def _phrases(words: Sequence[TimedWord]) -> Iterator[Sequence[TimedWord]]:
    """Halves a long sentence at its most natural break near the middle."""
    count = len(words)
    if count < 2 or words[-1].end - words[0].start <= _LONGEST_SECONDS:
        yield words
        return
    public = [timed.word for timed in words]

    def merit(at: int) -> float:  # a break's strength (about 1 at a comma), less up to 2 for being off centre
        return break_strength(public[at - 1], public[at], words[at].language) - 4 * abs(at / count - 0.5)

    cut = max(range(1, count), key=merit)
    yield from _phrases(words[:cut])
    yield from _phrases(words[cut:])


def with_capitals(words: Sequence[TimedWord], before: str | None = None) -> list[TimedWord]:
    """The words, with a capital at each sentence's start. `before` is the text of the word that precedes them."""
    written = []
    for word in words:
        written.append(_capitalised(word) if before is None or surely_ends_sentence(before, word.language) else word)
        before = word.text
    return written


def _capitalised(word: TimedWord) -> TimedWord:
    """Capitalises the first letter, except in a key term or a word with capitals of its own, such as "iPhone"."""
    parts = _FIRST_LETTER.fullmatch(word.text)
    if not parts or word.is_fixed or not word.text.islower():
        return word
    opening, first, rest = parts.groups()
    return replace(word, text=opening + first.upper() + rest)
