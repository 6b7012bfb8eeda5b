"""Takes apart a reply in gpt-oss's format: messages that each have a header, which names a channel, and a body."""

import codecs
from collections.abc import Sequence

from wavo.text.detokenizer import Detokenizer
from wavo.tokens.tokenizer import Tokenizer


class ChannelDetokenizer(Detokenizer):
    """Only the final channel is the answer, and only it can hold a stop string. The others are reasoning."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        super().__init__(tokenizer, stops, begins_text=True)
        self._header: bytes | None = b""  # until the body begins; the prompt ends inside the first
        self._is_final = False
        self._thoughts = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int) -> str:
        piece = self._tokenizer.piece(token)
        if piece == "<|end|>":
            self._header, self.has_stopped = b"", self._is_final
            return self.flush()
        if self._header is None and self._is_final:
            return super().add(token)
        if self._header is None:
            self.reasoning += self._thoughts.decode(self._tokenizer.bytes_of(token))
        elif piece == "<|message|>":
            _, named, channel = self._header.rpartition(b"<|channel|>")
            self._header, self._is_final = None, not named or channel.lstrip().startswith(b"final")
            self.reasoning += "\n" if self.reasoning and not self._is_final else ""
        else:
            self._header += piece.encode() if piece == "<|channel|>" else self._tokenizer.bytes_of(token)
        return ""
