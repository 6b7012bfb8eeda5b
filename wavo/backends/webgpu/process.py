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
from collections.abc import Iterator, Sequence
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
        try:
            self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
            # In a process group of its own, a Ctrl-C at the terminal does not reach it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(DEADLINE_SECONDS), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            raise DeviceError(f"{self.failure}: {reason(error)}") from error
        self._requests: BinaryIO = cast(Any, self._process.stdin).raw  # unbuffered, or a fork would resend requests
        self._watchdog = messages.Watchdog()
        supervised = self._process, self._watchdog
        self._supervisor = threading.Thread(target=_supervise, args=supervised, name="wavo-gpu", daemon=True)
        files = self._requests, self._process.stdout, self._stderr
        self._end = weakref.finalize(self, _end, self._process, files, self._watchdog, os.getpid())
        self._end.atexit = False  # the program's own exit handlers may still want the GPU
        self._supervisor.start()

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


def _supervise(process: subprocess.Popen[bytes], watchdog: messages.Watchdog) -> None:
    """Kills the process if it hangs, and reaps it. It runs on a thread, as waiting in a finaliser loses Ctrl-C."""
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


def _end(process: subprocess.Popen[bytes], files: Sequence[Any], watchdog: messages.Watchdog, parent: int) -> None:
    """Asks the process to quit, and closes its files. A driver may save its compiled shaders only on a clean exit."""
    if os.getpid() != parent:  # a forked child does not own the process
        process.returncode = 0  # otherwise Popen would warn that it is still running
        return
    watchdog.stop()
    with contextlib.suppress(OSError):
        files[0].write(messages.head(["quit"], 0))  # the first file is the pipe for requests
    for file in files:
        file.close()
