"""Converts Parakeet TDT checkpoints to the layout of the published GGUF files."""

from pathlib import Path
from typing import Any

import numpy as np

from wavo.formats.convert.checkpoint import integer_array, read_json, renamed, tokens_in
from wavo.formats.model_file import MAX_LAYERS, ModelFile, StoredTensor
from wavo.languages import PARAKEET_LANGUAGES

_NAMES = {  # patterns and replacements that, applied in order, turn transformers' tensor names into GGUF's
    r"^encoder\.subsampling\.layers\.": "enc.pre_encode.conv.",
    r"^encoder\.subsampling\.linear\.": "enc.pre_encode.out.",
    r"^encoder\.layers\.": "enc.blocks.",
    r"feed_forward([12])": r"ff\1",
    r"\.norm_self_att\.": ".norm_attn.",
    r"\.self_attn\.": ".attn.",
    r"\.(q|k|v)_proj\.": r".linear_\1.",
    r"\.o_proj\.": ".linear_out.",
    r"\.relative_k_proj\.": ".linear_pos.",
    r"\.bias_([uv])$": r".pos_bias_\1",
    r"wise_conv": "wise",
    r"\.conv\.norm\.": ".conv.bn.",
    r"^decoder\.embedding\.": "pred.embed.",
    r"^decoder\.lstm\.weight_ih_l(\d+)": r"pred.lstm.\1.Wx",
    r"^decoder\.lstm\.weight_hh_l(\d+)": r"pred.lstm.\1.Wh",
    r"^decoder\.lstm\.bias.*": "",  # `convert` adds up each layer's two
    r"^decoder\.decoder_projector\.": "joint.pred.",
    r"^encoder_projector\.": "joint.enc.",
    r"^joint\.head\.": "joint.out.",
}
_ENCODER_SIZES = {  # GGUF's keys, and the config's
    "n_layers": "num_hidden_layers",
    "d_model": "hidden_size",
    "n_heads": "num_attention_heads",
    "d_ff": "intermediate_size",
    "conv_kernel": "conv_kernel_size",
    "subsampling_factor": "subsampling_factor",
    "subsampling_channels": "subsampling_conv_channels",
    "pos_emb_max_len": "max_position_embeddings",
}
_FEATURES = {"sampling_rate": 16000, "n_fft": 512, "win_length": 400, "hop_length": 160, "preemphasis": 0.97}
_LANGUAGE_MARKER = "<|predict_lang|>"  # only the vocabulary of version 3, which has 25 languages, holds it
_CREDIT = {
    "general.author": "NVIDIA",
    "general.license": "cc-by-4.0",
    "general.license.link": "https://creativecommons.org/licenses/by/4.0/",
    "general.base_model.0.repo_url": "https://huggingface.co/nvidia/parakeet-tdt-0.6b-v3",
}


def convert(checkpoint: ModelFile, folder: Path) -> ModelFile:
    _refuse_other_designs(checkpoint, folder)
    tokens = tokens_in(folder, checkpoint.integer("vocab_size"))
    size = checkpoint.integer("decoder_hidden_size")
    layers = checkpoint.integer("num_decoder_layers", high=MAX_LAYERS)
    durations = integer_array(checkpoint, "durations", "hold whole numbers")
    tensors = renamed(checkpoint, _NAMES)
    for layer in range(layers):
        first, second = (checkpoint.floats(f"decoder.lstm.bias_{part}_l{layer}", 4 * size) for part in ("ih", "hh"))
        tensors[f"pred.lstm.{layer}.bias"] = StoredTensor.from_floats(first + second)

    keys = {
        **{f"encoder.{key}": checkpoint.integer(f"encoder_config.{name}") for key, name in _ENCODER_SIZES.items()},
        "encoder.use_bias": False,
        "encoder.xscaling": False,
        "head_kind": "tdt",
        "predictor.hidden": size,
        "predictor.n_layers": layers,
        "predictor.vocab": len(tokens.pieces),
        "joint.hidden": size,
        "joint.num_extra_outputs": len(durations),
        "joint.activation": checkpoint.text("hidden_act", "relu"),
        "tdt.durations": durations,
        "tdt.max_symbols": checkpoint.integer("max_symbols_per_step", 10),
    }
    is_multilingual = _LANGUAGE_MARKER in tokens.pieces
    metadata = {
        "general.architecture": "parakeet",
        "general.languages": list(PARAKEET_LANGUAGES) if is_multilingual else [],
        **(_CREDIT if is_multilingual else {}),
        "stt.variant": "tdt-0.6b-v3" if is_multilingual else "tdt",
        "stt.capability.lang_detect": is_multilingual,
        **{f"stt.parakeet.{key}": value for key, value in keys.items()},
        **{f"stt.frontend.{key}": value for key, value in _front_end(checkpoint).items()},
        "tokenizer.ggml.model": "bpe",
        "tokenizer.ggml.tokens": tokens.pieces,
        "tokenizer.ggml.scores": -np.arange(len(tokens.pieces), dtype=np.float32),  # the checkpoint has only ranks
        "tokenizer.ggml.token_type": np.array(tokens.types),
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.blank_token_id": checkpoint.integer("blank_token_id"),
    }
    return ModelFile(checkpoint.name, metadata, tensors)


def _refuse_other_designs(config: ModelFile, folder: Path) -> None:
    for key in ("attention_bias", "convolution_bias", "scale_input"):
        if config.flag(f"encoder_config.{key}", True):  # transformers' default
            config.refuse(f"encoder_config.{key} is true; only the design of Parakeet TDT 0.6B is supported")
    config.require("encoder_config.hidden_act", "silu")
    config.require("encoder_config.subsampling_conv_stride", 2)
    stated = read_json(folder / "processor_config.json", optional=True).get("feature_extractor")
    for key, value in _FEATURES.items():
        if isinstance(stated, dict) and stated.get(key, value) != value:
            config.refuse(f"its features' {key} is {stated[key]!r:.40}; only {value} is supported")


def _front_end(config: ModelFile) -> dict[str, Any]:
    return {
        "type": "mel",
        "num_mels": config.integer("encoder_config.num_mel_bins"),
        "sample_rate": _FEATURES["sampling_rate"],
        **{key: _FEATURES[key] for key in ("n_fft", "win_length", "hop_length")},
        "window": "hann",
        "normalize": "per_feature",
        "dither": 0.0,
        "pre_emphasis": _FEATURES["preemphasis"],
        "f_min": 0.0,
        "f_max": _FEATURES["sampling_rate"] / 2,
    }
