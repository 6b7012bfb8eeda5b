"""Reads the tensors of a PyTorch state dict without unpickling it: the pickle is only listed, and nothing in it runs.

It knows only the plainest layout, so it is for a file whose checksum has been verified.
"""

import io
import pickletools
import zipfile
from collections.abc import Iterator

import numpy as np

from wavo.formats.model_file import StoredTensor
from wavo.graph.weights import F32


def read_state_dict(data: bytes) -> dict[str, StoredTensor]:
    """Returns the tensors that have any dimensions, all of which must be contiguous float32."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {
            name: StoredTensor(F32, shape, np.frombuffer(archive.read(f"archive/data/{storage}"), np.uint8))
            for name, storage, shape in _entries(archive.read("archive/data.pkl"))
            if shape
        }


def _entries(pickle: bytes) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Yields each tensor's name, storage and shape.

    An entry has its name, with dots; its storage's name, all digits; and after the storage's opcode, its offset, shape
    and strides, up to the flag that says whether it needs gradients.
    """
    name = storage = ""
    numbers: list[int] = []
    for opcode, argument, _ in pickletools.genops(pickle):
        if opcode.name == "BINUNICODE":
            name = str(argument) if "." in str(argument) else name
            storage = str(argument) if str(argument).isdecimal() else storage
        elif opcode.name == "BINPERSID":
            numbers = []
        elif opcode.name.startswith("BININT"):
            numbers.append(int(str(argument)))
        elif opcode.name == "NEWFALSE":
            yield name, storage, tuple(numbers[1 : 1 + len(numbers) // 2])
