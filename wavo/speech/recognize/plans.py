"""Plans for decoding a chunk: once, or with fallbacks for loops, missing punctuation and skipped speech."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wavo.speech.chunking.chunk import vad_frames
from wavo.speech.chunking.vad import POSSIBLE
from wavo.speech.recognize import punctuation, skipped_speech
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.recognize.questions import Attempt, EncoderCache, Plan, Steps, decode, pause
from wavo.speech.recognize.recognizer import Recognizer
from wavo.speech.words.segments import sentences
from wavo.speech.words.timed import mean_logprob

_CONFIDENT_LOGPROB = -0.3  # the mean for each token of a good reading
_NO_VOICE = 0.95  # the probability of no speech around a word, at which it was not said
_TIGHT_MARGIN = vad_frames(0.1)  # VAD frames kept on each side of speech that gave no words


def decode_once(attempt: Attempt) -> Plan:
    (hypothesis,) = yield from decode([attempt])
    return [hypothesis if attempt.is_single_pass else hypothesis.checked_against_vad()]


def from_checkpoint(hypotheses: list[Hypothesis]) -> Plan:
    """Returns saved hypotheses, without asking the model anything."""
    yield from pause()  # a plan must yield at least once
    return hypotheses


def decode_with_fallback(recognizer: Recognizer, attempt: Attempt, max_depth: int = 3) -> Plan:
    """Decodes a chunk, retries what failed, and then recovers any speech between its words.

    Recovered speech is decoded in the same way, up to `max_depth` levels in all.
    """
    recognizer = recognizer.for_language(attempt.language)
    completed = []
    for hypothesis in (yield from _decode_and_retry(recognizer, [attempt])):
        completed.append((yield from _recover_skipped_speech(recognizer, hypothesis, attempt.language, max_depth - 1)))
    return completed


def _recover_skipped_speech(
    recognizer: Recognizer, hypothesis: Hypothesis, language: str, max_depth: int
) -> Steps[Hypothesis]:
    """Adds the words of a voice that is quieter or thinner than the rest. The model decodes it only in isolation."""
    hypothesis = skipped_speech.with_word_times_fixed(hypothesis)
    for stretch in skipped_speech.find_skipped_speech(hypothesis, recognizer.decoding.translates):
        parts = [Hypothesis(stretch)]  # it has no words, and so is reported as unread
        if max_depth:
            attempt = Attempt(stretch, language, is_prompted=False)
            parts = yield from decode_with_fallback(recognizer, attempt, max_depth)
        hypothesis = skipped_speech.merged(hypothesis, stretch, parts)
    return hypothesis


def _decode_and_retry(recognizer: Recognizer, attempts: Sequence[Attempt]) -> Plan:
    if not recognizer.model.can_search:  # `_with_terms_sought` may decode the same encoded audio again
        attempts = [attempt._replace(encoder_cache=attempt.encoder_cache or EncoderCache()) for attempt in attempts]
    results = []
    for attempt, hypothesis in zip(attempts, (yield from decode(attempts)), strict=True):
        results += yield from _retry_if_failed(recognizer, attempt, hypothesis)
    return results


def _retry_if_failed(recognizer: Recognizer, attempt: Attempt, first: Hypothesis) -> Plan:
    """Returns `first` if it is good, and otherwise what the fallback for its kind of failure gives."""
    chunk = attempt.chunk
    hypothesis = first.checked_against_vad()
    if attempt.context.tokens and (first.truncated or not first.words):  # the context may have misled it
        return (yield from _decode_and_retry(recognizer, [Attempt(chunk, attempt.language)]))
    if not first.tokens and chunk.is_cropped_word:  # it is too short to halve
        return [(yield from _forced(recognizer, attempt)) or hypothesis]
    if hypothesis.truncated and not first.tokens and not attempt.retry:  # halves lose context, so try the whole again
        whole = yield from _forced(recognizer, attempt)
        if whole and mean_logprob(whole.words) > _CONFIDENT_LOGPROB:
            return [whole]
    if hypothesis.truncated and attempt.retry < recognizer.model.retries:
        halves = [Attempt(half, attempt.language, attempt.retry + 1, is_prompted=False) for half in chunk.halves()]
        parts = yield from _decode_and_retry(recognizer, halves)
        return parts if any(part.tokens for part in parts) else [hypothesis]
    # Words are forced if the model gave none. If it gave some that the check refused, only for certain speech.
    if not hypothesis.tokens and (chunk.has_certain_speech or not first.tokens):
        return [(yield from _forced(recognizer, attempt)) or hypothesis]
    if not recognizer.model.can_search:
        return [(yield from _with_terms_sought(recognizer, attempt, _without_fillers(hypothesis)))]
    hypothesis = yield from punctuation.with_any_mark(recognizer, attempt, hypothesis)
    return [(yield from punctuation.with_runs_broken(recognizer, attempt.language, hypothesis))]


def _without_fillers(hypothesis: Hypothesis) -> Hypothesis:
    """Drops each lone word, such as Parakeet's "Yeah.", where the VAD finds no voice. Only its times are so exact."""
    if hypothesis.chunk.is_cropped_word:  # the VAD may notice it only when it is over
        return hypothesis
    kept = [words for words in sentences(hypothesis.words) if words[1:] or words[0].no_speech_probability < _NO_VOICE]
    return hypothesis.with_words([word for words in kept for word in words])


def _with_terms_sought(recognizer: Recognizer, attempt: Attempt, hypothesis: Hypothesis) -> Steps[Hypothesis]:
    """Adds the key terms that a second reading finds, since a greedy one cannot go back on a term begun in error."""
    terms = recognizer.terms(attempt.language)
    if not (terms and hypothesis.words):
        return hypothesis
    (seeking,) = yield from decode([attempt._replace(seeks_terms=True)])
    return hypothesis.with_words(terms.merged(hypothesis.words, seeking.words))


def _forced(recognizer: Recognizer, attempt: Attempt) -> Steps[Hypothesis | None]:
    """Decodes speech that gave no words again, with the empty answer forbidden. Returns its words if credible."""
    cropped = attempt if attempt.chunk.is_cropped_word else _cropped(recognizer, attempt)
    if not cropped:
        return None
    forced = cropped._replace(min_tokens=1)
    (guess,) = yield from decode([forced])
    if attempt.chunk.is_cropped_word:  # somebody cut it out to be read, so any guess is better than none
        guess = guess.checked_against_vad()
        return guess if guess.words and not guess.truncated else None
    if not guess.is_credible_guess:
        return None
    return replace((yield from punctuation.with_any_mark(recognizer, forced, guess)), chunk=attempt.chunk)


def _cropped(recognizer: Recognizer, attempt: Attempt) -> Attempt | None:
    """An attempt at the chunk's speech alone, unpadded; or None if it has none.

    The more quiet there is around a word or two, or around thin speech, the likelier a model is to say nothing.
    """
    chunk = attempt.chunk
    voiced = np.flatnonzero(chunk.voice > POSSIBLE).tolist()
    if not voiced:
        return None
    stop = None if chunk.overlap else voiced[-1] + _TIGHT_MARGIN  # a part that stopped early would lose the overlap
    speech = chunk.part(max(voiced[0] - _TIGHT_MARGIN, 0), stop)
    unpadded = recognizer.model.retries  # Moonshine's last retry has no padding
    return Attempt(speech, attempt.language, retry=unpadded, is_prompted=False)
