"""Collects the LLVM IR of the function that is being written."""

import contextlib
import itertools
from collections.abc import Iterator
from contextvars import ContextVar

from wavo.backends.native.targets import Target


class Function:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: set[str] = set()
        self.variables: list[str] = []  # allocas, which LLVM keeps in registers only if they come first
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def new_name(self) -> str:
        return f"n{next(self._numbers)}"

    def module(self, name: str, parameters: list[str]) -> str:
        attributes = f'nounwind "min-legal-vector-width"="{32 * self.target.lanes}"'  # a lane has 32 bits
        if self.target.is_x86:
            attributes += f' "tune-cpu"="{self.target.processor}" "prefer-vector-width"="{32 * self.target.lanes}"'
        head = f"define i64 @{name}({', '.join(parameters)}) {attributes} {{"
        triple = f'target triple = "{self.target.triple}"'
        return "\n".join([triple, *sorted(self.declarations), head, *self.variables, *self.lines, "}"])


_current: ContextVar[Function] = ContextVar("function")


@contextlib.contextmanager
def writing(target: Target) -> Iterator[Function]:
    token = _current.set(Function(target))
    try:
        yield _current.get()
    finally:
        _current.reset(token)


def function() -> Function:
    return _current.get()


def target() -> Target:
    return function().target


def statement(text: str) -> None:
    function().lines.append(text)


def expression(text: str) -> str:
    """Writes an instruction, and returns the name of its result."""
    name = f"%{function().new_name()}"
    statement(f"{name} = {text}")
    return name
