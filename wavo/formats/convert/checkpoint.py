"""A Hugging Face checkpoint: its config, its mapped safetensors, and the vocabulary of its tokenizer.json."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from wavo.errors import ModelError, reason
from wavo.formats import token_types
from wavo.formats.model_file import MAX_TOKENS, Buffer, ModelFile, StoredTensor, map_file
from wavo.graph.weights import BF16, F16, F32

MAX_JSON_BYTES = 64 << 20
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"  # all the weights, or a list of their shards
TOKENIZER = "tokenizer.json"
OLD_TOKENIZER = ["vocab.json", "merges.txt", "added_tokens.json"]  # many fine-tunes of Whisper have only these
_TYPES = {"F32": F32, "F16": F16, "BF16": BF16}


def read_config(folder: Path, name: str) -> ModelFile:
    """Reads config.json, with nested keys joined by dots."""
    return ModelFile(name, _flattened(read_json(folder / "config.json")), {})


def read_checkpoint(config: ModelFile, folder: Path) -> ModelFile:
    tensors: dict[str, StoredTensor] = {}
    for filename in [SINGLE] if (folder / SINGLE).exists() else shards(folder):
        tensors |= parse_safetensors(map_file(folder / filename), str(folder / filename))
    return ModelFile(config.name, config.metadata, tensors)


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    return {} if optional and not path.exists() else parse_json(map_file(path)[: MAX_JSON_BYTES + 1], str(path))


def parse_json(data: bytes, name: str) -> dict[str, Any]:
    if len(data) > MAX_JSON_BYTES:  # callers copy at most one byte more than the limit, which is enough to tell
        raise ModelError(f"{name}: over the limit of {MAX_JSON_BYTES >> 20} MiB")
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{name}: not valid JSON: {reason(error)}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{name}: not a JSON object")
    return content


def parse_safetensors(data: Buffer, name: str) -> dict[str, StoredTensor]:
    """Parses a safetensors file. The library's NumPy reader is not used: it neither maps tensors nor knows BF16."""
    base = 8 + int.from_bytes(data[:8], "little")  # the tensors follow a JSON header, which follows its 8-byte length
    if base > len(data):
        raise ModelError(f"{name}: the file is truncated, or is not safetensors")
    tensors = {}
    header = data[8 : min(base, 8 + MAX_JSON_BYTES + 1)]  # a byte over the limit is enough for `parse_json` to refuse
    for key, entry in parse_json(header, name).items():
        match entry:
            case {"dtype": "I64", "shape": []}:
                pass  # a counter from training, such as a batch norm's
            case {"dtype": str(kind), "shape": list(shape), "data_offsets": [int(start), int(stop)]}:
                if kind not in _TYPES:
                    raise ModelError(f"{name}: tensor {key:.80} has unsupported type {kind:.20}")
                is_shape = len(shape) <= 4 and all(type(size) is int and size > 0 for size in shape)
                if not is_shape or start < 0 or stop - start != math.prod(shape) * _TYPES[kind].block_bytes:
                    raise ModelError(f"{name}: tensor {key:.80} has a shape that does not fit its bytes")
                if base + stop > len(data):
                    raise ModelError(f"{name}: the file is truncated: it ends before tensor {key:.80} does")
                values = np.frombuffer(data, np.uint8, stop - start, base + start)
                tensors[key] = StoredTensor(_TYPES[kind], tuple(shape) or (1,), values)
            case _ if key != "__metadata__":
                raise ModelError(f"{name}: tensor {key:.80} has no valid entry")
    if sum(tensor.data.size for tensor in tensors.values()) > len(data):  # overlaps could use unbounded memory
        raise ModelError(f"{name}: its tensors overlap")
    return tensors


def renamed(checkpoint: ModelFile, rules: Mapping[str, str]) -> dict[str, StoredTensor]:
    """Returns the tensors with each rule's pattern replaced, in turn, in every name. An empty name drops the tensor."""
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        if name:
            tensors[name] = tensor
    return tensors


def rotary_key(checkpoint: ModelFile, name: str) -> str:
    """Returns the config's key for a RoPE setting, which each version of transformers keeps in one of three places."""
    keys = (f"rope_parameters.{name}", f"rope_scaling.{name}")
    return next((key for key in keys if key in checkpoint.metadata), name)


def integer_array(config: ModelFile, key: str, requirement: str) -> Any:
    try:
        return np.array(config.metadata.get(key), np.int32).reshape(-1)
    except (TypeError, ValueError, OverflowError):
        config.refuse(f"{key} must {requirement}")


def shards(folder: Path) -> list[str]:
    places = read_json(folder / INDEX).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else [None]  # None is refused below
    if not all(isinstance(name, str) and re.fullmatch(r"[\w.-]+\.safetensors", name) for name in names):
        raise ModelError(f"{folder / INDEX}: it does not list safetensors files of its own folder")
    return sorted(set(map(str, names)))


def _flattened(config: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= {f"{key}.{inner}": item for inner, item in value.items()} if isinstance(value, dict) else {key: value}
    return {key: value for key, value in flat.items() if value is not None}


@dataclass(frozen=True)
class Tokens:
    pieces: list[str]
    types: list[int]
    merges: list[tuple[str, str]]
    has_byte_fallback: bool


def tokens_in(folder: Path, size: int) -> Tokens:
    vocabulary, merges, added = (folder / name for name in OLD_TOKENIZER)
    if (folder / TOKENIZER).exists() or not vocabulary.exists():
        return read_tokens(read_json(folder / TOKENIZER), str(folder / TOKENIZER), size)
    lines = map_file(merges)[:MAX_JSON_BYTES].decode("utf-8", "replace").splitlines()
    model = {"vocab": read_json(vocabulary), "merges": [line for line in lines if line and line[:8] != "#version"]}
    specials = [{"content": piece, "id": token, "special": True} for piece, token in read_json(added).items()]
    return read_tokens({"model": model, "added_tokens": specials}, str(vocabulary), size)


def read_tokens(content: dict[str, Any], name: str, size: int) -> Tokens:
    """Reads the vocabulary and merges of a tokenizer.json. `size` counts the embedding's rows, used or not."""
    match content:
        case {"model": {"vocab": dict(vocabulary), "merges": list(merges)} as model} if size <= MAX_TOKENS:
            added = content.get("added_tokens", [])
        case _:
            raise ModelError(f"{name}: not a BPE tokenizer of at most {MAX_TOKENS} tokens")
    pieces = [f"[PAD{index}]" for index in range(size)]
    types = [token_types.UNUSED] * size
    has_bytes = bool(model.get("byte_fallback"))

    def place(piece: object, index: object, kind: int) -> None:
        if not isinstance(piece, str) or type(index) is not int or not 0 <= index < size:
            raise ModelError(f"{name}: token {piece!r:.40} has id {index!r:.20}, outside the model's {size} tokens")
        if has_bytes and token_types.is_byte_piece(piece):
            kind = token_types.BYTE
        elif piece == model.get("unk_token"):
            kind = token_types.UNKNOWN
        pieces[index] = encodable(piece)
        types[index] = kind

    for piece, index in vocabulary.items():
        place(piece, index, token_types.NORMAL)
    for token in added if isinstance(added, list) else [None]:
        token = token if isinstance(token, dict) else {}  # `place` refuses an empty entry
        kind = token_types.CONTROL if token.get("special") else token_types.USER_DEFINED
        place(token.get("content"), token.get("id"), kind)
    return Tokens(pieces, types, [_pair(merge, name) for merge in merges], has_bytes)


def _pair(merge: object, name: str) -> tuple[str, str]:
    match merge.split(" ") if isinstance(merge, str) else merge:
        case [str(left), str(right)]:
            return encodable(left), encodable(right)
    raise ModelError(f"{name}: merge {merge!r:.60} is not a pair of tokens")


def encodable(text: str) -> str:
    """Returns the text with lone surrogates replaced. JSON can spell them, but UTF-8 cannot."""
    return text.encode("utf-8", "replace").decode()
