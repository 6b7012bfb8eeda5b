"""Reads the vocabulary and merges of a tokenizer.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wavo.errors import ModelError
from wavo.files import token_types
from wavo.files.convert.checkpoint import MAX_JSON_BYTES, read_json
from wavo.files.model_file import MAX_TOKENS, map_file

TOKENIZER = "tokenizer.json"
OLD_TOKENIZER = ["vocab.json", "merges.txt", "added_tokens.json"]  # all that many fine-tunes of Whisper have


@dataclass(frozen=True)
class Tokens:
    pieces: list[str]
    types: list[int]
    merges: list[tuple[str, str]]
    has_byte_fallback: bool


def tokens_in(folder: Path, size: int) -> Tokens:
    vocabulary, merges, added = (folder / name for name in OLD_TOKENIZER)
    if (folder / TOKENIZER).exists() or not vocabulary.exists():
        return read_tokens(read_json(folder / TOKENIZER), str(folder / TOKENIZER), size)
    lines = map_file(merges)[:MAX_JSON_BYTES].decode("utf-8", "replace").splitlines()
    model = {"vocab": read_json(vocabulary), "merges": [line for line in lines if line and line[:8] != "#version"]}
    specials = [{"content": piece, "id": token, "special": True} for piece, token in read_json(added).items()]
    return read_tokens({"model": model, "added_tokens": specials}, str(vocabulary), size)


def read_tokens(content: dict[str, Any], name: str, size: int) -> Tokens:
    """`size` is the embedding's, which may have rows that no token uses."""
    match content:
        case {"model": {"vocab": dict(vocabulary), "merges": list(merges)} as model} if size <= MAX_TOKENS:
            added = content.get("added_tokens", [])
        case _:
            raise ModelError(f"{name}: not a BPE tokenizer of at most {MAX_TOKENS} tokens")
    pieces, types = [f"[PAD{index}]" for index in range(size)], [token_types.UNUSED] * size
    has_bytes = bool(model.get("byte_fallback"))

    def place(piece: object, index: object, kind: int) -> None:
        if not isinstance(piece, str) or type(index) is not int or not 0 <= index < size:
            raise ModelError(f"{name}: token {piece!r:.40} has id {index!r:.20}, outside the model's {size} tokens")
        is_byte = has_bytes and token_types.is_byte_piece(piece)
        pieces[index] = encodable(piece)
        types[index] = token_types.BYTE if is_byte else token_types.UNKNOWN if piece == model.get("unk_token") else kind

    for piece, index in vocabulary.items():
        place(piece, index, token_types.NORMAL)
    for token in added if isinstance(added, list) else [None]:
        token = token if isinstance(token, dict) else {}
        place(
            token.get("content"),
            token.get("id"),
            token_types.CONTROL if token.get("special") else token_types.USER_DEFINED,
        )
    return Tokens(pieces, types, [_pair(merge, name) for merge in merges], has_bytes)


def _pair(merge: object, name: str) -> tuple[str, str]:
    match merge.split(" ") if isinstance(merge, str) else merge:
        case [str(left), str(right)]:
            return encodable(left), encodable(right)
    raise ModelError(f"{name}: merge {merge!r:.60} is not a pair of tokens")


def encodable(text: str) -> str:
    """JSON can spell lone surrogates, which UTF-8 cannot."""
    return text.encode("utf-8", "replace").decode()
