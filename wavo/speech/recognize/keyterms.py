"""Key terms: a bias towards their tokens, and their spelling as typed."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from wavo.nn.sampler import LogitBias
from wavo.speech.words.timed import TimedWord, letters_of
from wavo.tokens.tokenizer import Tokenizer

_SHORT_LIST = 100  # terms


class KeyTerms:
    def __init__(self, tokenizer: Tokenizer, terms: Sequence[str], boost: float, follows_space: bool) -> None:
        """Unless it always `follows_space`, a word may begin anywhere."""
        forms = (form for term in terms for form in _forms(tokenizer, term))
        # Most words begin as some term of a long list does, and those false starts would crowd out the right beam.
        first_boost = boost * math.sqrt(_SHORT_LIST / max(len(terms), _SHORT_LIST))
        spellings = (tokens for form in forms for tokens in _spellings(tokenizer, form, follows_space))
        self.bias = _trie(spellings, first_boost, boost)
        self.respeller = Respeller(tokenizer, terms)


def _forms(tokenizer: Tokenizer, term: str) -> set[str]:
    """The cases in which the model may write it. "IT" is not to favour every "it"."""
    term = term.replace("’", "'")
    lower = term.lower()
    if term != lower and is_everyday_word(tokenizer, lower):
        return {term}
    return {term, lower, lower.capitalize(), " ".join(map(str.capitalize, lower.split()))}


def _spellings(tokenizer: Tokenizer, form: str, follows_space: bool) -> Iterator[list[int]]:
    tokens = tokenizer.encode_word(form)
    yield tokens
    if not follows_space and not tokenizer.adds_space:
        yield tokenizer.encode_word(form, space="")
    elif not follows_space and len(tokens) > 1 and tokenizer.bytes_of(tokens[0]) == b" ":
        yield tokens[1:]


def _trie(spellings: Iterable[Sequence[int]], first_boost: float, boost: float) -> LogitBias:
    """Each token of a term is favoured more than the last. A beam that leaves a term unfinished gives it all back."""
    edges: dict[tuple[int, int], tuple[float, int]] = {}
    complete = {0}
    for tokens in spellings:
        state = 0
        for depth, token in enumerate(tokens, 1):
            if (state, token) not in edges:
                edges[state, token] = boost * (1 + math.log(depth)) if state else first_boost, len(edges) + 1
            state = edges[state, token][1]
        complete.add(state)
    refunds: dict[int, float] = {}
    for (parent, _), (bias, state) in edges.items():  # a parent comes before its children
        if state not in complete:
            refunds[state] = refunds.get(parent, 0.0) + bias
    return LogitBias(edges, refunds=refunds)


# Gives a key term the capitals and punctuation that it was typed with, however the model wrote it.

_EDGES = re.compile(r"(\W*)(.*?)((?:['’]s)?\W*)", re.DOTALL)  # what opens a word, the word, and what closes it
_PARTS = re.compile(r"\s*\S+")
_LONGEST_EVERYDAY_WORD = 4
_MOST_PARTS = 12  # words that one term may have been written as


def is_everyday_word(tokenizer: Tokenizer, word: str) -> bool:
    """Such as "it", "us" and "will", which only the model can tell from "IT", "US" and "Will"."""
    return len(word) <= _LONGEST_EVERYDAY_WORD and len(tokenizer.encode_word(word)) == 1


class Respeller:
    def __init__(self, tokenizer: Tokenizer, terms: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._terms = {letters_of(term): term for term in reversed(terms) if _has_own_spelling(term)}

    def respelt(self, words: Sequence[TimedWord]) -> list[TimedWord]:
        texts = [word.text for word in words]
        written = list[TimedWord]()
        first = 0
        while first < len(words):
            text, stop = self._term_at(texts, first) or ("", first + 1)
            written += _rewritten(words[first:stop], text) if text else [words[first]]
            first = stop
        return written

    def _term_at(self, words: Sequence[str], first: int) -> tuple[str, int] | None:
        """The longest term that begins with this word, as it is to be written, and the index of the word after it."""
        for stop in range(min(first + _MOST_PARTS, len(words)), first, -1) if self._terms else ():
            written = "".join(words[first:stop])
            edges = _EDGES.fullmatch(written)
            assert edges
            opening, body, closing = edges.groups()
            for ending in ("", closing[:2]):  # "Levi's" has its 's as its own
                term = self._terms.get(letters_of(body + ending))
                if term and self._is_meant(term, body + ending):
                    return _fitted(opening, term, closing[len(ending) :]), stop
        return None

    def _is_meant(self, term: str, written: str) -> bool:
        """Not "no table" for "Notable", nor "team. Viewer" for "TeamViewer"."""
        if is_everyday_word(self._tokenizer, written.lower()):
            return False
        parts = written.split()
        if any(part[-1] in ",.;:?!" and len(part) > 2 and part.lower() not in term.lower() for part in parts[:-1]):
            return False
        return set(itertools.accumulate(len(letters_of(part)) for part in parts[:-1])) <= _joints(term)


def _rewritten(words: Sequence[TimedWord], text: str) -> list[TimedWord]:
    """Each of the term's words takes the times and the tokens of those that spell it. Some may have to share."""
    own_ends = list(itertools.accumulate(len(word.letters) for word in words))
    written, first, pending, letters = [], 0, "", 0
    for part in _PARTS.findall(text):
        pending = pending + part
        letters = letters + len(letters_of(part))
        if letters in own_ends[first:-1] and letters < own_ends[-1]:
            stop = own_ends.index(letters, first) + 1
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
        is_fixed=True,
    )


def _has_own_spelling(term: str) -> bool:
    return term != term.lower() or not term.replace(" ", "").isalnum()


def _joints(term: str) -> set[int]:
    """After how many of its letters a term may be broken: wherever no small letter or digit goes on with its like."""
    joints = set()
    for index, (before, letter) in enumerate(itertools.pairwise(term), 1):
        if not ((before.isalpha() and letter.islower()) or (before.isdigit() and letter.isdigit())):
            joints.add(len(letters_of(term[:index])))
    return joints


def _fitted(opening: str, term: str, closing: str) -> str:
    """The term between the marks that stood round the model's words, less those that it has itself."""
    edges = _EDGES.fullmatch(term)
    assert edges
    own_opening, _, own_closing = edges.groups()
    closing = closing.removeprefix(own_closing) if not own_closing[1:2].isalpha() else closing
    return opening.removesuffix(own_opening) + term + (closing.removeprefix(".") if term[-1] in ".!?" else closing)
