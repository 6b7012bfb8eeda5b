"""The terminal of `wavo listen`: finished phrases scroll; under them, a level meter and the phrase in progress."""

import contextlib
import math
import os
import shutil
import sys
import time
from collections.abc import Iterator
from typing import Self

import numpy as np
from numpy.typing import NDArray
from wcwidth import wcswidth

import wavo
from wavo.cli.terminal import console

_DIM, _PLAIN, _ERASE_BELOW = "\x1b[2m", "\x1b[0m", "\x1b[J"
_METER_CELLS = 10
_METER_DECIBELS = 60
_METER_SECONDS = 0.08


class LiveDisplay:
    """Draws with the cursor resting at the start of the redrawn part, so that a resize cannot upset a line count."""

    def __init__(self) -> None:
        self._partial = ""
        self._peak = 0.0
        self._cells = 0
        self._metered_at = 0.0

    def __enter__(self) -> Self:
        if sys.platform == "win32":
            os.system("")  # makes the console honour escape codes
        console.overlay = self._hidden
        return self

    def __exit__(self, *exception: object) -> None:
        console.overlay = contextlib.nullcontext
        print("\r" + _ERASE_BELOW, end="", flush=True)

    def show_level(self, samples: NDArray[np.float32]) -> None:
        self._peak = max(self._peak, float(abs(samples - samples.mean(axis=0)).max()))
        if time.monotonic() - self._metered_at > _METER_SECONDS:
            fill = 1 + 20 * math.log10(max(self._peak, 1e-6)) / _METER_DECIBELS
            self._cells = min(max(int(fill * _METER_CELLS), 0), _METER_CELLS)  # full only when it clips
            self._peak = 0.0
            self._metered_at = time.monotonic()
            self._draw()

    def show(self, event: wavo.Event) -> None:
        self._partial = "" if event.final else event.text
        if event.final:
            console.output("\n".join(_wrapped(event.text, shutil.get_terminal_size().columns)) + "\n")
        else:
            self._draw()

    @contextlib.contextmanager
    def _hidden(self) -> Iterator[None]:
        print("\r" + _ERASE_BELOW, end="", flush=True)
        yield
        self._draw()

    def _draw(self) -> None:
        columns, rows = shutil.get_terminal_size()
        meter = ("▮" * self._cells + "▯" * (_METER_CELLS - self._cells))[: max(columns - 1, 1)]
        phrase = _wrapped(self._partial, columns)[-max(rows - 2, 1) :]
        lines = [*(_DIM + line + _PLAIN for line in phrase), meter]
        cursor_up = f"\x1b[{len(phrase)}A" if phrase else ""
        print("\r" + _ERASE_BELOW + "\r\n".join(lines) + "\r" + cursor_up, end="", flush=True)


def _wrapped(text: str, columns: int) -> list[str]:
    """Wraps text into lines, at spaces where it can. The last column stays free, since terminals differ there."""
    lines, line = [], ""
    for character in text:
        if line and wcswidth(line + character) >= columns:
            head, tail = line.rsplit(" ", 1) if " " in line and character != " " else (line, "")
            lines.append(head)
            line = tail
        line = (line + character).lstrip()
    return [*lines, line] if line else lines
