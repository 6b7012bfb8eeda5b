"""Options that several commands share, and loading the model that they name."""

import argparse
import contextlib
import io
import logging
import re
import time
import warnings
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

import wavo
from wavo.cli.terminal import console
from wavo.cli.terminal.streams import utf8
from wavo.fs import open_text

SAMPLE = str(resources.files("wavo.assets") / "sample.wav")  # the bundled recording on which commands try a model
_LARGEST_FILE = 8 * 2**20  # bytes, for a file of key terms
_BULLET = re.compile(r"^[-*•]\s+")
_NUMBER = re.compile(r"^\s*\d+[.)]\s+")
_QUOTED = re.compile(r'^["“](.*)["”]$')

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
    languages = (
        "a code such as de or zh-TW, a name in English, a list such as de,fr, or auto (default: any that is heard)"
    )
    parser.add_argument("--language", help=languages)
    tasks = "translate writes English, with Whisper (default: transcribe)"
    parser.add_argument("--task", type=str.lower, choices=("transcribe", "translate"), default="transcribe", help=tasks)
    parser.set_defaults(initial_prompt=None)  # `wants_whisper` reads it, but `bench` has no --initial-prompt
    add_device_arguments(parser)
    group = parser.add_argument_group("for scripts written for openai-whisper")
    # `parsing.py` takes any True or False off the command line before argparse sees it.
    group.add_argument("--fp16", action="store_true", help="has no effect, with True or False or alone")


def load_speech(arguments: argparse.Namespace) -> "contextlib.AbstractContextManager[wavo.Transcriber]":
    keywords = {"language": arguments.language, "threads": arguments.threads}
    load = wavo.Whisper.load if wants_whisper(arguments) else wavo.load
    return loaded(arguments, lambda: load(arguments.model, arguments.device, **keywords))


def wants_whisper(arguments: argparse.Namespace) -> bool:
    """Whether no model was named, and the options ask for something that only Whisper does."""
    return not arguments.model and (arguments.task == "translate" or bool(arguments.initial_prompt))


def log_level(arguments: argparse.Namespace) -> int:
    if arguments.verbose:
        return logging.DEBUG
    # "auto-gpu" is the form of "auto" that waits for the GPU to open, which `wavo serve` uses.
    return logging.INFO if arguments.device in ("auto", "auto-gpu") else logging.WARNING  # INFO names the chosen device


@contextlib.contextmanager
def loaded(arguments: argparse.Namespace, load: Callable[[], M]) -> Iterator[M]:
    """Loads a model for the block, and shows the library's log meanwhile. With -v, adds load time and peak memory."""
    logging.getLogger("wavo.choice").setLevel(logging.INFO)  # the choice of model is reported whatever the device
    with console.showing_log(log_level(arguments)):
        began = time.perf_counter()
        with load() as model:
            if arguments.verbose:
                console.say(f"wavo: loaded in {time.perf_counter() - began:.2f} s")
            yield model
    if arguments.verbose:
        console.say(f"wavo: peak memory of the process {console.peak_memory()}")


def add_decoding_arguments(parser: argparse.ArgumentParser, default_beam_size: str) -> None:
    group = parser.add_argument_group("getting more words right")
    group.add_argument(
        "--keyterms", action="append", type=utf8, default=[], metavar='"A, B C"', help="names and phrases to listen for"
    )
    group.add_argument(
        "--keyterms-file", action="append", type=Path, default=[], metavar="FILE", help="more of them, one to a line"
    )
    group.add_argument("--keyterm-boost", type=float, metavar="B", help="how strongly they are favoured (default: 1.5)")
    prompt = "for Whisper: text whose style and spellings it is to follow"
    group.add_argument("--initial-prompt", type=utf8, metavar="TEXT", help=prompt)
    beams = f"readings weighed side by side, from 1 (greedy) to 15 (default: {default_beam_size}); not for Parakeet"
    group.add_argument("--beam-size", type=int, metavar="N", help=beams)


def decoding_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    items = [item for given in arguments.keyterms for item in _without_numbering(re.split("[,;\n]", given))]
    for path in arguments.keyterms_file:
        lines = [line for line in _read_keyterm_lines(path) if line.strip()]
        # It takes two separators to suggest a list, since a single term may have one, as in "Acme, Inc."
        is_list_on_one_line = len(lines) == 1 and len(re.findall("[,;\t]", lines[0].strip(",; "))) > 1
        if not lines or is_list_on_one_line:
            found = "is read as one key term" if lines else "has no key terms"
            warnings.warn(f"{path} {found}; put each on a line of its own", wavo.WavoWarning, stacklevel=1)
        items += _without_numbering(lines)
    return {
        "beam_size": arguments.beam_size,
        "keyterms": [_bare_term(item) for item in items],
        "keyterm_boost": arguments.keyterm_boost,
        "task": arguments.task,
        "prompt": arguments.initial_prompt,
    }


def _without_numbering(items: list[str]) -> list[str]:
    """Drops the numbers of a numbered list. Among other terms, a number is a part of its own, as in "1. FC Köln"."""
    items = [item for item in items if item.strip()]
    marked = [item for item in items if _NUMBER.match(item) or _BULLET.match(item.strip())]
    return [_NUMBER.sub("", item) for item in items] if len(marked) > max(len(items) / 2, 1) else items


def _bare_term(item: str) -> str:
    """The key term without list bullets, commas or spreadsheet quotes, which would end up in the transcript."""
    return _QUOTED.sub(r"\1", _BULLET.sub("", item.strip()).rstrip(",;").rstrip())


def _read_keyterm_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise wavo.UsageError(f"{path}: a file of key terms can be at most {_LARGEST_FILE >> 20} MiB")
        return open_text(io.BytesIO(data)).read().splitlines()
    except OSError as error:
        raise wavo.UsageError(f"{path}: cannot read the key terms: {error.strerror}") from error
    except UnicodeError as error:
        raise wavo.UsageError(f"{path}: the key terms are not UTF-8 text; save the file as UTF-8") from error
