"""`wavo generate` and `wavo chat`: the commands for text models."""

import argparse
import contextlib
import itertools
import sys
from collections.abc import Iterator

import wavo
from wavo.cli import options
from wavo.cli.terminal import console, streams

_NO_PROMPT = "there is no prompt: pass one with -p, or pipe text in"


def add_generate_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-p", "--prompt", type=streams.utf8, metavar="TEXT", help="text piped to stdin is added to it")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    _add_shared_arguments(parser)


def run_generate(arguments: argparse.Namespace) -> None:
    is_piped = streams.has_piped_text()
    if arguments.prompt is None and not is_piped:
        raise wavo.UsageError(_NO_PROMPT)
    with _load(arguments) as model:
        piped = streams.read_piped_text(model.max_prompt_characters) if is_piped else ""
        if arguments.prompt is None and not piped:  # stdin held only a line end
            raise wavo.UsageError(_NO_PROMPT)
        prompt = arguments.prompt or ""
        needs_line_break = piped and prompt and not prompt[-1].isspace()
        prompt += "\n" + piped if needs_line_break else piped
        messages = [{"role": "user", "content": prompt}]
        completion = _complete(model, messages if arguments.chat else prompt, arguments)
        try:
            _print_completion(completion, arguments.verbose)
        except KeyboardInterrupt:
            _report_speed(completion)
            raise
        _report_speed(completion)


def add_chat_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", type=streams.utf8, metavar="TEXT", help="a system message to begin with")
    _add_shared_arguments(parser)


def run_chat(arguments: argparse.Namespace) -> None:
    streams.require_stdin()
    turns: list[dict[str, str]] = []
    with _load(arguments) as model:
        _complete(model, "a", arguments)  # raises now for bad options; a completion runs only once it is read
        limit = model.max_prompt_characters
        for line in _typed_lines() if sys.stdin.isatty() else streams.piped_lines(limit):
            # Only the start of an overlong line is read. Stripped, it might fit the limit and pass for the whole.
            content = line if len(line.rstrip("\r\n")) > limit else line.strip()
            if not content:
                continue
            try:
                turns, completion = _fit_context(model, [*turns, {"role": "user", "content": content}], arguments)
            except wavo.UsageError as error:
                console.say(f"wavo: error: {error}")
                continue
            with contextlib.suppress(KeyboardInterrupt):  # ends the reply, not the conversation
                _print_completion(completion, arguments.verbose)
            turns.append({"role": "assistant", "content": completion.text})
            if arguments.verbose:
                _report_speed(completion)


def _fit_context(
    model: wavo.LanguageModel, turns: list[dict[str, str]], arguments: argparse.Namespace
) -> tuple[list[dict[str, str]], wavo.Completion]:
    """Returns the turns that fit the context, after dropping the oldest exchanges, and their completion."""
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    with contextlib.suppress(wavo.UsageError):  # raised if the prompt is too long
        return turns, _complete(model, system + turns, arguments)
    alone = _complete(model, system + turns[-1:], arguments)  # if even this fails, the caller keeps its old turns
    console.say("wavo: the context is full; forgetting the oldest messages")
    for first in range(2, len(turns) - 1, 2):  # an exchange is two turns: the user's and the reply
        with contextlib.suppress(wavo.UsageError):
            return turns[first:], _complete(model, system + turns[first:], arguments)
    return turns[-1:], alone


def _typed_lines() -> Iterator[str]:
    is_shown = sys.stdout.isatty()  # otherwise the prompt would end up among the replies
    if is_shown:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() editing and history)
        end_of_input = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
        console.say_progress(f"wavo: Ctrl-C stops a reply; {end_of_input} leaves")
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " if is_shown else "")


def _add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    sources = "a name, a GGUF, llama2.c or .llmc file, or a Hugging Face folder or repository (default: smollm2-135m)"
    parser.add_argument("-m", "--model", help=sources)
    options.add_device_arguments(parser)
    parser.add_argument(
        "-n", "--max-tokens", type=int, metavar="N", help="stop after so many (default: at the model's end)"
    )
    parser.add_argument(
        "-t", "--temperature", type=float, default=0.0, metavar="T", help="0 (greedy, the default) to 2"
    )
    parser.add_argument("--top-k", type=int, default=0, metavar="K", help="sample among the K likeliest tokens")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="sample within this much probability")
    parser.add_argument("--seed", type=int, metavar="S", help="makes sampling repeatable")
    stops = "end before this text; may be repeated"
    parser.add_argument("--stop", action="append", type=streams.utf8, default=[], metavar="TEXT", help=stops)
    parser.add_argument(
        "--context-length", type=int, metavar="N", help="tokens to keep in view (default: the model's limit)"
    )
    parser.add_argument("--tokenizer", metavar="FILE", help="a llama2.c checkpoint's tokenizer.bin")
    parser.add_argument("--mlock", action="store_true", help="keep the weights from being paged out")


def _load(arguments: argparse.Namespace) -> contextlib.AbstractContextManager[wavo.LanguageModel]:
    given = arguments.model, arguments.device, arguments.context_length, arguments.tokenizer, arguments.mlock
    return options.loaded(arguments, lambda: wavo.LanguageModel.load(*given, threads=arguments.threads))


def _complete(
    model: wavo.LanguageModel, prompt: str | list[dict[str, str]], arguments: argparse.Namespace
) -> wavo.Completion:
    sampling = ("max_tokens", "temperature", "top_k", "top_p", "seed", "stop")
    return model.complete(prompt, **{name: getattr(arguments, name) for name in sampling})


def _print_completion(completion: wavo.Completion, shows_reasoning: bool) -> None:
    try:
        first = next(completion, "")  # the reasoning is complete once the first text has come
        for line in completion.reasoning.splitlines() if shows_reasoning else ():
            console.say(f"wavo: reasoning: {line}")
        # Tokens that gave no text were reasoning, or a message's header that the token limit cut short.
        if not first and completion.tokens and (completion.reasoning or completion.finish_reason == "length"):
            console.say(
                "wavo: the reply ended before its answer began; allow more tokens, or see its reasoning with -v"
            )
        for text in itertools.chain([first], completion):
            console.output(text)
    finally:
        completion.close()
        if completion.text and not completion.text.endswith("\n"):
            console.output("\n")


def _report_speed(completion: wavo.Completion) -> None:
    stats = completion.stats
    prompt = _count(stats.prompt_tokens) + _rate(stats.prompt_tokens_per_second)
    generated = _count(stats.generated_tokens) + _rate(stats.generated_tokens_per_second)
    console.say_progress(f"wavo: prompt: {prompt}; generated: {generated}")


def _count(tokens: int) -> str:
    return f"{tokens} token{'s' * (tokens != 1)}"


def _rate(tokens_per_second: float | None) -> str:
    return f", {tokens_per_second:.1f} tokens/s" if tokens_per_second else ""
