"""A model's metadata and tensors, with checked access to both."""

from __future__ import annotations

import math
import mmap
import stat
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from wavo.errors import ModelError, reason
from wavo.graph.weights import Bytes, Floats, TensorType, Transposed, Weight

Buffer = mmap.mmap | bytes
MAX_LAYERS, MAX_TOKENS = 256, 1 << 20  # the most layers, and the largest vocabulary, that a file may claim


def map_file(path: Path) -> Buffer:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a named pipe would block
            raise ModelError(f"{path}: is not a regular file")
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except ValueError:  # mmap's answer to a length of 0
        raise ModelError(f"{path}: the file is empty") from None
    except OSError as error:
        raise ModelError(f"{path}: {reason(error)}") from error


@dataclass(frozen=True)
class StoredTensor:
    type: TensorType
    shape: tuple[int, ...]  # NumPy order
    data: Bytes  # flat
    is_transposed: bool = False  # whether `data` is a float32 matrix in column-major order

    @classmethod
    def from_floats(cls, values: Floats) -> StoredTensor:
        weight = Weight.from_floats(values.reshape(1, -1))
        return cls(weight.type, values.shape, weight.blocks.reshape(-1))

    def weight(self) -> Weight:
        """Returns the tensor as a matrix, with all dimensions after the first flattened."""
        if self.is_transposed:
            return Transposed(self.type, self.data.reshape(self.shape[1], -1))
        return Weight(self.type, self.data.reshape(self.shape[0] if len(self.shape) > 1 else 1, -1))

    def floats(self) -> Floats:
        with np.errstate(all="ignore"):  # a damaged file's values may decode to NaN, of which NumPy would warn
            return self.weight().floats().reshape(self.shape)


@dataclass(frozen=True)
class ModelFile:
    """A model's keys and tensors under GGUF's names, whatever its format. A key read with no default is required."""

    name: str
    metadata: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor]
    short_name: str = ""  # for people and clients; `name` is for messages, and may be a path
    path: Path | None = None  # where `read_gguf` can read the tensors again

    def refuse(self, problem: str) -> NoReturn:
        raise ModelError(f"{self.name}: {problem}")

    @property
    def architecture(self) -> str:
        return self.text("general.architecture")

    @property
    def shapes_key(self) -> str:
        """A hash of the tensors' types and shapes, which is the same for all models that use the same kernels."""
        shapes = sorted({(tensor.type.name, tensor.shape) for tensor in self.tensors.values()})
        return f"{zlib.crc32(repr(shapes).encode()):08x}"

    @property
    def weights_key(self) -> str:
        """A hash that tells models of the same shapes apart, by the first bytes of each tensor."""
        starts = b"".join(tensor.data[:64].tobytes() for tensor in self.tensors.values())
        return f"{self.shapes_key}{zlib.crc32(starts):08x}"

    @property
    def tensor_bytes(self) -> int:
        return sum(tensor.data.size for tensor in self.tensors.values())

    @property
    def is_quantised(self) -> bool:
        return any(tensor.type.is_quantised for tensor in self.tensors.values())

    @property
    def main_type(self) -> str:
        """The tensor type that holds most of the model's values, in lower case."""
        counts: Counter[str] = Counter()
        for tensor in self.tensors.values():
            counts[tensor.type.name.lower()] += math.prod(tensor.shape)
        return max(counts, key=counts.__getitem__, default="empty")

    def integer(self, key: str, default: int | None = None, *, low: int = 1, high: int = 1 << 24) -> int:
        value: int = self._value(key, (int,), "an integer", default)
        if not low <= value <= high:
            self.refuse(f"{key} is {value}, outside {low} to {high}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._value(key, (int, float), "a number", default)
        if not 0 <= value < 1e30:  # a generous round bound, within float32's range; NaN fails too
            self.refuse(f"{key} is {value}, which is negative or not finite")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._value(key, (bool,), "true or false", default))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._value(key, (str,), "text", default))

    def texts(self, key: str, default: list[str] | None = None) -> list[str]:
        values: list[str] = self._value(key, (list,), "a list of text", default)
        return values

    def integers(self, key: str, default: list[int] | None = None) -> list[int]:
        return self._array(key, "iu", "a list of integers", default)  # NumPy's kinds: signed and unsigned

    def numbers(self, key: str, default: list[float] | None = None) -> list[float]:
        return self._array(key, "iuf", "a list of numbers", default)

    def require(self, key: str, expected: str | int | list[int]) -> None:
        """Refuses a value that the code does not implement. An absent key means the usual value."""
        value = self.metadata.get(key, expected)
        value = value.tolist() if isinstance(value, np.ndarray) else value
        if value != expected:
            self.refuse(f"{key} is {value!r:.60}; only {expected!r} is supported")

    def matrix(self, name: str, rows: int, width: int) -> Weight:
        if width % 4:  # kernels read four values at a time
            self.refuse(f"tensor {name} has rows of {width} values; only multiples of 4 are supported")
        return self._tensor(name, (rows, width)).weight()

    def stack(self, name: str, count: int, rows: int, width: int) -> Weight:
        """Returns `count` matrices as one, each below the last."""
        tensor = self._tensor(name, (count, rows, width))
        return Weight(tensor.type, tensor.data.reshape(count * rows, -1))

    def floats(self, name: str, *shape: int) -> Floats:
        return self._tensor(name, shape).floats()

    def kernel(self, name: str, channels: int, inputs: int, taps: int) -> Weight:
        """Returns a [channels, inputs, taps] convolution kernel as a [channels, taps × inputs] matrix."""
        tensor = self._tensor(name, (channels, inputs, taps))
        values = tensor.data.view(f"u{tensor.type.block_bytes}")  # one value to a block: kernels are never quantised
        by_tap = np.ascontiguousarray(values.reshape(channels, inputs, taps).swapaxes(1, 2))
        tensor.weight().release_pages()
        return Weight(tensor.type, by_tap.reshape(channels, -1).view(np.uint8))

    def _tensor(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if name not in self.tensors:
            self.refuse(f"tensor {name} is missing")
        tensor = self.tensors[name]
        # A single number is accepted with any number of dimensions.
        if tensor.shape != shape and not math.prod(shape) == math.prod(tensor.shape) == 1:
            self.refuse(f"tensor {name} has shape {list(tensor.shape)}, not {list(shape)}")
        return replace(tensor, shape=shape)

    def _value(self, key: str, kinds: tuple[type, ...], description: str, default: Any) -> Any:
        value = self.metadata.get(key, default)
        if value is None:
            self.refuse(f"metadata key {key} is missing")
        if type(value) not in kinds:  # not `isinstance`, for which a bool is an int
            self.refuse(f"{key} must be {description}")
        return value

    def _array(self, key: str, kinds: str, description: str, default: list[Any] | None) -> list[Any]:
        if key not in self.metadata and default is not None:
            return default
        values = self._value(key, (np.ndarray,), description, default=None)
        if values.dtype.kind not in kinds:
            self.refuse(f"{key} must be {description}")
        return list(values.tolist())
