"""Reads samples that a program passes: one array or list, or a series of blocks."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wavo.audio.samples import BLOCK_FRAMES, MAX_CHANNELS, SAMPLE_RATE, Block, as_floats, require_sane_format
from wavo.audio.timeline import Item, Remark
from wavo.errors import AudioError, UsageError, reason
from wavo.graph.weights import Floats
from wavo.notices import NoticeKind

_MAX_USUAL_CHANNELS = 8
_CHUNKS_HINT = "for consecutive chunks, pass iter(chunks)"
_INTEGER_SCALES = (2.0**15, 2.0**23, 2.0**31, 2.0**63)  # the full scale of 16, 24, 32 and 64 bits
_LEAST_CHANNEL_CORRELATION = 0.5  # neighbouring items that are less alike than this are taken for chunks
_PROBE_SAMPLES = 100_000  # a guess about an array looks at about this many samples, evenly spaced


def read_array(audio: object, rate: int, name: str) -> tuple[float, Iterator[Item]]:
    """Returns the array's length in seconds, and its blocks after any remark on its shape."""
    is_list = isinstance(audio, list | tuple)
    try:
        frames = _frames_first(_as_array(audio, name), name)
    except AudioError as error:
        if is_list:
            raise AudioError(f"{error}; {_CHUNKS_HINT}") from error
        raise
    remarks = []
    # This repeats `is_list` so that a type checker knows that `audio` has a length.
    if isinstance(audio, list | tuple) and _looks_like_chunks(frames, len(audio)):
        message = f"the list was read as {frames.shape[1]} channels at once; {_CHUNKS_HINT}"
        remarks.append(Remark(NoticeKind.CHANNELS, message))
    full_scale = _full_scale(frames)
    starts = range(0, len(frames), BLOCK_FRAMES)
    blocks = (Block(as_floats(frames[start : start + BLOCK_FRAMES], full_scale), rate) for start in starts)
    return len(frames) / rate, itertools.chain(remarks, blocks)


class BlockReader:
    """Reads consecutive blocks. The first block fixes the number of channels, and which axis holds them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._channels = 0
        self._is_channels_first = False
        self._integer_scale = 0.0  # the full scale that is guessed for wide integers; it only ever rises

    def read(self, block: object) -> Floats:
        """Returns the block's samples as new floats, shaped [frames, channels]."""
        if isinstance(block, str | bytes):
            raise AudioError(f"{self._name}: a block is an array of samples; for raw PCM, use numpy.frombuffer")
        array = _as_array(block, self._name)
        frames = self._oriented(array) if array.size else array.reshape(0, 1)
        if not _is_wide_integer(frames):
            return as_floats(frames)
        self._integer_scale = max(self._integer_scale, _scale_above(_magnitudes(frames).max(initial=0)))
        return as_floats(frames, self._integer_scale)

    def _oriented(self, array: NDArray[Any]) -> NDArray[Any]:
        if not self._channels:
            frames = _frames_first(array, self._name)
            self._channels = frames.shape[1]
            self._is_channels_first = array.ndim == 2 and frames.shape != array.shape
            return frames
        table = array.reshape(len(array), -1)
        # Either axis may hold the channels, and the first block's is tried first. A flat block can only be mono.
        for frames in (table.T, table) if self._is_channels_first else (table, table.T):
            if frames.shape[1] == self._channels and (array.ndim == 2 or self._channels == 1):
                return frames
        found = _frames_first(array, self._name).shape[1]
        raise UsageError(f"a block has {found} channels, after others with {self._channels}")


def _as_array(audio: object, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(audio)
    except (ValueError, TypeError, RuntimeError) as error:
        raise AudioError(f"{name}: not an array of samples: {reason(error)}") from error
    if array.dtype.kind not in "fiu" or array.ndim not in (1, 2):
        found = f"a {array.ndim}-dimensional array of {array.dtype}" if array.ndim else type(audio).__name__
        raise AudioError(f"{name}: expected samples in one or two dimensions, a path or a binary file, not {found}")
    return array


def _frames_first(array: NDArray[Any], name: str) -> NDArray[Any]:
    """Returns a view shaped [frames, channels]. The channels are the columns if few, or else the shorter axis."""
    if array.ndim == 1 or not array.size:
        return array.reshape(-1, 1)
    rows, columns = array.shape
    frames = array.T if columns > min(max(rows, _MAX_USUAL_CHANNELS), MAX_CHANNELS) else array
    require_sane_format(name, SAMPLE_RATE, frames.shape[1])  # only the channels are in question here
    return frames


def _looks_like_chunks(frames: NDArray[Any], list_length: int) -> bool:
    """Whether a list's items look like consecutive chunks. Real channels are few, and correlated or silent."""
    if frames.shape[1] > _MAX_USUAL_CHANNELS:
        return True
    probe = frames[:: len(frames) // _PROBE_SAMPLES + 1].T.astype(np.float64)
    with np.errstate(all="ignore"):
        audible = probe[probe.std(axis=1) > 0] if list_length != len(frames) else []  # a list of frames has no chunks
        if len(audible) < 2:
            return False
        # The diagonal above the main one holds the correlation of each item with the next.
        return bool(np.median(np.abs(np.diag(np.corrcoef(audible), 1))) < _LEAST_CHANNEL_CORRELATION)


def _full_scale(frames: NDArray[Any]) -> float | None:
    """Guesses the samples' full scale, or returns None if the usual one for their type applies.

    Wide integers, and floats far above 1, often hold narrower integers that were cast and not scaled.
    """
    if frames.dtype.kind != "f" and not _is_wide_integer(frames):
        return None
    sizes = _magnitudes(frames[:: frames.size // _PROBE_SAMPLES + 1])
    sizes = sizes[(sizes > 0) & np.isfinite(sizes)]
    if frames.dtype.kind != "f":
        return _scale_above(_loud_level(sizes))
    if sizes.max(initial=0) <= 8 or (loud := _loud_level(sizes)) <= 8:  # up to 8: merely loud, so left as it is
        return None
    return 64.0 if loud <= 64 else _scale_above(loud)  # up to 64: not integers, but floats with too much gain


def _is_wide_integer(frames: NDArray[Any]) -> bool:
    return frames.dtype.kind == "i" and frames.itemsize >= 4  # includes Python's integers, which NumPy makes 64-bit


def _magnitudes(frames: NDArray[Any]) -> NDArray[np.float64]:
    return np.abs(frames.astype(np.float64))


def _loud_level(sizes: NDArray[np.float64]) -> float:
    """The 99th percentile. With the maximum, one spike would scale everything else down to silence."""
    return float(np.quantile(sizes, 0.99, method="lower")) if len(sizes) else 0.0


def _scale_above(size: float) -> float:  # the smallest full scale that holds this magnitude
    return next((scale for scale in _INTEGER_SCALES if size <= scale), _INTEGER_SCALES[-1])
