"""Reads a GPT-2 snapshot, as fomichev's llm.c keeps one, under GGUF's names.

A snapshot is a config and two pairs of files: one for parameters and one for tokens. In each pair, the data file holds
the items, and the meta file gives each item's offset and length in 16 bytes.
"""

import io
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from wavo.formats import token_types
from wavo.formats.model_file import MAX_LAYERS, MAX_TOKENS, Buffer, ModelFile, StoredTensor
from wavo.fs import open_text
from wavo.graph.weights import F32, Bytes

_MAX_CONFIG_BYTES = 1 << 16
_LONGEST_TOKEN = 1024  # bytes
_END = "<|endoftext|>"


def parse_snapshot(config_data: Buffer, name: str, beside: Callable[[str], Buffer]) -> ModelFile:
    """Parses a snapshot, given its config. `beside` memory-maps a file of the config's folder by name."""
    config = _config(config_data, name)
    config.require("version", 1)
    width, heads = config.integer("embeddings"), config.integer("heads")
    if heads * config.integer("head_len") != width:
        config.refuse("its heads times their length are not its embeddings")
    keys = {
        "block_count": config.integer("layers", high=MAX_LAYERS),
        "context_length": config.integer("context"),
        "embedding_length": width,
        "feed_forward_length": 4 * width,
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": 1e-5,
    }
    tensors = _tensors(config, _items(config, "param", beside))
    metadata = {"general.architecture": "gpt2"} | {f"gpt2.{key}": value for key, value in keys.items()}
    return ModelFile(name, metadata | _vocabulary(config, _items(config, "vocab", beside)), tensors)


def _config(data: Buffer, name: str) -> ModelFile:
    """Parses lines of a key and its value, up to any #. If a key is repeated, its first value counts."""
    if len(data) > _MAX_CONFIG_BYTES:
        ModelFile(name, {}, {}).refuse("it is too large to be a snapshot's config")
    pairs = re.findall(r"^(\w+)[ \t]+([^#\r\n]*)", open_text(io.BytesIO(data), "replace").read(), re.MULTILINE)
    texts = {key: text.strip() for key, text in reversed(pairs)}
    values = {key: int(text) if re.fullmatch("[0-9]{1,18}", text) else text for key, text in texts.items()}
    return ModelFile(name, values, {})


def _items(config: ModelFile, pair: str, beside: Callable[[str], Buffer]) -> list[Bytes]:
    """Returns the items of the "param" or "vocab" pair of files."""
    # The config's paths are those of the folder that it was made in, so only the file names count.
    meta_name, data_name = (re.split(r"[/\\]", config.text(f"{pair}_{part}"))[-1] for part in ("meta", "data"))
    if not all(name.strip(".") and name.isprintable() for name in (meta_name, data_name)):  # not "", "." or ".."
        config.refuse(f"{pair}_meta and {pair}_data must name files")
    meta = beside(meta_name)
    data = np.frombuffer(beside(data_name), np.uint8)
    if len(meta) % 16 or len(meta) > 16 * MAX_TOKENS:
        config.refuse(f"{meta_name} is not a list of at most {MAX_TOKENS} offsets and lengths")
    spans = np.frombuffer(meta, "<u8").reshape(-1, 2).tolist()
    if any(offset + length > len(data) for offset, length in spans):
        config.refuse(f"{data_name} is truncated, or is not the file that {meta_name} describes")
    if sum(length for _, length in spans) > len(data):  # overlaps would let a small file use unbounded memory
        config.refuse(f"the items of {meta_name} overlap")
    return [data[offset : offset + length] for offset, length in spans]


def _tensors(config: ModelFile, items: list[Bytes]) -> dict[str, StoredTensor]:
    # Layers' matrices are [inputs, outputs], as GPT-2 has them, unless the config says that they were "transposed".
    is_column_major = not config.integer("transposed", 0, low=0, high=1)
    layouts = [_layout(config, has_masks) for has_masks in (True, False)]  # newer transformers save no attention masks
    layout = next((each for each in layouts if len(each) == len(items)), None)
    if not layout:
        config.refuse(f"it has {len(items)} parameters, where its layers need {len(layouts[0])} or {len(layouts[1])}")
    tensors = {}
    for number, ((name, shape), data) in enumerate(zip(layout, items, strict=True), 1):
        if len(data) != 4 * math.prod(shape):
            config.refuse(f"parameter {number} has {len(data)} bytes, which do not fit the shape {list(shape)}")
        if name:
            is_transposed = is_column_major and name.startswith("blk") and len(shape) == 2
            tensors[name] = StoredTensor(F32, shape, data, is_transposed)
    return tensors


def _layout(config: ModelFile, has_masks: bool) -> list[tuple[str, tuple[int, ...]]]:
    """Returns each parameter's name and shape, in the file's order. Attention masks, being unused, have no name."""
    width, context = config.integer("embeddings"), config.integer("context")

    def with_bias(name: str, *shape: int) -> list[tuple[str, tuple[int, ...]]]:
        return [(f"{name}.weight", shape), (f"{name}.bias", shape[:1])]

    layout: list[tuple[str, tuple[int, ...]]] = [
        ("token_embd.weight", (config.integer("vocab_len"), width)),
        ("position_embd.weight", (context, width)),
    ]
    for block in (f"blk.{index}" for index in range(config.integer("layers"))):
        layout += with_bias(f"{block}.attn_norm", width)
        layout += [("", (context, context)), ("", (1,))] if has_masks else []
        layout += with_bias(f"{block}.attn_qkv", 3 * width, width) + with_bias(f"{block}.attn_output", width, width)
        layout += with_bias(f"{block}.ffn_norm", width)
        layout += with_bias(f"{block}.ffn_up", 4 * width, width) + with_bias(f"{block}.ffn_down", width, 4 * width)
    return layout + with_bias("output_norm", width)


def _vocabulary(config: ModelFile, items: list[Bytes]) -> dict[str, Any]:
    """Returns the tokenizer's keys. A snapshot has no merges, so they are ranked by the token ids."""
    if len(items) != config.integer("vocab_len"):
        config.refuse(f"it has {len(items)} tokens, and not its vocab_len")
    if not all(0 < len(item) <= _LONGEST_TOKEN and item[-1] == 0 for item in items):
        config.refuse(f"each of its tokens must end with a NUL, within {_LONGEST_TOKEN} bytes")
    try:  # GPT-2 spells unprintable bytes as stand-in characters; llm.c undid that for bytes 0 to 32, so it is redone
        pieces = [item[:-1].tobytes().decode().translate(token_types.STAND_INS) for item in items]
    except UnicodeError:
        config.refuse("its tokens are not UTF-8")
    merges = token_types.merges_of({piece: token for token, piece in enumerate(pieces) if piece != _END})
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": pieces,
        "token_type": np.array([token_types.CONTROL if piece == _END else token_types.NORMAL for piece in pieces]),
        "merges": [" ".join(pair) for pair in merges],
        **({f"{name}_token_id": pieces.index(_END) for name in ("bos", "eos")} if _END in pieces else {}),
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
