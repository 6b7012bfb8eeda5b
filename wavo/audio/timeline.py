"""What decoders yield (blocks, gaps and remarks), and the timeline that turns those into clean blocks and notices."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from wavo.audio.samples import BLOCK_FRAMES, Block, joined
from wavo.errors import AudioError
from wavo.graph.weights import Floats
from wavo.notices import NoticeKind, Notices, Remedy

_ABSURD = 2.0**33  # a magnitude beyond even that of 32-bit integers which were cast to floats and not scaled
_HEADROOM = 16  # a sample this many times above the loud ones is an outlier
_LOUD_QUANTILE = 0.999  # the quantile of the magnitudes in a block that counts as "loud"
_NEIGHBOURS = 32  # frames on each side of an absurd one, which are likely to be garbage too


class Gap(NamedTuple):
    seconds: float  # time that passes with no samples


class Remark(NamedTuple):
    """A decoder's notice about the next `seconds` of the recording: by default, all the rest."""

    kind: NoticeKind
    message: str
    seconds: float = math.inf
    remedy: Remedy | None = None  # keywords of `transcribe` that may help


Item = Block | Gap | Remark
T = TypeVar("T")


def cut_short(seconds_missing: float = 0.0) -> Remark:
    return Remark(NoticeKind.DAMAGED, "the file is cut short", seconds_missing)


class Timeline:
    """Keeps the audio between `start` and `end`, silences its outliers, and gives remarks their times."""

    def __init__(self, notices: Notices, start: float, end: float) -> None:
        self._notices = notices
        self._start = start
        self._end = end
        self._outlier_filter = _OutlierFilter()
        self.now = 0.0  # how far the recording has been decoded, in seconds
        self._kept_until = 0.0  # where the last block that was kept ends
        self.has_valid_samples = False  # some frame that was kept had no outlier

    def blocks(self, items: Iterable[Item]) -> Iterator[Block]:
        for item in items:
            if isinstance(item, Remark):
                self._note(item, self.now)
            elif isinstance(item, Gap):
                self.now += item.seconds
            elif block := self._trimmed(item):
                yield block
            if self.now >= self._end:
                return

    def _trimmed(self, block: Block) -> Block | None:
        began = self.now
        count = len(block.samples)
        self.now += block.seconds
        first = max(round((self._start - began) * block.rate), 0)
        stop = count if self.now <= self._end else round((self._end - began) * block.rate)
        if first >= stop:
            return None
        samples = block.samples[first:stop]
        began = began + first / block.rate
        outliers = self._outlier_filter.silence(samples)
        self.has_valid_samples |= len(outliers) < len(samples)
        if len(outliers):
            message = "samples that are NaN, infinite or far too large were silenced"
            seconds = (outliers[-1] + 1 - outliers[0]) / block.rate
            self._note(Remark(NoticeKind.REPAIRED, message, seconds), began + outliers[0] / block.rate)
        gap = began - self._kept_until
        self._kept_until = self.now
        return Block(samples, block.rate, block.layout, gap)

    def _note(self, remark: Remark, time: float) -> None:
        if time + remark.seconds >= self._start:
            end = None if math.isinf(remark.seconds) else min(time + remark.seconds, self._end)
            self._notices.add(remark.kind, remark.message, max(time, self._start), end, remark.remedy)


def gathered(items: Iterable[Block | T]) -> Iterator[Block | T]:
    """Joins consecutive short blocks, so that each is worth a pass through NumPy. Other items keep their place."""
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
    except AudioError:  # the audio before the error is not lost
        if held:
            yield joined(held)
        raise
    if held:
        yield joined(held)


class _OutlierFilter:
    """Finds a recording's NaN, infinite and huge samples. One of them would make the audio around it seem silent."""

    def __init__(self) -> None:
        # The largest magnitude allowed. It starts generously above full scale, which is 1, and loud audio raises it.
        self._ceiling = _HEADROOM / 2

    def silence(self, samples: Floats) -> NDArray[np.intp]:
        """Zeroes the outliers in place, and returns the indices of their frames."""
        if -self._ceiling <= samples.min() and samples.max() <= self._ceiling:
            return np.zeros(0, np.intp)
        with np.errstate(invalid="ignore"):
            sizes = np.abs(samples)
            peaks = sizes.max(axis=1)
            near_absurd = np.convolve(~(peaks < _ABSURD), np.ones(2 * _NEIGHBOURS + 1))[_NEIGHBOURS:-_NEIGHBOURS]
            if len(trusted := peaks[near_absurd == 0]):
                loud = float(np.quantile(trusted, _LOUD_QUANTILE, method="lower"))
                self._ceiling = max(self._ceiling, _HEADROOM * loud)
            is_outlier = ~(sizes <= self._ceiling)  # negated, as above, so that NaN is included
        samples[is_outlier] = 0
        return np.flatnonzero(is_outlier.any(axis=1))
