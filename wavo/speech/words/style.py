"""Evens out what a model writes in more than one way: dashes before turns, a small "i", and Chinese's scripts."""

import functools
import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from wavo.languages import ENGLISH
from wavo.output.breaks import ends_sentence
from wavo.speech.words.timed import TimedWord

if TYPE_CHECKING:
    from opencc import OpenCC

_TURN_MARK = re.compile(r"( ?)(?:[-–—]|>>)+(?!\d)")  # as in the subtitles that models learnt from; not a minus sign
# A lone "i", or one with 'm, 'd, 'll or 've, and any punctuation around it; but not with a hyphen after it.
_SMALL_I = re.compile(r"(\W*)i((?:['’](?:m|d|ll|ve))?[^\w-]*)")


def evened(words: Sequence[TimedWord]) -> list[TimedWord]:
    return [_with_capital_i(word) for word in _without_turn_marks(words)]


def _without_turn_marks(words: Sequence[TimedWord]) -> list[TimedWord]:
    """Drops the mark with which a model begins some speakers' turns, and not others. A dash in a sentence stays."""
    kept: list[TimedWord] = []
    mark: TimedWord | None = None  # a word that was only such a mark; the next takes its tokens
    for word, following in itertools.zip_longest(words, words[1:]):
        found = _TURN_MARK.match(word.text)
        is_lone = bool(found and found.end() == len(word.text))
        opens_turn = not kept or ends_sentence(kept[-1].text, word.language, word.text) or ">>" in word.text
        if mark:
            word = replace(word, tokens=mark.tokens + word.tokens, logprobs=mark.logprobs + word.logprobs)
            mark = None
        if found and is_lone and opens_turn and following:
            mark = word
        # A mark that is joined to a capital letter is taken for a turn's, even where no sentence has ended.
        elif found and not is_lone and (opens_turn or word.text[found.end()].isupper()):
            kept.append(replace(word, text=found[1] + word.text[found.end() :]))
        else:
            kept.append(word)
    return kept


def _with_capital_i(word: TimedWord) -> TimedWord:
    found = word.language == ENGLISH and _SMALL_I.fullmatch(word.text)
    return replace(word, text=f"{found[1]}I{found[2]}") if found else word


def in_script(words: Sequence[TimedWord], conversion: str | None) -> list[TimedWord]:
    """Chinese in the script that OpenCC's `conversion` gives. It goes by whole phrases, and keeps their lengths."""
    if not (conversion and words and words[0].language in ("zh", "yue")):
        return list(words)
    text = _converter(conversion).convert("".join(word.text for word in words))
    starts = list(itertools.accumulate((len(word.text) for word in words[:-1]), initial=0))
    spans = itertools.pairwise([*starts, len(text)])
    return [replace(word, text=text[start:stop]) for word, (start, stop) in zip(words, spans, strict=True)]


@functools.cache
def _converter(conversion: str) -> "OpenCC":
    from opencc import OpenCC

    return OpenCC(conversion)
