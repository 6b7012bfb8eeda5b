"""Converts Llama checkpoints to llama.cpp's layout."""

from pathlib import Path
from typing import Any

import numpy as np

from wavo.formats.convert.checkpoint import renamed, rotary_key
from wavo.formats.convert.text_tokenizer import tokenizer_keys
from wavo.formats.model_file import ModelFile, StoredTensor

_NAMES = {  # patterns and replacements, applied in order to transformers' tensor names; "" drops the tensor
    r"^model\.embed_tokens": "token_embd",
    r"^model\.norm": "output_norm",
    r"^lm_head": "output",
    r"^model\.layers": "blk",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"mlp\.(gate|up|down)_proj": r"ffn_\1",
    r".*inv_freq$": "",  # RoPE's frequencies, which wavo computes itself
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

    is_tied = checkpoint.flag("tie_word_embeddings", False)
    tensors = renamed(checkpoint, _NAMES | ({r"^output\.weight": ""} if is_tied else {}))
    for name, tensor in tensors.items():
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            if size % 2 or tensor.shape[0] % size:
                checkpoint.refuse(f"tensor {name:.80} does not divide into heads of {size}")
            # transformers rotates dimension i with i + size / 2; GGUF makes them neighbours.
            rows = tensor.data.reshape(tensor.shape[0] // size, 2, size // 2, -1).swapaxes(1, 2)
            tensors[name] = StoredTensor(tensor.type, tensor.shape, rows.reshape(-1))

    old_scaling = checkpoint.text(rotary_key(checkpoint, "type"), "default")
    scaling = checkpoint.text(rotary_key(checkpoint, "rope_type"), old_scaling)
    if scaling == "linear":
        keys["rope.scaling.type"] = "linear"
        keys["rope.scaling.factor"] = checkpoint.number(rotary_key(checkpoint, "factor"))
    elif scaling == "llama3":
        tensors["rope_freqs.weight"] = _llama3_factors(checkpoint, size, keys["rope.freq_base"])
    elif scaling != "default":
        checkpoint.refuse(f"rotary scaling {scaling!r:.40} is not supported")
    metadata = {"general.architecture": "llama", "general.name": Path(checkpoint.name).absolute().name}
    metadata |= {f"llama.{key}": value for key, value in keys.items()}
    return ModelFile(checkpoint.name, metadata | tokenizer_keys(checkpoint, folder), tensors)


def _llama3_factors(checkpoint: ModelFile, size: int, base: float) -> StoredTensor:
    """Returns Llama 3's divisor of each RoPE frequency: `factor` for low ones, 1 for high ones, a ramp between."""
    names = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    factor, low, high, positions = (np.float64(checkpoint.number(rotary_key(checkpoint, name))) for name in names)
    with np.errstate(all="ignore"):
        rotations = positions * base ** (-np.arange(0, size, 2) / size) / (2 * np.pi)  # over the original context
        kept = np.clip((rotations - low) / (high - low), 0, 1)  # the share of each frequency that stays unscaled
        return StoredTensor.from_floats((1 / (kept + (1 - kept) / factor)).astype(np.float32))
