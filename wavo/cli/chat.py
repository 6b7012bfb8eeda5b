"""wavo chat"""

import argparse
import contextlib
import sys
from collections.abc import Iterator

import wavo
from wavo.cli import console, piped_text, prompting, streams


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", type=streams.utf8, metavar="TEXT", help="a system message to begin with")
    prompting.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    streams.require_stdin()
    turns: list[dict[str, str]] = []
    with prompting.load(arguments) as model:
        prompting.complete(model, "a", arguments)  # is never run, but refuses bad options before anything is typed
        limit = model.max_prompt_characters
        for line in _typed_lines() if sys.stdin.isatty() else piped_text.lines(limit):
            # A line that was cut short must stay too long.
            content = line if len(line.rstrip("\r\n")) > limit else line.strip()
            if not content:
                continue
            try:
                turns, completion = _fitted(model, [*turns, {"role": "user", "content": content}], arguments)
            except wavo.UsageError as error:
                console.say(f"wavo: error: {error}")
                continue
            with contextlib.suppress(KeyboardInterrupt):  # ends the reply, not the conversation
                prompting.print_completion(completion, arguments.verbose)
            turns.append({"role": "assistant", "content": completion.text})
            if arguments.verbose:
                prompting.report_speed(completion)


def _fitted(
    model: wavo.LanguageModel, turns: list[dict[str, str]], arguments: argparse.Namespace
) -> tuple[list[dict[str, str]], wavo.Completion]:
    """Forgets the oldest exchanges until the rest fits the context."""
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    with contextlib.suppress(wavo.UsageError):
        return turns, prompting.complete(model, system + turns, arguments)
    alone = prompting.complete(model, system + turns[-1:], arguments)  # if this is refused, nothing is forgotten
    console.say("wavo: the context is full; forgetting the oldest messages")
    for first in range(2, len(turns) - 1, 2):
        with contextlib.suppress(wavo.UsageError):
            return turns[first:], prompting.complete(model, system + turns[first:], arguments)
    return turns[-1:], alone


def _typed_lines() -> Iterator[str]:
    is_shown = sys.stdout.isatty()
    if is_shown:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() editing and history)
        console.say("wavo: Ctrl-C stops a reply; Ctrl-D leaves")
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " if is_shown else "")
