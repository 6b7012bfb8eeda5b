"""Reads GGUF through a memory map. gguf.GGUFReader needs seconds for a vocabulary; this needs milliseconds.

A model may be split into several files, side by side: NAME-00001-of-00003.gguf and so on.
"""

import math
import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from wavo.errors import ModelError
from wavo.formats.model_file import Buffer, ModelFile, StoredTensor, map_file
from wavo.graph.weights import TENSOR_TYPES

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 64 << 20
MAX_ENTRIES = 1 << 16  # of keys, and of tensors
MAX_STRINGS = 1 << 21
MAX_PARTS = 128  # each holds a file descriptor, of which a process may have as few as 256

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
# GGUF's numbers for the types of metadata value. Each scalar type is given as its format character in `struct`.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TYPES = {tensor_type.ggml_id: tensor_type for tensor_type in TENSOR_TYPES}


@dataclass
class _Allowance:
    """What is left of the limits, which hold for all the parts of a model together."""

    header_bytes: int = MAX_HEADER_BYTES
    keys: int = MAX_ENTRIES
    tensors: int = MAX_ENTRIES
    strings: int = MAX_STRINGS


def read_gguf(path: Path, name: str | None = None) -> ModelFile:
    """Reads a whole model, from its one file or from any of its parts. Messages call the model `name`."""
    allowance = _Allowance()
    given = parse_gguf(map_file(path), name or str(path), allowance)
    count = given.integer("split.count", 1, low=0)  # a file that was merged from parts states 0
    if count <= 1:
        return replace(given, path=path)
    if count > MAX_PARTS:
        given.refuse(f"it is split into {count} parts; the limit is {MAX_PARTS}")
    paths = [path.with_name(filename) for filename in part_names(path.name)]
    if len(paths) != count:
        given.refuse(f"it is one of {count} parts, which are found only by names like NAME-00001-of-{count:05}.gguf")
    if missing := [each for each in paths if not each.exists()]:
        given.refuse(f"it is one of {count} parts, and {missing[0].name} is not beside it")
    parts = [given if each == path else parse_gguf(map_file(each), str(each), allowance) for each in paths]
    return replace(_joined(parts, given.name), path=path)


def _joined(parts: list[ModelFile], name: str) -> ModelFile:
    """Joins a split model's parts. The first has the metadata; the others state only their number and the totals."""
    total = parts[0].integer("split.tensors.count", low=0)
    tensors: dict[str, StoredTensor] = {}
    for index, part in enumerate(parts):
        number = part.integer("split.no", 0, low=0) + 1
        count = part.integer("split.count", 1, low=0)
        if (number, count) != (index + 1, len(parts)):
            part.refuse(f"it should be part {index + 1} of {len(parts)}, but is part {number} of {max(count, 1)}")
        if part.integer("split.tensors.count", low=0) != total:
            part.refuse(f"it is a part of another model than the first, which has {total} tensors")
        if repeated := tensors.keys() & part.tensors.keys():
            part.refuse(f"it is from another split than an earlier part, which has tensor {min(repeated):.80} too")
        tensors |= part.tensors
    if len(tensors) != total:
        raise ModelError(f"{name}: its parts are not from one split: they hold {len(tensors)} of {total} tensors")
    return ModelFile(name, parts[0].metadata, tensors)


def parse_gguf(data: Buffer, name: str, allowance: _Allowance | None = None) -> ModelFile:
    """Parses one file, without looking for other parts."""
    allowance = allowance or _Allowance()
    header = _Header(data, name, allowance)
    if data[:4] != MAGIC:
        header.refuse("not a GGUF file")
    _, version, tensor_count, key_count = header.unpack("4sIQQ")
    if version not in (2, 3):
        header.refuse(f"GGUF version {version} is not supported; only little-endian versions 2 and 3 are")
    allowance.tensors -= tensor_count
    allowance.keys -= key_count
    if min(allowance.tensors, allowance.keys) < 0:
        claimed = f"{MAX_ENTRIES - allowance.tensors} tensors and {MAX_ENTRIES - allowance.keys} keys"
        header.refuse(f"the model claims {claimed}; the limit is {MAX_ENTRIES} of each")

    metadata = {header.strings(1)[0]: header.value() for _ in range(key_count)}
    entries = [header.tensor_entry() for _ in range(tensor_count)]
    if len(metadata) < key_count or len({entry[0] for entry in entries}) < tensor_count:
        header.refuse("a key or a tensor name appears twice")
    allowance.header_bytes -= header.offset
    alignment = ModelFile(name, metadata, {}).integer("general.alignment", 32)
    base = math.ceil(header.offset / alignment) * alignment  # where the tensors' data begins
    tensors = {entry[0]: header.tensor(*entry, base) for entry in entries}
    # Tensors that share bytes would let a small file ask for any amount of memory.
    if sum(tensor.data.size for tensor in tensors.values()) > len(data):
        header.refuse("its tensors overlap")
    return ModelFile(name, metadata, tensors)


class _Header:
    def __init__(self, data: Buffer, name: str, allowance: _Allowance) -> None:
        self.data = data
        self.name = name
        self.offset = 0
        self.allowance = allowance

    def refuse(self, problem: str) -> NoReturn:
        raise ModelError(f"{self.name}: {problem}")

    def advance(self, size: int) -> int:
        start = self.offset
        self.offset += size
        if self.offset > len(self.data):
            self.refuse("the file is truncated: it ends inside its header")
        if self.offset > self.allowance.header_bytes:
            self.refuse(f"the model's header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
        return start

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from("<" + layout, self.data, self.advance(struct.calcsize("<" + layout)))

    def strings(self, count: int) -> list[str]:
        self.allowance.strings -= count
        if self.allowance.strings < 0:
            self.refuse(f"the model's header has more than {MAX_STRINGS} strings")
        data = self.data
        offset = self.offset
        limit = min(len(self.data), self.allowance.header_bytes)
        length_at = struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):  # the hot loop of loading a model
            start = offset + 8  # a string's bytes follow its 8-byte length
            offset = start + length_at(data, offset)[0] if start <= limit else start
            if offset > limit:
                break
            strings.append(data[start:offset].decode("utf-8", "replace"))
        self.advance(offset - self.offset)  # this refuses the file if the loop passed the limit
        return strings

    def value(self) -> Any:
        (kind,) = self.unpack("I")
        is_array = kind == _ARRAY
        kind, count = self.unpack("IQ") if is_array else (kind, 1)
        if kind == _STRING:
            return self.strings(count) if is_array else self.strings(1)[0]
        if kind not in _SCALARS:
            self.refuse(f"metadata value type {kind} is not supported")
        dtype = np.dtype("<" + _SCALARS[kind])
        values = np.frombuffer(self.data, dtype, count, self.advance(count * dtype.itemsize)).copy()  # unmapped
        return values if is_array else values[0].item()

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        (name,) = self.strings(1)
        (rank,) = self.unpack("I")
        if rank > 4:
            self.refuse(f"tensor {name:.80} has {rank} dimensions")
        *dimensions, type_id, offset = self.unpack(f"{rank}QIQ")
        return name, tuple(reversed(dimensions)) or (1,), type_id, offset  # GGUF lists the innermost dimension first

    def tensor(self, name: str, shape: tuple[int, ...], type_id: int, offset: int, base: int) -> StoredTensor:
        if type_id not in _TYPES:
            supported = ", ".join(known.name for known in TENSOR_TYPES)
            self.refuse(f"tensor {name:.80} has unsupported type {_type_name(type_id)}; wavo reads {supported}")
        tensor_type = _TYPES[type_id]
        if 0 in shape or shape[-1] % tensor_type.block_values:
            self.refuse(f"tensor {name:.80} has shape {list(shape)}, which {tensor_type.name} cannot hold")
        size = math.prod(shape) // tensor_type.block_values * tensor_type.block_bytes
        if base + offset + size > len(self.data):
            self.refuse(f"the file is truncated: it ends before tensor {name:.80} does")
        return StoredTensor(tensor_type, shape, np.frombuffer(self.data, np.uint8, size, base + offset))


def _type_name(type_id: int) -> str:
    from gguf import GGMLQuantizationType

    return next((known.name for known in GGMLQuantizationType if known == type_id), str(type_id))


def part_names(filename: str) -> list[str]:
    """Returns the names of all the parts, in order, given any one. A file not named as a part is the only one."""
    found = _PART.fullmatch(filename)
    if not found or not 1 <= int(found[2]) <= int(found[3]) <= MAX_PARTS:
        return [filename]
    return [f"{found[1]}-{number:05}-of-{found[3]}{found[4]}" for number in range(1, int(found[3]) + 1)]


def whole_name(filename: str) -> str:
    """Returns the name that the file would have if it had not been split."""
    found = _PART.fullmatch(filename)
    return found[1] + found[4] if found else filename
