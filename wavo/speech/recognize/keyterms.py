"""Key terms: a logit bias towards their tokens, and what stands in for beam search where a model has none."""

import array
import difflib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from wavo.graph.weights import Floats
from wavo.nn.sampler import Edges, LogitBias
from wavo.speech.words.respelling import Respeller, is_common_word, is_everyday_word
from wavo.speech.words.timed import TimedWord, in_sequence, letters_of, with_closing_of
from wavo.tokens.tokenizer import Tokenizer

_SHORT_LIST = 100  # terms; with more, the boost of each term's first token is reduced
# A greedy reading that seeks the terms has a boost this many times the caller's, up to a limit. It then finds most of
# them, but garbles many words that only begin alike.
_SEEKING_FACTOR, _MOST_SEEKING_BOOST = 3.0, 5.0
_LEAST_LIKENESS = 0.5  # of their letters, for a term that was sought to replace plainly read words
_LEAST_LETTERS = 3  # before a term's number; fewer are not worth favouring
_FROM_NUMBER = re.compile(r"\W*\d.*")
_MARK_AFTER_PREFIX = re.compile(r"\w{1,3}[-'][a-z]+")  # as in "re-sign" and "we'll"


class KeyTerms:
    def __init__(
        self, tokenizer: Tokenizer, terms: Sequence[str], boost: float, follows_space: bool, is_greedy: bool = False
    ) -> None:
        """Builds the logit bias. `follows_space` is whether the language has a space before every word."""
        forms = (form for term in terms for form in _forms(tokenizer, term))
        # Most words begin as some term of a long list does, and those false starts would crowd out the right beam.
        discount = math.sqrt(_SHORT_LIST / max(len(terms), _SHORT_LIST))
        spellings = (tokens for form in forms for tokens in _spellings(tokenizer, form, follows_space))
        strength = min(_SEEKING_FACTOR * boost, _MOST_SEEKING_BOOST) if is_greedy else boost
        self.bias = LogitBias(_trie(spellings, discount * strength, strength))
        # Against a plain reading, a term that was sought counts with twice the caller's boost; in a long list, once.
        self._earned_share = max(2 * discount, 1) * boost / strength if strength else 0.0
        self.respeller = Respeller(tokenizer, terms)

    def merged(self, plain: Sequence[TimedWord], seeking: Sequence[TimedWord]) -> list[TimedWord]:
        """Joins a reading with no bias and one that sought the terms.

        Wherever they differ, the one wins that beam search would prefer: by its log-probability, and the bias that its
        whole terms earn.
        """
        letters = [word.letters for word in plain], [word.letters for word in seeking]
        plain_scores, seeking_scores = self._scores(plain), self._scores(seeking)
        words = list[TimedWord]()
        for kind, first, stop, other, other_stop in difflib.SequenceMatcher(
            None, *letters, autojunk=False
        ).get_opcodes():
            own, found = plain[first:stop], seeking[other:other_stop]
            scores = seeking_scores[other:other_stop]
            is_term = scores[:, 1] > 0
            # A word beside a term may have been garbled in the search, so only the division into words may change then.
            is_fitting = is_term.any() and _likeness(own, found) >= (_LEAST_LIKENESS if is_term.all() else 1.0)
            if kind == "replace" and is_fitting and scores.sum() > plain_scores[first:stop].sum():
                words += [replace(word, is_sought=True) for word in found]
                words[-1] = replace(words[-1], text=with_closing_of(own[-1].text, found[-1].text))
            else:
                words += own
        return in_sequence(words)

    def _scores(self, words: Sequence[TimedWord]) -> Floats:
        """For each word, its log-probability and the bias that it earns."""
        earnings = iter(self._earned_share * self.bias.earnings([token for word in words for token in word.tokens]))
        scores = [(sum(word.logprobs), sum(itertools.islice(earnings, len(word.tokens)))) for word in words]
        return np.array(scores, np.float32).reshape(-1, 2)


def _likeness(first: Sequence[TimedWord], second: Sequence[TimedWord]) -> float:
    letters = ["".join(word.letters for word in words) for words in (first, second)]
    return difflib.SequenceMatcher(None, letters[0], letters[1]).ratio()


def _forms(tokenizer: Tokenizer, term: str) -> set[str]:
    """The ways in which the model may write a term, less those that would pull a rightly heard word to another.

    So "IT" favours no "it", "Boeing 737" only its "Boeing", and "re-sign", which sounds like another word, nothing.
    """
    whole = term.replace("’", "'")
    term = _FROM_NUMBER.sub("", whole)
    letters = letters_of(term)
    if term != whole and len(letters) < _LEAST_LETTERS:
        return set()
    lower = term.lower()
    # With a capital it may be a name, so it is left out only if its letters spell a common word, as in "We're".
    if _MARK_AFTER_PREFIX.fullmatch(term) and (term == lower or is_common_word(tokenizer, letters)):
        return set()
    if term != lower and is_everyday_word(tokenizer, lower):
        return {term}
    return {term, lower, lower.capitalize(), " ".join(map(str.capitalize, lower.split()))}


def _spellings(tokenizer: Tokenizer, form: str, follows_space: bool) -> Iterator[list[int]]:
    """Yields the form's tokens after a space and, in a language without spaces, also with no space before it."""
    tokens = tokenizer.encode_word(form)
    yield tokens
    if not follows_space and not tokenizer.adds_space:
        yield tokenizer.encode_word(form, space="")
    elif not follows_space and len(tokens) > 1 and tokenizer.bytes_of(tokens[0]) == b" ":
        yield tokens[1:]  # this tokenizer always adds the space, which can be dropped only as a token of its own


def _trie(spellings: Iterable[Sequence[int]], first_boost: float, boost: float) -> Edges:
    """A bias that favours each token of a term more than the last. A beam that abandons a term loses what it gained.

    It is built a level at a time, in arrays. The root is state 0, and the nth edge leads to state n.
    """
    flat, counts = array.array("i"), array.array("i")  # all the spellings' tokens end to end, and how many each has
    for spelling in filter(None, spellings):
        flat.extend(spelling)
        counts.append(len(spelling))
    tokens = np.frombuffer(flat, np.int32)
    ends = np.cumsum(counts, dtype=np.int64)
    # These three have an entry for each spelling that reaches the level.
    places = ends - counts  # of its next token
    states = np.zeros(len(ends), np.int64)
    gains = np.zeros(len(ends), np.float32)  # the bias since the last state at which a term was complete
    levels = [Edges.of({})]
    edge_count = 0
    while len(places):
        depth = len(levels)
        bias = first_boost if depth == 1 else boost * (1 + math.log(depth))
        _, firsts, edges = np.unique(states << 32 | tokens[places], return_index=True, return_inverse=True)
        level = Edges(
            states=states[firsts].astype(np.int32),
            tokens=tokens[places[firsts]],
            biases=np.full(len(firsts), bias, np.float32),
            next_states=np.arange(edge_count + 1, edge_count + 1 + len(firsts), dtype=np.int32),
            refunds=gains[firsts],
        )
        levels.append(level)
        edge_count += len(firsts)
        goes_on = places + 1 < ends
        is_complete = np.isin(edges, edges[~goes_on])  # whether any term ends where the spelling now is
        gains = np.where(is_complete, np.float32(0), gains + np.float32(bias))[goes_on]
        states = level.next_states[edges][goes_on].astype(np.int64)
        places = places[goes_on] + 1
        ends = ends[goes_on]
    return Edges.joined(levels)
