"""Where running speech may be broken into sentences, lines and cues."""

import re

from wavo.languages import UNDETERMINED
from wavo.output.english import grammar_strength
from wavo.output.transcript import Word

_SENTENCE_ENDS = tuple(".?!…。？！؟۔।॥։።။។")
_CLAUSE_ENDS = tuple(",;:—、，；：،؛")
_CLOSERS = "\"'”’»)]」』）"
_TITLES = {"mr.", "mrs.", "ms.", "dr.", "prof."}
_ABBREVIATIONS = _TITLES | {"st.", "jr.", "sr.", "vs.", "e.g.", "i.e."}
_PLAIN_ENDING = re.compile(r"(?! ?(?:etc|inc|ltd|co|corp|approx)\.)(?:[^.]|\.(?=\d))*[.?!]", re.IGNORECASE)


def ends_sentence(word: str) -> bool:
    text = word.strip().rstrip(_CLOSERS)
    if not text.endswith(_SENTENCE_ENDS):
        return False
    is_initial = len(text.rpartition(".")[0].rpartition(".")[2]) == 1 and text.isupper() and text != "I."
    return text.lower() not in _ABBREVIATIONS and not is_initial


def surely_ends_sentence(word: str) -> bool:
    """Not so "a.m.", "etc.", a quotation or a trailing off, after which the sentence may go on."""
    return ends_sentence(word) and bool(_PLAIN_ENDING.fullmatch(word))


def mark_strength(word: str) -> float:
    """Of the punctuation that ends a word: 2 for a sentence, 1 for a clause, or 0."""
    return 2.0 if ends_sentence(word) else float(word.rstrip(_CLOSERS).endswith(_CLAUSE_ENDS))


def break_strength(before: Word, after: Word, language: str = UNDETERMINED) -> float:
    """How natural a break between two words is: about 1 at a comma or a short pause, 2 after a sentence.

    It is far below 0 after a word that means nothing without the next, even if the speaker hesitates there.
    """
    pause = min(3 * max(after.start - before.end, 0), 1.5)
    if before.word.strip().lower() in _TITLES:
        return pause - 3
    return pause + (mark_strength(before.word) or grammar_strength(before.word, after.word, language))
