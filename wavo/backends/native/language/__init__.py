"""A small language for kernels: Python that, as it runs, writes LLVM IR.

    total = Variable(zeros())
    for at in loop(0, width, target().lanes):
        total += x.vector(at) * x.vector(at)

A Python number is a constant of the code, and a `Value` is known only when the code runs. So `for ... in range` and
`if` unroll and specialise, while `for ... in loop` and `with when` become loops and branches.
"""

from wavo.backends.native.language.arrays import Array, Bytes, Floats, Words
from wavo.backends.native.language.control import (
    Kernel,
    Routine,
    Task,
    call,
    loop,
    repeat_while,
    strips,
    vectors_of,
    when,
)
from wavo.backends.native.language.values import (
    Index,
    Operand,
    Type,
    Value,
    Variable,
    constant,
    constants,
    intrinsic,
    maximum,
    minimum,
    multiply_add,
    select,
    sqrt,
    zeros,
)
from wavo.backends.native.language.writer import target

__all__ = [
    "Array",
    "Bytes",
    "Floats",
    "Index",
    "Kernel",
    "Operand",
    "Routine",
    "Task",
    "Type",
    "Value",
    "Variable",
    "Words",
    "call",
    "constant",
    "constants",
    "intrinsic",
    "loop",
    "maximum",
    "minimum",
    "multiply_add",
    "repeat_while",
    "select",
    "sqrt",
    "strips",
    "target",
    "vectors_of",
    "when",
    "zeros",
]
