"""Dynamic time warping over an attention map."""

import itertools

import numpy as np

from wavo.graph.ops import Warp
from wavo.graph.rows import Table
from wavo.graph.weights import Floats


def warp(op: Warp, sequences: Table, attention: Floats) -> Floats:
    spans = np.zeros((len(attention), 2), np.float32)
    for start, end, frames in sequences[["start", "end", "audio_end"]].tolist():
        own = attention[start:end, :frames]
        for token, (first, stop) in enumerate(itertools.pairwise([*_starts(own), frames])):
            spans[start + token] = _around_peak(op, own[token], first, stop, is_first=not token)
    return spans


def _starts(attention: Floats) -> list[int]:
    """The frame at which each row begins, on the monotonic path through [rows, frames] with most attention."""
    running = np.cumsum(attention, axis=1, dtype=np.float64)
    entering = np.zeros_like(running)  # the best total on entering a row at a frame, less the row's sum before it
    best = running[0]
    for row in range(1, len(attention)):
        entering[row] = best - (running[row] - attention[row])
        best = np.fmax.accumulate(entering[row]) + running[row]
    starts = [attention.shape[1] - 1]
    for entry in entering[:0:-1]:
        starts.append(int(entry[: starts[-1] + 1].argmax()))
    return [0, *starts[:0:-1]]


def _around_peak(op: Warp, weights: Floats, first: int, stop: int, is_first: bool) -> tuple[int, int]:
    if stop - first <= op.before_peak:
        return first, stop
    smooth = np.convolve(weights[first:stop], np.ones(2 * op.smoothing + 1))[op.smoothing :][: stop - first]
    smooth[: op.sink if is_first else 0] /= 2
    peak = first + int(smooth.argmax())
    return max(first, peak - op.before_peak), min(stop, peak + op.after_peak)
