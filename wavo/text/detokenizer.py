"""Turns a generation's tokens into text as they come, and finds its stop strings."""

import codecs
from collections.abc import Sequence

from wavo.tokens.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], begins_text: bool) -> None:
        self.has_stopped = False
        self.reasoning = ""  # what a model keeps apart from its answer
        self._tokenizer, self._stops = tokenizer, stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        # SentencePiece writes a space before a text's first word; it is no part of the text.
        self._drops_space = tokenizer.adds_space and begins_text

    def add(self, token: int) -> str:
        """What is new and certain: whole characters that cannot turn out to begin a stop string."""
        new = self._decoder.decode(self._tokenizer.bytes_of(token))
        text = self._held + (new.removeprefix(" ") if self._drops_space else new)
        self._drops_space &= not new
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self._held, self.has_stopped = "", True
            return text[: min(found)]
        doubtful = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = next(doubtful, len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
