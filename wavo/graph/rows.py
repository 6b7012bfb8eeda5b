"""The row table: what each row of a packed batch is, and what it may see.

Sequences lie end to end, never padded. This one table serves encoder, causal, windowed and cross
attention, convolutions, batches of unequal chunks, prompts and decoder steps. The shaders' struct
and the native kernels' accessors are generated from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

COLUMNS = (
    "token",  # the token to embed
    "position",  # the position to embed, or to rotate by with RoPE; it may be negative
    "slot",  # where in a cache the row is stored
    "start",  # the row's own sequence has the slots [start, end)
    "end",
    "sequence",  # its number among the packed ones
    "fork",  # for a beam: the end of the prompt's slots, which all the beams share; see `search.py`
    "audio_start",  # cross-attention sees the slots [audio_start, audio_end) of its cache
    "audio_end",
    "source",  # for a convolution: the first of the input rows that this row gathers; or the middle one, in `Convolve`
    "source_start",  # rows before this one gather as zero: a convolution's left padding
    "source_end",  # rows from this one on gather as zero too: the right padding
    "step",  # how many tokens the row has sampled in this run
    "symbols",  # how many tokens a transducer has emitted at its current frame
    "state",  # the state of the row's logit bias; see EDGE in `ops.py`
    "fallback_state",  # the bias's state whose edges are used for a token that has no edge in `state`
)
ADVANCED = ("position", "slot", "end", "step")  # sampling adds one to each, besides setting `token` and `state`
ROW = np.dtype([(name, np.int32) for name in COLUMNS])
Table = NDArray[np.void]
_NO_END = 1 << 30  # a `source_end` beyond any row
_PLAIN_ROW = np.zeros(1, ROW)


@dataclass(frozen=True, eq=False)
class Rows:
    """A set of rows whose number and table are given when a tape runs."""

    dense: bool = False  # many rows of each sequence (audio frames, a prompt), for tiled kernels; not decoder steps
    beams: bool = False  # whether the rows are beams, so that neighbours mostly attend to the same audio


def table(count: int, **columns: ArrayLike) -> Table:
    rows = np.zeros(count, ROW)
    rows["source_end"] = _NO_END
    for name, values in columns.items():
        rows[name] = values
    return rows


def joined(records: Sequence[NDArray[np.void]], axis: int = 0) -> NDArray[np.void]:
    """Concatenates records. `np.concatenate` alone takes many times as long, since it goes field by field."""
    layout = records[0].dtype
    return np.concatenate([each.view(f"V{layout.itemsize}") for each in records], axis).view(layout)


def advance(rows: Table, steps: ArrayLike) -> None:
    for column in ADVANCED:
        rows[column] += steps


def plain(count: int) -> Table:
    """Returns a table of zeros that takes no memory, for rows whose table no op reads."""
    return np.broadcast_to(_PLAIN_ROW, count)


def frozen(rows: Table) -> Table:
    """Makes the table read-only, so that a back end that is given it again need not check or copy it."""
    rows.flags.writeable = False
    return rows


def packed(lengths: Sequence[int]) -> Table:
    """Returns the table of sequences of these lengths, end to end. Each row sees the whole of its own sequence."""
    rows = _with_a_row_for_each_position(spans(lengths))
    rows["source"] = rows["slot"]
    return rows


def spans(lengths: Sequence[int], **columns: ArrayLike) -> Table:
    """One row for each of these sequences, which lie end to end."""
    ends = np.cumsum(lengths)
    return table(len(lengths), sequence=np.arange(len(lengths)), start=ends - lengths, end=ends, **columns)


def strided(lengths: Sequence[int], source_lengths: Sequence[int], stride: int, padding: int = 0) -> Table:
    """The output rows of a convolution over packed sequences."""
    source_ends = np.cumsum(source_lengths)
    sequences = spans(lengths, source_start=source_ends - source_lengths, source_end=source_ends)
    rows = _with_a_row_for_each_position(sequences)
    rows["source"] = rows["source_start"] + rows["position"] * stride - padding
    return rows


def _with_a_row_for_each_position(sequences: Table) -> Table:
    fields = sequences.view(np.int32).reshape(len(sequences), -1)  # as plain integers, which NumPy repeats faster
    rows: Table = np.repeat(fields, sequences["end"] - sequences["start"], axis=0).view(ROW)[:, 0]
    rows["slot"] = slot = np.arange(len(rows), dtype=np.int32)
    rows["position"] = slot - rows["start"]
    return rows


def most_keys(rows: Table, cross: bool) -> int:
    """The longest sequence that a row attends to, rounded up so that it seldom changes between runs."""
    lengths = rows["audio_end"] - rows["audio_start"] if cross else rows["end"] - rows["start"]
    return -(-int(lengths.max(initial=1)) // 256) * 256
