"""Arrays of NumPy's structured types, as kernels see them."""

from typing import ClassVar

import numpy as np

from wavo.backends.native.language import Array, Index, Operand, Value, constant


class Records(Array):
    """Every field is made of 32-bit integers or floats."""

    element = "i32"
    layout: ClassVar[np.dtype[np.void]]

    def get(self, index: Index, field: str, item: Index = 0) -> Value:
        word = self[self._place(index, field) + item]
        return word.bits_as("float") if self.layout[field].base == np.float32 else word.to("i64")

    def set(self, index: Index, field: str, value: Operand) -> None:
        value = value if isinstance(value, Value) else constant(value)
        self[self._place(index, field)] = value if value.type.is_float else value.to("i32")

    def _place(self, index: Index, field: str) -> Index:
        assert self.layout.fields
        return index * (self.layout.itemsize // 4) + self.layout.fields[field][1] // 4
