"""Stdin, stdout and stderr, any of which may be closed, broken or full; and reading piped text within a limit."""

import errno
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO, cast

import wavo
from wavo.fs import open_text

_SKIPPED_AT_ONCE = 1 << 20  # characters to read at a time while discarding the rest of a long line


class _Guarded:
    """A stream that never raises, whoever writes to it. After a failure, it discards what it is given."""

    def __init__(self, stream: TextIO) -> None:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        self._stream = stream
        self.failure: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            is_broken_pipe = sys.platform == "win32" and error.errno == errno.EINVAL  # as Windows reports it
            self.failure = BrokenPipeError() if is_broken_pipe else error
            _redirect_to_null(self._stream.fileno(), os.O_WRONLY)  # what is still buffered goes there too


def guard() -> None:
    """Makes writes to stdout and stderr never raise, and fills any closed standard descriptor with the null device."""
    # Left closed, it would go to the next file opened. It gets the wrong access mode, so that using it still fails.
    for descriptor, access in enumerate((os.O_WRONLY, os.O_RDONLY, os.O_RDONLY)):  # stdin, stdout and stderr
        try:
            os.fstat(descriptor)
        except OSError:
            _redirect_to_null(descriptor, access)
    sys.stdout = _Guarded(sys.stdout or open(1, "w", closefd=False))  # noqa: SIM115
    sys.stderr = _Guarded(sys.stderr or open(2, "w", closefd=False))  # noqa: SIM115


def _redirect_to_null(descriptor: int, access: int) -> None:
    opened = os.open(os.devnull, access)
    if opened != descriptor:
        os.dup2(opened, descriptor)
        os.close(opened)


def stdout_failure() -> OSError | None:
    return sys.stdout.failure if isinstance(sys.stdout, _Guarded) else None


def explain(failure: OSError) -> str:
    return "it is closed" if failure.errno == errno.EBADF else str(failure.strerror)


def has_stdin() -> bool:
    """Whether stdin can be read. It may be closed, or open only for writing, as `nohup` leaves it."""
    try:
        return os.isatty(0) or os.read(0, 0) == b""  # reading no bytes tests the access, and takes no input
    except OSError:
        return False


def require_stdin() -> None:
    if not has_stdin():
        raise wavo.WavoError("cannot read stdin: it is closed")


def utf8(argument: str) -> str:
    """Decodes an argument as UTF-8 where the locale could not, in which case Python kept its bytes as surrogates."""
    return argument.encode(errors="surrogateescape").decode(errors="surrogateescape")


def has_piped_text() -> bool:
    """Whether stdin is a pipe or a file with something in it. Waits for the first byte."""
    return has_stdin() and not sys.stdin.isatty() and bool(cast(io.BufferedReader, sys.stdin.buffer).peek(1))


def read_piped_text(limit: int) -> str:
    """Returns the text on stdin. A long text is cut short, but still has more than `limit` characters."""
    try:
        text = _text_stdin().read(2 * limit + 4)  # limit + 1 characters and a last line end, if each is a CRLF
    except UnicodeError as error:
        raise _undecodable(error) from error
    return text.replace("\r\n", "\n").removesuffix("\n")


def piped_lines(limit: int) -> Iterator[str]:
    """Yields the lines on stdin. A long line is cut short, but still has more than `limit` characters."""
    stream = _text_stdin(errors="surrogateescape")  # so that bytes that are not UTF-8 spoil only their own line
    try:
        while line := stream.readline(limit + 2):  # with room for a CRLF
            yield line
            while line and not line.endswith("\n"):
                line = stream.readline(_SKIPPED_AT_ONCE)
    except UnicodeError as error:
        raise _undecodable(error) from error


def _text_stdin(errors: str = "strict") -> io.TextIOWrapper:
    sys.stdin = open_text(cast(io.BufferedReader, cast(io.TextIOWrapper, sys.stdin).detach()), errors, newline="\n")
    return sys.stdin


def _undecodable(error: UnicodeError) -> wavo.UsageError:
    return wavo.UsageError(f"the text on stdin is not UTF-8: {error}")
