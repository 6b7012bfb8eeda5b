"""Runs command lines as `python -m wavo` does, but in this process: a hundred interpreters take minutes to start."""

import contextlib
import logging
import os
import runpy
import shlex
import signal
import sys
import tempfile
import warnings
from dataclasses import dataclass
from unittest import mock


@dataclass
class Done:
    stdout: str
    stderr: str


def run(line, *, stdin=b"", status=0, env=()):
    """`line` is what follows `wavo`."""
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(3)]
        files[0].write(stdin)
        files[0].seek(0)
        with _as_new_process(shlex.split(line), files, env):
            try:
                runpy.run_module("wavo", run_name="__main__")
                code = 0
            except SystemExit as stop:
                code = stop.code or 0
        for file in files:
            file.seek(0)
        done = Done(files[1].read().decode(), files[2].read().decode())
    assert code == status, f"wavo {line}: status {code}, not {status}\n{done.stderr}"
    return done


@contextlib.contextmanager
def _as_new_process(arguments, files, env):
    with contextlib.ExitStack() as stack:
        for number, (name, mode) in enumerate([("stdin", "r"), ("stdout", "w"), ("stderr", "w")]):
            original = os.dup(number)
            stack.callback(os.close, original)
            stack.callback(os.dup2, original, number)
            os.dup2(files[number].fileno(), number)
            stream = open(number, mode, encoding="utf-8", closefd=False)  # noqa: SIM115 (wavo may detach stdin)
            if mode == "w":
                stack.enter_context(stream)
            stack.enter_context(mock.patch.object(sys, name, stream))
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
        stack.callback(logging.getLogger("wavo").setLevel, logging.getLogger("wavo").level)
        stack.enter_context(mock.patch.object(sys, "argv", ["wavo", *arguments]))
        stack.enter_context(mock.patch.dict(os.environ, env))
        stack.enter_context(warnings.catch_warnings())
        yield
