"""Times for words that no model has timed."""

import itertools
import re
from collections.abc import Sequence

from wavo.languages import belong_together, marks_words
from wavo.output.transcript import Word


def split_text(text: str, language: str) -> list[str]:
    """Each word keeps the space before it. Where spaces do not mark words, a character and its marks are one."""
    if marks_words(language):
        return re.findall(r"\s*\S+", text)
    words: list[str] = []
    for piece in re.findall(r"\s*\S", text):
        if words and not piece[0].isspace() and belong_together(words[-1][-1], piece):
            words[-1] += piece
        else:
            words.append(piece)
    return words


def spread(texts: Sequence[str], start: float, end: float, probability: float = 1.0) -> list[Word]:
    """The words share the time by their length."""
    edges = list(itertools.accumulate(map(len, texts), initial=0))
    times = [start + (end - start) * edge / max(edges[-1], 1) for edge in edges]
    return [Word(text, *span, probability) for text, span in zip(texts, itertools.pairwise(times), strict=True)]
