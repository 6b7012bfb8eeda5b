"""Runs a command line, and works out its exit status."""

import argparse
import sys

import wavo
from wavo.cli import parsing
from wavo.cli.terminal import console, streams


def run(argv: list[str] | None) -> int:
    console.set_up()
    status = _exit_status(sys.argv[1:] if argv is None else argv)
    sys.stdout.flush()
    failure = streams.stdout_failure()
    if failure and not isinstance(failure, BrokenPipeError):  # a reader such as `head` may leave once it has enough
        console.say(f"wavo: error: cannot write to stdout: {streams.explain(failure)}")
        return status or 1
    return status


def _exit_status(words: list[str]) -> int:
    try:
        return _run_command(parsing.parse(words))
    except SystemExit as stop:  # from argparse, which has printed the help or an error
        return int(stop.code or 0)
    except (wavo.WavoError, OSError) as error:
        console.say(f"wavo: error: {error}")
        return 2 if isinstance(error, wavo.UsageError) else 1


def _run_command(arguments: argparse.Namespace) -> int:
    options = vars(arguments)  # each command has only some: `input` is listen's, and `file` is bench's
    files = options.get("files", [])
    if "-" in (*files, options.get("input"), options.get("file"), *options.get("files_from", [])):
        streams.require_stdin()
    console.set_quiet(options.get("quiet", False))
    console.stops_without_stdout = _only_prints(arguments)
    try:
        return int(arguments.run(arguments) or 0)
    except console.StdoutLostError:
        # A reader that leaves has had enough of one result. That is an error only if other files may be left undone.
        if len(files) > 1 and isinstance(streams.stdout_failure(), BrokenPipeError):  # `run` reports other failures
            raise wavo.OutputError("the reader of stdout left before all the files were done") from None
        return 0


def _only_prints(arguments: argparse.Namespace) -> bool:
    """Whether the command is pointless without stdout: it writes no file, and its exit status reports no check."""
    options = vars(arguments)
    names_a_file = any(options.get(name) for name in ("output_dir", "output", "save"))
    may_write_files = set(options.get("output_format") or ()) - {"txt"}  # plain text alone is sure to go to stdout
    return not (names_a_file or may_write_files or arguments.command == "doctor")
