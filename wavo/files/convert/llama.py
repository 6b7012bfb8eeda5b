"""Llama checkpoints, in llama.cpp's layout."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from wavo.files.convert.checkpoint import MAX_JSON_BYTES, read_json, renamed, rotary_key
from wavo.files.convert.vocabulary import Tokens, read_tokens
from wavo.files.model_file import ModelFile, StoredTensor, map_file
from wavo.files.token_types import LLAMA3_PATTERN

_NAMES = {
    r"^model\.embed_tokens": "token_embd",
    r"^model\.norm": "output_norm",
    r"^lm_head": "output",
    r"^model\.layers": "blk",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"mlp\.(gate|up|down)_proj": r"ffn_\1",
    r".*inv_freq$": "",
}


def convert(checkpoint: ModelFile, folder: Path) -> ModelFile:
    checkpoint.require("hidden_act", "silu")
    checkpoint.require(rotary_key(checkpoint, "partial_rotary_factor"), 1)
    width, heads = checkpoint.integer("hidden_size"), checkpoint.integer("num_attention_heads")
    size = checkpoint.integer("head_dim", width // heads, low=2, high=256)
    keys: dict[str, Any] = {
        "block_count": checkpoint.integer("num_hidden_layers"),
        "context_length": checkpoint.integer("max_position_embeddings"),
        "embedding_length": width,
        "feed_forward_length": checkpoint.integer("intermediate_size"),
        "attention.head_count": heads,
        "attention.head_count_kv": checkpoint.integer("num_key_value_heads", heads),
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": checkpoint.number("rms_norm_eps", 1e-6),
        "rope.dimension_count": size,
        "rope.freq_base": checkpoint.number(rotary_key(checkpoint, "rope_theta"), 10000.0),
        "vocab_size": checkpoint.integer("vocab_size"),
    }
    if window := checkpoint.integer("sliding_window", 0, low=0):
        keys["attention.sliding_window"] = window

    tensors = renamed(
        checkpoint, _NAMES | ({r"^output\.weight": ""} if checkpoint.flag("tie_word_embeddings", False) else {})
    )
    for name, tensor in tensors.items():
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            if size % 2 or tensor.shape[0] % size:
                checkpoint.refuse(f"tensor {name:.80} does not divide into heads of {size}")
            # transformers turns dimension i with i + size / 2; GGUF makes them neighbours.
            rows = tensor.data.reshape(tensor.shape[0] // size, 2, size // 2, -1).swapaxes(1, 2)
            tensors[name] = StoredTensor(tensor.type, tensor.shape, rows.reshape(-1))

    scaling = checkpoint.text(
        rotary_key(checkpoint, "rope_type"), checkpoint.text(rotary_key(checkpoint, "type"), "default")
    )
    if scaling == "linear":
        keys |= {
            "rope.scaling.type": "linear",
            "rope.scaling.factor": checkpoint.number(rotary_key(checkpoint, "factor")),
        }
    elif scaling == "llama3":
        tensors["rope_freqs.weight"] = _llama3_factors(checkpoint, size, keys["rope.freq_base"])
    elif scaling != "default":
        checkpoint.refuse(f"rotary scaling {scaling!r:.40} is not supported")
    metadata = {"general.architecture": "llama", "general.name": Path(checkpoint.name).absolute().name}
    metadata |= {f"llama.{key}": value for key, value in keys.items()}
    return ModelFile(checkpoint.name, metadata | _tokenizer(checkpoint, folder), tensors)


def _llama3_factors(checkpoint: ModelFile, size: int, base: float) -> StoredTensor:
    """Slow dimensions are stretched by the whole factor, fast ones not at all, and those between in part."""
    names = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    factor, low, high, positions = (np.float64(checkpoint.number(rotary_key(checkpoint, name))) for name in names)
    with np.errstate(all="ignore"):
        turns = positions * base ** (-np.arange(0, size, 2) / size) / (2 * np.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return StoredTensor.from_floats((1 / (kept + (1 - kept) / factor)).astype(np.float32))


def _tokenizer(checkpoint: ModelFile, folder: Path) -> dict[str, Any]:
    content, settings = read_json(folder / "tokenizer.json"), read_json(folder / "tokenizer_config.json", optional=True)
    tokens = read_tokens(content, str(folder / "tokenizer.json"), checkpoint.integer("vocab_size"))
    keys = _sentencepiece(content, tokens) if tokens.has_byte_fallback else _byte_level(content, tokens, checkpoint)
    keys |= {"tokens": tokens.pieces, "token_type": np.array(tokens.types)}

    ends = read_json(folder / "generation_config.json", optional=True).get("eos_token_id")
    ends = [*_ids(_named(settings, "eos_token", tokens)), *_ids(checkpoint.metadata.get("eos_token_id")), *_ids(ends)]
    keys |= dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), dict.fromkeys(ends), strict=False))
    if starts := _ids(_named(settings, "bos_token", tokens)) + _ids(checkpoint.metadata.get("bos_token_id")):
        keys["bos_token_id"] = starts[0]
    adds_bos = '"single": [{"SpecialToken"' in json.dumps(content.get("post_processor"))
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
    """GGUF orders merges by the score of the token that they make."""
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(tokens.merges)))}
    steps = json.dumps([content.get("normalizer"), content.get("pre_tokenizer")])
    return {
        "model": "llama",
        "pre": "default",
        "scores": np.array([-float(ranks.get(piece, len(tokens.merges))) for piece in tokens.pieces]),
        "add_space_prefix": '"Prepend"' in steps or ('"Metaspace"' in steps and '"never"' not in steps),
    }


def _byte_level(content: dict[str, Any], tokens: Tokens, checkpoint: ModelFile) -> dict[str, Any]:
    match content.get("pre_tokenizer"), content.get("normalizer"):
        case {"pretokenizers": [{"individual_digits": True}, {"type": "ByteLevel", "add_prefix_space": False}]}, None:
            rule = "smollm"
        case {"pretokenizers": [{"pattern": {"Regex": pattern}}, {"type": "ByteLevel"}]}, None if (
            pattern == LLAMA3_PATTERN
        ):
            rule = "llama-bpe"
        case {"type": "ByteLevel", "add_prefix_space": False}, None:
            rule = "gpt-2"
        case _:
            checkpoint.refuse("its tokenizer splits text by a rule that is not supported")
    return {"model": "gpt2", "pre": rule, "merges": [" ".join(pair) for pair in tokens.merges]}


def _named(settings: dict[str, Any], key: str, tokens: Tokens) -> int | None:
    piece = settings.get(key)
    piece = piece.get("content") if isinstance(piece, dict) else piece
    return tokens.pieces.index(piece) if piece in tokens.pieces else None


def _ids(value: object) -> list[int]:
    return [
        item for item in (value if isinstance(value, list) else [value]) if type(item) is int and 0 <= item < 1 << 24
    ]
