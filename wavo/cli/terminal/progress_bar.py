"""The progress bar of `wavo transcribe`, for a terminal."""

import contextlib
from typing import Self

from tqdm import tqdm

from wavo.cli.terminal import console

_WARM_UP_SECONDS = 3.0  # until then, or until the first text, start-up would dominate the speed


class ProgressBar:
    def __init__(self) -> None:
        self._bar = tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True, smoothing=0, mininterval=0, miniters=0)

    def __enter__(self) -> Self:
        console.overlay = tqdm.external_write_mode  # hides the bar while the console prints, and then redraws it
        return self

    def __exit__(self, *exception: object) -> None:
        console.overlay = contextlib.nullcontext
        self._bar.close()

    def show(self, done: float, total: float | None, has_text: bool) -> None:
        """Shows `done` of `total` seconds of audio. `has_text` is whether the recording has given any text yet."""
        bar = self._bar
        elapsed = max(bar.format_dict["elapsed"], 1e-3)
        bar.total = total
        bar.n = done
        bar.bar_format = bar.format_interval(done)  # as MM:SS or H:MM:SS
        if total:
            bar.bar_format = "{percentage:3.0f}% |{bar}| " + f"{bar.bar_format} of {bar.format_interval(total)}"
        if has_text or elapsed > _WARM_UP_SECONDS:
            bar.bar_format += f", {done / elapsed:.0f}× real time"
        bar.refresh()

    def show_fraction(self, fraction: float | None, figures: str) -> None:
        self._bar.total = 1
        self._bar.n = fraction or 0
        self._bar.bar_format = figures if fraction is None else "{percentage:3.0f}% |{bar}| " + figures
        self._bar.refresh()

    def reset(self) -> None:
        self._bar.bar_format = "{desc}"  # there is no description, so the line is blank
        self._bar.reset()
