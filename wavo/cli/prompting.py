"""What `wavo generate` and `wavo chat` share: their options, and printing a completion as it comes."""

import argparse
import contextlib
import itertools

import wavo
from wavo.cli import console, loading
from wavo.cli.streams import utf8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources = "a name, a GGUF, llama2.c or .llmc file, or a Hugging Face folder or repository (default: smollm2-135m)"
    parser.add_argument("-m", "--model", help=sources)
    loading.add_device_arguments(parser)
    parser.add_argument(
        "-n", "--max-tokens", type=int, metavar="N", help="stop after so many (default: at the model's end)"
    )
    parser.add_argument(
        "-t", "--temperature", type=float, default=0.0, metavar="T", help="0 (greedy, the default) to 2"
    )
    parser.add_argument("--top-k", type=int, default=0, metavar="K", help="sample among the K likeliest tokens")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="sample within this much probability")
    parser.add_argument("--seed", type=int, metavar="S", help="makes sampling repeatable")
    parser.add_argument(
        "--stop", action="append", type=utf8, default=[], metavar="TEXT", help="end before this text; may be repeated"
    )
    parser.add_argument(
        "--context-length", type=int, metavar="N", help="tokens to keep in view (default: the model's limit)"
    )
    parser.add_argument("--tokenizer", metavar="FILE", help="a llama2.c checkpoint's tokenizer.bin")
    parser.add_argument("--mlock", action="store_true", help="keep the weights from being paged out")


def load(arguments: argparse.Namespace) -> contextlib.AbstractContextManager[wavo.LanguageModel]:
    options = arguments.model, arguments.device, arguments.context_length, arguments.tokenizer, arguments.mlock
    return loading.loaded(arguments, lambda: wavo.LanguageModel.load(*options, threads=arguments.threads))


def complete(
    model: wavo.LanguageModel, prompt: str | list[dict[str, str]], arguments: argparse.Namespace
) -> wavo.Completion:
    sampling = ("max_tokens", "temperature", "top_k", "top_p", "seed", "stop")
    return model.complete(prompt, **{name: getattr(arguments, name) for name in sampling})


def print_completion(completion: wavo.Completion, shows_reasoning: bool) -> None:
    try:
        first = next(completion, "")  # the reasoning comes before it
        for line in completion.reasoning.splitlines() if shows_reasoning else ():
            console.say(f"wavo: reasoning: {line}")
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


def report_speed(completion: wavo.Completion) -> None:
    stats = completion.stats
    prompt = _count(stats.prompt_tokens) + _rate(stats.prompt_tokens_per_second)
    generated = _count(stats.generated_tokens) + _rate(stats.generated_tokens_per_second)
    console.say(f"wavo: prompt: {prompt}; generated: {generated}")


def _count(tokens: int) -> str:
    return f"{tokens} token{'s' * (tokens != 1)}"


def _rate(tokens_per_second: float | None) -> str:
    return f", {tokens_per_second:.1f} tokens/s" if tokens_per_second else ""
