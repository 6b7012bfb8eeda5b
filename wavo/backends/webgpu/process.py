"""Starts the GPU's process (see `driver`), sends it requests, and finds out why it ended."""

import contextlib
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from typing import IO, Any, BinaryIO, cast

from wavo.backends.webgpu.driver import messages
from wavo.errors import DeviceError, reason
from wavo.fs import write_all

DEADLINE_SECONDS = 60  # the limit for any one request; a slow driver may need much of it to compile a shader

_START = """import sys
sys.path[:] = sys.argv[2:]
from wavo.backends.webgpu.driver.session import serve
serve(int(sys.argv[1]))"""
_JOINED_BYTES = 1 << 14  # a smaller payload is buffered with its request, to save a system call
_QUIT_SECONDS = 2.0  # how long the process may take to exit before it is killed

_log = logging.getLogger("wavo")


class DriverProcess:
    """The GPU's process, for one thread at a time. If the parent dies, the process sees its input close and ends."""

    def __init__(self) -> None:
        self.failure = "WebGPU cannot start"  # how error messages begin
        self._fault: str | None = None  # once the process is unusable, the message of every later error
        self._unsent = bytearray()
        self._watchdog = messages.Watchdog()
        started: Future[subprocess.Popen[bytes]] = Future()
        try:
            self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
            supervised = started, self._stderr, self._watchdog
            self._end = weakref.finalize(self, _end, *supervised, os.getpid())
            self._end.atexit = False  # the program's own exit handlers may still want the GPU
            self._supervisor = threading.Thread(target=_supervise, args=supervised, name="wavo-gpu", daemon=True)
            self._supervisor.start()
            self._process = started.result()
        except OSError as error:
            raise DeviceError(f"{self.failure}: {reason(error)}") from error
        self._requests: BinaryIO = cast(Any, self._process.stdin).raw  # unbuffered, or a fork would resend requests

    def tell(self, *request: object, payload: bytes | memoryview = b"") -> None:
        """Sends a request that has no reply. It may stay buffered until `flush`."""
        head = messages.head(request, len(payload))
        if len(payload) < _JOINED_BYTES:
            self._unsent += head + payload
            return
        with self._exchange():
            self._unsent += head
            self._send()
            write_all(self._requests, payload)

    def flush(self) -> None:
        with self._exchange():
            self._send()

    def ask(self, *request: object) -> tuple[Any, bytes]:
        self.tell(*request)
        with self._exchange():
            self._send()
            return messages.receive(cast(IO[bytes], self._process.stdout))

    def close(self) -> None:
        self._fault = self._fault or f"{self.failure}: it was closed"
        self._end()
        self._supervisor.join(2 * _QUIT_SECONDS)

    def _send(self) -> None:
        unsent = self._unsent
        self._unsent = bytearray()
        write_all(self._requests, memoryview(unsent))

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        """Watches one use of the pipes, and raises DeviceError if the process has failed."""
        if self._fault:
            self._unsent.clear()
            raise DeviceError(self._fault)
        try:
            self._watchdog.request = object()  # a new object, so that the watchdog starts its count again
            yield
        except (OSError, EOFError):
            self._fault = f"{self.failure}: {self._cause_of_end()}"
            raise DeviceError(self._fault) from None
        except BaseException:  # such as Ctrl-C while a model loads: half a message may be in a pipe
            self._fault = self._fault or f"{self.failure}: a request to it was interrupted"
            self._process.kill()
            self._end()
            raise
        finally:
            self._watchdog.request = None

    def _cause_of_end(self) -> str:
        if self._watchdog.is_overdue:
            return f"the driver gave no answer for {DEADLINE_SECONDS} s"
        status = _await_end(self._process)
        self._stderr.seek(0)
        printed = self._stderr.read().decode(errors="replace").strip()
        _log.debug("the GPU's process ended with status %d: %s", status, printed[-2000:])
        # wgpu is in Rust. Of a panic's report, take the line after "Caused by:", or failing that the panic's message.
        if panic := re.search(r"Caused by:\s+(.+)|panicked at .*\s+(.+)(?![\s\S]*Caused by:)", printed):
            # wgpu says "Parent device is lost", in which "parent" would mean nothing to a user.
            return (panic[1] or panic[2]).replace("Parent device", "the device")
        if status < 0:
            return f"the driver's process was ended by a signal ({signal.strsignal(-status)})"
        if status == 1 and printed:  # `_die` in `driver/session.py` prints the cause last, and exits with 1
            return printed.splitlines()[-1]
        return f"the driver's process ended with status {status}"


def _supervise(started: Future[subprocess.Popen[bytes]], stderr: IO[bytes], watchdog: messages.Watchdog) -> None:
    """Starts the process, kills it if it hangs, and reaps it.

    It runs on a thread, since a Ctrl-C inside `Popen` loses the process, and waiting in a finaliser loses the Ctrl-C.
    """
    try:
        # In a process group of its own, a Ctrl-C at the terminal does not reach it.
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, str(DEADLINE_SECONDS), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    except Exception as error:
        started.set_exception(error)
        return
    started.set_result(process)
    watchdog.watch(DEADLINE_SECONDS)
    if watchdog.is_overdue:
        process.kill()
    _await_end(process)


def _await_end(process: subprocess.Popen[bytes]) -> int:
    try:
        return process.wait(_QUIT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait()


def _end(started: Future[subprocess.Popen[bytes]], stderr: IO[bytes], watchdog: messages.Watchdog, parent: int) -> None:
    if os.getpid() != parent:  # a forked child does not own the process
        if started.done() and not started.exception():
            started.result().returncode = 0  # otherwise Popen would warn that it is still running
        return
    watchdog.stop()
    started.add_done_callback(lambda _: _quit(started, stderr))  # at once, unless the start was interrupted


def _quit(started: Future[subprocess.Popen[bytes]], stderr: IO[bytes]) -> None:
    """Asks the process to quit, and closes its files. A driver may save its compiled shaders only on a clean exit."""
    stderr.close()
    if started.exception():
        return
    process: Any = started.result()
    with contextlib.suppress(OSError):
        process.stdin.raw.write(messages.head(["quit"], 0))
    process.stdin.raw.close()
    process.stdout.close()
