"""Samples that a program passes: an array or a list, or one block of them after another."""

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

_USUAL_CHANNELS = 8  # at most
_FOR_CHUNKS = "for consecutive chunks, pass iter(chunks)"
_INTEGER_SCALES = (2.0**15, 2.0**23, 2.0**31, 2.0**63)
_PROBE_SAMPLES = 100_000


def read_array(audio: object, rate: int, name: str) -> tuple[float, Iterator[Item]]:
    """Its length in seconds, and its blocks."""
    is_list = isinstance(audio, list | tuple)
    try:
        frames = _frames_first(_as_array(audio, name), name)
    except AudioError as error:
        if is_list:
            raise AudioError(f"{error}; {_FOR_CHUNKS}") from error
        raise
    remarks = []
    if isinstance(audio, list | tuple) and _looks_like_chunks(frames, len(audio)):
        remarks = [
            Remark(NoticeKind.CHANNELS, f"the list was read as {frames.shape[1]} channels at once; {_FOR_CHUNKS}")
        ]
    full_scale = _full_scale(frames)
    starts = range(0, len(frames), BLOCK_FRAMES)
    blocks = (Block(as_floats(frames[start : start + BLOCK_FRAMES], full_scale), rate) for start in starts)
    return len(frames) / rate, itertools.chain(remarks, blocks)


class BlockReader:
    """Reads consecutive blocks, whose channels and their axis are fixed by the first."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._channels = 0
        self._is_channels_first = False
        self._integer_scale = 0.0

    def read(self, block: object) -> Floats:
        """A copy, as [frames, channels]."""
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
    """A view, as [frames, channels]. Of two axes that could both be channels, the shorter is."""
    if array.ndim == 1 or not array.size:
        return array.reshape(-1, 1)
    rows, columns = array.shape
    frames = array.T if columns > min(max(rows, _USUAL_CHANNELS), MAX_CHANNELS) else array
    require_sane_format(name, SAMPLE_RATE, frames.shape[1])
    return frames


def _looks_like_chunks(frames: NDArray[Any], list_length: int) -> bool:
    """Channels are few, and mostly carry the same sound or none."""
    if frames.shape[1] > _USUAL_CHANNELS:
        return True
    probe = frames[:: len(frames) // _PROBE_SAMPLES + 1].T.astype(np.float64)
    with np.errstate(all="ignore"):
        sounding = probe[probe.std(axis=1) > 0] if list_length != len(frames) else []
        return len(sounding) > 1 and bool(np.median(np.abs(np.diag(np.corrcoef(sounding), 1))) < 0.5)


def _full_scale(frames: NDArray[Any]) -> float | None:
    """Wide integers, and floats far above 1, often hold narrower integers that were cast and not scaled.

    It goes by the loud samples and not the loudest, so that one spike cannot make all else silent.
    """
    if frames.dtype.kind != "f" and not _is_wide_integer(frames):
        return None
    sizes = _magnitudes(frames[:: frames.size // _PROBE_SAMPLES + 1])
    sizes = sizes[(sizes > 0) & np.isfinite(sizes)]
    if frames.dtype.kind != "f":
        return _scale_above(_loud(sizes))
    if sizes.max(initial=0) <= 8 or (loud := _loud(sizes)) <= 8:
        return None
    return 64.0 if loud <= 64 else _scale_above(loud)  # the first is neither: floats with too much gain


def _is_wide_integer(frames: NDArray[Any]) -> bool:
    """NumPy makes Python's own integers 64 bits wide."""
    return frames.dtype.kind == "i" and frames.itemsize >= 4


def _magnitudes(frames: NDArray[Any]) -> NDArray[np.float64]:
    return np.abs(frames.astype(np.float64))


def _loud(sizes: NDArray[np.float64]) -> float:
    return float(np.quantile(sizes, 0.99, method="lower")) if len(sizes) else 0.0


def _scale_above(size: float) -> float:
    return next((scale for scale in _INTEGER_SCALES if size <= scale), _INTEGER_SCALES[-1])
