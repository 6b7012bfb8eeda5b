"""Sentences have marks, and begin with capitals."""

import re
from collections.abc import Sequence
from dataclasses import replace

from wavo.engine.request import Bonus
from wavo.output.breaks import mark_strength, surely_ends_sentence
from wavo.speech.hypothesis import Hypothesis
from wavo.speech.words import Speller, SpeltWord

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


def with_capitals(words: Sequence[SpeltWord], before: str | None = None) -> list[SpeltWord]:
    """`before` is the text of the word that came last, if any did."""
    written = []
    for word in words:
        written.append(capitalised(word) if before is None or surely_ends_sentence(before) else word)
        before = word.text
    return written


def capitalised(word: SpeltWord) -> SpeltWord:
    """A word with capitals of its own, such as "iPhone", stays as it is."""
    parts = _SMALL_WORD.fullmatch(word.text)
    if not parts or word.is_fixed or not word.text.islower():
        return word
    opening, first, rest = parts.groups()
    return replace(word, text=opening + first.upper() + rest)
