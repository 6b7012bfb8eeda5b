"""What the commands print: results to stdout, and all else to stderr."""

import contextlib
import io
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence

from wavo.errors import WavoWarning
from wavo.printable import one_line, printable

# A progress bar or a live display puts its own here, to step aside while a line is printed.
overlay: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


def set_up() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    warnings.simplefilter("always", WavoWarning)
    warnings.showwarning = lambda message, *details, **more: say(f"wavo: warning: {message}")


def say(line: str) -> None:
    with overlay():
        print(one_line(line), file=sys.stderr, flush=True)


def output(text: str) -> None:
    if text:
        with overlay():
            print(printable(text), end="", flush=True)


def table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    output("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in cells))


def megabytes(size: float) -> str:
    return f"{size / 1e6:.{1 if size < 1e7 else 0}f} MB"


def peak_memory() -> str:
    if sys.platform == "win32":
        import ctypes

        counters = (ctypes.c_size_t * 10)(10 * ctypes.sizeof(ctypes.c_size_t))
        ctypes.windll.psapi.GetProcessMemoryInfo(ctypes.c_void_p(-1), counters, ctypes.sizeof(counters))
        return megabytes(counters[1])
    import resource

    return megabytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
