"""What the commands print: results to stdout, and all else to stderr."""

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

import wavo
from wavo.cli.terminal import streams

# A model's vocabulary or a file's name may hold control characters, which a terminal would obey.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}

# Wraps every print. A progress bar or a live display replaces it, to hide itself while a line is printed.
overlay: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext

stops_without_stdout = False  # whether a failed write to stdout ends the command
_is_quiet = False


class StdoutLostError(Exception):
    """Ends a command whose results can no longer go anywhere."""


def set_up() -> None:
    streams.guard()
    warnings.simplefilter("always", wavo.WavoWarning)
    warnings.showwarning = lambda message, *details, **more: say(f"wavo: warning: {message}")


def set_quiet(is_quiet: bool) -> None:
    global _is_quiet
    _is_quiet = is_quiet
    if is_quiet:  # the libraries that draw progress bars read these as they are imported
        os.environ.update(TQDM_DISABLE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")


class _LogHandler(logging.Handler):
    _last = ""  # a second model names its device too, which is mostly the same

    def emit(self, record: logging.LogRecord) -> None:
        # The child logger wavo.choice reports which model was chosen, and -q does not hide that.
        is_progress = record.levelno == logging.INFO and record.name == "wavo"
        show = say_progress if is_progress else say
        if not is_progress or record.getMessage() != self._last:
            show(f"wavo: {record.getMessage()}")
        if is_progress:
            self._last = record.getMessage()


@contextlib.contextmanager
def showing_log(level: int) -> Iterator[None]:
    logger = logging.getLogger("wavo")
    handler = _LogHandler()
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextlib.contextmanager
def hiding_log() -> Iterator[None]:
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def say(line: str) -> None:
    with overlay():
        print(_one_line(line), file=sys.stderr, flush=True)


def say_progress(line: str) -> None:
    """Prints a line that -q hides."""
    if not _is_quiet:
        say(line)


def output(text: str) -> None:
    """Prints a result to stdout, with control characters escaped."""
    if text:
        with overlay():
            print(_printable(text), end="", flush=True)
        # If an exception such as Ctrl-C is already ending the command, it must be left to decide the exit status.
        if stops_without_stdout and streams.stdout_failure() and sys.exception() is None:
            raise StdoutLostError


def table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[_one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    output("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in cells))


def _printable(text: str) -> str:
    return text.replace("\r\n", "\n").translate(_ESCAPES)


def _one_line(text: str) -> str:
    return _printable(text).replace("\n", "\\n")


def times_real_time(speed: float) -> str:
    return f"{speed:.{0 if speed >= 10 else 1}f} times real time"


def megabytes(size: float) -> str:
    return f"{size / 1e6:.{1 if size < 1e7 else 0}f} MB"


def peak_memory(with_workers: bool = False) -> str:
    """The peak memory of this process, or the largest among it and its finished workers (except on Windows)."""
    if sys.platform == "win32":
        import psutil

        return megabytes(psutil.Process().memory_info().peak_wset)
    import resource

    scopes = [resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN] if with_workers else [resource.RUSAGE_SELF]
    peak = max(resource.getrusage(scope).ru_maxrss for scope in scopes)
    return megabytes(peak * (1 if sys.platform == "darwin" else 1024))  # macOS counts in bytes, and the others in KiB


def say_notices(name: str, notices: Iterable[wavo.Notice]) -> None:
    """Prints a recording's notices with their remedies. Skips warnings, which the library has issued already."""
    for line in dict.fromkeys(notice.message + _advice(notice) for notice in notices if not notice.is_warning):
        say(f"wavo: note: {name}: {line}")


def _advice(notice: wavo.Notice) -> str:
    """The notice's remedy (keyword arguments of `transcribe` that may help), worded as command-line flags."""
    match notice.remedy:
        case {"track": _}:
            return "; --track N picks another"
        case {"split_channels": True}:
            return "; --split-channels reads each by itself"
        case {"language": "auto"}:
            return "; -m whisper-base reads other languages, and `wavo pull whisper-base` fetches it"
        case {"language": language}:
            return f"; --language {language} reads it as it sounds"
    return ""
