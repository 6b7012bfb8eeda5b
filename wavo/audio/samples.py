"""Blocks of samples: their limits, their conversion to floats, and the memory that holds them."""

import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wavo.arguments import whole_number
from wavo.errors import AudioError
from wavo.graph.weights import Floats

# Blocks of samples, and the limits on their rate and channels.

SAMPLE_RATE = 16000  # of all audio once it is mixed and resampled
MIN_RATE, MAX_RATE = 1000, 768_000
MAX_CHANNELS = 64
BLOCK_FRAMES = 1 << 16  # enough to be worth a pass through NumPy
NO_SAMPLES = np.zeros(0, np.float32)


class Block(NamedTuple):
    samples: Floats  # [frames, channels]
    rate: int
    layout: tuple[str, ...] = ()  # each channel's loudspeaker, by FFmpeg's names, if the file says
    gap: float = 0.0  # seconds of the recording's clock that pass before it, with no samples

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def continues(self, before: "Block") -> bool:
        """Whether the two can be one block."""
        is_alike = self.rate == before.rate and self.samples.shape[1] == before.samples.shape[1]
        return is_alike and self.layout == before.layout and not self.gap


def joined(blocks: list[Block]) -> Block:
    """Each must continue the one before."""
    if len(blocks) == 1:
        return blocks[0]
    return blocks[0]._replace(samples=np.concatenate([block.samples for block in blocks]))


def checked_rate(sample_rate: object) -> int:
    return whole_number("sample_rate", sample_rate, MIN_RATE, MAX_RATE)


def checked_channel(channel: object) -> int | None:
    return None if channel is None else whole_number("channel", channel, 1, MAX_CHANNELS)


def require_sane_format(name: str, rate: int, channels: int) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise AudioError(f"{name}: its sample rate, {rate} Hz, is outside {MIN_RATE} to {MAX_RATE}")
    if not 1 <= channels <= MAX_CHANNELS:
        raise AudioError(f"{name}: it has {channels} channels; 1 to {MAX_CHANNELS} are supported")


def as_floats(frames: NDArray[Any], full_scale: float | None = None) -> Floats:
    """A copy at a full scale of 1. By default, an integer's full scale is its type's."""
    with np.errstate(over="ignore"):
        samples = frames.astype(np.float32)
    if frames.dtype.kind != "f":
        full_scale = full_scale or 2.0 ** (8 * frames.itemsize - 1)
        if frames.dtype.kind == "u":
            samples -= full_scale
    if full_scale:
        samples *= 1 / full_scale
    return samples


# Room for audio that waits for the model, cut from slabs so large that the system gives them huge pages.
# Minutes of it wait at once. In pages of 4 KB, the faults would take longer than the copying.

_SLAB_SAMPLES = 4 << 20
_LEAST_SAMPLES = 200_000  # a short chunk is not worth keeping a slab alive for

_lock = threading.Lock()
_rest = NO_SAMPLES


def room_for(count: int) -> Floats:
    """Zeros. A slab is freed once all that was cut from it has gone."""
    global _rest
    if not _LEAST_SAMPLES <= count <= _SLAB_SAMPLES // 4:
        return np.zeros(count, np.float32)
    with _lock:
        if count > len(_rest):
            _rest = np.zeros(_SLAB_SAMPLES, np.float32)
        room, _rest = _rest[:count], _rest[count:]
    return room
