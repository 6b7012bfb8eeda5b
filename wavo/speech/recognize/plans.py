"""How a chunk is read: once, or until all its speech has words and its words have punctuation."""

import re
from collections.abc import Sequence
from dataclasses import replace

from wavo.engine.request import Bonus
from wavo.output.breaks import mark_strength, surely_ends_sentence
from wavo.speech.recognize import skipped_speech
from wavo.speech.recognize.hypothesis import Hypothesis
from wavo.speech.recognize.recognizer import Attempt, Plan, Recognizer
from wavo.speech.words.timed import Speller, TimedWord

_LOOKS = 3  # a stretch that is read by itself may be passed over in part again


def decode_once(attempt: Attempt) -> Plan:
    (hypothesis,) = yield [attempt]
    return [hypothesis if attempt.is_single_pass else hypothesis.judged()]


def from_checkpoint(hypotheses: list[Hypothesis]) -> Plan:
    yield []
    return hypotheses


def decode_with_fallback(recognizer: Recognizer, attempt: Attempt, looks: int = _LOOKS) -> Plan:
    hypotheses, completed = (yield from _with_retries(recognizer, [attempt])), []
    for hypothesis in map(skipped_speech.with_word_starts_fixed, hypotheses):
        # The model passes over a voice that is quieter or thinner than the rest, but reads it well by itself.
        for stretch in skipped_speech.find_skipped_speech(hypothesis, recognizer.decoding.translates):
            parts = [Hypothesis(stretch)]  # unread, if no look is left
            if looks > 1:
                parts = yield from decode_with_fallback(recognizer, Attempt(stretch, attempt.language), looks - 1)
            hypothesis = skipped_speech.merged(hypothesis, stretch, parts)
        completed.append(hypothesis)
    return completed


def _with_retries(recognizer: Recognizer, attempts: Sequence[Attempt]) -> Plan:
    results = []
    for attempt, hypothesis in zip(attempts, (yield attempts), strict=True):
        results += yield from _with_fallback(recognizer, attempt, hypothesis)
    return results


def _with_fallback(recognizer: Recognizer, attempt: Attempt, first: Hypothesis) -> Plan:
    chunk, hypothesis = attempt.chunk, first.judged()
    if attempt.context.tokens and (first.truncated or not first.words):
        return (yield from _with_retries(recognizer, [Attempt(chunk, attempt.language)]))
    if not first.tokens and chunk.is_trimmed:
        (guess,) = yield from decode_once(attempt._replace(min_tokens=1))
        return [guess if guess.words and not guess.truncated else hypothesis]
    if hypothesis.truncated and attempt.retry < recognizer.model.retries:
        halves = [Attempt(half, attempt.language, attempt.retry + 1) for half in chunk.halves()]
        parts = yield from _with_retries(recognizer, halves)
        return parts if any(part.tokens for part in parts) else [hypothesis]
    if is_lacking(hypothesis, speller := recognizer.speller(attempt.language)):
        for bonus in first_mark_bonuses(speller):
            (again,) = yield [attempt._replace(bonus=bonus)]
            if is_better(again, hypothesis):
                return [again]
    return [hypothesis]


# Sentences have marks, and begin with capitals.

_LEAST_WORDS = 8  # fewer may well need no mark
_MARKS = ",.?"
_BONUSES = 2.0, 4.0
_LEAST_KEPT = 0.9  # of the words
_SMALL_WORD = re.compile(r"(\W*)([^\W\d_])(.*)", re.DOTALL)


def is_lacking(hypothesis: Hypothesis, speller: Speller) -> bool:
    """Base writes one clip in 15 without any. Other languages have other marks, and are left as they are."""
    is_bare = len(hypothesis.words) >= _LEAST_WORDS and not _has_mark(hypothesis)
    return is_bare and speller.language == "en" and not hypothesis.truncated


def first_mark_bonuses(speller: Speller) -> list[Bonus]:
    """To try in turn. Once it has written one mark, the model writes the rest by itself."""
    return [Bonus(speller.tokenizer.tokens_of(_MARKS), score) for score in _BONUSES]


def is_better(nudged: Hypothesis, bare: Hypothesis) -> bool:
    """An early full stop must not cost words."""
    return _has_mark(nudged) and not nudged.truncated and len(nudged.words) >= _LEAST_KEPT * len(bare.words)


def _has_mark(hypothesis: Hypothesis) -> bool:
    return any(mark_strength(word.text) for word in hypothesis.words)


def with_capitals(words: Sequence[TimedWord], before: str | None = None) -> list[TimedWord]:
    """`before` is the text of the word that came last, if any did."""
    written = []
    for word in words:
        written.append(capitalised(word) if before is None or surely_ends_sentence(before) else word)
        before = word.text
    return written


def capitalised(word: TimedWord) -> TimedWord:
    """A word with capitals of its own, such as "iPhone", stays as it is."""
    parts = _SMALL_WORD.fullmatch(word.text)
    if not parts or word.is_fixed or not word.text.islower():
        return word
    opening, first, rest = parts.groups()
    return replace(word, text=opening + first.upper() + rest)
