"""Byte-level vocabularies, such as GPT-2's: how they spell bytes, and how they split text before merging."""

from wavo.files.model_file import ModelFile

_RULES = ("smollm", "llama-bpe", "gpt-2")
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "gpt2": "gpt-2"}

# A byte that prints is spelt as itself, and the other 68 as the characters from U+0100 on.
_PRINTING = [*range(33, 127), *range(161, 173), *range(174, 256)]
_NOT_PRINTING = sorted(set(range(256)) - set(_PRINTING))
_BYTE_OF = {chr(byte): byte for byte in _PRINTING}
_BYTE_OF |= {chr(0x100 + index): byte for index, byte in enumerate(_NOT_PRINTING)}


def splitting_rule(file: ModelFile) -> str:
    stated = file.text("tokenizer.ggml.pre", "(none)")
    rule = _ALIASES.get(stated, stated)
    if rule not in _RULES:
        file.refuse(f"tokenizer rule {stated!r:.40} is not supported; wavo knows {', '.join(_RULES)}")
    return rule


def piece_bytes(piece: str) -> bytes:
    """A piece that is not spelt in this alphabet is plain text."""
    if all(character in _BYTE_OF for character in piece):
        return bytes(_BYTE_OF[character] for character in piece)
    return piece.encode()
