"""Key terms: a bias towards their tokens, and their spelling as typed."""

import math
from collections.abc import Iterable, Iterator, Sequence

from wavo.nn.choice import Bias
from wavo.speech.respelling import Respeller, is_everyday_word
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


def _trie(spellings: Iterable[Sequence[int]], first_boost: float, boost: float) -> Bias:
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
    return Bias(edges, refunds=refunds)
