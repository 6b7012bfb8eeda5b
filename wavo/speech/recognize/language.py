"""Language identification for one recording or stream, and notices of speech in another language."""

import collections
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from wavo.audio.samples import SAMPLE_RATE
from wavo.languages import AUTO, NAMES, UNDETERMINED
from wavo.models.silero import VAD_FRAME
from wavo.notices import Notice
from wavo.speech.chunking.chunk import Chunk, vad_frames
from wavo.speech.chunking.vad import SURE
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.recognize.recognizer import Attempt, EncoderCache, Plan, Recognizer
from wavo.speech.words.timed import Span

# The language of one recording or stream: given, or detected from its first speech; and speech in any other.

_DECISIVE_SECONDS = 2.0  # of certain speech; a greeting or a jingle must not decide for all that follows
_CERTAIN_LOGPROB = math.log(0.9)
# Of a window with two languages, Whisper names either, or a third, and is sure. So a long chunk's opening decides.
_OPENING, _LONG_SPEECH = vad_frames(8.0), vad_frames(11.0)


class LanguageId:
    def __init__(self, recognizer: Recognizer) -> None:
        self._recognizer, self._given = recognizer, recognizer.decoding.language
        self._guesses: dict[tuple[int, str | None], Hypothesis] = {}  # by chunk: a phrase that grows counts once
        self._others: dict[str, Span] = {}  # from each other language's first speech to its last
        self._mismatch = LanguageMismatch(self.language)
        self.is_awaited = False  # until the latest chunk's guess is in, the next cannot be planned

    @property
    def language(self) -> str:
        return self._given or _leader(self._guesses.values())[0]

    @property
    def written(self) -> str:
        return self._recognizer.speller(self.language).language

    def plan(self, attempt: Attempt, read: Callable[[Attempt], Plan], is_checked: bool) -> Plan:
        """Asks for the chunk's language first, to settle it or to check it. That shares the reading's encoder run."""
        key, sounds_like = (attempt.chunk.offset, attempt.chunk.speaker), None
        _, lead = _leader(guess for other, guess in self._guesses.items() if other != key)
        is_open = not self._given and lead < _DECISIVE_SECONDS
        if self._recognizer.model.detector and (is_open or is_checked):
            attempt, openings = attempt._replace(encoder_cache=attempt.encoder_cache or EncoderCache()), []
            if is_open:
                self.is_awaited, openings = True, [Attempt(opening, AUTO) for opening in _opening(attempt.chunk)]
            guesses = yield [*openings, attempt._replace(language=AUTO)]
            if is_open:
                self._guesses |= {key: guesses[0]} if guesses[0].logprobs else {}
                self.is_awaited = False
            if is_checked and _is_certain(guesses[-1]) and guesses[-1].language != self.language:
                sounds_like = guesses[-1].language
        written = self.written
        hypotheses = yield from read(attempt._replace(language=self.language))
        return [replace(each, language=written, sounds_like=sounds_like or each.sounds_like) for each in hypotheses]

    def add(self, hypothesis: Hypothesis) -> None:
        if other := hypothesis.sounds_like:
            start, end = self._others.get(other, (hypothesis.chunk.start, 0.0))
            self._others[other] = start, max(end, hypothesis.chunk.end)
        if self._recognizer.model.is_unsure_of_other_languages:
            self._mismatch.add(hypothesis)

    def notices(self) -> list[Notice]:
        return self._mismatch.notices() + [self._notice(other, *span) for other, span in self._others.items()]

    def _notice(self, other: str, start: float, end: float) -> Notice:
        message = (
            f"speech between {start:.0f} and {end:.0f} s sounds like {NAMES.get(other, other).title()}, but was read "
            f"as {self.language}, so its text may be translated or invented; --language {other} reads it as it sounds"
        )
        return Notice(kind="language", message=message, start=round(start, 3), end=round(end, 3))


def _opening(chunk: Chunk) -> list[Chunk]:
    """None of a short chunk."""
    speech = (chunk.voice > SURE).nonzero()[0]
    return [chunk.part(0, int(speech[_OPENING]))] if len(speech) > _LONG_SPEECH else []


def _speech_seconds(chunk: Chunk) -> float:
    return int((chunk.voice > SURE).sum()) * VAD_FRAME / SAMPLE_RATE or chunk.seconds


def _is_certain(guess: Hypothesis) -> bool:
    return _speech_seconds(guess.chunk) >= _DECISIVE_SECONDS and max(guess.logprobs, default=-1) > _CERTAIN_LOGPROB


def _leader(guesses: Iterable[Hypothesis]) -> tuple[str, float]:
    """The language with the most evidence, and by how much it leads."""
    evidence = collections.defaultdict[str, float](float)
    for guess in guesses:
        evidence[guess.language] += _speech_seconds(guess.chunk) * math.exp(2 * guess.logprobs[0])
    first, second, *_ = *sorted(evidence.values(), reverse=True), 0.0, 0.0
    return max(evidence, key=evidence.__getitem__, default=UNDETERMINED), first - second


# Given another language, the model writes fluent text that nobody said. Only its own doubt gives that away.

_LEAST_TOKENS = 12
_USUAL_SURPRISE = 1 / 3  # of a token, in nats: hard speech in the right language stays under it
_ALLOWANCE = 3.0  # for a name or two
# Any long recording has hard stretches, so more is asked of a part.
_USUAL_SURPRISE_IN_PART, _ALLOWANCE_IN_PART = 0.45, 12.0
_CALM_SURPRISE, _CALM_SHARE = 0.2, 0.25  # with so many tokens in chunks that calm, not all of the speech is in doubt


class LanguageMismatch:
    def __init__(self, language: str) -> None:
        self._language = language
        self._tokens, self._calm_tokens, self._surprise = 0, 0, 0.0
        self._start = self._end = 0.0
        self._excess, self._excess_since = 0.0, 0.0  # of the latest stretch that was more surprising than usual
        self._parts: dict[float, float] = {}  # the end of each doubtful part, by its start

    def add(self, hypothesis: Hypothesis) -> None:
        chunk, count, surprise = hypothesis.chunk, len(hypothesis.logprobs), -sum(hypothesis.logprobs)
        if not count:
            return
        self._start, self._end = self._start if self._tokens else chunk.start, max(self._end, chunk.end)
        self._tokens, self._surprise = self._tokens + count, self._surprise + surprise
        self._calm_tokens += count if surprise < _CALM_SURPRISE * count else 0
        self._excess_since = self._excess_since if self._excess else chunk.start
        self._excess = min(max(self._excess + surprise - _USUAL_SURPRISE_IN_PART * count, 0.0), _ALLOWANCE_IN_PART)
        if self._excess == _ALLOWANCE_IN_PART:
            self._parts[self._excess_since] = chunk.end

    def notices(self) -> list[Notice]:
        is_doubtful = self._tokens >= _LEAST_TOKENS and self._surprise > _USUAL_SURPRISE * self._tokens + _ALLOWANCE
        if is_doubtful and not (self._parts and self._calm_tokens > _CALM_SHARE * self._tokens):
            return [self._notice("the speech", self._start, self._end)]
        return [
            self._notice(f"the speech from {start:.0f} to {end:.0f} s", start, end)
            for start, end in self._parts.items()
        ]

    def _notice(self, subject: str, start: float, end: float) -> Notice:
        message = (
            f"{subject} is probably in another language than the model's ({self._language}), or too unclear, so its "
            "text may be invented; with no -m, --language auto detects the language and reads it with Whisper"
        )
        return Notice(kind="language", message=message, start=round(start, 3), end=round(end, 3))
