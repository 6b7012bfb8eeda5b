"""The options that choose a model and a device, and the lines that report on them."""

import argparse
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import wavo
from wavo.backends import is_automatic
from wavo.cli import console, whisper

M = TypeVar("M", "wavo.Transcriber", "wavo.LanguageModel")


def add_device_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="auto", help="auto (default), gpu, cpu, or an index or name from `wavo devices`"
    )
    parser.add_argument("--threads", type=int, metavar="N", help="on the CPU (default: as many as the process may use)")
    parser.add_argument("-v", "--verbose", action="store_true", help="report load time, speed and memory")


def add_speech_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", "--model", help="a name from `wavo models`, a GGUF file, a checkpoint or OWNER/REPOSITORY"
    )
    languages = "a code such as de, a name in English, or auto (default: Whisper detects it; with no -m, English)"
    parser.add_argument("--language", help=languages)
    tasks = "translate writes English, with Whisper (default: transcribe)"
    parser.add_argument("--task", type=str.lower, choices=("transcribe", "translate"), default="transcribe", help=tasks)
    add_device_arguments(parser)
    whisper.add_arguments(parser)


def load_speech(arguments: argparse.Namespace) -> "contextlib.AbstractContextManager[wavo.Transcriber]":
    options = {"language": arguments.language, "threads": arguments.threads}
    load = wavo.Whisper.load if wants_whisper(arguments) else wavo.load
    return loaded(arguments, lambda: load(arguments.model, arguments.device, **options))


def wants_whisper(arguments: argparse.Namespace) -> bool:
    """Whether it is left to wavo to pick a model, for what only that family does."""
    return not arguments.model and (arguments.task == "translate" or bool(arguments.initial_prompt))


def log_level(arguments: argparse.Namespace) -> int:
    if arguments.verbose:
        return logging.DEBUG
    return logging.INFO if is_automatic(arguments.device) else logging.WARNING


@contextlib.contextmanager
def loaded(arguments: argparse.Namespace, load: Callable[[], M]) -> Iterator[M]:
    """The library's log tells which device it chose, and at the end how much memory it held there."""
    logging.getLogger("wavo.choice").setLevel(logging.INFO)  # of a model, which is told on any device
    with console.showing_log(log_level(arguments)):
        began = time.perf_counter()
        with load() as model:
            if arguments.verbose:
                console.say(f"wavo: loaded in {time.perf_counter() - began:.2f} s")
            yield model
    if arguments.verbose:
        console.say(f"wavo: peak memory of the process {console.peak_memory()}")
