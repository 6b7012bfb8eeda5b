"""Converts Whisper checkpoints to the layout of the published GGUF files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from wavo.formats import token_types
from wavo.formats.convert.checkpoint import integer_array, read_json, renamed, tokens_in
from wavo.formats.mel_filters import slaney_filters
from wavo.formats.model_file import ModelFile, StoredTensor
from wavo.languages import language_code

_NAMES = {  # patterns and replacements that, applied in order, turn transformers' tensor names into GGUF's
    r"^model\.": "",
    r"^(enc|dec)oder\.": r"\1.",
    r"\.layers\.": ".blocks.",
    r"^enc\.conv1\.": "enc.conv.0.",
    r"^enc\.conv2\.": "enc.conv.1.",
    r"^(enc|dec)\.layer_norm\.": r"\1.final_norm.",
    r"^(enc.*)\.self_attn_layer_norm": r"\1.norm_attn",
    r"^(enc.*)\.self_attn\.": r"\1.attn.",
    r"\.self_attn_layer_norm": ".norm_self",
    r"\.encoder_attn_layer_norm": ".norm_cross",
    r"\.final_layer_norm": ".norm_ffn",
    r"\.encoder_attn\.": ".cross_attn.",
    r"\.(q|k|v|out)_proj\.": r".\1.",
    r"\.(fc[12])\.": r".ffn.\1.",
    r"\.embed_positions": ".pos_emb",
    r"\.embed_tokens": ".token_embd",
    r"^proj_out": "dec.lm_head",
}
_SPECIAL_TOKENS = {
    "decoder_start": "<|startoftranscript|>",
    "sot": "<|startoftranscript|>",
    "translate": "<|translate|>",
    "transcribe": "<|transcribe|>",
    "prev_sot": "<|startofprev|>",
    "no_timestamps": "<|notimestamps|>",
}
_END = "<|endoftext|>"
_SIZES = {384: "tiny", 512: "base", 768: "small", 1024: "medium", 1280: "large"}  # by d_model
_ENGLISH_ONLY_TOKENS = 51864  # the vocabulary size of the .en models
_RATE, _WINDOW, _HOP = 16000, 400, 160  # in Hz, samples and samples


def convert(checkpoint: ModelFile, folder: Path) -> ModelFile:
    checkpoint = replace(checkpoint, metadata={**checkpoint.metadata, **_generation_settings(folder)})
    tokens = tokens_in(folder, checkpoint.integer("vocab_size"))
    bands = checkpoint.integer("num_mel_bins", high=512)
    if missing := [piece for piece in (_END, *_SPECIAL_TOKENS.values()) if piece not in tokens.pieces]:
        checkpoint.refuse(f"its tokenizer has no {missing[0]}")
    end = tokens.pieces.index(_END)
    special = {name: tokens.pieces.index(piece) for name, piece in _SPECIAL_TOKENS.items()}
    is_multilingual = checkpoint.flag("is_multilingual", len(tokens.pieces) != _ENGLISH_ONLY_TOKENS)
    languages = [piece.strip("<|>") for piece in tokens.pieces[special["sot"] + 1 : special["translate"]]]
    is_tied = checkpoint.flag("tie_word_embeddings", True)
    tensors = renamed(checkpoint, _NAMES | ({r"^dec\.lm_head.*": ""} if is_tied else {}))
    tensors["frontend.mel_filterbank"] = StoredTensor.from_floats(slaney_filters(bands, _WINDOW))
    tensors["frontend.window"] = StoredTensor.from_floats(np.hanning(_WINDOW + 1)[:-1].astype(np.float32))

    lists = ("suppress_tokens", "begin_suppress_tokens", "alignment_heads")
    stated_lists = [name for name in lists if checkpoint.metadata.get(name)]
    keys = {
        **_stack_keys(checkpoint, "encoder", "max_source_positions"),
        **_stack_keys(checkpoint, "decoder", "max_target_positions"),
        "encoder.num_mel_bins": bands,
        "decoder.vocab_size": len(tokens.pieces),
        "decoder.tie_word_embeddings": is_tied,
        "decoder.scale_embedding": checkpoint.flag("scale_embedding", False),
        **{f"{name}_token_id": token for name, token in special.items()},
        **{name: integer_array(checkpoint, name, "hold whole numbers") for name in stated_lists},
    }
    variant = _variant(checkpoint, is_multilingual)
    metadata = {
        "general.architecture": "whisper",
        "general.name": variant.replace("-", " ").title(),
        "general.languages": languages if is_multilingual else ["en"],
        "stt.variant": variant,
        "stt.capability.lang_detect": is_multilingual,
        "stt.capability.translate": is_multilingual,
        "stt.capability.timestamps": True,
        "stt.translation.target_languages": ["en"] if is_multilingual else [],
        **{f"stt.whisper.{key}": value for key, value in keys.items()},
        **{f"stt.frontend.{key}": value for key, value in _front_end(checkpoint).items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt2",
        "tokenizer.ggml.tokens": tokens.pieces,
        "tokenizer.ggml.token_type": np.array(tokens.types[:end] + [token_types.CONTROL] * len(tokens.types[end:])),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in tokens.merges],
        "tokenizer.ggml.add_bos_token": False,
        **{f"tokenizer.ggml.{name}_token_id": end for name in ("bos", "eos", "padding")},
    }
    return ModelFile(checkpoint.name, metadata, tensors)


def only_language(model: ModelFile, folder: Path) -> str | None:
    """Returns the model's only language, if it has one."""
    # Fine-tuning on one language spoils language identification, so the generation config then names the language.
    stated = _generation_settings(folder).get("language") if model.flag("stt.capability.lang_detect", False) else "en"
    return language_code(stated.strip("<|>")) if isinstance(stated, str) else None


def _generation_settings(folder: Path) -> dict[str, Any]:
    settings = read_json(folder / "generation_config.json", optional=True)
    return {key: value for key, value in settings.items() if value is not None}


def _stack_keys(config: ModelFile, side: str, positions: str) -> dict[str, Any]:
    return {
        f"{side}.n_layers": config.integer(f"{side}_layers"),
        f"{side}.d_model": config.integer("d_model"),
        f"{side}.n_heads": config.integer(f"{side}_attention_heads"),
        f"{side}.ffn_dim": config.integer(f"{side}_ffn_dim"),
        f"{side}.activation": config.text("activation_function", "gelu"),
        f"{side}.{positions}": config.integer(positions),
    }


def _variant(config: ModelFile, is_multilingual: bool) -> str:
    size = _SIZES.get(config.integer("d_model"), "custom")
    if size == "large" and config.integer("num_mel_bins") == 128:
        size += "-v3-turbo" if config.integer("decoder_layers") == 4 else "-v3"
    return f"whisper-{size}" + ("" if is_multilingual else ".en")


def _front_end(config: ModelFile) -> dict[str, Any]:
    frames = 2 * config.integer("max_source_positions", high=1 << 16)  # mel frames, which the encoder halves
    return {
        "type": "mel",
        "num_mels": config.integer("num_mel_bins"),
        "sample_rate": _RATE,
        "n_fft": _WINDOW,
        "win_length": _WINDOW,
        "hop_length": _HOP,
        "window": "hann_periodic",
        "normalize": "whisper_logmel",
        "pad_mode": "reflect",
        "center": True,
        "mel_norm": "slaney",
        "chunk_length": frames * _HOP // _RATE,
        "n_samples": frames * _HOP,
        "nb_max_frames": frames,
        "dither": 0.0,
        "pre_emphasis": 0.0,
        "f_min": 0.0,
        "f_max": _RATE / 2,
    }
