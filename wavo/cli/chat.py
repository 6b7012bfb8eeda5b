"""wavo chat"""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from wavo.cli import console, loading, prompting
from wavo.errors import UsageError
from wavo.text.completion import Completion
from wavo.text.language_model import LanguageModel
from wavo.text.sampling import Sampling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message to begin with")
    prompting.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    sampling = prompting.sampling(arguments)
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    turns: list[dict[str, str]] = []
    with prompting.load(arguments) as model:
        for line in _lines():
            try:
                turns, completion = _fitted(model, system, [*turns, {"role": "user", "content": line}], sampling)
            except UsageError as error:
                console.say(f"wavo: error: {error}")
                continue
            parts: list[str] = []
            with contextlib.suppress(KeyboardInterrupt):  # ends the reply, not the conversation
                prompting.print_completion(model, completion, parts)
            turns.append({"role": "assistant", "content": "".join(parts)})
            if arguments.verbose:
                prompting.report_speed(completion)
                console.say(f"wavo: {loading.memory_report(model)}")


def _fitted(
    model: LanguageModel, system: list[dict[str, str]], turns: list[dict[str, str]], sampling: Sampling
) -> tuple[list[dict[str, str]], Completion]:
    """Forgets the oldest exchanges until the rest fits the context."""
    for first in range(0, len(turns) - 1, 2):
        with contextlib.suppress(UsageError):
            return turns[first:], model._reply(system + turns[first:], sampling)
        if not first:
            console.say("wavo: the context is full; forgetting the oldest messages")
    return turns[-1:], model._reply(system + turns[-1:], sampling)


def _lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty() and sys.stdout.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() editing and history)
        console.say("wavo: Ctrl-C stops a reply; Ctrl-D leaves")
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if is_typed else "").strip():
                yield line
