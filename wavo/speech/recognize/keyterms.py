"""Key terms: a logit bias towards their tokens, and the rewriting of their words as the user typed them."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from wavo.nn.sampler import LogitBias
from wavo.speech.words.timed import TimedWord, letters_of
from wavo.tokens.tokenizer import Tokenizer

_SHORT_LIST = 100  # terms; with more, the boost of each term's first token is reduced
_LONGEST_EVERYDAY_WORD = 4  # characters
_MOST_PARTS = 12  # words that one term may have been written as
_EDGES = re.compile(r"(\W*)(.*?)((?:['’]s)?\W*)", re.DOTALL)  # what opens a word, the word, and what closes it
_PARTS = re.compile(r"\s*\S+")  # a word, with the space before it


class KeyTerms:
    def __init__(self, tokenizer: Tokenizer, terms: Sequence[str], boost: float, follows_space: bool) -> None:
        """Builds the logit bias. `follows_space` is whether the language has a space before every word."""
        forms = (form for term in terms for form in _forms(tokenizer, term))
        # Most words begin as some term of a long list does, and those false starts would crowd out the right beam.
        first_boost = boost * math.sqrt(_SHORT_LIST / max(len(terms), _SHORT_LIST))
        spellings = (tokens for form in forms for tokens in _spellings(tokenizer, form, follows_space))
        self.bias = _trie(spellings, first_boost, boost)
        self._tokenizer = tokenizer
        self._terms = {letters_of(term): term for term in reversed(terms) if _has_own_spelling(term)}  # by letters

    def spelt_as_typed(self, words: Sequence[TimedWord]) -> list[TimedWord]:
        """Gives each key term among the words the capitals and punctuation that it was typed with."""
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
        if not self._terms:
            return None
        for stop in range(min(first + _MOST_PARTS, len(words)), first, -1):
            opening, body, closing = _split_marks("".join(words[first:stop]))
            for ending in ("", closing[:2]):  # in "Levi's", the 's is part of the term
                term = self._terms.get(letters_of(body + ending))
                if term and self._is_meant(term, body + ending):
                    return _between_marks(opening, term, closing[len(ending) :]), stop
        return None

    def _is_meant(self, term: str, written: str) -> bool:
        """Whether `written` stands for the term: not "no table" for "Notable", nor "team. Viewer" for "TeamViewer"."""
        if _is_everyday_word(self._tokenizer, written.lower()):
            return False
        parts = written.split()
        # Punctuation between the parts shows separate words, unless it follows an initial or is in the term too.
        if any(part[-1] in ",.;:?!" and len(part) > 2 and part.lower() not in term.lower() for part in parts[:-1]):
            return False
        return set(itertools.accumulate(len(letters_of(part)) for part in parts[:-1])) <= _break_points(term)


def _is_everyday_word(tokenizer: Tokenizer, word: str) -> bool:
    """Whether it is a short word of one token, such as "it" or "will". Only the model can tell "it" from "IT"."""
    return len(word) <= _LONGEST_EVERYDAY_WORD and len(tokenizer.encode_word(word)) == 1


def _forms(tokenizer: Tokenizer, term: str) -> set[str]:
    """The capitalisations in which the model may write a term. The term "IT" must not favour every "it"."""
    term = term.replace("’", "'")
    lower = term.lower()
    if term != lower and _is_everyday_word(tokenizer, lower):
        return {term}
    return {term, lower, lower.capitalize(), " ".join(map(str.capitalize, lower.split()))}


def _spellings(tokenizer: Tokenizer, form: str, follows_space: bool) -> Iterator[list[int]]:
    """Yields the form's tokens after a space and, in a language without spaces, also with no space before it."""
    tokens = tokenizer.encode_word(form)
    yield tokens
    if not follows_space and not tokenizer.adds_space:
        yield tokenizer.encode_word(form, space="")
    elif not follows_space and len(tokens) > 1 and tokenizer.bytes_of(tokens[0]) == b" ":
        yield tokens[1:]


def _trie(spellings: Iterable[Sequence[int]], first_boost: float, boost: float) -> LogitBias:
    """A bias that favours each token of a term more than the last. A beam that abandons a term loses what it gained."""
    edges: dict[tuple[int, int], tuple[float, int]] = {}  # from (state, token) to (bias, next state); 0 is the root
    complete = {0}  # the states at which no term is left unfinished
    for tokens in spellings:
        state = 0
        for depth, token in enumerate(tokens, 1):
            if (state, token) not in edges:
                edges[state, token] = boost * (1 + math.log(depth)) if state else first_boost, len(edges) + 1
            state = edges[state, token][1]
        complete.add(state)
    refunds: dict[int, float] = {}  # for each other state, the bias gained since the last complete one
    for (parent, _), (bias, state) in edges.items():  # a parent comes before its children
        if state not in complete:
            refunds[state] = refunds.get(parent, 0.0) + bias
    return LogitBias(edges, refunds=refunds)


def _rewritten(words: Sequence[TimedWord], text: str) -> list[TimedWord]:
    """Replaces words with a term's text. Each new word takes the times and tokens of the old words that spell it."""
    old_ends = list(itertools.accumulate(len(word.letters) for word in words))  # counted in letters
    written = []
    first = letters = 0  # the old words that are used up, and the letters that are written
    pending = ""  # parts that end inside an old word, and so become one word with the next part
    for part in _PARTS.findall(text):
        pending += part
        letters += len(letters_of(part))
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


def _has_own_spelling(term: str) -> bool:  # whether it has capitals or punctuation
    return term != term.lower() or not term.replace(" ", "").isalnum()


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
