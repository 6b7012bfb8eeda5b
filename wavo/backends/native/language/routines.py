"""Whole functions. Each is a frozen dataclass of its constants, with a `write` method for its body."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from wavo.backends.native.language.arrays import Bytes, Words
from wavo.backends.native.language.values import INDEX, Value, constant
from wavo.backends.native.language.writer import statement, writing
from wavo.backends.native.targets import Target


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
