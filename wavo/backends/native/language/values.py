"""Typed numbers and vectors, with Python's operators. A scalar that is combined with a vector is broadcast."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from wavo.backends.native.language.writer import expression, function, statement, target

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "float": 32, "double": 64}


class Type(NamedTuple):
    element: str  # as LLVM names it: one of BITS, or "ptr"
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return not self.element.startswith("i")

    @property
    def suffix(self) -> str:
        """The type as the names of LLVM's intrinsics spell it, such as "v8f32"."""
        return (f"v{self.lanes}" if self.lanes else "") + ("f" if self.is_float else "i") + str(BITS[self.element])


INDEX = Type("i64")


class Value:
    """A scalar or vector known only at run time. Integers compare as signed; `>>`, `//` and `%` are unsigned."""

    def __init__(self, kind: Type, name: str) -> None:
        self.type = kind
        self._name = name  # as the IR spells the value: a register such as %n7, or a literal

    @classmethod
    def from_word(cls, word: Value) -> Value:  # a routine's argument is a 64-bit word, which needs no conversion
        return word

    @property
    def name(self) -> str:
        return self._name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs; use `when` or `select`")

    def __add__(self, other: Operand) -> Value:
        return _arithmetic("add", "fadd", self, other)

    def __sub__(self, other: Operand) -> Value:
        return _arithmetic("sub", "fsub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return _arithmetic("sub", "fsub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return _arithmetic("mul", "fmul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return _arithmetic(None, "fdiv", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return _arithmetic(None, "fdiv", other, self)

    def __floordiv__(self, other: Operand) -> Value:
        return _arithmetic("udiv", None, self, other)

    def __mod__(self, other: Operand) -> Value:
        return _arithmetic("urem", None, self, other)

    def __and__(self, other: Operand) -> Value:
        return _arithmetic("and", None, self, other)

    def __or__(self, other: Operand) -> Value:
        return _arithmetic("or", None, self, other)

    def __xor__(self, other: Operand) -> Value:
        return _arithmetic("xor", None, self, other)

    def __lshift__(self, other: Operand) -> Value:
        return _arithmetic("shl", None, self, other)

    def __rshift__(self, other: Operand) -> Value:
        return _arithmetic("lshr", None, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Value:
        return Value(self.type, expression(f"fneg {self}")) if self.type.is_float else 0 - self

    def __abs__(self) -> Value:
        return intrinsic(f"fabs.{self.type.suffix}", self.type, self) if self.type.is_float else maximum(self, -self)

    def __lt__(self, other: Operand) -> Value:
        return _comparison("slt", "olt", self, other)  # LLVM's predicates: s is for signed, and o is false for NaN

    def __le__(self, other: Operand) -> Value:
        return _comparison("sle", "ole", self, other)

    def __gt__(self, other: Operand) -> Value:
        return _comparison("sgt", "ogt", self, other)

    def __ge__(self, other: Operand) -> Value:
        return _comparison("sge", "oge", self, other)

    def equals(self, other: Operand) -> Value:
        return _comparison("eq", "oeq", self, other)

    def differs(self, other: Operand) -> Value:
        return _comparison("ne", "une", self, other)  # u is true for NaN

    def to(self, element: str, *, signed: bool = True) -> Value:
        """Converts to another element type. It cannot turn floats into integers, which is undefined for NaN."""
        result = Type(element, self.type.lanes)
        is_wider = BITS[element] > BITS[self.type.element]
        if result == self.type:
            return self
        if self.type.is_float:
            opcode = "fpext" if is_wider else "fptrunc"
        elif result.is_float:
            opcode = "sitofp"
        else:
            opcode = ("sext" if signed else "zext") if is_wider else "trunc"
        return Value(result, expression(f"{opcode} {self} to {result}"))

    def bits_as(self, element: str) -> Value:
        """The same bits in another type, and so perhaps in another number of lanes."""
        result = Type(element, self.type.lanes * BITS[self.type.element] // BITS[element])
        return Value(result, expression(f"bitcast {self} to {result}"))

    def spread(self, lanes: int) -> Value:
        """Broadcasts a scalar to a vector."""
        single = Type(self.type.element, 1)
        return Value(single, expression(f"insertelement {single} poison, {self}, i32 0")).shuffled([0] * lanes)

    def shuffled(self, lanes: Iterable[int], second: Value | None = None) -> Value:
        """The given lanes, in that order. Indices past this vector's end select from `second`, or give zeros."""
        order = constants(list(lanes), "i32")
        text = f"shufflevector {self}, {constant(0, self.type) if second is None else second}, {order}"
        return Value(Type(self.type.element, order.type.lanes), expression(text))

    def padded(self) -> Value:
        """This vector, padded with zeros to the target's width."""
        return self.shuffled(min(lane, self.type.lanes) for lane in range(target().lanes))

    def sum(self) -> Value:  # "reassoc" adds floats in any order; the start, -0.0, changes no sum
        scalar = Type(self.type.element)
        if not scalar.is_float:
            return intrinsic(f"vector.reduce.add.{self.type.suffix}", scalar, self)
        return intrinsic(f"vector.reduce.fadd.{self.type.suffix}", scalar, constant(-0.0), self, flags="reassoc")

    def any(self) -> Value:
        """Whether a condition holds in some lane."""
        return intrinsic(f"vector.reduce.or.{self.type.suffix}", Type("i1"), self)

    def max(self) -> Value:
        """The greatest lane. A NaN may or may not win."""
        greatest = self
        while (half := greatest.type.lanes // 2) > 0:
            greatest = maximum(greatest.shuffled(range(half)), greatest.shuffled(range(half, 2 * half)))
        return Value(Type(self.type.element), expression(f"extractelement {greatest}, i32 0"))


Operand = Value | int | float
Index = Value | int


class Variable(Value):
    """A value that loops and branches may change, by `set` or `+=`."""

    def __init__(self, initial: Operand) -> None:
        (value,) = alike(initial)
        super().__init__(value.type, f"%{function().new_name()}")
        function().variables.append(f"{self._name} = alloca {self.type}")
        self.set(value)

    @property
    def name(self) -> str:  # each use of a variable writes a load, so it sees the latest value
        return expression(f"load {self.type}, ptr {self._name}")

    def set(self, value: Operand) -> None:
        statement(f"store {_as(self.type, value)}, ptr {self._name}")

    def __iadd__(self, other: Operand) -> Self:
        self.set(self + other)
        return self


def constant(number: float, kind: Type | None = None) -> Value:
    kind = kind or (INDEX if isinstance(number, int) else Type("float"))
    literal = _literal(number, kind.element)
    return Value(kind, f"splat ({kind.element} {literal})" if kind.lanes else literal)


def constants(numbers: Sequence[float], element: str) -> Value:
    lanes = ", ".join(f"{element} {_literal(number, element)}" for number in numbers)
    return Value(Type(element, len(numbers)), f"<{lanes}>")


def zeros(element: str = "float") -> Value:
    return constant(0, Type(element, target().lanes))


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    first, second = alike(if_true, if_false, lanes=condition.type.lanes)
    return Value(first.type, expression(f"select {condition}, {first}, {second}"))


def maximum(first: Value, second: Operand) -> Value:
    """The greater operand, or NaN if `first` is NaN."""
    return select(first < second, second, first)


def minimum(first: Value, second: Operand) -> Value:
    """The lesser operand, or NaN if `first` is NaN."""
    return select(first > second, second, first)


def multiply_add(left: Operand, right: Operand, addend: Operand) -> Value:
    """Returns left × right + addend, fused where the processor has the instruction."""
    operands = alike(left, right, addend)
    return intrinsic(f"fmuladd.{operands[0].type.suffix}", operands[0].type, *operands)


def sqrt(x: Value) -> Value:
    return intrinsic(f"sqrt.{x.type.suffix}", x.type, x)


def intrinsic(name: str, result: Type | None, *arguments: Value, flags: str = "") -> Value:
    """Calls llvm.NAME. If `result` is None, the call is void and the returned value is a placeholder."""
    signature = ", ".join(str(argument.type) for argument in arguments)
    function().declarations.add(f"declare {result or 'void'} @llvm.{name}({signature})")
    text = f"call {flags} {result or 'void'} @llvm.{name}({', '.join(map(str, arguments))})"
    if result:
        return Value(result, expression(text))
    statement(text)
    return constant(0)


def alike(*operands: Operand, lanes: int = 0) -> list[Value]:
    """Converts the operands to one type: Python numbers become constants, and scalars are broadcast."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    values = values or [constant(operand) for operand in operands if not isinstance(operand, Value)]
    kind = Type(values[0].type.element, max(lanes, *(value.type.lanes for value in values)))
    return [_as(kind, operand) for operand in operands]


def _as(kind: Type, operand: Operand) -> Value:
    if not isinstance(operand, Value):
        return constant(operand, kind)
    if operand.type not in (kind, Type(kind.element)):
        raise TypeError(f"{operand.type} does not go with {kind}")
    return operand if operand.type == kind else operand.spread(kind.lanes)


def _arithmetic(for_integers: str | None, for_floats: str | None, *operands: Operand) -> Value:
    left, right = alike(*operands)
    opcode = for_floats if left.type.is_float else for_integers
    if not opcode:
        raise TypeError(f"{left.type} has no {for_integers or for_floats}")
    return Value(left.type, expression(f"{opcode} {left}, {right.name}"))


def _comparison(for_integers: str, for_floats: str, *operands: Operand) -> Value:
    left, right = alike(*operands)
    opcode = f"fcmp {for_floats}" if left.type.is_float else f"icmp {for_integers}"
    return Value(Type("i1", left.type.lanes), expression(f"{opcode} {left}, {right.name}"))


def _literal(number: float, element: str) -> str:
    if not Type(element).is_float:
        return f"{number:d}"
    if element == "float":  # LLVM spells a float as the double of the same value
        (number,) = struct.unpack("f", struct.pack("f", number))
    return f"0x{struct.pack('>d', number).hex()}"
