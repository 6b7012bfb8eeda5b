"""Reads llama2.c checkpoints (versions 0, 1 and 2) and their tokenizer.bin, under GGUF's names."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wavo.errors import ModelError
from wavo.formats.model_file import MAX_LAYERS, MAX_TOKENS, Buffer, ModelFile, StoredTensor, map_file
from wavo.formats.token_types import BYTE, CONTROL, NORMAL, UNKNOWN
from wavo.graph.weights import F32

_MAGIC = b"24ka"  # "ak42" as a little-endian integer; versions 1 and 2 begin with it
_ATTENTION, _MLP = ("attn_q", "attn_k", "attn_v", "attn_output"), ("ffn_gate", "ffn_down", "ffn_up")


class _Config(NamedTuple):
    width: int  # of the embedding
    hidden: int  # the width of the MLP
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    positions: int


def parse_checkpoint(data: Buffer, name: str, tokenizer: Path) -> ModelFile:
    config, tensors = parse_weights(data, name)
    if not tokenizer.exists():
        raise ModelError(f"{tokenizer}: no such file; a llama2.c checkpoint needs its tokenizer.bin (--tokenizer)")
    metadata = {
        "general.architecture": "llama",
        "llama.embedding_length": config.width,
        "llama.feed_forward_length": config.hidden,
        "llama.block_count": config.layers,
        "llama.attention.head_count": config.heads,
        "llama.attention.head_count_kv": config.kv_heads,
        "llama.context_length": config.positions,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    return ModelFile(name, metadata | parse_tokenizer(map_file(tokenizer), str(tokenizer), config.vocabulary), tensors)


def parse_weights(data: Buffer, name: str) -> tuple[_Config, dict[str, StoredTensor]]:
    header = data[:256].ljust(256, b"\0")
    if header[:4] == _MAGIC:
        version, *fields, is_shared, group = struct.unpack_from("<8iBi", header, 4)  # `group` values share a scale
        if version not in (1, 2):
            raise ModelError(f"{name}: llama2.c checkpoint version {version} is not supported")
    else:  # version 0 has no magic number, so only the file's length confirms it
        version = 0
        fields = list(struct.unpack_from("<7i", header))
        group = 0
        is_shared = fields[5] > 0  # this is the vocabulary size, negated if the output matrix is not the embedding
        fields[5] = abs(fields[5])
    config = _Config(*fields)
    is_sane = min(config) > 0 and config.layers <= MAX_LAYERS and config.vocabulary <= MAX_TOKENS
    if not is_sane or config.width % config.heads or config.heads % config.kv_heads or (version == 2 and group < 1):
        raise ModelError(f"{name}: not a GGUF file, nor a llama2.c checkpoint")

    layout = _layout(config, version, bool(is_shared))
    places = []
    offset = 256 if version else 28  # the header's size in bytes
    for _, shape in layout:
        count = math.prod(shape)
        is_quantised = version == 2 and len(shape) == 2
        if is_quantised and count % group:
            raise ModelError(f"{name}: its group size, {group}, does not divide its matrices")
        places.append((offset, count, is_quantised))
        offset += count + 4 * (count // group) if is_quantised else 4 * count  # int8s and scales, or float32s
    if offset != len(data):
        problem = "is truncated" if offset > len(data) else "is not a llama2.c checkpoint"
        raise ModelError(f"{name}: the file {problem}: its header describes {offset} bytes, and it has {len(data)}")

    tensors = {}
    for (tensor, shape), (offset, count, is_quantised) in zip(layout, places, strict=True):
        if is_quantised:  # groups run across rows and have float32 scales, so no GGML type holds them exactly
            values = np.frombuffer(data, np.int8, count, offset).reshape(-1, group)
            # A damaged file's scales may overflow or not be finite, and NumPy is not to warn of that.
            with np.errstate(all="ignore"):
                values = values * np.frombuffer(data, "<f4", count // group, offset + count)[:, None]
            tensors[f"{tensor}.weight"] = StoredTensor.from_floats(values.reshape(shape))
        elif tensor:
            tensors[f"{tensor}.weight"] = StoredTensor(F32, shape, np.frombuffer(data, np.uint8, 4 * count, offset))
    return config, tensors


def _layout(config: _Config, version: int, is_shared: bool) -> list[tuple[str, tuple[int, ...]]]:
    """Returns each tensor's name and shape, in the file's order. A tensor with an empty name is skipped."""
    width = config.width
    hidden = config.hidden
    head_size = config.width // config.heads
    keys = (config.kv_heads * head_size, width)
    shapes = {"attn_k": keys, "attn_v": keys, "attn_q": (width, width), "attn_output": (width, width)}
    shapes |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}

    def layers(*kinds: str) -> list[tuple[str, tuple[int, ...]]]:
        return [(f"blk.{index}.{kind}", shapes.get(kind, (width,))) for kind in kinds for index in range(config.layers)]

    embedding = ("token_embd", (config.vocabulary, width))
    final_norm = ("output_norm", (width,))
    head = [] if is_shared else [("output", (config.vocabulary, width))]
    if version:
        return [*layers("attn_norm", "ffn_norm"), final_norm, embedding, *layers(*_ATTENTION, *_MLP), *head]
    rotary_table = ("", (config.positions * head_size,))  # RoPE's cosines and sines, which wavo computes itself
    return [embedding, *layers("attn_norm", *_ATTENTION, "ffn_norm", *_MLP), final_norm, rotary_table, *head]


def parse_tokenizer(data: Buffer, name: str, size: int) -> dict[str, Any]:
    tokens: list[str] = []
    scores = []
    offset = 4  # after the length of the longest token, each token has a score, a length and its bytes
    while offset + 8 <= len(data) and len(tokens) < size:
        score, length = struct.unpack_from("<fI", data, offset)
        offset += 8 + length
        tokens.append(data[offset - length : offset].decode("utf-8", "replace").replace(" ", "▁"))
        scores.append(score)
    if offset != len(data) or len(tokens) != size or size < 259:  # 3 special tokens and 256 bytes come first
        raise ModelError(f"{name}: not a llama2.c tokenizer of {size} tokens, which is what the checkpoint needs")
    tokens[:259] = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.scores": np.array(scores),
        "tokenizer.ggml.token_type": np.array([UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * (size - 259)),
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.eot_token_id": 1,  # these models end a story by beginning the next
    }
