"""Converts a Moonshine Voice folder: two quantised ONNX Runtime graphs and a tokenizer.bin."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wavo.errors import ModelError
from wavo.formats import token_types
from wavo.formats.convert.checkpoint import Tokens
from wavo.formats.convert.moonshine import with_tokens
from wavo.formats.convert.moonshine_onnx import EMBEDDING, PUBLISHED_CONFIG, side_weights
from wavo.formats.convert.onnx import Graph
from wavo.formats.convert.ort import parse_ort
from wavo.formats.model_file import MAX_TOKENS, Buffer, ModelFile, StoredTensor, map_file

ENCODER, DECODER = "encoder_model.ort", "decoder_model_merged.ort"
_ROTARY_FACTORS = {288: 0.9, 416: 0.62}  # the share of a head that RoPE rotates, by width; the graphs omit it
_FIRST_TEXT, _FIRST_CONTROL = 259, 32000  # the ids run: 3 special tokens, 256 bytes, text, and control tokens
_MOST_PIECES = MAX_TOKENS // 8  # a generous round bound: about four times Moonshine's vocabulary


def convert(folder: Path, name: str) -> ModelFile:
    graphs = [parse_ort(map_file(folder / file), str(folder / file)) for file in (ENCODER, DECODER)]
    tokens = parse_tokenizer(map_file(folder / "tokenizer.bin"), str(folder / "tokenizer.bin"))
    return with_tokens(as_checkpoint(graphs[0], graphs[1], name), tokens)


def as_checkpoint(encoder: Graph, decoder: Graph, name: str) -> ModelFile:
    """Returns the graphs' weights under the names that transformers gives them."""
    weights = side_weights(encoder, "encoder", name, "MatMul_quant", _dequantised)
    weights |= side_weights(decoder, "decoder", name, "MatMul_quant", _dequantised)
    weights[EMBEDDING] = _dequantised(decoder, f"{EMBEDDING}_merged_0_quantized", name)
    width = weights[EMBEDDING].shape[1]
    if width not in _ROTARY_FACTORS:
        raise ModelError(f"{name}: a width of {width} is neither Moonshine tiny nor base")
    config: dict[str, Any] = {"model_type": "moonshine", "hidden_size": width, "intermediate_size": 4 * width}
    config |= PUBLISHED_CONFIG
    config["partial_rotary_factor"] = _ROTARY_FACTORS[width]
    for side in ("encoder", "decoder"):
        config[f"{side}_num_attention_heads"] = 8
        config[f"{side}_num_hidden_layers"] = sum(side in key and key.endswith("fc2.weight") for key in weights)
    return ModelFile(name, config, {key: StoredTensor.from_floats(values) for key, values in weights.items()})


def _dequantised(graph: Graph, key: str, name: str) -> NDArray[np.float32]:
    stem = key.removesuffix("quantized")
    values, zero, scale = (graph.initializers.get(stem + part) for part in ("quantized", "zero_point", "scale"))
    if values is None or zero is None or scale is None or values.ndim != 2 or zero.size != 1 or scale.size != 1:
        raise ModelError(f"{name}: {key:.80} is missing, or is not quantised as Moonshine Voice 0.1.0 does it")
    with np.errstate(all="ignore"):
        return (values.astype(np.float32) - np.float32(zero.item())) * np.float32(scale.item())


def parse_tokenizer(data: Buffer, name: str) -> Tokens:
    pieces: list[str] = []
    offset = 0
    while offset < len(data) and len(pieces) < _MOST_PIECES:
        length = data[offset]
        offset += 1
        if length >= 128:  # the length takes two bytes: its low seven bits, and then the rest
            length = length - 128 + 128 * int.from_bytes(data[offset : offset + 1])
            offset += 1
        pieces.append(data[offset : offset + length].decode("utf-8", "replace"))
        offset += length
    if offset != len(data) or len(pieces) < _FIRST_TEXT:
        raise ModelError(f"{name}: truncated, or not a Moonshine tokenizer")
    pieces[3:_FIRST_TEXT] = [f"<0x{byte:02X}>" for byte in range(256)]
    text = {piece: index for index, piece in enumerate(pieces) if _FIRST_TEXT <= index < _FIRST_CONTROL}
    types = [token_types.UNKNOWN, *[token_types.CONTROL] * 2, *[token_types.BYTE] * 256]
    types += [token_types.NORMAL] * len(pieces[_FIRST_TEXT:_FIRST_CONTROL])
    types += [token_types.CONTROL] * len(pieces[_FIRST_CONTROL:])
    return Tokens(pieces, types, token_types.merges_of(text), has_byte_fallback=True)
