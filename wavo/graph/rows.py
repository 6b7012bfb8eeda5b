"""The row table: what each row of a packed batch is, and what it may see.

Sequences lie end to end, never padded. This one table serves encoder, causal, windowed and cross
attention, convolutions, batches of unequal pieces, prompts and drafts. The shaders' struct
and the native kernels' accessors are generated from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

COLUMNS = (
    "token",  # the row to embed
    "position",  # learned or rotary; a negative one turns back
    "slot",  # where in a cache the row is stored
    "start",  # the row's own sequence is [start, end)
    "end",
    "audio_start",  # the keys of cross-attention
    "audio_end",
    "source",  # the first row to gather
    "source_start",  # rows before this one gather as zero: a convolution's left padding
    "source_end",  # and so do those from this one on
    "step",  # how many tokens the row has picked in this run
    "state",  # of a pick's bias: the place of its first edge
    "fallback_state",  # the state whose edges hold for the tokens that `state` has none for
)
ADVANCED = ("position", "slot", "end", "step")  # a pick adds one to each, besides setting `token` and `state`
ROW = np.dtype([(name, np.int32) for name in COLUMNS])
Table = NDArray[np.void]
_NO_END = 1 << 30


@dataclass(frozen=True, eq=False)
class Rows:
    """A set of rows whose number and table are given when a tape runs."""

    dense: bool = False  # long runs of one sequence (audio frames, a prompt), not a few rows of each


def table(count: int, **columns: ArrayLike) -> Table:
    rows = np.zeros(count, ROW)
    rows["source_end"] = _NO_END
    for name, values in columns.items():
        rows[name] = values
    return rows


def advance(rows: Table, steps: int) -> None:
    for column in ADVANCED:
        rows[column] += steps


def packed(lengths: Sequence[int]) -> Table:
    """Sequences of these lengths end to end, each row seeing the whole of its own."""
    ends = np.cumsum(lengths)
    start, end = np.repeat(ends - lengths, lengths), np.repeat(ends, lengths)
    slot = np.arange(len(start))
    return table(len(slot), position=slot - start, slot=slot, start=start, end=end, source=slot)


def strided(lengths: Sequence[int], source_lengths: Sequence[int], stride: int, padding: int = 0) -> Table:
    """The output rows of a convolution over packed sequences."""
    rows = packed(lengths)
    rows["source_start"] = np.repeat(np.cumsum(source_lengths) - source_lengths, lengths)
    rows["source_end"] = np.repeat(np.cumsum(source_lengths), lengths)
    rows["source"] = rows["source_start"] + rows["position"] * stride - padding
    return rows


def most_keys(rows: Table, cross: bool) -> int:
    """The longest sequence that a row attends to, rounded up so that it seldom changes between runs."""
    spans = rows["audio_end"] - rows["audio_start"] if cross else rows["end"] - rows["start"]
    return -(-int(spans.max(initial=1)) // 256) * 256
