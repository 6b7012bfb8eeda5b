"""Byte-level vocabularies, such as GPT-2's: how they spell bytes, and how they split text before merging."""

from wavo.files.model_file import ModelFile
from wavo.files.token_types import STAND_INS

_RULES = ("smollm", "llama-bpe", "gpt-2", "gpt-4o")
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "gpt2": "gpt-2"}

_BYTE_OF = {STAND_INS.get(byte, chr(byte)): byte for byte in range(256)}


def splitting_rule(file: ModelFile) -> str:
    is_gpt2 = file.text("general.architecture", "") == "gpt2"  # whose older files do not say
    stated = file.text("tokenizer.ggml.pre", "gpt-2" if is_gpt2 else "(none)")
    rule = _ALIASES.get(stated, stated)
    if rule not in _RULES:
        file.refuse(f"tokenizer rule {stated!r:.40} is not supported; wavo knows {', '.join(_RULES)}")
    return rule


def piece_bytes(piece: str) -> bytes:
    """A piece that is not spelt in this alphabet is plain text."""
    if all(character in _BYTE_OF for character in piece):
        return bytes(_BYTE_OF[character] for character in piece)
    return piece.encode()
