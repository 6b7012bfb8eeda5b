"""How a piece is read: once, or until all its speech has words and its words have punctuation."""

from collections.abc import Sequence

from wavo.speech import asides, punctuation
from wavo.speech.hypothesis import Hypothesis
from wavo.speech.recognition import Plan
from wavo.speech.recognizer import Attempt, Recognizer

_LOOKS = 3  # a stretch that is read by itself may be passed over in part again


def once(attempt: Attempt) -> Plan:
    (hypothesis,) = yield [attempt]
    return [hypothesis if attempt.is_single_pass else hypothesis.judged()]


def recalled(hypotheses: list[Hypothesis]) -> Plan:
    yield []
    return hypotheses


def thoroughly(recognizer: Recognizer, attempt: Attempt, looks: int = _LOOKS) -> Plan:
    hypotheses, completed = (yield from _with_retries(recognizer, [attempt])), []
    for hypothesis in map(asides.with_strays_returned, hypotheses):
        # The model passes over a voice that is quieter or thinner than the rest, but reads it well by itself.
        for stretch in asides.passed_over(hypothesis, recognizer.decoding.translates):
            parts = [Hypothesis(stretch)]  # unread, if no look is left
            if looks > 1:
                parts = yield from thoroughly(recognizer, Attempt(stretch, attempt.language), looks - 1)
            hypothesis = asides.merged(hypothesis, stretch, parts)
        completed.append(hypothesis)
    return completed


def _with_retries(recognizer: Recognizer, attempts: Sequence[Attempt]) -> Plan:
    results = []
    for attempt, hypothesis in zip(attempts, (yield attempts), strict=True):
        results += yield from _mended(recognizer, attempt, hypothesis)
    return results


def _mended(recognizer: Recognizer, attempt: Attempt, first: Hypothesis) -> Plan:
    piece, hypothesis = attempt.piece, first.judged()
    if attempt.context.tokens and (first.truncated or not first.words):
        return (yield from _with_retries(recognizer, [Attempt(piece, attempt.language)]))
    if not first.tokens and piece.is_trimmed:
        (guess,) = yield from once(attempt._replace(min_tokens=1))
        return [guess if guess.words and not guess.truncated else hypothesis]
    if hypothesis.truncated and attempt.retry < recognizer.model.retries:
        halves = [Attempt(half, attempt.language, attempt.retry + 1) for half in piece.halves()]
        parts = yield from _with_retries(recognizer, halves)
        return parts if any(part.tokens for part in parts) else [hypothesis]
    if punctuation.is_lacking(hypothesis, speller := recognizer.speller(attempt.language)):
        for bonus in punctuation.first_mark_bonuses(speller):
            (again,) = yield [attempt._replace(bonus=bonus)]
            if punctuation.is_better(again, hypothesis):
                return [again]
    return [hypothesis]
