"""Makes timed words of tokens. A word's times are the span of its tokens' frames, trimmed to where there is sound."""

import bisect
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from wavo.audio.samples import SAMPLE_RATE
from wavo.languages import UNDETERMINED
from wavo.models.silero import VAD_FRAME
from wavo.output.segment import Word
from wavo.speech.chunking.chunk import Chunk, stretches, with_edges
from wavo.speech.chunking.vad import POSSIBLE, PROBABLE
from wavo.tokens.tokenizer import Tokenizer
from wavo.tokens.words import split_words

Span = tuple[float, float]  # start and end, in seconds

_CLOSING = re.compile(r"\W*$")  # the punctuation at a word's end
_TICK = 0.01  # seconds: the resolution of word times
_PAUSE_TICKS = 15  # the shortest pause, which is longer than the closure of a stop consonant
_LEAST_TICKS = 2  # the shortest word
_TICKS_AT_ONCE = 400  # few enough to stay in the processor's cache
_DETECTOR_DELAY_TICKS = 25  # the most by which the VAD is late to notice speech


@dataclass(frozen=True, kw_only=True)
class TimedWord:
    """A word, with what its segment will need to know. Times are the recording's."""

    text: str  # with the space before it
    start: float
    end: float
    attended: Span  # the span of its tokens' frames, before pauses are trimmed off
    tokens: list[int]
    logprobs: list[float]
    no_speech_probability: float
    is_fixed: bool = False  # spelt as a key term was typed
    is_sought: bool = False  # a key term that the model did not find by itself, so its low probability means nothing
    precedes_loss: bool = False  # words are missing after it, since it ends a hypothesis that was truncated
    language: str = UNDETERMINED
    speaker: str | None = None  # its channel, or the one whose voice it has

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2

    @property
    def letters(self) -> str:
        return letters_of(self.text)

    @property
    def word(self) -> Word:
        probability = sum(map(math.exp, self.logprobs)) / len(self.logprobs)
        return Word(self.text, round(self.start, 3), round(self.end, 3), round(probability, 3))


def timed_words(
    tokenizer: Tokenizer, language: str, chunk: Chunk, tokens: list[int], logprobs: list[float], spans: Sequence[Span]
) -> list[TimedWord]:
    """Groups tokens into words. `spans` are the tokens' times in the chunk; with none, each word spans the chunk."""
    spellings = split_words(tokenizer, tokens, language)
    if spans:  # a word's span leaves out its closing punctuation, whose tokens begin at `silent`
        attended = [(spans[spelling.first][0], spans[spelling.silent - 1][1]) for spelling in spellings]
        trimmed = _trim_to_sound(attended, chunk)
    else:
        attended = trimmed = [(0.0, chunk.seconds)] * len(spellings)
    origin = chunk.start
    no_speech = chunk.no_speech_probabilities(trimmed)
    words = zip(spellings, trimmed, attended, no_speech, strict=True)
    return [
        TimedWord(
            text=spelling.text,
            start=origin + start,
            end=origin + end,
            attended=(origin + first, origin + last),
            tokens=tokens[spelling.first : spelling.stop],
            logprobs=logprobs[spelling.first : spelling.stop],
            no_speech_probability=probability,
            language=language,
        )
        for spelling, (start, end), (first, last), probability in words
    ]


def letters_of(text: str) -> str:
    """The text's letters and digits in lower case, by which two decodings of a word are compared."""
    return "".join(filter(str.isalnum, text)).lower()


def with_closing_of(other: str, text: str) -> str:
    """The word's text, with the punctuation that ends the other in place of its own."""
    return _CLOSING.sub("", text, count=1) + other[len(_CLOSING.sub("", other, count=1)) :]


def text_of(words: Sequence[TimedWord]) -> str:
    return "".join(word.text for word in words).strip()


def mean_logprob(words: Sequence[TimedWord]) -> float:
    logprobs = [logprob for word in words for logprob in word.logprobs]
    return sum(logprobs) / max(len(logprobs), 1)


def in_sequence(words: Sequence[TimedWord]) -> list[TimedWord]:
    """Returns the words with their times adjusted, so that none begins before the previous one has ended."""
    ordered = list(words[:1])
    for word in words[1:]:
        earliest = ordered[-1].end
        ordered.append(replace(word, start=earliest, end=max(word.end, earliest)) if word.start < earliest else word)
    return ordered


def _trim_to_sound(spans: Sequence[Span], chunk: Chunk) -> list[Span]:
    """Cuts each span to its longest stretch between pauses, since time warping gives every pause to some word."""
    pauses = _pauses(chunk)
    sounds = stretches(~pauses)
    trimmed = []
    earliest = 0  # the tick at which the word before ended
    length = len(pauses)
    sound_starts, sound_ends = [low for low, _ in sounds], [high for _, high in sounds]
    for index, (start, end) in enumerate(spans):
        latest = max(length - (len(spans) - index) * _LEAST_TICKS, 0)  # leaves room for the words to come
        first = min(max(round(start / _TICK), earliest), latest)
        stop = min(max(round(end / _TICK), first + _LEAST_TICKS), latest + _LEAST_TICKS)
        if overlapping := sounds[bisect.bisect_right(sound_ends, first) : bisect.bisect_left(sound_starts, stop)]:
            clipped = [(max(first, low), min(stop, high)) for low, high in overlapping]
            first, stop = max(clipped, key=lambda stretch: stretch[1] - stretch[0])
        earliest = min(stop, length)
        trimmed.append((first * _TICK, earliest * _TICK))
    return trimmed


def _pauses(chunk: Chunk) -> NDArray[np.bool_]:
    """For each tick, whether it lies in a long stretch of quiet, or of breath."""
    samples = chunk.samples
    size = round(_TICK * SAMPLE_RATE)
    ticks = samples[: len(samples) // size * size].reshape(-1, size)
    power = np.empty(len(ticks), np.float32)
    for first in range(0, len(ticks), _TICKS_AT_ONCE):
        # Pre-emphasis: differences between samples lift the weak, high consonants.
        part = ticks[first : first + _TICKS_AT_ONCE].reshape(-1)
        steps = np.empty_like(part)
        np.subtract(part[1:], part[:-1], out=steps[1:])
        by_tick = steps.reshape(-1, size)[:, 1:]  # drops each tick's step from the one before, and the unset steps[0]
        power[first : first + _TICKS_AT_ONCE] = np.vecdot(by_tick, by_tick)
    decibels = 10 * np.log10(power + 1e-20)
    pauses = np.zeros(len(ticks), bool)
    if len(ticks):
        floor, loud = np.sort(decibels)[[len(ticks) // 20, len(ticks) * 9 // 10]]  # the 5th and 90th percentiles
        floor = max(floor, loud - 45)  # at most 45 dB down, lest digital silence set it
        smoothed = np.convolve(with_edges(decibels, 1), np.ones(3) / 3, "valid")
        is_quiet = smoothed < floor + 0.4 * (loud - floor)  # in the lowest 40% of the range
        if chunk.voice.any():  # the VAD has run
            # It tells a loud breath from a word, but about one VAD frame late, hence the + 1.
            voice = np.interp(np.arange(len(ticks)) * size / VAD_FRAME + 1, np.arange(len(chunk.voice)), chunk.voice)
            is_quiet |= (voice < PROBABLE) & (decibels < loud - 10)  # a breath: no voice, and 10 dB below the vowels
            is_quiet[: max(int((voice > POSSIBLE).argmax()) - _DETECTOR_DELAY_TICKS, 0)] = True  # before speech
        for first, stop in stretches(is_quiet):
            pauses[first:stop] = stop - first >= _PAUSE_TICKS or first == 0 or stop == len(ticks)
    return pauses
