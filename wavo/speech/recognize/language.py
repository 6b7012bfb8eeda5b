"""Follows the language of a recording or a stream from chunk to chunk, and notices speech that was read in another."""

import collections

from wavo.languages import AUTO, ENGLISH, UNDETERMINED, name_of
from wavo.notices import Notice
from wavo.speech.chunking.chunk import Chunk
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.recognize.mismatch import LanguageMismatch, language_notice
from wavo.speech.recognize.questions import Attempt, EncoderCache, LanguageQuery, Odds, Plan, detect_language
from wavo.speech.recognize.recognizer import Recognizer
from wavo.speech.recognize.stretches import likeliest
from wavo.speech.recognize.switching import ChunkPlan, Decode, Outcome, any_allowed, labelled
from wavo.speech.recognize.text_language import labelled_by_text
from wavo.speech.words.timed import Span


class LanguageId:
    """Follows the language of one recording or stream, from chunk to chunk."""

    def __init__(self, recognizer: Recognizer) -> None:
        self._recognizer = recognizer
        self._choice = choice = recognizer.decoding.languages
        self.can_switch = not choice.only and bool(recognizer.model.detector or recognizer.multilingual)
        self._goes_by_text = len(recognizer.model.languages) > 1 and not recognizer.model.detector
        # `multilingual` is a second model, to which an English one hands other speech. Such a pair begins in English.
        detects_by_itself = (self.can_switch and not recognizer.multilingual) or (
            self._goes_by_text and not choice.only
        )
        is_unknown = detects_by_itself or not choice.codes
        self.first_choice = UNDETERMINED if is_unknown else choice.only or ENGLISH  # before any speech is heard
        self.language = self.first_choice  # of the latest final words
        self._outcomes: dict[str | None, Outcome] = {}  # of the latest chunk of each speaker
        self._seconds = collections.defaultdict[str, float](float)  # of each spoken language
        self._others: dict[tuple[str, str], Span] = {}  # by the language that was heard, and the one it was read as
        self._mismatch = LanguageMismatch(None if self._goes_by_text else self.first_choice)
        # Whether doubtful speech may have gone unchecked by a second model. Only then is a mismatch worth a notice.
        self._is_unconfirmed = not recognizer.multilingual

    @property
    def most_spoken(self) -> str:
        return max(self._seconds, key=self._seconds.__getitem__, default=self.first_choice)

    def plan(self, attempt: Attempt, decode: Decode) -> Plan:
        """Runs `decode` on each stretch of the chunk, in its language. Chunks must be planned in order.

        The attempt's context, draft and encoded audio serve only if the whole chunk is in the attempt's language.
        """
        if self._goes_by_text:
            return self._labelled_by_text(attempt, decode)
        if not self.can_switch:
            return self._in_given_language(attempt, decode)
        return ChunkPlan(self._recognizer, attempt, decode, self._next_outcome(attempt.chunk)).run(self.language)

    def plan_in_one_language(self, attempt: Attempt, decode: Decode) -> Plan:
        """Runs `decode` on the whole chunk, in the attempt's language, or else in the one that seems likeliest."""
        if attempt.is_single_pass:  # the bare model gets no notice, unless the caller may expect any language of it
            self._is_unconfirmed = bool(self._recognizer.multilingual)
        if self._goes_by_text:
            return (yield from self._labelled_by_text(attempt, decode))
        language = self.first_choice if attempt.language == UNDETERMINED else attempt.language
        if language == UNDETERMINED and self.can_switch:
            attempt = attempt._replace(encoder_cache=EncoderCache())
            ((odds,),) = yield from detect_language([LanguageQuery(attempt.chunk, encoder_cache=attempt.encoder_cache)])
            language = likeliest(odds, self._choice) or any_allowed(self._recognizer)
        return labelled(self._recognizer, (yield from decode(attempt._replace(language=language))), language)

    def resume(self, chunk: Chunk, language: str) -> None:
        """Takes the place of `plan` for a chunk that an earlier run has read, and that ends in this language."""
        self._next_outcome(chunk).language = language

    def add(self, hypothesis: Hypothesis) -> None:
        """Takes a final hypothesis into account."""
        chunk = hypothesis.chunk
        if hypothesis.words and hypothesis.spoken != UNDETERMINED:
            self.language = hypothesis.spoken
            self._seconds[hypothesis.spoken] += hypothesis.words[-1].end - hypothesis.words[0].start
        if hypothesis.sounds_like:
            self._add_other(hypothesis.sounds_like, hypothesis.spoken, chunk.start, chunk.end)
        for word in hypothesis.words if self._goes_by_text else ():
            if word.language != UNDETERMINED and not self._choice.allows(word.language):
                self._add_other(word.language, word.language, word.start, word.end)
        if self._recognizer.model.is_unsure_of_other_languages:
            self._mismatch.add(hypothesis)
            self._is_unconfirmed |= hypothesis.is_unconfirmed

    def notices(self) -> list[Notice]:
        describe = _written_notice if self._goes_by_text else _misread_notice
        misread = [describe(*languages, *span) for languages, span in self._others.items()]
        return (self._mismatch.notices() if self._is_unconfirmed else []) + misread

    def _add_other(self, heard: str, read_as: str, start: float, end: float) -> None:
        first, last = self._others.get((heard, read_as), (start, end))
        self._others[heard, read_as] = first, max(last, end)

    def _labelled_by_text(self, attempt: Attempt, decode: Decode) -> Plan:
        languages = self._recognizer.model.languages
        return [labelled_by_text(each, languages, attempt.language) for each in (yield from decode(attempt))]

    def _next_outcome(self, chunk: Chunk) -> Outcome:
        latest = self._outcomes.get(chunk.speaker) or Outcome(self.first_choice)
        # A stream plans a chunk again as it grows. The new outcome then replaces the latest, and does not follow it.
        before = latest.before if latest.offset == chunk.offset else latest
        latest.before = None  # or the chain would keep every outcome alive
        self._outcomes[chunk.speaker] = Outcome(offset=chunk.offset, before=before)
        return self._outcomes[chunk.speaker]

    def _in_given_language(self, attempt: Attempt, decode: Decode) -> Plan:
        odds: Odds = {}
        if self._recognizer.model.detector:  # the check shares the decoding's encoder run, so it is nearly free
            attempt = attempt._replace(encoder_cache=attempt.encoder_cache or EncoderCache())
            query = LanguageQuery(attempt.chunk, context=attempt.context, encoder_cache=attempt.encoder_cache)
            ((odds,),) = yield from detect_language([query])
        seconds = attempt.chunk.speech_seconds or attempt.chunk.seconds  # without the VAD, all of it counts
        return labelled(self._recognizer, (yield from decode(attempt)), attempt.language, [(odds, seconds)])


def _misread_notice(heard: str, read_as: str, start: float, end: float) -> Notice:
    message = (
        f"speech between {start:.0f} and {end:.0f} s sounds like {name_of(heard)}, but was read "
        f"as {read_as}, so its text may be translated or invented"
    )
    return language_notice(message, start, end, remedy=heard)


def _written_notice(heard: str, read_as: str, start: float, end: float) -> Notice:
    """For a model that writes whichever of its languages it hears."""
    subject = f"speech between {start:.0f} and {end:.0f} s"
    if heard == read_as:
        message = f"{subject} was written in {name_of(heard)}, since this model cannot be held to a language"
        return language_notice(message, start, end, remedy=None)
    message = f"{subject} may be {name_of(heard)}, which the model lacks, so its text may be invented"
    return language_notice(message, start, end, remedy=AUTO)
