"""Turns a generation's tokens into text as they come, and finds its stop strings."""

import codecs
from collections.abc import Sequence

from wavo.tokens.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str], begins_text: bool) -> None:
        self.has_stopped = False  # the answer is over, as at a stop string
        self.reasoning = ""  # what a model keeps apart from its answer
        self._tokenizer = tokenizer
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # text that is kept back, since it may be the start of a stop string
        # SentencePiece puts a space before a text's first word. `begins_text` is whether the output has that word,
        # as a chat's reply does, rather than going on from the prompt's text. Only then is the space dropped.
        self._drops_space = tokenizer.adds_space and begins_text

    def add(self, token: int) -> str:
        """Adds a token, and returns the new text that is certain: whole characters that cannot begin a stop string."""
        new = self._decoder.decode(self._tokenizer.bytes_of(token))
        text = self._held + (new.removeprefix(" ") if self._drops_space else new)
        self._drops_space &= not new  # only the first token that gives any text can lose its space
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self._held = ""
            self.has_stopped = True
            return text[: min(found)]
        stop_starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        cut = next(stop_starts, len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held


class ChannelDetokenizer(Detokenizer):
    """Parses a reply in gpt-oss's format, where each message has a header that names a channel, and then a body.

    Only the final channel is the answer, and only it can hold a stop string. The others are reasoning.
    """

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        super().__init__(tokenizer, stops, begins_text=True)
        self._header: bytes | None = b""  # the header so far, or None in a body; the prompt ends inside a header
        self._is_final = False  # the current message is in the final channel
        self._reasoning_decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int) -> str:
        piece = self._tokenizer.piece(token)
        if piece == "<|end|>":
            self._header = b""
            self.has_stopped = self._is_final
            return self.flush()
        if self._header is None and self._is_final:
            return super().add(token)
        if self._header is None:
            self.reasoning += self._reasoning_decoder.decode(self._tokenizer.bytes_of(token))
        elif piece == "<|message|>":
            _, named, channel = self._header.rpartition(b"<|channel|>")
            self._header = None
            self._is_final = not named or channel.lstrip().startswith(b"final")  # no channel counts as final
            self.reasoning += "\n" if self.reasoning and not self._is_final else ""
        else:  # a control token has no bytes, so the channel's marker is kept by its spelling
            self._header += piece.encode() if piece == "<|channel|>" else self._tokenizer.bytes_of(token)
        return ""
