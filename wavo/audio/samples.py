"""Blocks of samples: their limits, their conversion to floats, and the memory that holds them."""

import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wavo.arguments import whole_number
from wavo.errors import AudioError
from wavo.graph.weights import Floats

SAMPLE_RATE = 16000  # of all audio once it is mixed and resampled
_MIN_RATE, _MAX_RATE = 1000, 768_000
MAX_CHANNELS = 64
BLOCK_FRAMES = 1 << 16  # enough to be worth a pass through NumPy; a frame is one sample from each channel
NO_SAMPLES = np.zeros(0, np.float32)

_SLAB_SAMPLES = 2 << 20  # a slab is one large array, of which `room_for` gives out slices
_MIN_SLAB_ALLOCATION = 200_000  # samples; a shorter slice is not worth keeping a whole slab alive for
_MAX_SLAB_ALLOCATION = _SLAB_SAMPLES // 4  # so a slab's end that is too short to use is less than a quarter of it

_slab_lock = threading.Lock()
_free_slab = NO_SAMPLES  # the unused end of the latest slab


class Block(NamedTuple):
    samples: Floats  # [frames, channels]
    rate: int
    layout: tuple[str, ...] = ()  # each channel's loudspeaker, by FFmpeg's names, if the file says
    gap: float = 0.0  # seconds without samples that come before this block

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def continues(self, before: "Block") -> bool:
        """Whether this block can be appended to `before`: the format is the same, and there is no gap."""
        is_alike = self.rate == before.rate and self.samples.shape[1] == before.samples.shape[1]
        return is_alike and self.layout == before.layout and not self.gap


def joined(blocks: list[Block]) -> Block:
    """Returns the blocks as one. Each must continue the one before."""
    if len(blocks) == 1:
        return blocks[0]
    return blocks[0]._replace(samples=np.concatenate([block.samples for block in blocks]))


def checked_rate(sample_rate: object) -> int:
    return whole_number("sample_rate", sample_rate, _MIN_RATE, _MAX_RATE)


def checked_channel(channel: object) -> int | None:
    return None if channel is None else whole_number("channel", channel, 1, MAX_CHANNELS)


def require_sane_format(name: str, rate: int, channels: int) -> None:
    if not _MIN_RATE <= rate <= _MAX_RATE:
        raise AudioError(f"{name}: its sample rate, {rate} Hz, is outside {_MIN_RATE} to {_MAX_RATE}")
    if not 1 <= channels <= MAX_CHANNELS:
        raise AudioError(f"{name}: it has {channels} channels; 1 to {MAX_CHANNELS} are supported")


def as_floats(frames: NDArray[Any], full_scale: float | None = None) -> Floats:
    """Returns a float32 copy, scaled so that `full_scale` becomes 1. For integers, it defaults to the type's limit."""
    with np.errstate(over="ignore"):
        samples = frames.astype(np.float32)
    if frames.dtype.kind != "f":
        full_scale = full_scale or 2.0 ** (8 * frames.itemsize - 1)
        if frames.dtype.kind == "u":
            samples -= full_scale  # unsigned samples have their zero in the middle of their range
    if full_scale:
        samples *= 1 / full_scale
    return samples


def room_for(count: int) -> Floats:
    """Returns `count` zeros, cut from a slab large enough for huge pages. A slab is freed with its last slice.

    Minutes of audio wait for the model at once. With 4 KB pages, page faults would take longer than the copying.
    """
    global _free_slab
    if not _MIN_SLAB_ALLOCATION <= count <= _MAX_SLAB_ALLOCATION:
        return np.zeros(count, np.float32)
    with _slab_lock:
        if count > len(_free_slab):
            _free_slab = np.zeros(_SLAB_SAMPLES, np.float32)
        room, _free_slab = _free_slab[:count], _free_slab[count:]
    return room
