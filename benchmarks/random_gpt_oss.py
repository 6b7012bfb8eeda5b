"""Writes a gpt-oss of seeded random weights, with the keys, names and types of the published files."""

import math
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from wavo.formats.token_types import CONTROL, NORMAL, STAND_INS

MARKS = [f"<|{name}|>" for name in ("startoftext", "endoftext", "return", "channel", "start", "end", "message", "call")]
_TYPES = gguf.GGMLQuantizationType


class Shape(NamedTuple):
    """By default, the 20 B model's."""

    layers: int = 24
    width: int = 2880
    hidden: int = 2880
    experts: int = 32
    heads: int = 64
    kv_heads: int = 8
    head_size: int = 64
    window: int = 128
    vocabulary: int = 201_088


def write(path: Path, shape: Shape) -> Path:
    writer, random = gguf.GGUFWriter(path, "gpt-oss", use_temp_file=True), np.random.default_rng(0)
    _add_keys(writer, shape)
    _add_vocabulary(writer, shape.vocabulary)

    def floats(name: str, *sizes: int, mean: float = 0.0, spread: float = 0.1) -> None:
        writer.add_tensor(name, mean + spread * random.standard_normal(sizes, np.float32))

    def matrix(name: str, kind: gguf.GGMLQuantizationType, *sizes: int, gain: float = 1.0) -> None:
        """Random codes under scales that give outputs of about `gain` times the inputs' size."""
        block_bytes = gguf.GGML_QUANT_SIZES[kind][1]
        blocks = random.integers(0, 256, (math.prod(sizes) // 32, block_bytes), np.uint8)
        if kind == _TYPES.MXFP4:
            blocks[:, 0] = 127 + round(math.log2(gain / 6 / sizes[-1] ** 0.5)) + blocks[:, 0] % 3
        else:
            blocks[:, :2] = np.float16(gain / 74 / sizes[-1] ** 0.5).view((np.uint8, 2))
        writer.add_tensor(f"{name}.weight", blocks.reshape(*sizes[:-1], -1), raw_dtype=kind)
        if name.startswith("blk"):
            floats(f"{name}.bias", *sizes[:-1])

    width, inner, kv_inner = shape.width, shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    matrix("token_embd", _TYPES.Q8_0, shape.vocabulary, width, gain=width**0.5)
    for block in (f"blk.{index}" for index in range(shape.layers)):
        for norm in ("attn_norm", "post_attention_norm"):
            floats(f"{block}.{norm}.weight", width, mean=1.0)
        for part, rows in (("q", inner), ("k", kv_inner), ("v", kv_inner)):
            matrix(f"{block}.attn_{part}", _TYPES.Q8_0, rows, width)
        matrix(f"{block}.attn_output", _TYPES.Q8_0, width, inner)
        floats(f"{block}.attn_sinks.weight", shape.heads, mean=2.0, spread=2.0)
        floats(f"{block}.ffn_gate_inp.weight", shape.experts, width, spread=2 / width**0.5)
        floats(f"{block}.ffn_gate_inp.bias", shape.experts)
        for part in ("gate", "up"):  # large enough to meet the clamp
            matrix(f"{block}.ffn_{part}_exps", _TYPES.MXFP4, shape.experts, shape.hidden, width, gain=4)
        matrix(f"{block}.ffn_down_exps", _TYPES.MXFP4, shape.experts, width, shape.hidden, gain=1 / 8)
    floats("output_norm.weight", width, mean=1.0)
    matrix("output", _TYPES.Q8_0, shape.vocabulary, width, gain=2)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_keys(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_context_length(131_072)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_expert_feed_forward_length(shape.hidden)
    writer.add_expert_count(shape.experts)
    writer.add_expert_used_count(4)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_sliding_window(shape.window)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(150_000)
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(32)
    writer.add_rope_scaling_orig_ctx_len(4096)


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Bytes, then numbered words that only the model can write, then the marks."""
    chunks = [*(STAND_INS.get(byte, chr(byte)) for byte in range(256)), "Ġa"]
    chunks += [f"Ġw{token}" for token in range(len(chunks), size - len(MARKS))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-4o")
    writer.add_token_list(chunks + MARKS)
    writer.add_token_types([NORMAL] * len(chunks) + [CONTROL] * len(MARKS))
    writer.add_token_merges(["Ġ a"])
    writer.add_bos_token_id(len(chunks))
    writer.add_eos_token_id(len(chunks) + MARKS.index("<|return|>"))
