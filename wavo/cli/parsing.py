"""Parses a command line into a command and its arguments. openai-whisper's spellings of options are accepted too."""

import argparse
import difflib
import glob
import importlib
import os
import re
import shlex
import sys
from pathlib import PurePath

import wavo
from wavo.cli.commands import COMMANDS

# openai-whisper's flags that take True or False, each with its name among the parsed arguments.
_SWITCHES = {"--verbose": "verbose", "-v": "verbose", "--word-timestamps": "word_timestamps", "--fp16": "fp16"}
_BOOLEANS = {"true": True, "false": False}

_UNSUPPORTED_WHISPER_OPTIONS = {
    "append_punctuations",
    "best_of",
    "carry_initial_prompt",
    "clip_timestamps",
    "compression_ratio_threshold",
    "condition_on_previous_text",
    "hallucination_silence_threshold",
    "highlight_words",
    "length_penalty",
    "logprob_threshold",
    "max_words_per_line",
    "model_dir",
    "no_speech_threshold",
    "patience",
    "prepend_punctuations",
    "suppress_tokens",
    "temperature",
    "temperature_increment_on_fallback",
}


class _Parser(argparse.ArgumentParser):
    """A parser whose help ends with examples. As an epilog, argparse would run their lines together."""

    def __init__(self, prog: str, description: str, examples: list[str]) -> None:
        super().__init__(prog=prog, description=description, allow_abbrev=False)
        self._examples = examples

    def format_help(self) -> str:
        return super().format_help() + "\nexamples:\n" + "".join(f"  {line}\n" for line in self._examples)


def parse(words: list[str]) -> argparse.Namespace:
    """Returns the parsed arguments, with the command's name as `command` and its function as `run`."""
    if words and words[0] in COMMANDS:
        return _parse_command(words[0], words[1:])
    if words and words[0] not in ("-h", "--help", "--version"):
        raise wavo.UsageError(f"{words[0]!r} is not a command; {_suggestion(words)}")
    examples = ["wavo transcribe talk.wav", "wavo listen", "wavo transcribe --help"]
    parser = _Parser("wavo", "Local speech-to-text, on any GPU or none.", examples)
    parser.add_argument("--version", action="version", version=f"wavo {wavo.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", parser_class=argparse.ArgumentParser)
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=command.summary)
    return parser.parse_args(words or ["--help"])


def _parse_command(name: str, words: list[str]) -> argparse.Namespace:
    command = COMMANDS[name]
    module = importlib.import_module(f"wavo.cli.commands.{command.module or name}")  # the others are never imported
    parser = _Parser(f"wavo {name}", f"{command.summary[0].upper()}{command.summary[1:]}.", command.examples)
    getattr(module, f"add_{name}_arguments")(parser)
    if command.has_quiet:
        parser.add_argument("-q", "--quiet", action="store_true", help="show no progress; errors and notes still show")
    parser.set_defaults(command=name, run=getattr(module, f"run_{name}"))

    end = words.index("--") if "--" in words else len(words)
    options, switches = _normalise_whisper_spellings(words[:end])
    literals = words[end:]  # `--` and the words after it, none of which is an option
    # The intermixed parser lets options come between files, but it loses a `--`.
    parse_known = parser.parse_known_args if literals else parser.parse_known_intermixed_args
    arguments, unknown = parse_known(options + literals)
    # argparse mistakes an unknown option for a file if its value has a space in it. After `--`, it is a file.
    unknown += [file for file in getattr(arguments, "files", []) if re.match(r"--[\w-]+=", file) and file in options]
    if unknown:
        _refuse_whisper_options(unknown)
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")

    vars(arguments).update(switches)
    if "files" in arguments and sys.platform == "win32":  # Windows shells leave wildcards to the program
        arguments.files = [file for pattern in arguments.files for file in _expand_wildcards(pattern)]
    return arguments


def _expand_wildcards(pattern: str) -> list[str]:
    """The files that match a pattern of * and ?, in which [ is literal. If none does, the pattern itself is kept."""
    if pattern == "-" or os.path.lexists(pattern):
        return [pattern]
    return sorted(glob.glob(pattern.replace("[", "[[]"))) or [pattern]  # noqa: PTH207 (Path.glob takes no absolute path)


def _suggestion(words: list[str]) -> str:
    first = words[0]
    nearest = difflib.get_close_matches(first.lower(), COMMANDS, 1)
    later_command = next((word for word in words if word in COMMANDS), None)
    if first.startswith("-") and later_command:
        meant = [later_command, *words]
        del meant[meant.index(later_command, 1)]  # so that the command has moved in front of its options
    elif nearest and not _looks_like_a_file(first):
        meant = [nearest[0], *words[1:]]
    elif any(map(_looks_like_a_file, words if first.startswith("-") else [first])):
        meant = ["transcribe", *words]
    else:
        return "`wavo --help` lists them"
    return f"did you mean `wavo {shlex.join(meant)}`?"


def _looks_like_a_file(word: str) -> bool:
    return word == "-" or bool(PurePath(word).suffix) or os.path.isfile(word)  # noqa: PTH113 (pathlib's may raise)


def _normalise_whisper_spellings(words: list[str]) -> tuple[list[str], dict[str, bool]]:
    """Respells `--a_b` as `--a-b`, and removes any True or False after a switch. Also returns each switch's value."""
    kept: list[str] = []
    switches: dict[str, bool] = {}
    for previous, word in zip(["", *words], words, strict=False):
        name, equals, value = _hyphenated(word).partition("=")
        if word.lower() in _BOOLEANS and (switch := _SWITCHES.get(_hyphenated(previous))):
            switches[switch] = _BOOLEANS[word.lower()]
        elif name in _SWITCHES and (not equals or value.lower() in _BOOLEANS):
            switches[_SWITCHES[name]] = _BOOLEANS.get(value.lower(), True)
            kept.append(name)
        else:
            kept.append(name + equals + value)
    return kept, switches


def _hyphenated(word: str) -> str:
    name, equals, value = word.partition("=")
    is_option = name.startswith("--") and name[2:].replace("-", "_").isidentifier()
    return name.replace("_", "-") + equals + value if is_option else word


def _refuse_whisper_options(unknown: list[str]) -> None:
    names = (word.partition("=")[0][2:].replace("-", "_") for word in unknown if word.startswith("--"))
    if unsupported := [f"--{name}" for name in names if name in _UNSUPPORTED_WHISPER_OPTIONS]:
        raise wavo.UsageError(f"wavo does not have openai-whisper's {', '.join(unsupported)}")
