"""Finds where the language switches in a chunk, and has each stretch read in its own.

It goes in three steps, each dearer and rarer than the last. A trigger, which costs almost nothing, finds the utterances
that may be in another language. Brief checks by Whisper tell where the language switches. A full window of Whisper
then confirms each switch.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from wavo.languages import AUTO, ENGLISH, UNDETERMINED, LanguageChoice
from wavo.speech.chunking.chunk import Chunk
from wavo.speech.chunking.vad import voice_in
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.recognize.questions import (
    Attempt,
    EncoderCache,
    LanguageQuery,
    Odds,
    Plan,
    Steps,
    detect_language,
    pause,
    together,
)
from wavo.speech.recognize.recognizer import Recognizer
from wavo.speech.recognize.stretches import Stretch, Utterance, joined, likeliest, share_of, stretches_of, utterances_of
from wavo.speech.words.timed import TimedWord, mean_logprob

Decode = Callable[[Attempt], Plan]

_ANY = LanguageChoice((AUTO,))
_DOUBTFUL_LOGPROB = -0.4  # an English model's mean for an utterance, below which it may be in another language
_LEAST_WORDS_PER_SECOND = 1.0  # of speech; with fewer, an English model may have passed over another language
_LEAST_DOUBTFUL_SECONDS = 0.5  # of speech; less cannot be identified
# If a chunk's language is this probable, an utterance whose own frames rank the same one first needs no check.
_UNIFORM_PROBABILITY = 0.97
_TELLING_PROBABILITY = 0.8  # in any other chunk, its own frames must make a language this probable
# To confirm a switch, a full window must make the new language so many times as likely as the old. If it is unsure
# even of the new one, as with a strong accent, it must all but rule the old one out.
_SWITCH_RATIO, _LIKELY, _RULED_OUT = 10.0, 0.3, 0.005
_GARBLED_LOGPROB, _BETTER_LOGPROB = -0.8, 0.4  # a mean below the first, and by the second below English's, undoes it
_LONGEST_ACCENT_SECONDS = 6.0  # of speech; with more, Whisper names a language better than it may read it
_LEAST_SWITCH_SECONDS = 1.0  # of speech; a lone word may be a name, or a borrowing
_SURE_PROBABILITY, _SURE_SECONDS = 0.9, 2.0  # of a language that was not allowed, and of its speech, for a notice


@dataclass
class Outcome:
    """The language in which a chunk ends, once it is known. The next chunk's plan waits for it."""

    language: str | None = None
    offset: int = -1  # of the chunk
    # That of the chunk before. Only the latest chunk keeps it, since a stream plans that chunk again as it grows.
    before: "Outcome | None" = None

    @property
    def is_start(self) -> bool:
        """Whether it stands before the first chunk, so that its language is only the expected one."""
        return self.offset < 0


class ChunkPlan:
    """Finds the stretches of one chunk, and decodes them. Its result never depends on how far other plans have come."""

    def __init__(self, recognizer: Recognizer, attempt: Attempt, decode: Decode, outcome: Outcome) -> None:
        self._recognizer = recognizer
        self._choice = recognizer.decoding.languages
        self._attempt = attempt
        self._chunk = attempt.chunk
        self._has_context = bool(attempt.context.tokens)  # earlier speech, which is encoded with the chunk
        self._decode = decode
        self._outcome = outcome
        assert outcome.before
        self._before = outcome.before
        # Noise has a language for Whisper too. So the VAD judges the chunk for this, even if the caller turned it off.
        chunk = attempt.chunk
        self._judged = chunk if chunk.voice.any() else replace(chunk, voice=voice_in(chunk.samples))
        self._utterances = utterances_of(self._judged)
        self._odds: dict[int, Odds] = {}  # of the utterances that have been identified, by index
        self._encoder_caches: dict[tuple[int, int], EncoderCache | None] = {}  # Whisper's, by a stretch's VAD frames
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
        found = stretches_of(self._chunk, self._utterances, odds, self._choice, before, self._before.is_start)
        found = yield from self._confirmed(found, before)
        leaves_english = before == ENGLISH and bool(self._english)  # then both readings can be compared first
        if not leaves_english:
            self._outcome.language = found[-1].language
        readings = yield from together([self._read(self._attempt_for(stretch)) for stretch in found])
        hypotheses = [hypothesis for reading in readings for hypothesis in reading]
        is_accent = leaves_english and self._reads_better_as_english(hypotheses)
        self._outcome.language = ENGLISH if is_accent else found[-1].language
        return self._english if is_accent else hypotheses

    def _reads_better_as_english(self, hypotheses: Sequence[Hypothesis]) -> bool:
        """Whether what passed for another language is English in its accent: Whisper then doubts its own words."""
        foreign = [hypothesis for hypothesis in hypotheses if hypothesis.spoken != ENGLISH]
        as_foreign = mean_logprob([word for hypothesis in foreign for word in hypothesis.words])
        as_english = [word for hypothesis in foreign for word in _words_in(hypothesis.chunk, self._english)]
        spans = [(hypothesis.chunk.start, hypothesis.chunk.end) for hypothesis in foreign]
        speeches = (utterance.speech for utterance in self._utterances)  # unlike those chunks, always judged by the VAD
        seconds = sum(
            each.speech_seconds for each in speeches if any(start <= each.start < end for start, end in spans)
        )
        is_brief = seconds < _LONGEST_ACCENT_SECONDS
        is_garbled = as_foreign < min(_GARBLED_LOGPROB, mean_logprob(as_english) - _BETTER_LOGPROB)
        return is_brief and is_garbled and bool(as_english)

    def _language_before(self) -> Steps[str]:
        while self._before.language is None:
            yield from pause()
        return self._before.language

    def _identify_by_own_frames(self) -> Steps[None]:
        """Whisper's trigger: an utterance whose frames, in the chunk's encoder run, leave its language unsure."""
        attempt = self._attempt = self._attempt._replace(encoder_cache=self._attempt.encoder_cache or EncoderCache())
        is_alone = len(self._utterances) == 1 and not self._has_context
        parts = [] if is_alone else [utterance.speech for utterance in self._utterances]
        query = LanguageQuery(self._chunk, parts, context=attempt.context, encoder_cache=attempt.encoder_cache)
        ((whole, *own),) = yield from detect_language([query])
        is_uniform = max(whole.values(), default=1.0) >= _UNIFORM_PROBABILITY  # silence has no odds
        for index, odds in enumerate(own or [whole]):
            if is_alone or (is_uniform and likeliest(odds, self._choice) == likeliest(whole, self._choice)):
                self._odds[index] = whole
            elif not is_uniform and max(odds.values()) >= _TELLING_PROBABILITY:
                self._odds[index] = odds
        yield from self._check_all()

    def _stays_english(self, expected: str) -> Steps[bool]:
        """Whether the chunk follows English and passes for English. If not, all its utterances have been checked.

        The chunk before may be undecided for long. Meanwhile this one does what it would need after `expected`.
        """
        passes = expected == ENGLISH and (yield from self._passes_for_english())
        if not passes:
            yield from self._check_all()
        # With no multilingual model to turn to, the chunk is read as English whatever came before.
        follows_english = (yield from self._language_before()) == ENGLISH or not self._can_check()
        if follows_english and expected != ENGLISH:
            passes = yield from self._passes_for_english()
        if follows_english and passes:
            return True
        yield from self._check_all()
        return False

    def _passes_for_english(self) -> Steps[bool]:
        """Reads the chunk as English. The trigger is an utterance that the model doubts, or gives few words for."""
        attempt = self._attempt if self._attempt.language == ENGLISH else Attempt(self._chunk, ENGLISH)
        self._english = labelled(self._recognizer, (yield from self._decode(attempt)), ENGLISH)
        doubted = [index for index, utterance in enumerate(self._utterances) if _is_doubtful(utterance, self._english)]
        if doubted and not self._can_check():
            self._english = [replace(hypothesis, is_unconfirmed=True) for hypothesis in self._english]
            return True
        yield from self._check(doubted)
        return all(likeliest(self._odds[index], _ANY) in (ENGLISH, None) for index in doubted)

    def _check_all(self) -> Steps[None]:
        return self._check(range(len(self._utterances)))

    def _can_check(self) -> bool:  # asking loads the multilingual model, so it is asked only in doubt
        return bool(self._recognizer.for_language(UNDETERMINED).model.detector)

    def _check(self, indexes: Iterable[int]) -> Steps[None]:
        """Identifies those of these utterances that are not identified yet, each by a brief encoder run of its own."""
        if (due := [index for index in indexes if index not in self._odds]) and self._can_check():
            queries = [LanguageQuery(self._utterances[index].speech, is_brief=True) for index in due]
            for index, (odds,) in zip(due, (yield from detect_language(queries)), strict=True):
                self._odds[index] = odds

    def _confirmed(self, found: Sequence[Stretch], before: str) -> Steps[list[Stretch]]:
        """The stretches, once a full window has named the language of each that switches, or has undone the switch."""
        switches = []
        for stretch, previous in zip(found, [before, *(stretch.language for stretch in found)], strict=False):
            is_opening = previous == UNDETERMINED or (self._before.is_start and not stretch.first)
            is_sentence = stretch.of(self._judged).speech_seconds >= _LEAST_SWITCH_SECONDS
            if stretch.language != previous and (is_opening or is_sentence):
                switches.append(stretch)
        answers = (yield from detect_language(list(map(self._full_query, switches)))) if switches else []
        odds = {stretch: own for stretch, (own,) in zip(switches, answers, strict=True)}
        settled = []
        language = before
        for stretch in found:
            language = self._language_after(language, odds.get(stretch, {}))
            settled.append(stretch._replace(language=language))
        return joined(settled)

    def _full_query(self, stretch: Stretch) -> LanguageQuery:
        """Its encoder run is kept, for decoding the stretch."""
        detector = self._recognizer.for_language(UNDETERMINED)  # the one that detects languages
        is_encoded = detector is self._recognizer and self._is_whole(stretch) and not self._has_context
        encoder_cache = self._attempt.encoder_cache if is_encoded else detector.new_encoder_cache()
        self._encoder_caches[stretch.first, stretch.stop] = encoder_cache
        return LanguageQuery(stretch.of(self._chunk), encoder_cache=encoder_cache)

    def _language_after(self, old: str, odds: Odds) -> str:
        new = likeliest(odds, self._choice) or old
        new_share, old_share = (share_of(language, odds, self._choice) for language in (new, old))
        is_confirmed = new_share > _SWITCH_RATIO * old_share and (new_share > _LIKELY or old_share < _RULED_OUT)
        return new if is_confirmed or old == UNDETERMINED else old

    def _attempt_for(self, stretch: Stretch) -> Attempt:
        """The attempt at a stretch, with whatever has been encoded for it already."""
        attempt = self._attempt
        language = any_allowed(self._recognizer) if stretch.language == UNDETERMINED else stretch.language
        reader = self._recognizer.for_language(language)
        # The first attempt can change its language only if the model is the same and it has no tokens of the old one.
        is_same_input = reader is self._recognizer and not self._has_context and not attempt.draft
        if self._is_whole(stretch) and (language == attempt.language or is_same_input):
            return attempt._replace(language=language)
        # The kept encoder runs are the detector's, and are of no use to another model.
        encoder_cache = self._encoder_caches.get((stretch.first, stretch.stop)) if reader.model.detector else None
        return Attempt(stretch.of(self._chunk), language, encoder_cache=encoder_cache)

    def _read(self, attempt: Attempt) -> Plan:
        is_read = self._english and attempt.language == ENGLISH and len(attempt.chunk.voice) == len(self._chunk.voice)
        hypotheses = self._english if is_read else (yield from self._decode(attempt))
        heard = [
            (self._odds[index], utterance.speech.speech_seconds)
            for index, utterance in enumerate(self._utterances)
            if attempt.chunk.start <= utterance.speech.start < attempt.chunk.end
        ]
        return labelled(self._recognizer, hypotheses, attempt.language, heard)

    def _is_whole(self, stretch: Stretch) -> bool:
        return stretch.stop - stretch.first == len(self._chunk.voice)


def _words_in(chunk: Chunk, hypotheses: Sequence[Hypothesis]) -> list[TimedWord]:
    words = (word for hypothesis in hypotheses for word in hypothesis.words)
    return [word for word in words if chunk.start <= word.middle < chunk.end]


def _is_doubtful(utterance: Utterance, reading: Sequence[Hypothesis]) -> bool:
    speech = utterance.speech
    own = _words_in(speech, reading)
    is_thin = len(own) < _LEAST_WORDS_PER_SECOND * speech.speech_seconds
    return speech.speech_seconds >= _LEAST_DOUBTFUL_SECONDS and (is_thin or mean_logprob(own) < _DOUBTFUL_LOGPROB)


def any_allowed(recognizer: Recognizer) -> str:
    """A language for audio in which none could be told."""
    codes = recognizer.decoding.languages.codes
    return next(code for code in (*codes, *recognizer.model.languages) if code != AUTO)


def labelled(
    recognizer: Recognizer, hypotheses: Sequence[Hypothesis], spoken: str, heard: Iterable[tuple[Odds, float]] = ()
) -> list[Hypothesis]:
    """The hypotheses with their language, and with any that was surely `heard` in them but is not allowed.

    `heard` has the odds of each part of their speech, and its seconds.
    """
    barred = collections.defaultdict[str, float](float)  # seconds, by language
    for odds, seconds in heard:
        for language, probability in odds.items():
            if probability > _SURE_PROBABILITY and not recognizer.decoding.languages.allows(language):
                barred[language] += seconds
    sounds_like = next((language for language, seconds in barred.items() if seconds >= _SURE_SECONDS), None)
    written = recognizer.decoding.written(spoken)
    return [replace(each, language=written, spoken=spoken, sounds_like=sounds_like) for each in hypotheses]
