"""What the model is asked for, and how its tokens are searched for, in a recording or a stream."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, TypedDict

from wavo.arguments import real_number, whole_number
from wavo.errors import UsageError
from wavo.graph.search import MAX_BEAMS
from wavo.languages import checked_language

_DEFAULT_BEAMS = 4
_DEFAULT_BOOST = 1.5
_MOST_BOOST = 10.0
_MOST_TERMS = 50_000
_LONGEST_TERM = 100  # characters
_INVISIBLE = str.maketrans("", "", "\xad\u200b\u200e\u200f\u2060\ufeff")  # they come with pasted text


class DecodingKeywords(TypedDict, total=False):
    beam_size: int | None
    keyterms: Iterable[str] | None
    keyterm_boost: float | None
    language: str | None
    task: Literal["transcribe", "translate"]
    prompt: str | None


@dataclass(frozen=True)
class Decoding:
    beam_size: int  # 1 is greedy
    keyterms: tuple[str, ...]
    keyterm_boost: float
    language: str | None  # that is spoken
    translates: bool
    prompt: str

    def written(self, spoken: str) -> str:
        """The language of the text."""
        return "en" if self.translates else spoken


def checked_decoding(given: DecodingKeywords, prefers_greedy: bool) -> Decoding:
    """Key terms always want a beam, which can go back on a term that it began in error."""
    terms, beam_size, boost = _checked_terms(given.get("keyterms")), given.get("beam_size"), given.get("keyterm_boost")
    default_beams = 1 if prefers_greedy and not terms else _DEFAULT_BEAMS
    task, prompt = given.get("task", "transcribe"), given.get("prompt")
    if task not in ("transcribe", "translate"):
        raise UsageError(f'task must be "transcribe" or "translate", not {task!r:.40}')
    if not isinstance(prompt, str | None) or re.search("[\ud800-\udfff]", prompt or ""):
        raise UsageError(f"the prompt must be text, not {prompt!r:.40}")
    return Decoding(
        beam_size=default_beams if beam_size is None else whole_number("beam_size", beam_size, 1, MAX_BEAMS),
        keyterms=terms,
        keyterm_boost=_DEFAULT_BOOST if boost is None else real_number("keyterm_boost", boost, 0, _MOST_BOOST),
        language=checked_language(given.get("language")),
        translates=task == "translate",
        prompt=_plain(prompt or ""),
    )


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.translate(_INVISIBLE).split()))


def _checked_terms(terms: Iterable[str] | None) -> tuple[str, ...]:
    """Without blanks, stray spaces or repeats."""
    if terms is None:
        return ()
    if isinstance(terms, str | bytes | Mapping) or not isinstance(terms, Iterable):
        raise UsageError(
            f'keyterms must be a list of words or phrases, such as ["APAC", "New York"], not {terms!r:.40}'
        )
    kept: dict[str, None] = {}
    for count, term in enumerate(terms, 1):
        if count > _MOST_TERMS:
            raise UsageError(f"there can be at most {_MOST_TERMS:,} key terms")
        if not isinstance(term, str):
            raise UsageError(f"a key term must be text, not {term!r:.40}")
        term = _plain(term)
        if len(term) > _LONGEST_TERM:
            raise UsageError(f"a key term can have at most {_LONGEST_TERM} characters, unlike {term[:40] + '...'!r}")
        if not term.isprintable() and any(unicodedata.category(letter) in ("Cc", "Cs") for letter in term):
            raise UsageError(f"a key term is not plain text: {term!r:.40}")
        kept[term] = None
    return tuple(term for term in kept if any(map(str.isalnum, term)))
