"""The options of beam search, key terms and the prompt, which `transcribe` and `listen` share."""

import argparse
import json
import re
import warnings
from pathlib import Path
from typing import Any

import wavo
from wavo.cli.streams import utf8

_LARGEST_FILE = 8 * 2**20  # bytes
_BULLET = re.compile(r"^(?:[-*•]|\d+[.)])\s+")
_QUOTED = re.compile(r'^["“](.*)["”]$')


def add_arguments(parser: argparse.ArgumentParser, default_beam_size: str) -> None:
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
    beams = f"readings weighed side by side, from 1 (greedy) to 15 (default: {default_beam_size})"
    group.add_argument("--beam-size", type=int, metavar="N", help=beams)


def keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    items = [item for items in arguments.keyterms for item in re.split("[,;\n]", items)]
    for path in arguments.keyterms_file:
        lines = [line for line in _lines_of(path) if line.strip()]
        if not lines or (len(lines) == 1 and len(re.findall("[,;\t]", lines[0].strip(",; "))) > 1):
            found = "is read as one key term" if lines else "has no key terms"
            warnings.warn(f"{path} {found}; put each on a line of its own", wavo.WavoWarning, stacklevel=1)
        items += lines
    return {
        "beam_size": arguments.beam_size,
        "keyterms": [_term_in(item) for item in items],
        "keyterm_boost": arguments.keyterm_boost,
        "task": arguments.task,
        "prompt": arguments.initial_prompt,
    }


def _term_in(item: str) -> str:
    """A list's bullets and commas, and a spreadsheet's quotes, would be written into the transcript with the term."""
    return _QUOTED.sub(r"\1", _BULLET.sub("", item.strip()).rstrip(",;").rstrip())


def _lines_of(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise wavo.UsageError(f"{path}: a file of key terms can be at most {_LARGEST_FILE >> 20} MiB")
        return data.decode(json.detect_encoding(data)).splitlines()
    except OSError as error:
        raise wavo.UsageError(f"{path}: cannot read the key terms: {error.strerror}") from error
    except UnicodeError as error:
        raise wavo.UsageError(f"{path}: the key terms are not UTF-8 text; save the file as UTF-8") from error
