"""Text to tokens and back, from the vocabulary of a speech or text model's file."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from wavo.errors import UsageError
from wavo.formats.model_file import ModelFile
from wavo.formats.token_types import BYTE, CONTROL, NORMAL, STAND_INS, UNKNOWN, UNUSED, USER_DEFINED, piece_bytes

if TYPE_CHECKING:
    from tokenizers import Tokenizer as Merger

_KEY = "tokenizer.ggml."
_HARMONY_TAIL = 4096  # the control tokens of harmony, gpt-oss's chat format, are among this many last tokens
_END_OF_TURN = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
}
_END_OF_HARMONY_TURN = {"<|return|>", "<|call|>", "<|endoftext|>"}  # <|end|> ends only one message of such a turn
_FIRST_BYTE, _FIRST_TEXT, _FIRST_CONTROL = 3, 259, 32000  # the id at which each kind of Moonshine's tokens begins

# For byte-level vocabularies, such as GPT-2's: the rules that split text before merging, and each character's byte.
_RULES = ("smollm", "llama-bpe", "gpt-2", "gpt-4o")
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "gpt2": "gpt-2"}
_BYTE_OF = {STAND_INS.get(byte, chr(byte)): byte for byte in range(256)}


class Tokenizer:
    """A model's tokenizer. Tables over the whole vocabulary are built on first use, since transcribing needs none."""

    def __init__(self, file: ModelFile) -> None:
        architecture = file.text("general.architecture", "")
        if architecture.startswith("moonshine"):
            file = _moonshine_vocabulary(file)
        elif architecture == "parakeet":
            file = _parakeet_vocabulary(file)
        self._file = replace(file, tensors={})  # which would keep the file mapped
        self._pieces = file.texts(_KEY + "tokens")
        self._types = file.integers(_KEY + "token_type", [NORMAL] * len(self._pieces))
        if len(self._types) != len(self._pieces):
            file.refuse("its token types do not fit its tokens")
        self.chat_template = file.text("tokenizer.chat_template", "")

        self.bos = self._stated_token("bos")
        self.eos = self._stated_token("eos")
        ends = (self.eos, self._stated_token("eot"), self._stated_token("eom"))  # the end of a text, turn or message
        self._stated_ends = {token for token in ends if token is not None}
        # In the harmony format, a reply is several messages, each on a channel, such as that of reasoning.
        self.has_channels = {"<|channel|>", "<|message|>", "<|return|>"}.issubset(self._pieces[-_HARMONY_TAIL:])
        self._unknown = self._stated_token("unknown")

        model = file.text(_KEY + "model")
        if model not in ("llama", "gpt2"):
            file.refuse(f"tokenizer model {model!r:.40} is not supported")
        self._byte_level_rule = _splitting_rule(file) if model == "gpt2" else None  # None for SentencePiece
        self.adds_space = model == "llama" and file.flag(_KEY + "add_space_prefix", True)  # before any text
        self._adds_bos = file.flag(_KEY + "add_bos_token", model == "llama" or self._byte_level_rule == "llama-bpe")

    @cached_property
    def ends(self) -> set[int]:
        """The tokens at which generation stops."""
        return {token for token in range(len(self._pieces)) if self._is_end(token)}

    @cached_property
    def controls(self) -> dict[str, int]:
        """The tokens that mark structure, by their pieces."""
        return {piece: token for token, piece in enumerate(self._pieces) if self._is_control(token)}

    @cached_property
    def longest_piece(self) -> int:
        """The most characters that one token can stand for."""
        return max(map(len, self._pieces), default=0)

    def prepare_encoding(self) -> None:
        """Builds now what the first `encode` would, so that a file with bad scores or merges is refused early."""
        _ = self._whole_tokens, self._merger

    def encode(self, text: str, restore: Callable[[str], str] = str) -> list[int]:
        """Returns the tokens, with BOS if the model takes one.

        A chat disguises characters in its messages, so that no message can spell a special token. `restore` undoes
        that: it is applied to each run of plain text, once the special tokens have been found.
        """
        if re.search("[\ud800-\udfff]", text):
            raise UsageError("the prompt is not valid Unicode; is it in another encoding than UTF-8?")
        tokens: list[int] = []
        for part in self._whole_tokens.split(text):
            tokens += [part] if isinstance(part, int) else self._merger.encode(restore(part)).ids
        if self._adds_bos and self.bos is not None and tokens[:1] != [self.bos]:
            tokens.insert(0, self.bos)
        return tokens

    def encode_word(self, word: str, space: str = " ") -> list[int]:
        """Returns the tokens of a word or phrase after a space, as plain text even if it spells a special token.

        With `space=""` no space comes first, unless the vocabulary adds one to every text (`adds_space`).
        """
        return list(self._merger.encode(word if self.adds_space else space + word).ids)

    def piece(self, token: int | None) -> str:
        """Returns the token as the vocabulary spells it."""
        return "" if token is None else self._pieces[token]

    def tokens_of(self, pieces: Iterable[str]) -> tuple[int, ...]:
        """Returns the tokens of those pieces that are in the vocabulary."""
        return tuple(self._pieces.index(piece) for piece in pieces if piece in self._pieces)

    def bytes_of(self, token: int) -> bytes:
        """Returns the UTF-8 bytes that the token adds to a text, which may be part of a character."""
        piece = self._pieces[token]
        kind = self._types[token]
        # `_is_control` would also drop markers such as </think>, which a chat template looks for in earlier replies.
        if kind in (UNUSED, CONTROL, UNKNOWN) or self._is_end(token):
            return b""
        if self._byte_level_rule is None:
            return piece_bytes(piece)
        return piece.encode() if kind == USER_DEFINED else _byte_level_bytes(piece)

    def _stated_token(self, name: str) -> int | None:
        key = f"{_KEY}{name}_token_id"
        return self._file.integer(key, low=0, high=len(self._pieces) - 1) if key in self._file.metadata else None

    def _is_end(self, token: int) -> bool:
        if self.has_channels:
            return self._pieces[token] in _END_OF_HARMONY_TURN
        return token in self._stated_ends or self._pieces[token] in _END_OF_TURN

    def _is_control(self, token: int) -> bool:
        piece = self._pieces[token]
        kind = self._types[token]
        # Some files give their turn markers the type of ordinary added tokens.
        is_marker = kind == USER_DEFINED and piece.startswith(("<", "[")) and piece in self.chat_template
        return kind in (CONTROL, UNKNOWN) or is_marker or self._is_end(token)

    @cached_property
    def _whole_tokens(self) -> _WholeTokens:
        added = {piece: token for token, piece in enumerate(self._pieces) if self._types[token] == USER_DEFINED}
        return _WholeTokens(added | self.controls)

    @cached_property
    def _merger(self) -> Merger:
        from wavo.tokens import bpe  # it imports the tokenizers library

        vocabulary = {
            piece: token
            for token, piece in enumerate(self._pieces)
            if self._types[token] not in (USER_DEFINED, UNUSED) and not self._is_control(token)
        }
        if self._byte_level_rule is not None:
            return bpe.byte_level_merger(self._file, vocabulary, self._byte_level_rule)
        return bpe.sentencepiece_merger(self._file, vocabulary, self._types, self._unknown, self.adds_space)


class _WholeTokens:
    """Finds the special tokens in a text: control and added tokens, which match whole and never come from merging."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = {piece: token for piece, token in tokens.items() if piece}
        self._longest_first = sorted({len(piece) for piece in self._tokens}, reverse=True)
        first_characters = {re.escape(piece[0]) for piece in self._tokens}
        self._possible_start = re.compile("|".join(first_characters) or "(?!)")  # with no tokens, it never matches

    def split(self, text: str) -> Iterator[str | int]:
        """Yields the special tokens and the text around them, in order."""
        done = 0
        for found in self._possible_start.finditer(text):
            start = found.start()
            if start >= done and (piece := self._longest_at(text, start)):
                yield text[done:start]
                yield self._tokens[piece]
                done = start + len(piece)
        yield text[done:]

    def _longest_at(self, text: str, start: int) -> str | None:
        candidates = (text[start : start + length] for length in self._longest_first)
        return next((piece for piece in candidates if piece in self._tokens), None)


def _moonshine_vocabulary(file: ModelFile) -> ModelFile:
    """Returns a Moonshine file's pieces under the keys that a Llama file would give them.

    The file's token types are ignored, since all Moonshine models use the same ranges of ids. Its merges are ignored
    too: they can be derived from the order of the pieces, and a file converted from a tokenizer.bin misorders them.
    """
    pieces = file.texts("tokenizer.ggml.tokens")
    types = np.full(len(pieces), CONTROL)
    types[_FIRST_BYTE:_FIRST_TEXT] = BYTE
    types[_FIRST_TEXT:_FIRST_CONTROL] = NORMAL
    special_ids = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return _llama_vocabulary(file, tokens=pieces, token_type=types, **special_ids)


def _parakeet_vocabulary(file: ModelFile) -> ModelFile:
    """Likewise for Parakeet. Its files give markers, such as <|nospeech|>, and the digits the type of added text."""
    pieces = file.texts("tokenizer.ggml.tokens")
    types = np.array([CONTROL if re.fullmatch("<.+>", piece) else NORMAL for piece in pieces])
    return _llama_vocabulary(file, tokens=pieces, token_type=types, unknown_token_id=0)


def _llama_vocabulary(file: ModelFile, **keys: object) -> ModelFile:
    keys["model"] = "llama"
    return ModelFile(file.name, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}, {})


def _splitting_rule(file: ModelFile) -> str:
    is_gpt2 = file.text("general.architecture", "") == "gpt2"  # older GPT-2 files lack the key that names the rule
    stated = file.text("tokenizer.ggml.pre", "gpt-2" if is_gpt2 else "(none)")
    rule = _ALIASES.get(stated, stated)
    if rule not in _RULES:
        file.refuse(f"tokenizer rule {stated!r:.40} is not supported; wavo knows {', '.join(_RULES)}")
    return rule


def _byte_level_bytes(piece: str) -> bytes:
    """Returns the bytes that a byte-level piece spells. A piece with characters outside that alphabet is plain text."""
    if all(character in _BYTE_OF for character in piece):
        return bytes(_BYTE_OF[character] for character in piece)
    return piece.encode()
