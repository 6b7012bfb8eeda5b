"""The language of one recording or stream: given, or detected from its first speech."""

import collections
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from wavo.audio.samples import SAMPLE_RATE
from wavo.languages import AUTO, NAMES, UNDETERMINED
from wavo.notices import Notice
from wavo.speech.doubt import Doubt
from wavo.speech.hypothesis import Hypothesis
from wavo.speech.recognition import Plan
from wavo.speech.recognizer import Attempt, Hearing, Recognizer
from wavo.speech.silero import CHUNK
from wavo.speech.voice import SURE

_DECISIVE_LEAD = 2.0  # seconds of certain speech; a greeting or a jingle must not decide for all that follows
_CERTAIN_LOGPROB = math.log(0.9)


class Spoken:
    def __init__(self, recognizer: Recognizer) -> None:
        self._recognizer, self._given = recognizer, recognizer.decoding.language
        self._guesses: dict[tuple[int, str | None], Hypothesis] = {}  # by piece: a phrase that grows counts once
        self._doubt = Doubt(self.language)
        self.is_awaited = False  # until the latest piece's guess is in, the next cannot be planned

    @property
    def language(self) -> str:
        return self._given or _leader(self._guesses.values())[0]

    @property
    def written(self) -> str:
        return self._recognizer.speller(self.language).language

    def plan(self, attempt: Attempt, read: Callable[[Attempt], Plan]) -> Plan:
        """Asks for the piece's language first, until earlier ones have settled it. Both share one encoder run."""
        key = attempt.piece.offset, attempt.piece.speaker
        _, lead = _leader(guess for other, guess in self._guesses.items() if other != key)
        if self._recognizer.model.detector and lead < _DECISIVE_LEAD:
            attempt, self.is_awaited = attempt._replace(hearing=attempt.hearing or Hearing()), True
            (guess,) = yield [attempt._replace(language=AUTO)]
            self._guesses |= {key: guess} if guess.logprobs else {}
            self.is_awaited = False
        written = self.written
        hypotheses = yield from read(attempt._replace(language=self.language))
        return [replace(hypothesis, language=written) for hypothesis in hypotheses]

    def add(self, hypothesis: Hypothesis) -> None:
        """A model that cannot tell languages apart shows a wrong one only by its doubt."""
        if not self._recognizer.model.detector:
            self._doubt.add(hypothesis)

    def notices(self) -> list[Notice]:
        heard, lead = _leader(self._guesses.values())
        sure = [g.piece for g in self._guesses.values() if g.language == heard and g.logprobs[0] > _CERTAIN_LOGPROB]
        if heard == self.language or lead < _DECISIVE_LEAD or not sure:
            return self._doubt.notices()
        message = (
            f"the speech sounds like {NAMES.get(heard, heard).title()} ({heard}), but was read as {self.language}, so "
            "its text may be translated or invented; --language auto reads it as it sounds"
        )
        return [Notice(kind="language", message=message, start=round(sure[0].start, 3), end=round(sure[-1].end, 3))]


def _leader(guesses: Iterable[Hypothesis]) -> tuple[str, float]:
    """The language with the most evidence, and by how much it leads."""
    evidence = collections.defaultdict[str, float](float)
    for guess in guesses:
        piece = guess.piece
        seconds = int((piece.voice > SURE).sum()) * CHUNK / SAMPLE_RATE or piece.seconds
        evidence[guess.language] += seconds * math.exp(2 * guess.logprobs[0])
    first, second, *_ = *sorted(evidence.values(), reverse=True), 0.0, 0.0
    return max(evidence, key=evidence.__getitem__, default=UNDETERMINED), first - second
