"""Converts a text checkpoint's tokenizer, end tokens and chat template to llama.cpp's keys."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from wavo.formats import token_types
from wavo.formats.convert.checkpoint import MAX_JSON_BYTES, Tokens, read_json, read_tokens
from wavo.formats.model_file import ModelFile, map_file

_ID_LIMIT = 1 << 24  # a generous round bound on a token's id, far above any vocabulary


def tokenizer_keys(checkpoint: ModelFile, folder: Path) -> dict[str, Any]:
    content = read_json(folder / "tokenizer.json")
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    tokens = read_tokens(content, str(folder / "tokenizer.json"), checkpoint.integer("vocab_size"))
    keys = _sentencepiece(content, tokens) if tokens.has_byte_fallback else _byte_level(content, tokens, checkpoint)
    keys |= {"tokens": tokens.pieces, "token_type": np.array(tokens.types)}

    ends = _ids(_named_token(settings, "eos_token", tokens)) + _ids(checkpoint.metadata.get("eos_token_id"))
    ends += _ids(read_json(folder / "generation_config.json", optional=True).get("eos_token_id"))
    # GGUF has keys for three end tokens, so the first three distinct ones are kept.
    keys |= dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), dict.fromkeys(ends), strict=False))
    if starts := _ids(_named_token(settings, "bos_token", tokens)) + _ids(checkpoint.metadata.get("bos_token_id")):
        keys["bos_token_id"] = starts[0]
    adds_bos = '"single": [{"SpecialToken"' in json.dumps(content.get("post_processor"))  # a special token leads
    keys["add_bos_token"] = bool(settings.get("add_bos_token", adds_bos))

    template = settings.get("chat_template")
    if isinstance(template, list):
        named = (item for item in template if isinstance(item, dict) and item.get("name") == "default")
        template = next(named, {}).get("template")
    if (path := folder / "chat_template.jinja").exists():
        template = map_file(path)[:MAX_JSON_BYTES].decode("utf-8", "replace")
    chat = {"tokenizer.chat_template": template} if isinstance(template, str) else {}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | chat


def _sentencepiece(content: dict[str, Any], tokens: Tokens) -> dict[str, Any]:
    """Returns a SentencePiece vocabulary's keys. GGUF orders merges by the score of the token that they make."""
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(tokens.merges)))}  # the first wins
    steps = json.dumps([content.get("normalizer"), content.get("pre_tokenizer")])
    return {
        "model": "llama",
        "pre": "default",
        "scores": np.array([-float(ranks.get(piece, len(tokens.merges))) for piece in tokens.pieces]),
        # A "Prepend" normaliser adds the space, and so does "Metaspace" unless its `prepend_scheme` is "never".
        "add_space_prefix": '"Prepend"' in steps or ('"Metaspace"' in steps and '"never"' not in steps),
    }


def _byte_level(content: dict[str, Any], tokens: Tokens, checkpoint: ModelFile) -> dict[str, Any]:
    match content.get("pre_tokenizer"), content.get("normalizer"):
        case {"pretokenizers": [{"individual_digits": True}, {"type": "ByteLevel", "add_prefix_space": False}]}, None:
            rule = "smollm"
        case {"pretokenizers": [{"pattern": {"Regex": token_types.LLAMA3_PATTERN}}, {"type": "ByteLevel"}]}, None:
            rule = "llama-bpe"
        case {"type": "ByteLevel", "add_prefix_space": False}, None:
            rule = "gpt-2"
        case _:
            checkpoint.refuse("its tokenizer splits text by a rule that is not supported")
    return {"model": "gpt2", "pre": rule, "merges": [" ".join(pair) for pair in tokens.merges]}


def _named_token(settings: dict[str, Any], key: str, tokens: Tokens) -> int | None:
    piece = settings.get(key)
    piece = piece.get("content") if isinstance(piece, dict) else piece
    return tokens.pieces.index(piece) if piece in tokens.pieces else None


def _ids(value: object) -> list[int]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if type(item) is int and 0 <= item < _ID_LIMIT]
