"""Whole routines, and their loops, branches and calls. Python runs each body once, to write it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from wavo.backends.native.language.arrays import Array, Bytes, Words
from wavo.backends.native.language.values import INDEX, Index, Value, Variable, alike, constant
from wavo.backends.native.language.writer import expression, function, statement, target, writing
from wavo.backends.native.targets import Target


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    after = _branch_on(condition)
    yield
    _start_block(after)


@contextlib.contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    test = function().new_name()
    _start_block(test)
    after = _branch_on(condition())
    yield
    statement(f"br label %{test}\n{after}:")


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """Writes a loop that counts as `range` does when the kernel runs."""
    index = Variable(start)
    with when(index < stop):
        body = function().new_name()
        _start_block(body)
        yield Value(INDEX, index.name)  # reading `name` loads the variable, so the body gets a fixed value
        index += step
        after = function().new_name()
        statement(f"br {index < stop}, label %{body}, label %{after}\n{after}:")


def strips(length: int) -> Iterator[tuple[Index, int]]:
    """Yields (start, lanes) of the vectors that cover `length`: a loop of whole vectors, then perhaps a short one."""
    lanes = target().lanes
    whole = length // lanes * lanes
    if whole:
        yield from ((start, lanes) for start in loop(0, whole, lanes))
    if whole < length:
        yield whole, length - whole


def vectors_of(length: int) -> list[tuple[int, int]]:
    """The same vectors as `strips` gives, but unrolled, so that each can have a register of its own."""
    return [(start, min(target().lanes, length - start)) for start in range(0, length, target().lanes)]


def call(address: Value, *arguments: Index | Array) -> Value:  # calls a routine, or any function of 64-bit words
    # `alike` makes a constant of a Python integer.
    words = [argument.address if isinstance(argument, Array) else alike(argument)[0] for argument in arguments]
    callee = expression(f"inttoptr {address} to ptr")
    return Value(INDEX, expression(f"call i64 {callee}({', '.join(map(str, words))})"))


def _branch_on(condition: Value) -> str:
    """Starts a block that runs only if the condition holds. Returns the label that is jumped to otherwise."""
    body, otherwise = function().new_name(), function().new_name()
    statement(f"br {condition}, label %{body}, label %{otherwise}\n{body}:")
    return otherwise


def _start_block(label: str) -> None:
    statement(f"br label %{label}\n{label}:")


class Routine:
    """One function of machine code. A subclass is a frozen dataclass of its constants, and `write` gives its body.

    The function takes the parameters of `write`, each a 64-bit word read as its annotation says, and returns one word.
    """

    write: Callable[..., Value | None]

    def module(self, name: str, target: Target) -> str:
        """Returns the routine as a module of LLVM IR."""
        body = self._body()
        kinds = _parameters(body)
        words = {parameter: Value(INDEX, f"%{parameter}") for parameter in kinds}
        with writing(target) as function:
            result = body(**{parameter: kinds[parameter].from_word(word) for parameter, word in words.items()})
            statement(f"ret {constant(0) if result is None else result.to('i64', signed=False)}")
        return function.module(name, list(map(str, words.values())))

    def _body(self) -> Callable[..., Value | None]:
        return self.write


class Task(NamedTuple):
    """One of the independent parts into which a kernel's work is cut."""

    number: Value
    previous: Value  # this thread's last task in the stage, whose data is still in `scratch`; -1 if there was none
    scratch: Bytes


class Kernel(Routine):
    """A routine that does one task. `write` takes the `Task`, then arguments that the host has put in a record.

    A run may repeat its kernels, once for each decoder step. If `write` returns a true value, this step is the last.
    """

    def scratch_bytes(self, target: Target) -> int:
        return 0  # the size of `Task.scratch`, of which each thread has its own

    @classmethod
    @functools.cache
    def arguments(cls) -> list[str]:
        """The names of the arguments after the `Task`, in the order of the record."""
        return list(_parameters(cls.write))[1:]

    def _body(self) -> Callable[..., Value | None]:
        return self._from_record

    def _from_record(self, record: Words, number: Value, previous: Value, scratch: Bytes) -> Value | None:
        kinds = _parameters(self.write)
        arguments = [kinds[name].from_word(record[index]) for index, name in enumerate(self.arguments())]
        return self.write(Task(number, previous, scratch), *arguments)


def _parameters(method: Callable[..., object]) -> dict[str, Any]:
    return {name: kind for name, kind in method.__annotations__.items() if name != "return"}
