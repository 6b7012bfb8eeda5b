"""Whole routines, and their loops, branches and calls. Python runs each body once, to write it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from wavo.backends.native.language.arrays import Array, Bytes, Words
from wavo.backends.native.language.values import INDEX, Index, Value, Variable, alike, constant
from wavo.backends.native.language.writer import expression, function, statement, target, writing
from wavo.backends.native.targets import Target

# Loops, branches and calls. Python runs each body once, to write it.


@contextlib.contextmanager
def when(condition: Value) -> Iterator[None]:
    after = _branch_on(condition)
    yield
    _go_on_at(after)


@contextlib.contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    test = function().new_name()
    _go_on_at(test)
    after = _branch_on(condition())
    yield
    statement(f"br label %{test}\n{after}:")


def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """As `range`, when the kernel runs."""
    index = Variable(start)
    with when(index < stop):
        body = function().new_name()
        _go_on_at(body)
        yield Value(INDEX, index.name)
        index += step
        after = function().new_name()
        statement(f"br {index < stop}, label %{body}, label %{after}\n{after}:")


def strips(length: int) -> Iterator[tuple[Index, int]]:
    """The start and lanes of vectors that cover a length: a loop of whole ones, then perhaps a short one."""
    lanes = target().lanes
    whole = length // lanes * lanes
    if whole:
        yield from ((start, lanes) for start in loop(0, whole, lanes))
    if whole < length:
        yield whole, length - whole


def vectors_of(length: int) -> list[tuple[int, int]]:
    """As `strips`, but unrolled, so that each vector can have a register of its own."""
    return [(start, min(target().lanes, length - start)) for start in range(0, length, target().lanes)]


def call(address: Value, *arguments: Index | Array) -> Value:
    words = [argument.address if isinstance(argument, Array) else alike(argument)[0] for argument in arguments]
    callee = expression(f"inttoptr {address} to ptr")
    return Value(INDEX, expression(f"call i64 {callee}({', '.join(map(str, words))})"))


def _branch_on(condition: Value) -> str:
    """What is written next runs if the condition holds. Returns the label to which the rest goes."""
    body, otherwise = function().new_name(), function().new_name()
    statement(f"br {condition}, label %{body}, label %{otherwise}\n{body}:")
    return otherwise


def _go_on_at(label: str) -> None:
    statement(f"br label %{label}\n{label}:")


# Whole functions. Each is a frozen dataclass of its constants, with a `write` method for its body.


class Routine:
    """Takes the parameters of `write`, each a 64-bit word read as its annotation says, and returns one word."""

    write: Callable[..., Value | None]

    def module(self, name: str, target: Target) -> str:
        """As LLVM IR."""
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
    previous: Value  # the number of the task that this thread did last, and so left in its scratch; or -1
    scratch: Bytes


class Kernel(Routine):
    """Does one task. `write` takes the `Task`, and then arguments that the host has put in a record.

    It may return a true value to make this step the last of its run.
    """

    def scratch_bytes(self, target: Target) -> int:
        return 0

    @classmethod
    @functools.cache
    def arguments(cls) -> list[str]:
        """Their names, in the order of the record."""
        return list(_parameters(cls.write))[1:]

    def _body(self) -> Callable[..., Value | None]:
        return self._from_record

    def _from_record(self, record: Words, number: Value, previous: Value, scratch: Bytes) -> Value | None:
        kinds = _parameters(self.write)
        arguments = [kinds[name].from_word(record[index]) for index, name in enumerate(self.arguments())]
        return self.write(Task(number, previous, scratch), *arguments)


def _parameters(method: Callable[..., object]) -> dict[str, Any]:
    return {name: kind for name, kind in method.__annotations__.items() if name != "return"}
