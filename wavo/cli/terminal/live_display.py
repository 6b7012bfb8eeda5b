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
_METER_DECIBELS = 60  # the meter's range: it is empty this far below full scale
_METER_SECONDS = 0.08  # between updates of the meter


class LiveDisplay:
    """Leaves the cursor at the top of what it draws, so that erasing below it works even after a window is resized."""

    def __init__(self) -> None:
        self._partial = ""  # the text of the phrase in progress
        self._peak = 0.0  # the largest amplitude since the meter was last updated; 1 is full scale
        self._lit_cells = 0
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
        self._peak = max(self._peak, float(abs(samples - samples.mean(axis=0)).max()))  # without any constant offset
        if time.monotonic() - self._metered_at > _METER_SECONDS:
            decibels = 20 * math.log10(max(self._peak, 1e-6))  # 0 at full scale, and negative below it
            fill = 1 + decibels / _METER_DECIBELS
            self._lit_cells = min(max(int(fill * _METER_CELLS), 0), _METER_CELLS)  # full only when the audio clips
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
        meter = ("▮" * self._lit_cells + "▯" * (_METER_CELLS - self._lit_cells))[: max(columns - 1, 1)]
        phrase = _wrapped(self._partial, columns)[-max(rows - 2, 1) :]  # its end; the meter has a row, and one is spare
        lines = [*(_DIM + line + _PLAIN for line in phrase), meter]
        cursor_up = f"\x1b[{len(phrase)}A" if phrase else ""
        print("\r" + _ERASE_BELOW + "\r\n".join(lines) + "\r" + cursor_up, end="", flush=True)


def _wrapped(text: str, columns: int) -> list[str]:
    """Wraps text into lines, at spaces if it can. The last column stays free, as some terminals wrap on it."""
    lines, line = [], ""
    for character in text:
        if line and wcswidth(line + character) >= columns:
            moves_word = " " in line and character != " "  # whether an unfinished word moves to the next line
            full_line, line = line.rsplit(" ", 1) if moves_word else (line, "")
            lines.append(full_line)
        line = (line + character).lstrip()
    return [*lines, line] if line else lines
