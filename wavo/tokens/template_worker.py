"""Renders chat templates, a line of JSON in and a line out, until its input ends. Run as a script.

A template is code from a model file. Jinja's sandbox keeps it from the system, but not from
looping or allocating without end; only a process can be stopped from that.
"""

import contextlib
import datetime
import faulthandler
import functools
import json
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS = 1.0  # for one rendering
MAX_MEMORY_BYTES = 1 << 30
MAX_ADDED_CHARACTERS = 1 << 20  # the output may have this many more than twice the conversation's length

# The methods of a string that look for their first argument in it.
_SEARCHES = {"startswith", "endswith", "find", "rfind", "index", "rindex", "count"}
_CUTS = {"split", "rsplit", "partition", "rpartition", "replace", "removeprefix", "removesuffix"}
_STRIPS = {"strip", "lstrip", "rstrip"}


class _GenerationTag(Extension):
    """The {% generation %} tag, which marks the assistant's text for training and changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    """A Jinja sandbox in which a template can compare, search and split messages as if they had no stand-ins.

    A stand-in replaces each character of a message that could begin a control token. A template can still find a
    </think>, but what it copies from a message to the output keeps the stand-ins.
    """

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag])
        self.filters.update(tojson=_to_json, revealed=self._revealed, replace=self._replace_filter)
        tests: dict[str, Any] = self.tests
        for name in ("in", "==", "eq", "equalto", "!=", "ne"):
            tests[name] = functools.partial(self._test, tests[name])
        self.stand_ins: dict[str, str] = {}  # each hidden character's stand-in, for the current request

    def compiled(self, template: str) -> Template:
        """Compiles a template, with the stand-ins revealed on each side of every comparison."""
        tree = self.parse(template)
        sides: list[Any] = list(tree.find_all((nodes.Compare, nodes.Operand)))  # the left sides, and the right
        for side in sides:
            side.expr = nodes.Filter(side.expr, "revealed", [], [], None, None, lineno=side.lineno, environment=self)
        return self.from_string(tree)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        text = getattr(function, "__self__", None)
        name = getattr(function, "__name__", None)
        if isinstance(text, str) and arguments:
            sought, *rest = arguments
            if name in _SEARCHES:
                function = getattr(self._revealed(text), name)
                sought = self._revealed(sought)
            elif name in _CUTS and isinstance(sought, str):
                text, sought = self._spelt_alike(text, sought)
                function = getattr(text, name)
            elif name in _STRIPS and isinstance(sought, str):
                sought += self._hidden(sought)
            arguments = (sought, *rest)
        return super().call(context, function, *arguments, **keywords)

    def _revealed(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._revealed, value))
        if isinstance(value, str):
            for character, stand_in in self.stand_ins.items():  # `translate` is too slow for the time limit
                value = value.replace(stand_in, character)
        return value

    def _hidden(self, text: str) -> str:
        return text.translate(str.maketrans(self.stand_ins))

    def _spelt_alike(self, text: str, sought: str) -> tuple[str, str]:
        """Returns `text` and `sought`. If `text` has `sought` spelt with stand-ins, both get that spelling of it."""
        hidden = self._hidden(sought)
        return (text.replace(sought, hidden), hidden) if hidden in text else (text, sought)

    def _replace_filter(self, text: object, old: object, new: object, count: int | None = None) -> str:
        text, old = self._spelt_alike(str(text), str(old))
        return text.replace(old, str(new), -1 if count is None else count)

    def _test(self, test: Callable[..., bool], *values: object) -> bool:
        return test(*self._revealed(values))


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: object, indent: int | None = None, **ignored: object) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


_sandbox = _Sandbox()
_compile = functools.lru_cache(maxsize=1)(_sandbox.compiled)


def _render(template: str, variables: dict[str, Any], stand_ins: dict[str, str]) -> str:
    _sandbox.stand_ins = stand_ins
    helpers = {"raise_exception": _refuse, "strftime_now": lambda layout: datetime.datetime.now().strftime(layout)}
    room = MAX_ADDED_CHARACTERS + 2 * len(json.dumps(variables))
    parts = []
    for part in _compile(template).generate(**variables, **helpers):
        room -= len(part)
        if room < 0:
            _refuse("its output is over the limit")
        parts.append(part)
    return "".join(parts)


def _reply_to(request: dict[str, Any]) -> dict[str, str]:
    faulthandler.dump_traceback_later(MAX_SECONDS, exit=True)  # fires even inside a call that holds the interpreter
    try:
        return {"text": _render(**request)}
    except Exception as error:
        return {"error": (str(error) or type(error).__name__)[:300]}
    finally:
        faulthandler.cancel_dump_traceback_later()


def main() -> None:
    if sys.platform != "win32":
        import resource

        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    for line in sys.stdin:
        reply = _reply_to(json.loads(line))
        print("\n" + json.dumps(reply), flush=True)  # on a line of its own, whatever was printed before


if __name__ == "__main__":
    main()
