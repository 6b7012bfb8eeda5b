"""What a decoder reports, in order, and the clock that turns it into blocks and notices."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from wavo.audio.samples import BLOCK_FRAMES, Block, joined
from wavo.errors import AudioError
from wavo.graph.weights import Floats
from wavo.notices import NoticeKind, Notices, Remedy


class Gap(NamedTuple):
    """Time that passes with no samples."""

    seconds: float


class Remark(NamedTuple):
    """A notice about the time that follows: by default, all of it."""

    kind: NoticeKind
    message: str
    seconds: float = math.inf
    remedy: Remedy | None = None


Item = Block | Gap | Remark
T = TypeVar("T")


def cut_short(seconds_missing: float = 0.0) -> Remark:
    return Remark(NoticeKind.DAMAGED, "the file is cut short", seconds_missing)


class Timeline:
    """Keeps what lies between `start` and `end`, and mends its wild samples."""

    def __init__(self, notices: Notices, start: float, end: float) -> None:
        self._notices = notices
        self._start = start
        self._end = end
        self._repair = Repair()
        self.now = 0.0  # how far the recording has been decoded
        self._given = 0.0  # where the last block that was kept ends
        self.has_sound_samples = False

    def blocks(self, items: Iterable[Item]) -> Iterator[Block]:
        for item in items:
            if isinstance(item, Remark):
                self._note(item, self.now)
            elif isinstance(item, Gap):
                self.now += item.seconds
            elif block := self._kept(item):
                yield block
            if self.now >= self._end:
                return

    def _kept(self, block: Block) -> Block | None:
        began = self.now
        count = len(block.samples)
        self.now += block.seconds
        first = max(round((self._start - began) * block.rate), 0)
        stop = count if self.now <= self._end else round((self._end - began) * block.rate)
        if first >= stop:
            return None
        samples = block.samples[first:stop]
        began = began + first / block.rate
        wild = self._repair.silence_wild(samples)
        self.has_sound_samples |= len(wild) < len(samples)
        if len(wild):
            message = "samples that are NaN, infinite or far too large were silenced"
            self._note(
                Remark(NoticeKind.REPAIRED, message, (wild[-1] + 1 - wild[0]) / block.rate),
                began + wild[0] / block.rate,
            )
        gap = began - self._given
        self._given = self.now
        return Block(samples, block.rate, block.layout, gap)

    def _note(self, remark: Remark, time: float) -> None:
        if time + remark.seconds >= self._start:
            end = None if math.isinf(remark.seconds) else min(time + remark.seconds, self._end)
            self._notices.add(remark.kind, remark.message, max(time, self._start), end, remark.remedy)


def gathered(items: Iterable[Block | T]) -> Iterator[Block | T]:
    """Joins blocks that are too short to be worth a pass each."""
    held: list[Block] = []
    frames = 0
    try:
        for item in items:
            if held and not (isinstance(item, Block) and item.continues(held[0]) and frames < BLOCK_FRAMES):
                yield joined(held)
                held, frames = [], 0
            if isinstance(item, Block):
                held.append(item)
                frames += len(item.samples)
            else:
                yield item
    except AudioError:  # what came before it is not lost
        if held:
            yield joined(held)
        raise
    if held:
        yield joined(held)


# Finds samples that cannot be sound. One of them would make all around it seem silent.

_ABSURD = 2.0**33  # beyond even 32-bit integers that were cast, and not scaled
_HEADROOM = 16  # over the loud samples
_LOUD = 0.999  # their quantile
_NEIGHBOURS = 32  # of an absurd frame, on each side: where one is garbage, so are they


class Repair:
    """Follows one recording. Floats have no ceiling, so a sample is judged by how loud the others get."""

    def __init__(self) -> None:
        self._ceiling = _HEADROOM / 2

    def silence_wild(self, samples: Floats) -> NDArray[np.intp]:
        """In place. Returns the frames that were changed."""
        if -self._ceiling <= samples.min() and samples.max() <= self._ceiling:
            return np.zeros(0, np.intp)
        with np.errstate(invalid="ignore"):
            sizes = np.abs(samples)
            peaks = sizes.max(axis=1)
            near_absurd = np.convolve(~(peaks < _ABSURD), np.ones(2 * _NEIGHBOURS + 1))[_NEIGHBOURS:-_NEIGHBOURS]
            if len(trusted := peaks[near_absurd == 0]):
                self._ceiling = max(self._ceiling, _HEADROOM * float(np.quantile(trusted, _LOUD, method="lower")))
            is_wild = ~(sizes <= self._ceiling)
        samples[is_wild] = 0
        return np.flatnonzero(is_wild.any(axis=1))
