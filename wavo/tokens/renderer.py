"""Keeps the process that renders a chat template, and replaces it when it fails."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Mapping
from io import BufferedReader, BufferedWriter
from pathlib import Path
from typing import cast

from wavo.errors import ModelError, UsageError, reason

_SCRIPT = Path(__file__).with_name("template_worker.py")
_REPLY_STARTS = (b'{"text": ', b'{"error": ')
_DEADLINE_SECONDS = 60  # for a worker that hangs as it starts; one that is rendering has a shorter limit of its own


class Renderer:
    """Renders one template in a worker process, which starts at the first request. Threads may share a renderer."""

    def __init__(self, template: str, name: str) -> None:
        self._template = template
        self._name = name
        self._lock = threading.Lock()
        self._worker: _Worker | None = None
        self._is_closed = False
        _renderers.add(self)

    def render(self, variables: dict[str, object], stand_ins: dict[str, str]) -> str:
        """Returns the rendered text. `stand_ins` maps characters to those that have replaced them in `variables`."""
        request = {"template": self._template, "variables": variables, "stand_ins": stand_ins}
        with self._lock:
            if self._is_closed:
                raise UsageError("the model is closed")
            try:
                reply = self._ready_worker().ask(request)
            except OSError as error:
                raise ModelError(f"{self._name}: its chat template cannot be run: {reason(error)}") from error
        if "error" in reply:
            raise ModelError(f"{self._name}: its chat template failed: {reply['error']}")
        return reply["text"]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._end_worker()

    def leave_to_parent(self) -> None:
        """Drops the worker and the lock in a forked child: the worker is the parent's, and the lock may be held."""
        self._lock = threading.Lock()
        if self._worker:
            self._worker.disown()
        self._worker = None

    def _ready_worker(self) -> "_Worker":
        if self._worker is None or not self._worker.is_ready:
            self._end_worker()
            self._worker = _Worker()
        return self._worker

    def _end_worker(self) -> None:
        if self._worker:
            self._worker.end()
        self._worker = None


class _Worker:
    """One worker process. If its parent dies, the process sees its input close and exits."""

    def __init__(self) -> None:
        # In a process group of its own, a Ctrl-C at the terminal does not reach it.
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(_SCRIPT)],  # -P keeps the script's folder off the import path
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,  # a second pipe could fill while the first is being read
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._input = cast(BufferedWriter, self._process.stdin)
        self._output = cast(BufferedReader, self._process.stdout)
        self._owes_reply = False
        self.end = weakref.finalize(self, _kill, self._process, self._input, self._output)  # also runs when collected

    @property
    def is_ready(self) -> bool:
        """Whether the process is alive and owes no reply, which would be mistaken for the next request's."""
        return not self._owes_reply and self._process.poll() is None

    def ask(self, request: Mapping[str, object]) -> dict[str, str]:
        """Sends a request and returns the reply, which holds either "text" or "error"."""
        self._owes_reply = True
        give_up_at = time.monotonic() + _DEADLINE_SECONDS
        deadline = threading.Timer(_DEADLINE_SECONDS, self._process.kill)
        try:
            deadline.start()
            with contextlib.suppress(OSError):  # the process has died, and its output says why
                self._input.write(json.dumps(request).encode() + b"\n")
                self._input.flush()
            reply = self._read_reply()
        finally:
            deadline.cancel()
        if self._owes_reply and time.monotonic() >= give_up_at:
            raise TimeoutError(f"timed out after {_DEADLINE_SECONDS} seconds")
        return reply

    def disown(self) -> None:
        self.end.detach()
        _close(self._input, self._output)
        self._process.returncode = 0  # otherwise Popen would warn that it is still running

    def _read_reply(self) -> dict[str, str]:
        printed = b""
        for line in self._output:
            if line.startswith(_REPLY_STARTS) and line.endswith(b"\n"):
                self._owes_reply = False
                return dict(json.loads(line))
            printed += line
        self.end()
        if b"Timeout (" in printed:  # the worker's faulthandler prints this at its time limit
            return {"error": "it ran for too long"}
        return {"error": printed.decode(errors="replace")[-200:].strip() or "its process was killed"}


def _kill(process: subprocess.Popen[bytes], *pipes: BufferedReader | BufferedWriter) -> None:
    process.kill()
    process.wait()
    _close(*pipes)


def _close(*pipes: BufferedReader | BufferedWriter) -> None:
    for pipe in pipes:
        pipe.raw.close()  # closing the buffer would take its lock, and send the rest of an interrupted request


def _after_fork() -> None:
    for renderer in _renderers:
        renderer.leave_to_parent()


_renderers: weakref.WeakSet[Renderer] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
