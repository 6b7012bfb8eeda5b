"""Language identification for one recording or stream, and notices of speech in another language."""

import collections
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from wavo.audio.samples import SAMPLE_RATE
from wavo.languages import AUTO, NAMES, UNDETERMINED
from wavo.models.silero import VAD_FRAME
from wavo.notices import Notice, NoticeKind
from wavo.speech.chunking.chunk import Chunk, vad_frames
from wavo.speech.chunking.vad import PROBABLE
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.recognize.recognizer import (
    Attempt,
    EncoderCache,
    LanguageQuery,
    Plan,
    Recognizer,
    Steps,
    detect_language,
)
from wavo.speech.words.timed import Span

_DECISIVE_SECONDS = 2.0  # the lead, in sure speech, that settles the language; a greeting or a jingle must not do so
_SURE_PROBABILITY = 0.9  # of a language, above which a chunk is surely in it
# Given a chunk with two languages, Whisper confidently names either, or a third. So only a long chunk's opening votes.
_OPENING = vad_frames(8.0)  # VAD frames of speech
_LONG_SPEECH = vad_frames(11.0)  # a chunk with more VAD frames of speech is long

# Speech is suspect if its negative log-likelihood (NLL, in nats) exceeds a drift for each token, plus a threshold.
_LEAST_TOKENS = 12  # needed to judge a whole recording
_WHOLE_DRIFT = 1 / 3  # for a whole recording; hard speech in the right language stays under it
_WHOLE_THRESHOLD = 3.0  # allows for a name or two
_PART_DRIFT = 0.45  # for a part of one; it is higher, since any long recording has hard stretches
_PART_THRESHOLD = 12.0
_CONFIDENT_NLL = 0.2  # a chunk with less than this for each token is confident
_CONFIDENT_SHARE = 0.25  # with this share of tokens in confident chunks, not all speech is in another language


class _Vote(NamedTuple):
    """The likeliest language of some speech."""

    language: str
    probability: float
    seconds: float  # of that speech


class LanguageId:
    """Holds the spoken language: the one that was given, or else the one that the first chunks vote for."""

    def __init__(self, recognizer: Recognizer) -> None:
        self._recognizer = recognizer
        self._given = recognizer.decoding.language
        self._votes: dict[tuple[int, str | None], _Vote] = {}  # by offset and speaker, so a growing phrase counts once
        self._others: dict[str, Span] = {}  # for each other language that was heard, from its first speech to its last
        self._mismatch = LanguageMismatch(self.language)
        self.is_awaited = False  # whether the latest chunk's vote is still to come; the next chunk must wait for it

    @property
    def language(self) -> str:
        return self._given or _leader(self._votes.values())[0]

    @property
    def written(self) -> str:
        """The language of the text, which differs in a translation."""
        return self._recognizer.decoding.written(self.language)

    def plan(self, attempt: Attempt, decoding: Callable[[Attempt], Plan], is_checked: bool) -> Plan:
        """Identifies the chunk's language if need be, and then runs the plan `decoding` in the spoken language.

        If `is_checked`, a chunk that is surely in another language has that as its hypotheses' `sounds_like`.
        """
        sounds_like = None
        is_undecided = self._is_undecided(attempt.chunk)
        if self._recognizer.model.detector and (is_undecided or is_checked):
            attempt = attempt._replace(encoder_cache=attempt.encoder_cache or EncoderCache())
            vote = yield from self._identify(attempt, is_undecided)
            if is_checked and vote and _is_certain(vote) and vote.language != self.language:
                sounds_like = vote.language
        written = self.written
        hypotheses = yield from decoding(attempt._replace(language=self.language))
        return [replace(each, language=written, sounds_like=sounds_like or each.sounds_like) for each in hypotheses]

    def add(self, hypothesis: Hypothesis) -> None:
        """Takes a final hypothesis into account for the notices."""
        if other := hypothesis.sounds_like:
            start, end = self._others.get(other, (hypothesis.chunk.start, 0.0))
            self._others[other] = start, max(end, hypothesis.chunk.end)
        if self._recognizer.model.is_unsure_of_other_languages:
            self._mismatch.add(hypothesis)

    def notices(self) -> list[Notice]:
        return self._mismatch.notices() + [self._notice(other, *span) for other, span in self._others.items()]

    def _is_undecided(self, chunk: Chunk) -> bool:
        """Whether the language is still undecided, without this chunk's own vote."""
        _, lead = _leader(vote for key, vote in self._votes.items() if key != (chunk.offset, chunk.speaker))
        return not self._given and lead < _DECISIVE_SECONDS

    def _identify(self, attempt: Attempt, is_undecided: bool) -> Steps[_Vote | None]:
        """Returns the whole chunk's vote. While the language is undecided, also counts its opening's vote."""
        chunk = attempt.chunk
        queries = [LanguageQuery(chunk, attempt.context, attempt.encoder_cache)]  # it shares the decoding's encoder run
        if is_undecided:
            self.is_awaited = True
            queries = [*map(LanguageQuery, _opening(chunk)), *queries]
        answers = yield from detect_language(queries)
        if is_undecided:
            if vote := _vote_of(queries[0].chunk, answers[0]):
                self._votes[chunk.offset, chunk.speaker] = vote
            self.is_awaited = False
        return _vote_of(chunk, answers[-1])

    def _notice(self, other: str, start: float, end: float) -> Notice:
        message = (
            f"speech between {start:.0f} and {end:.0f} s sounds like {NAMES.get(other, other).title()}, but was read "
            f"as {self.language}, so its text may be translated or invented"
        )
        return _language_notice(message, start, end, remedy=other)


class LanguageMismatch:
    """Finds speech in another language than a monolingual model's, by its tokens' negative log-likelihood.

    The model then writes fluent text that nobody said, and only its low confidence shows it. The whole recording is
    judged by its mean, and its parts by a CUSUM: a running sum of the NLL above the drift, from 0 to the threshold.
    """

    def __init__(self, language: str) -> None:
        self._language = language
        self._tokens = 0
        self._confident_tokens = 0
        self._nll = 0.0
        self._start = self._end = 0.0
        self._cusum = 0.0
        self._cusum_start = 0.0  # when it last left zero
        self._parts: dict[float, float] = {}  # the end of each part that reached the threshold, by its start

    def add(self, hypothesis: Hypothesis) -> None:
        chunk = hypothesis.chunk
        count = len(hypothesis.logprobs)
        nll = -sum(hypothesis.logprobs)
        if not count:
            return
        if not self._tokens:
            self._start = chunk.start
        self._end = max(self._end, chunk.end)
        self._tokens += count
        self._nll += nll
        if nll < _CONFIDENT_NLL * count:
            self._confident_tokens += count
        if not self._cusum:
            self._cusum_start = chunk.start
        self._cusum = min(max(self._cusum + nll - _PART_DRIFT * count, 0.0), _PART_THRESHOLD)
        if self._cusum == _PART_THRESHOLD:
            self._parts[self._cusum_start] = chunk.end

    def notices(self) -> list[Notice]:
        is_unlikely = self._tokens >= _LEAST_TOKENS and self._nll > _WHOLE_DRIFT * self._tokens + _WHOLE_THRESHOLD
        is_only_in_parts = self._parts and self._confident_tokens > _CONFIDENT_SHARE * self._tokens
        if is_unlikely and not is_only_in_parts:
            return [self._notice("the speech", self._start, self._end)]
        parts = self._parts.items()
        return [self._notice(f"the speech from {start:.0f} to {end:.0f} s", start, end) for start, end in parts]

    def _notice(self, subject: str, start: float, end: float) -> Notice:
        message = (
            f"{subject} is probably in another language than the model's ({self._language}), or too unclear, so its "
            "text may be invented"
        )
        return _language_notice(message, start, end, remedy=AUTO)


def _language_notice(message: str, start: float, end: float, remedy: str) -> Notice:
    return Notice(
        kind=NoticeKind.LANGUAGE, message=message, start=round(start, 3), end=round(end, 3), remedy={"language": remedy}
    )


def _opening(chunk: Chunk) -> list[Chunk]:
    """The first seconds of a long chunk's speech; nothing of a short chunk."""
    speech = (chunk.voice > PROBABLE).nonzero()[0]
    return [chunk.part(0, int(speech[_OPENING]))] if len(speech) > _LONG_SPEECH else []


def _vote_of(chunk: Chunk, probabilities: dict[str, float]) -> _Vote | None:
    if not probabilities:
        return None
    language = max(probabilities, key=probabilities.__getitem__)
    speech_seconds = int((chunk.voice > PROBABLE).sum()) * VAD_FRAME / SAMPLE_RATE
    return _Vote(language, probabilities[language], speech_seconds or chunk.seconds)


def _is_certain(vote: _Vote) -> bool:
    return vote.seconds >= _DECISIVE_SECONDS and vote.probability > _SURE_PROBABILITY


def _leader(votes: Iterable[_Vote]) -> tuple[str, float]:
    """The language with the most evidence, and its lead: in seconds of speech, weighted by their certainty."""
    evidence = collections.defaultdict[str, float](float)
    for vote in votes:
        evidence[vote.language] += vote.seconds * vote.probability**2
    ranked = [*sorted(evidence.values(), reverse=True), 0.0, 0.0]
    return max(evidence, key=evidence.__getitem__, default=UNDETERMINED), ranked[0] - ranked[1]
