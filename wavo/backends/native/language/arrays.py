"""Memory, as arrays of one element type. Nothing here checks a bound: `bounds.py` does that before a run."""

from __future__ import annotations

from typing import Self, TypeVar

from wavo.backends.native.language.values import INDEX, Index, Operand, Type, Value, alike, constant, intrinsic
from wavo.backends.native.language.writer import expression, statement, target

A = TypeVar("A", bound="Array")
POINTER = Type("ptr")


class Array:
    element: str

    def __init__(self, pointer: Value) -> None:
        self.pointer = pointer

    @classmethod
    def from_word(cls, address: Value) -> Self:  # a routine receives each argument as a 64-bit word
        return cls(Value(POINTER, expression(f"inttoptr {address} to ptr")))

    @property
    def address(self) -> Value:
        return Value(INDEX, expression(f"ptrtoint {self.pointer} to i64"))

    def __add__(self, index: Index) -> Self:
        """The array from that element on."""
        (offset,) = alike(index)
        return type(self)(Value(POINTER, expression(f"getelementptr {self.element}, {self.pointer}, {offset}")))

    def view(self, kind: type[A]) -> A:
        return kind(self.pointer)

    def __getitem__(self, index: Index) -> Value:
        return self.load(index, Type(self.element))

    def vector(self, index: Index, lanes: int | None = None) -> Value:
        """Elements from `index` on; by default, as many as a register has floats."""
        return self.load(index, Type(self.element, lanes or target().lanes))

    def load(self, index: Index, kind: Type) -> Value:
        return Value(kind, expression(f"load {kind}, {(self + index).pointer}, align 1"))

    def __setitem__(self, index: Index, value: Operand) -> None:
        """Stores a scalar, or a vector from `index` on."""
        value = value if isinstance(value, Value) else constant(value, Type(self.element))
        statement(f"store {value}, {(self + index).pointer}, align 1")

    def prefetch(self, index: Index) -> None:
        """Asks for a cache line that will soon be used. Any address is harmless."""
        for_reading, keep_close, is_data = (constant(flag, Type("i32")) for flag in (0, 3, 1))
        intrinsic("prefetch.p0", None, (self + index).pointer, for_reading, keep_close, is_data)


class Bytes(Array):
    element = "i8"


class Floats(Array):
    element = "float"


class Words(Array):
    """64-bit integers and addresses, which threads may share."""

    element = "i64"

    def latest(self, index: Index) -> Value:
        """Loads a word atomically. All that another thread wrote before it stored the word is then visible too."""
        return Value(INDEX, expression(f"load atomic i64, {(self + index).pointer} acquire, align 8"))

    def update(self, index: Index, operation: str, operand: Index) -> Value:
        """Applies "add" or "min" atomically, and returns the previous value."""
        (value,) = alike(operand)
        return Value(INDEX, expression(f"atomicrmw {operation} {(self + index).pointer}, {value} acq_rel"))
