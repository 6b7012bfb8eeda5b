"""Groups a speech model's tokens into words."""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from wavo.languages import belong_together, marks_words, space_of
from wavo.tokens.tokenizer import Tokenizer

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")


class Spelling(NamedTuple):
    """A word, and the tokens [first, stop) that spell it."""

    text: str
    first: int
    stop: int
    silent: int  # the index of the word's first unspoken token (closing punctuation), or `stop` if there is none


class _Fragment(NamedTuple):
    """The shortest run of tokens, [first, stop), that spells whole characters and not only spaces."""

    text: str
    first: int
    stop: int


def split_words(tokenizer: Tokenizer, tokens: Sequence[int], language: str) -> list[Spelling]:
    """Returns the words. Every token belongs to one, and a character that the tokens leave unfinished is dropped."""
    words: list[Spelling] = []
    for fragment in _fragments(tokenizer, tokens):
        if not words or _begins_word(words[-1].text, fragment.text, language):
            text = fragment.text if words else space_of(language) + fragment.text.lstrip()
            words.append(Spelling(text, fragment.first, fragment.stop, silent=fragment.stop))
        else:
            words[-1] = _extended(words[-1], fragment)
    if words:
        words[-1] = words[-1]._replace(stop=len(tokens))
    return words


def _fragments(tokenizer: Tokenizer, tokens: Sequence[int]) -> Iterator[_Fragment]:
    text = ""
    unfinished_character = b""
    first = 0
    for stop, token in enumerate(tokens, start=1):
        data = unfinished_character + tokenizer.bytes_of(token)
        characters, used = codecs.utf_8_decode(data, "ignore")  # drops invalid bytes, but leaves an unfinished end
        unfinished_character = data[used:]
        text += characters if characters.isprintable() else _CONTROL_CHARACTERS.sub(" ", characters)
        visible = text.lstrip()
        if visible and not unfinished_character:
            yield _Fragment(" " + visible if text[0].isspace() else visible, first, stop)
            text = ""
            first = stop


def _extended(word: Spelling, fragment: _Fragment) -> Spelling:
    is_spoken = any(map(str.isalnum, fragment.text))
    silent = fragment.stop if is_spoken else word.silent
    return Spelling(word.text + fragment.text, word.first, fragment.stop, silent)


def _begins_word(before: str, text: str, language: str) -> bool:
    return text.startswith(" ") or not (marks_words(language) or belong_together(before[-1], text[0]))
