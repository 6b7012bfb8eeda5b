"""Language identification: has each stretch of a recording or a stream read in the language that it was spoken in.

It goes in three steps, each dearer and rarer than the last. A trigger, which costs almost nothing, finds the utterances
that may be in another language. Brief checks by Whisper tell where the language switches. A full window of Whisper
then confirms each switch.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from wavo.languages import AUTO, ENGLISH, NAMES, UNDETERMINED
from wavo.notices import Notice
from wavo.speech.chunking.chunk import Chunk
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.recognize.mismatch import LanguageMismatch, language_notice
from wavo.speech.recognize.recognizer import (
    Attempt,
    EncoderCache,
    LanguageQuery,
    Odds,
    Plan,
    Recognizer,
    Steps,
    detect_language,
    pause,
    together,
)
from wavo.speech.recognize.stretches import Stretch, Utterance, joined, likeliest, share_of, stretches_of, utterances_of
from wavo.speech.words.timed import Span, TimedWord, mean_logprob

Decode = Callable[[Attempt], Plan]

_DOUBTFUL_LOGPROB = -0.4  # an English model's mean for an utterance, below which it may be in another language
_LEAST_WORDS_PER_SECOND = 1.0  # of speech; with fewer, an English model may have passed over another language
_LEAST_DOUBTFUL_SECONDS = 0.5  # of speech; less cannot be identified
_TELLING_PROBABILITY = 0.8  # of a language, by an utterance's own frames, that needs no check
# To confirm a switch, a full window must give the new language this probability, and so many times the old one's.
_SWITCH_PROBABILITY, _SWITCH_RATIO = 0.3, 10.0
_SURE_PROBABILITY, _SURE_SECONDS = 0.9, 2.0  # of a language that was not allowed, and of its speech, for a notice


@dataclass
class _Outcome:
    """The language in which a chunk ends, once it is known. The next chunk's plan waits for it."""

    language: str | None = None
    offset: int = -1  # of the chunk; negative for the outcome that stands before the first
    before: "_Outcome | None" = None  # kept for the latest chunk, which a stream plans again as it grows


class LanguageId:
    """Follows the language of one recording or stream, from chunk to chunk."""

    def __init__(self, recognizer: Recognizer) -> None:
        self._recognizer = recognizer
        self._choice = choice = recognizer.decoding.languages
        self.can_switch = not choice.only and bool(recognizer.model.detector or recognizer.multilingual)
        is_open = self.can_switch and not recognizer.multilingual
        is_unknown = is_open or not choice.codes
        self.first_choice = UNDETERMINED if is_unknown else choice.only or ENGLISH  # before any speech is heard
        self.language = self.first_choice  # of the latest final words
        self._outcomes: dict[str | None, _Outcome] = {}  # of the latest chunk of each speaker
        self._seconds = collections.defaultdict[str, float](float)  # of each spoken language
        self._others: dict[tuple[str, str], Span] = {}  # by the language that was heard, and the one it was read as
        self._mismatch = LanguageMismatch(self.first_choice)
        self._is_unconfirmed = not recognizer.multilingual

    @property
    def most_spoken(self) -> str:
        return max(self._seconds, key=self._seconds.__getitem__, default=self.first_choice)

    def plan(self, attempt: Attempt, decode: Decode) -> Plan:
        """Runs `decode` on each stretch of the chunk, in its language. Chunks must be planned in order.

        The attempt's context, draft and encoded audio serve only if the whole chunk is in the attempt's language.
        """
        if not self.can_switch:
            return self._in_given_language(attempt, decode)
        return _ChunkPlan(self._recognizer, attempt, decode, self._next_outcome(attempt.chunk)).run(self.language)

    def plan_in_one_language(self, attempt: Attempt, decode: Decode) -> Plan:
        """Runs `decode` on the whole chunk, in the attempt's language, or else in the one that seems likeliest."""
        language = self.first_choice if attempt.language == UNDETERMINED else attempt.language
        if language == UNDETERMINED and self.can_switch:
            attempt = attempt._replace(encoder_cache=EncoderCache())
            ((odds,),) = yield from detect_language([LanguageQuery(attempt.chunk, encoder_cache=attempt.encoder_cache)])
            language = likeliest(odds, self._choice) or _any_allowed(self._recognizer)
        return _labelled(self._recognizer, (yield from decode(attempt._replace(language=language))), language)

    def resume(self, chunk: Chunk, language: str) -> None:
        """Takes the place of `plan` for a chunk that an earlier run has read, and that ends in this language."""
        self._next_outcome(chunk).language = language

    def add(self, hypothesis: Hypothesis) -> None:
        """Takes a final hypothesis into account."""
        chunk = hypothesis.chunk
        if hypothesis.words:
            self.language = hypothesis.spoken
            self._seconds[hypothesis.spoken] += hypothesis.words[-1].end - hypothesis.words[0].start
        if hypothesis.sounds_like:
            key = hypothesis.sounds_like, hypothesis.spoken
            start, end = self._others.get(key, (chunk.start, 0.0))
            self._others[key] = start, max(end, chunk.end)
        if self._recognizer.model.is_unsure_of_other_languages:
            self._mismatch.add(hypothesis)
            self._is_unconfirmed |= hypothesis.is_unconfirmed

    def notices(self) -> list[Notice]:
        misread = [_misread_notice(*languages, *span) for languages, span in self._others.items()]
        return (self._mismatch.notices() if self._is_unconfirmed else []) + misread

    def _next_outcome(self, chunk: Chunk) -> _Outcome:
        latest = self._outcomes.get(chunk.speaker) or _Outcome(self.first_choice)
        before = latest.before if latest.offset == chunk.offset else latest
        latest.before = None  # or the chain would keep every outcome alive
        self._outcomes[chunk.speaker] = _Outcome(offset=chunk.offset, before=before)
        return self._outcomes[chunk.speaker]

    def _in_given_language(self, attempt: Attempt, decode: Decode) -> Plan:
        odds: Odds = {}
        if self._recognizer.model.detector:  # the check shares the decoding's encoder run, so it is nearly free
            attempt = attempt._replace(encoder_cache=attempt.encoder_cache or EncoderCache())
            query = LanguageQuery(attempt.chunk, context=attempt.context, encoder_cache=attempt.encoder_cache)
            ((odds,),) = yield from detect_language([query])
        return _labelled(self._recognizer, (yield from decode(attempt)), attempt.language, odds)


class _ChunkPlan:
    """Finds the stretches of one chunk, and decodes them. Its result never depends on how far other plans have come."""

    def __init__(self, recognizer: Recognizer, attempt: Attempt, decode: Decode, outcome: _Outcome) -> None:
        self._recognizer = recognizer
        self._choice = recognizer.decoding.languages
        self._attempt = attempt
        self._chunk = attempt.chunk
        self._decode = decode
        self._outcome = outcome
        assert outcome.before
        self._before = outcome.before
        self._utterances = utterances_of(attempt.chunk)
        self._odds: dict[int, Odds] = {}  # of the utterances that have been identified, by index
        self._english: list[Hypothesis] = []  # the English model's reading of the whole chunk, once it has been made

    def run(self, expected: str) -> Plan:
        """`expected` is a guess at the language before the chunk. It only tells which work is worth beginning early."""
        if self._recognizer.model.detector:
            yield from self._identify_by_own_frames()
        elif (yield from self._stays_english(expected)):
            self._outcome.language = ENGLISH
            return self._english
        before = yield from self._language_before()
        odds = [self._odds[index] for index in range(len(self._utterances))]
        found = stretches_of(self._chunk, self._utterances, odds, self._choice, before, self._before.offset < 0)
        attempts = yield from self._confirmed(found, before)
        self._outcome.language = attempts[-1].language
        readings = yield from together([self._read(attempt) for attempt in attempts])
        return [hypothesis for reading in readings for hypothesis in reading]

    def _language_before(self) -> Steps[str]:
        while self._before.language is None:
            yield from pause()
        return self._before.language

    def _identify_by_own_frames(self) -> Steps[None]:
        """Whisper's trigger: an utterance whose frames, in the chunk's encoder run, leave its language unsure."""
        attempt = self._attempt = self._attempt._replace(encoder_cache=self._attempt.encoder_cache or EncoderCache())
        is_alone = len(self._utterances) == 1 and not len(attempt.context.samples)
        parts = [] if is_alone else [utterance.speech for utterance in self._utterances]
        query = LanguageQuery(self._chunk, parts, context=attempt.context, encoder_cache=attempt.encoder_cache)
        ((whole, *own),) = yield from detect_language([query])
        for index, odds in enumerate(own or [whole]):
            if is_alone or max(odds.values(), default=1.0) >= _TELLING_PROBABILITY:
                self._odds[index] = odds
        yield from self._check(range(len(self._utterances)))

    def _stays_english(self, expected: str) -> Steps[bool]:
        """Whether the chunk follows English and passes for English. If not, all its utterances have been checked."""
        passes = expected == ENGLISH and (yield from self._passes_for_english())
        if not passes:
            yield from self._check(range(len(self._utterances)))
        if (yield from self._language_before()) == ENGLISH or not self._can_check():
            return passes if expected == ENGLISH else (yield from self._passes_for_english())
        yield from self._check(range(len(self._utterances)))
        return False

    def _passes_for_english(self) -> Steps[bool]:
        """Reads the chunk as English. The trigger is an utterance that the model doubts, or gives few words for."""
        attempt = self._attempt if self._attempt.language == ENGLISH else Attempt(self._chunk, ENGLISH)
        self._english = _labelled(self._recognizer, (yield from self._decode(attempt)), ENGLISH)
        words = [word for hypothesis in self._english for word in hypothesis.words]
        doubted = [index for index, utterance in enumerate(self._utterances) if _is_doubtful(utterance, words)]
        if doubted and not self._can_check():
            self._english = [replace(hypothesis, is_unconfirmed=True) for hypothesis in self._english]
            return True
        yield from self._check(doubted)
        return all(likeliest(self._odds[index], self._choice) in (ENGLISH, None) for index in doubted)

    def _can_check(self) -> bool:
        return bool(self._recognizer.for_language(UNDETERMINED).model.detector)

    def _check(self, indexes: Iterable[int]) -> Steps[None]:
        """Identifies those of these utterances that are not identified yet, each by a brief encoder run of its own."""
        if (due := [index for index in indexes if index not in self._odds]) and self._can_check():
            queries = [LanguageQuery(self._utterances[index].speech, is_brief=True) for index in due]
            for index, (odds,) in zip(due, (yield from detect_language(queries)), strict=True):
                self._odds[index] = odds

    def _confirmed(self, found: Sequence[Stretch], before: str) -> Steps[list[Attempt]]:
        """An attempt for each stretch. A full window names the language of each that switches, or undoes the switch."""
        detector = self._recognizer.for_language(UNDETERMINED)
        languages_before = [before, *(stretch.language for stretch in found)]
        queries = {}
        for stretch, previous in zip(found, languages_before, strict=False):
            if stretch.language != previous:
                is_encoded = (
                    detector is self._recognizer and self._is_whole(stretch) and not self._attempt.context.tokens
                )
                encoder_cache = self._attempt.encoder_cache if is_encoded else detector.new_encoder_cache()
                queries[stretch.first, stretch.stop] = LanguageQuery(
                    stretch.of(self._chunk), encoder_cache=encoder_cache
                )
        answers = dict(zip(queries, (yield from detect_language([*queries.values()])), strict=True)) if queries else {}

        settled = []
        language = before
        for stretch in found:
            (odds,) = answers.get((stretch.first, stretch.stop), [{}])
            language = self._language_after(language, odds)
            settled.append(stretch._replace(language=language))
        return [self._attempt_for(stretch, queries.get((stretch.first, stretch.stop))) for stretch in joined(settled)]

    def _language_after(self, old: str, odds: Odds) -> str:
        new = likeliest(odds, self._choice) or old
        least = max(_SWITCH_PROBABILITY, _SWITCH_RATIO * share_of(old, odds, self._choice))
        return new if old == UNDETERMINED or share_of(new, odds, self._choice) > least else old

    def _attempt_for(self, stretch: Stretch, query: LanguageQuery | None) -> Attempt:
        """The attempt at a stretch, with whatever has been encoded for it already."""
        attempt = self._attempt
        language = _any_allowed(self._recognizer) if stretch.language == UNDETERMINED else stretch.language
        reader = self._recognizer.for_language(language)
        is_same_input = reader is self._recognizer and not attempt.context.tokens and not attempt.draft
        if self._is_whole(stretch) and (language == attempt.language or is_same_input):
            return attempt._replace(language=language)
        encoder_cache = query.encoder_cache if query and reader.model.detector else None
        return Attempt(stretch.of(self._chunk), language, encoder_cache=encoder_cache)

    def _read(self, attempt: Attempt) -> Plan:
        if self._english and attempt.language == ENGLISH and len(attempt.chunk.samples) == len(self._chunk.samples):
            return self._english
        return _labelled(self._recognizer, (yield from self._decode(attempt)), attempt.language, self._odds_in(attempt))

    def _odds_in(self, attempt: Attempt) -> Odds:
        """The mean odds of the utterances in the attempt's chunk, weighted by their speech."""
        chunk = attempt.chunk
        mean = collections.defaultdict[str, float](float)
        for index, (_, _, speech) in enumerate(self._utterances):
            if chunk.start <= speech.start < chunk.end and chunk.speech_seconds:
                for language, probability in self._odds[index].items():
                    mean[language] += probability * speech.speech_seconds / chunk.speech_seconds
        return mean

    def _is_whole(self, stretch: Stretch) -> bool:
        return stretch.stop - stretch.first == len(self._chunk.voice)


def _is_doubtful(utterance: Utterance, words: Sequence[TimedWord]) -> bool:
    speech = utterance.speech
    own = [word for word in words if speech.start <= (word.start + word.end) / 2 < speech.end]
    is_thin = len(own) < _LEAST_WORDS_PER_SECOND * speech.speech_seconds
    return speech.speech_seconds >= _LEAST_DOUBTFUL_SECONDS and (is_thin or mean_logprob(own) < _DOUBTFUL_LOGPROB)


def _any_allowed(recognizer: Recognizer) -> str:
    """A language for audio in which none could be told."""
    codes = recognizer.decoding.languages.codes
    return next(code for code in (*codes, *recognizer.model.languages) if code != AUTO)


def _labelled(
    recognizer: Recognizer, hypotheses: Sequence[Hypothesis], spoken: str, odds: Odds | None = None
) -> list[Hypothesis]:
    """The hypotheses with their language, and with the one that the `odds` show if that was not allowed."""
    sure = [language for language, probability in (odds or {}).items() if probability > _SURE_PROBABILITY]
    is_misread = sure and not recognizer.decoding.languages.allows(sure[0])
    is_long_enough = sum(hypothesis.chunk.speech_seconds for hypothesis in hypotheses) >= _SURE_SECONDS
    sounds_like = sure[0] if is_misread and is_long_enough else None
    written = recognizer.decoding.written(spoken)
    return [replace(each, language=written, spoken=spoken, sounds_like=sounds_like) for each in hypotheses]


def _misread_notice(heard: str, read_as: str, start: float, end: float) -> Notice:
    message = (
        f"speech between {start:.0f} and {end:.0f} s sounds like {NAMES.get(heard, heard).title()}, but was read "
        f"as {read_as}, so its text may be translated or invented"
    )
    return language_notice(message, start, end, remedy=heard)
