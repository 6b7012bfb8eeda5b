"""Converts Moonshine checkpoints, original or streaming, to the layout of the published GGUF files."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from wavo.formats.convert.checkpoint import Tokens, integer_array, renamed, rotary_key, tokens_in
from wavo.formats.model_file import ModelFile, StoredTensor

_NAMES = {  # patterns and replacements, applied in order to transformers' tensor names; "" drops the tensor
    r"^model\.": "",
    r"^(enc|dec)oder\.": r"\1.",
    r"\.layers\.": ".blocks.",
    r"\.gamma$": ".weight",
    r"^enc\.conv1\.": "enc.conv.0.",
    r"^enc\.conv2\.": "enc.conv.1.",
    r"^enc\.conv3\.": "enc.conv.2.",
    r"^enc\.groupnorm\.": "enc.conv.norm.",
    r"^(enc|dec)\.(layer_)?norm\.": r"\1.final_norm.",
    r"^(enc.*)\.self_attn\.": r"\1.attn.",
    r"^(enc.*)\.input_layernorm": r"\1.norm_attn",
    r"^(enc.*)\.post_attention_layernorm": r"\1.norm_ffn",
    r"\.input_layernorm": ".norm_self",
    r"\.post_attention_layernorm": ".norm_cross",
    r"\.final_layernorm": ".norm_ffn",
    r"\.encoder_attn\.": ".cross_attn.",
    r"\.o_proj\.": ".out.",
    r"\.([qkv])_proj\.": r".\1.",
    r"\.mlp\.": ".ffn.",
    r"^dec\.embed_tokens": "dec.token_embd",
    r"^dec\.(pos_emb|proj)\.": r"adapter.\1.",
    r"^proj_out": "dec.lm_head",
    r".*inv_freq$": "",  # RoPE's frequencies, which wavo computes itself
}


def convert(checkpoint: ModelFile, folder: Path) -> ModelFile:
    return with_tokens(checkpoint, tokens_in(folder, checkpoint.integer("vocab_size")))


def with_tokens(checkpoint: ModelFile, tokens: Tokens) -> ModelFile:
    architecture = checkpoint.text("model_type")
    checkpoint.require(rotary_key(checkpoint, "rope_type"), "default")
    is_streaming = architecture == "moonshine_streaming"
    is_tied = checkpoint.flag("tie_word_embeddings", not is_streaming)
    tensors = renamed(checkpoint, _NAMES | ({r"^dec\.lm_head.*": ""} if is_tied else {}))
    if is_streaming:  # its encoder's norms scale by 1 + weight, so the 1 is added here
        norms = [name for name in tensors if re.fullmatch(r"enc\..*norm.*", name)]
        tensors |= {name: StoredTensor.from_floats(tensors[name].floats() + 1) for name in norms}

    keys = _streaming_keys(checkpoint) if is_streaming else _keys(checkpoint)
    keys |= {
        "decoder.vocab_size": len(tokens.pieces),
        "decoder.max_position_embeddings": checkpoint.integer("max_position_embeddings"),
        "decoder.tie_word_embeddings": is_tied,
        "decoder_start_token_id": checkpoint.integer("decoder_start_token_id", 1, low=0),
        "bos_token_id": checkpoint.integer("bos_token_id", 1, low=0),
        "eos_token_id": checkpoint.integer("eos_token_id", 2, low=0),
        "pad_token_id": 0 if is_streaming else 2,
        "partial_rotary_factor": checkpoint.number(rotary_key(checkpoint, "partial_rotary_factor")),
        "rope_theta": checkpoint.number(rotary_key(checkpoint, "rope_theta"), 10000.0),
        "attention_bias": checkpoint.flag("attention_bias", False)
        or checkpoint.flag("encoder_config.attention_bias", False),
    }
    sizes = {320: "tiny", 620: "small", 768: "medium"} if is_streaming else {288: "tiny", 416: "base"}  # by d_model
    variant = f"{architecture.replace('_', '-')}-{sizes.get(int(keys['encoder.d_model']), 'custom')}"
    metadata = {
        "general.architecture": architecture,
        "general.name": variant.replace("-", " ").title(),
        "stt.variant": variant,
        **{f"stt.capability.{name}": False for name in ("lang_detect", "translate", "timestamps")},
        **({"stt.capability.streaming": True} if is_streaming else {}),
        **{f"stt.{architecture}.{key}": value for key, value in keys.items()},
        "stt.frontend.type": "raw",
        "stt.frontend.sample_rate": checkpoint.integer("encoder_config.sample_rate", 16000),
        "stt.frontend.num_mels": 1,
        "tokenizer.ggml.model": "bpe",
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.tokens": tokens.pieces,
        "tokenizer.ggml.token_type": np.array(tokens.types),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokens.merges],
        "tokenizer.ggml.byte_fallback": True,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": keys["bos_token_id"],
        "tokenizer.ggml.eos_token_id": keys["eos_token_id"],
        "tokenizer.ggml.padding_token_id": keys["pad_token_id"],
    }
    return ModelFile(checkpoint.name, metadata, tensors)


def _stack_keys(config: ModelFile, side: str, own: str, shared: str, activation: str) -> dict[str, Any]:
    """Returns the encoder's or decoder's keys. Config keys begin with `shared` for widths, and otherwise `own`."""
    heads = config.integer(f"{own}num_attention_heads")
    return {
        f"{side}.n_layers": config.integer(f"{own}num_hidden_layers"),
        f"{side}.d_model": config.integer(f"{shared}hidden_size"),
        f"{side}.n_heads": heads,
        f"{side}.n_kv_heads": config.integer(f"{own}num_key_value_heads", heads),
        f"{side}.ffn_dim": config.integer(f"{shared}intermediate_size"),
        f"{side}.activation": config.text(f"{own}hidden_act", activation),
    }


def _keys(config: ModelFile) -> dict[str, Any]:
    width = config.integer("hidden_size")
    return {
        **_stack_keys(config, "encoder", own="encoder_", shared="", activation="gelu"),
        **_stack_keys(config, "decoder", own="decoder_", shared="", activation="silu"),
        "pad_head_dim_to_multiple_of": config.integer("pad_head_dim_to_multiple_of", 0, low=0),
        "conv_stem.groupnorm_num_groups": 1,
        "conv_stem.groupnorm_eps": 1e-5,
        "conv_stem.channels": np.array([width, 2 * width, width]),
        "conv_stem.kernel_sizes": np.array([127, 7, 3]),
        "conv_stem.strides": np.array([64, 3, 2]),
    }


def _streaming_keys(config: ModelFile) -> dict[str, Any]:
    keys = _stack_keys(config, "encoder", own="encoder_config.", shared="encoder_config.", activation="gelu")
    keys |= _stack_keys(config, "decoder", own="", shared="", activation="silu")
    for side, key in (("encoder", "encoder_config.head_dim"), ("decoder", "head_dim")):
        keys[f"{side}.head_dim"] = config.integer(key, keys[f"{side}.d_model"] // keys[f"{side}.n_heads"])
    windows = integer_array(config, "encoder_config.sliding_windows", "be pairs of integers")
    milliseconds = config.number("encoder_config.frame_ms", 5.0)
    return keys | {
        "encoder.frame_ms": milliseconds,
        # The cap is a generous round bound, which keeps an absurd length within the file's 32-bit integer.
        "encoder.frame_len": round(16 * min(milliseconds, 1000)),  # in samples, 16 to a millisecond
        "encoder.sliding_windows": windows,
        "pad_head_dim_to_multiple_of": 0,
        "encoder_layernorm_unit_offset": True,  # describes the design; the stored weights have the 1 added already
        "cmvn_eps": 1e-6,
        "encoder_hidden_size": keys["encoder.d_model"],
        "adapter_has_proj": keys["encoder.d_model"] != keys["decoder.d_model"],
    }
