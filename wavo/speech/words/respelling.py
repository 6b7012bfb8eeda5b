"""Rewrites key terms among the model's words as the user typed them.

Respelling changes case, joins or parts words, and mends a misspelt name. It never changes a number, or makes one
ordinary word into another.
"""

import collections
import difflib
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace

from wavo.languages import ENGLISH
from wavo.speech.words.timed import TimedWord, letters_of
from wavo.tokens.tokenizer import Tokenizer

_LONGEST_EVERYDAY_WORD = 4  # characters
_MOST_PARTS = 12  # words that one term may have been written as
_EDGES = re.compile(r"(\W*)(.*?)((?:['’]s)?\W*)", re.DOTALL)  # what opens a word, the word, and what closes it
_PARTS = re.compile(r"\s*\S+")  # a word, with the space before it
_SPOKEN_SIGNS = re.compile(r"\d+(?:[.,:/]\d+)*|[$€£¥%#+=@]")  # numbers, and symbols that stand for words
_PREFIX = re.compile("(?:re|co|de|un|ex|pre)-", re.IGNORECASE)  # with its hyphen, it often makes another word
_INNER_BREAK = re.compile(r"(?<=\w)\W+(?=(\w))")  # spaces or marks, and the letter after them

_SHORTEST_NAME = 4  # letters
_UNSURE_LOGPROB = math.log(0.6)  # of a word's least likely token
_LONG_LIST = 1000  # terms; with more, some name lies near almost any word, so only one letter may be wrong
_SAME_SOUNDS = ("(ie|ey|i)$", "y"), ("ph", "f"), ("ck|c(?=[aoulr]|$)", "k"), (r"(.)\1", r"\1"), ("(?<=[aeiou])h$", "")


class Respeller:
    def __init__(self, tokenizer: Tokenizer, terms: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        # By their letters. They are reversed so that, of two with the same letters, the first is kept.
        self._terms = {letters_of(term): term for term in reversed(terms) if _has_own_spelling(term)}
        self._most_wrong = 2 if len(terms) <= _LONG_LIST else 1  # letters of a name
        self._names = collections.defaultdict[str, dict[str, str]](dict)  # by first letter, and then in lower case
        for term in terms:
            for part in term.split():
                if part.isalpha() and (part == term or part[0].isupper()):  # in a phrase, only capitalised words
                    self._names[part.lower()[0]].setdefault(part.lower(), part)

    def spelt_as_typed(self, words: Sequence[TimedWord]) -> list[TimedWord]:
        """Gives each key term among the words the letters, capitals and punctuation that it was typed with."""
        words = list(map(self._with_name_mended, words))
        texts = [word.text for word in words]
        written = list[TimedWord]()
        first = 0
        while first < len(words):
            text, stop = self._term_at(texts, first) or ("", first + 1)
            written += _rewritten(words[first:stop], text) if text else [words[first]]
            first = stop
        return written

    def _with_name_mended(self, word: TimedWord) -> TimedWord:
        """Mends a name that is a letter or two off a listed one, if the model was unsure, or both sound the same."""
        opening, written, closing = _split_marks(word.text)
        lower = written.lower()
        names = self._names.get(lower[:1], {})
        if (
            not (names and written.isalpha() and written.istitle())
            or lower in names
            or lower.removesuffix("s") in names  # a plural is not a misspelling
        ):
            return word
        if is_common_word(self._tokenizer, written) or is_common_word(self._tokenizer, lower):
            return word
        is_unsure = min(word.logprobs) < _UNSURE_LOGPROB
        near = [
            name
            for name in difflib.get_close_matches(lower, names, cutoff=0.65)  # a quick first sieve
            if len(name) >= _SHORTEST_NAME and (is_unsure or _sound_of(name) == _sound_of(lower))
            if word.language == ENGLISH or name[-1] == lower[-1]  # elsewhere, another ending may be an inflection
            if _wrong_letters(name, lower) <= min(self._most_wrong, max(len(name), len(lower)) // 3)
        ]
        if len(near) != 1:
            return word
        typed = names[near[0]]
        return replace(word, text=opening + (typed.capitalize() if typed.islower() else typed) + closing)

    def _term_at(self, words: Sequence[str], first: int) -> tuple[str, int] | None:
        """The longest term that begins with this word, as it is to be written, and the index of the word after it."""
        if not self._terms:
            return None
        for stop in range(min(first + _MOST_PARTS, len(words)), first, -1):
            opening, body, closing = _split_marks("".join(words[first:stop]))
            for ending in ("", closing[:2]):  # in "Levi's", the 's is part of the term
                term = self._terms.get(letters_of(body + ending))
                if term and _has_same_signs(term, opening + body + closing) and self._is_meant(term, body + ending):
                    return _between_marks(opening, term, closing[len(ending) :]), stop
        return None

    def _is_meant(self, term: str, written: str) -> bool:
        """Whether `written` stands for the term: not "no table" for "Notable", nor "team. Viewer" for "TeamViewer"."""
        if is_everyday_word(self._tokenizer, written.lower()):
            return False
        parts = written.split()
        # Punctuation between the parts shows separate words, unless it follows an initial or is in the term too.
        if any(part[-1] in ",.;:?!" and len(part) > 2 and part.lower() not in term.lower() for part in parts[:-1]):
            return False
        breaks = _breaks(written)
        parted = [letter for place, letter in _breaks(term).items() if place not in breaks]  # each begins a new part
        is_ordinary = is_common_word(self._tokenizer, written.lower()) or _PREFIX.match(term)
        if parted and (is_ordinary or any(map(str.islower, parted))):
            return False  # "resign" is not "re-sign", though "wifi" is "Wi-Fi"
        return breaks.keys() <= _break_points(term)


def is_common_word(tokenizer: Tokenizer, word: str) -> bool:
    """Whether it is common enough to have a token of its own."""
    return len(tokenizer.encode_word(word)) == 1


def is_everyday_word(tokenizer: Tokenizer, word: str) -> bool:
    """Whether it is a short, common word, such as "it" or "will". Only the model can tell "it" from "IT"."""
    return len(word) <= _LONGEST_EVERYDAY_WORD and is_common_word(tokenizer, word)


def _has_same_signs(term: str, written: str) -> bool:
    """Whether the two have the same numbers and symbols. Those at the edges of `written` stay, so they may be extra."""
    own = _SPOKEN_SIGNS.findall(term)
    return own in (_SPOKEN_SIGNS.findall(written), _SPOKEN_SIGNS.findall(_split_marks(written)[1]))


def _breaks(text: str) -> dict[int, str]:
    """Each place where spaces or marks part the text, as the count of letters before it, with the letter after it."""
    return {len(letters_of(text[: found.start()])): found[1] for found in _INNER_BREAK.finditer(text)}


def _sound_of(name: str) -> str:
    """The name without the differences of spelling that cannot be heard, as between "Archie" and "Archy"."""
    for spelling, sound in _SAME_SOUNDS:
        name = re.sub(spelling, sound, name)
    return name


def _wrong_letters(name: str, written: str) -> int:
    changes = difflib.SequenceMatcher(None, name, written).get_opcodes()
    return sum(
        max(stop - first, other_stop - other) for kind, first, stop, other, other_stop in changes if kind != "equal"
    )


def _rewritten(words: Sequence[TimedWord], text: str) -> list[TimedWord]:
    """Replaces words with a term's text. Each new word takes the times and tokens of the old words that spell it."""
    old_ends = list(itertools.accumulate(len(word.letters) for word in words))  # counted in letters
    written = []
    first = letters = 0  # the old words that are used up, and the letters that are written
    pending = ""  # parts that end inside an old word, and so become one word with the next part
    for part in _PARTS.findall(text):
        pending += part
        letters += len(letters_of(part))
        # The part ends where an old word does, and letters remain for the last new word, which is made after the loop.
        if letters in old_ends[first:-1] and letters < old_ends[-1]:
            stop = old_ends.index(letters, first) + 1
            written.append(_joined(words[first:stop], pending))
            first = stop
            pending = ""
    return [*written, _joined(words[first:], pending)]


def _joined(words: Sequence[TimedWord], text: str) -> TimedWord:
    return replace(
        words[0],
        text=text,
        end=words[-1].end,
        attended=(words[0].attended[0], words[-1].attended[1]),
        tokens=[token for word in words for token in word.tokens],
        logprobs=[logprob for word in words for logprob in word.logprobs],
        is_fixed=True,  # its case must not change later
    )


def _has_own_spelling(term: str) -> bool:  # whether it has letters, and capitals or punctuation
    return any(map(str.isalpha, term)) and (term != term.lower() or not term.replace(" ", "").isalnum())


def _break_points(term: str) -> set[int]:
    """The letter counts after which a term may be split: not between digits, or before a small letter in a word."""
    points = set()
    for index, (before, letter) in enumerate(itertools.pairwise(term), 1):
        if not ((before.isalpha() and letter.islower()) or (before.isdigit() and letter.isdigit())):
            points.add(len(letters_of(term[:index])))
    return points


def _between_marks(opening: str, term: str, closing: str) -> str:
    """The term inside the punctuation that stood round the model's words, less any that the term has itself."""
    own_opening, _, own_closing = _split_marks(term)
    closing = closing.removeprefix(own_closing) if not own_closing[1:2].isalpha() else closing  # but not its 's
    return opening.removesuffix(own_opening) + term + (closing.removeprefix(".") if term[-1] in ".!?" else closing)


def _split_marks(text: str) -> tuple[str, ...]:
    edges = _EDGES.fullmatch(text)
    assert edges
    return edges.groups()
