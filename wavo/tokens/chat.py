"""Turns a conversation into tokens through the model's own template, and refuses a prompt that cannot fit."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

from wavo.errors import ModelError, UsageError
from wavo.tokens.renderer import Renderer
from wavo.tokens.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, str]]

_PRIVATE_USE = range(0xF0000, 0x110000)  # code points to which Unicode gives no meaning
_PART = 1 << 15  # characters; a long text's tokens are counted a part at a time
_DROPPED_BY_TEMPLATE = 1 << 22  # spare characters, since a template may leave out the reasoning in earlier replies


class PromptLimit:
    """Refuses early a prompt that cannot fit the context, since tokenizing takes some 160 bytes for each character."""

    def __init__(self, tokenizer: Tokenizer, context_length: int) -> None:
        self._context_length = context_length
        self.characters = context_length * tokenizer.longest_piece  # no longer text can fit

    def check_messages(self, messages: Iterable[Mapping[str, str]]) -> None:
        """Refuses messages that are far too long, before they are rendered."""
        length = sum(len(message["role"]) + len(message["content"]) for message in messages)
        if length > self.characters + _DROPPED_BY_TEMPLATE:
            self._refuse("too many")

    def check_text(self, text: str, encode: Callable[[str], list[int]]) -> None:
        """Refuses a text that is far too long. One that passes may still not fit, but is cheap enough to tokenize."""
        if len(text) > self.characters:
            self._refuse("too many")
        count = 0
        for end in range(_PART, len(text), _PART):
            count += len(encode(text[end - _PART : end]))
            if count > 2 * self._context_length:  # doubled, since cutting a text into parts adds a few tokens to each
                self._refuse("too many")

    def check_count(self, tokens: int) -> None:
        if not 0 < tokens <= self._context_length:
            self._refuse(str(tokens))

    def _refuse(self, count: str) -> NoReturn:
        raise UsageError(f"the prompt has {count} tokens; the context takes 1 to {self._context_length}")


class ChatTemplate:
    """A model's chat template, which any number of threads may share. `name` is the model's, for error messages."""

    def __init__(self, tokenizer: Tokenizer, name: str) -> None:
        self._tokenizer = tokenizer
        self._name = name
        self._renderer = Renderer(tokenizer.chat_template, name)

    def tokens(self, messages: Messages, limit: PromptLimit | None = None) -> list[int]:
        """Returns the prompt for the assistant's next turn. Only the template can put a control token in it."""
        tokenizer = self._tokenizer
        if not _is_conversation(messages):
            raise UsageError('messages must be a list of one or more {"role": ..., "content": ...}, both strings')
        if not tokenizer.chat_template:
            raise ModelError(f"{self._name}: the model has no chat template; use plain generation")
        if limit:
            limit.check_messages(messages)

        stand_ins = self._stand_ins(messages)
        hide = str.maketrans(stand_ins)
        reveal = str.maketrans({stand_in: character for character, stand_in in stand_ins.items()})
        variables: dict[str, object] = {
            "messages": [_hidden(message, hide) for message in messages],
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
            "bos_token": tokenizer.piece(tokenizer.bos),
            "eos_token": tokenizer.piece(tokenizer.eos),
        }
        text = self._renderer.render(variables, stand_ins)
        encode = functools.partial(tokenizer.encode, restore=lambda part: part.translate(reveal))
        if limit:
            limit.check_text(text, encode)
        return encode(text)

    def close(self) -> None:
        self._renderer.close()

    def _stand_ins(self, messages: Messages) -> dict[str, str]:
        """Maps each character that begins a control token to an unused one, so no message can spell such a token."""
        used = set(self._tokenizer.chat_template)
        for message in messages:
            used.update(message["role"], message["content"])
        to_hide = {piece[0] for piece in self._tokenizer.controls if piece} & used
        unused = (chr(code) for code in _PRIVATE_USE if chr(code) not in used)
        stand_ins = dict(zip(to_hide, unused, strict=False))
        if len(stand_ins) < len(to_hide):
            raise UsageError(
                "the messages use every private-use character, so they cannot be kept apart from the template"
            )
        return stand_ins


def _hidden(message: Mapping[str, str], hide: Mapping[int, str]) -> dict[str, str]:
    role = message["role"]
    return {
        "role": role if role.isalpha() else role.translate(hide),  # templates compare it with words like "user"
        "content": message["content"].translate(hide),
    }


def _is_conversation(messages: object) -> bool:
    if not isinstance(messages, Sequence) or len(messages) == 0:
        return False
    keys = ("role", "content")
    return all(isinstance(item, Mapping) and isinstance(item.get(key), str) for item in messages for key in keys)
