"""Sources of live audio: their base class, and the source for a file or a pipe."""

import contextlib
import math
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np

from wavo.audio.recording import Recording
from wavo.audio.samples import Block
from wavo.audio.timeline import gathered
from wavo.errors import AudioError
from wavo.notices import Notice, warn_of

BACKLOG_SECONDS = 5  # a reader with more audio than this waiting has fallen behind
_POLL_SECONDS = 0.1
_SLICES_PER_SECOND = 10  # a file's audio is queued in slices of a tenth of a second
_SECONDS_AHEAD = 60  # the most audio that the queue holds; the reading thread waits while it is full
_LONGEST_FILL_SECONDS = 10  # a gap up to this long is filled with silence; after a longer one, a new stream begins

T = TypeVar("T")


class Source(ABC):
    """Audio that arrives on another thread."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.notices: list[Notice] = []  # complete once the blocks have ended
        self._is_stopped = False

    @abstractmethod
    def blocks(self) -> Iterator[Block]:
        """The audio as it arrives, until it ends or is stopped."""

    def stop(self) -> None:
        """Ends the blocks after those that are waiting. Safe in a signal handler."""
        self._is_stopped = True

    @abstractmethod
    def close(self) -> None:
        """Stops, and releases the device or the thread."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def take_waiting(waiting: queue.Queue[T], most: int | None = None) -> list[T]:
    """Takes up to `most` items from the queue. It waits only briefly for the first, so that a `stop` is noticed."""
    items = []
    with contextlib.suppress(queue.Empty):
        items.append(waiting.get(timeout=_POLL_SECONDS))
        while most is None or len(items) < most:
            items.append(waiting.get_nowait())
    return items


@dataclass(frozen=True)
class _End:
    failure: AudioError | None


class Playback(Source):
    """A file or a pipe as a source of live audio, decoded on a thread of its own."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording.name)
        self._waiting: queue.Queue[Block | _End] = queue.Queue(_SECONDS_AHEAD * _SLICES_PER_SECOND)
        self._is_closed = False
        threading.Thread(target=self._read, args=(recording,), name="wavo-reader", daemon=True).start()

    def blocks(self) -> Iterator[Block]:
        """Yields the audio that has arrived, in blocks of up to a second."""
        for items in self._batches():
            yield from gathered(item for item in items if isinstance(item, Block))
            if items and isinstance(end := items[-1], _End):
                warn_of(self.notices, self.name)
                if end.failure:
                    raise end.failure
                return

    def close(self) -> None:
        """Stops the reading thread. If that is blocked on a pipe, it ends when the pipe next gives data or closes."""
        self.stop()
        self._is_closed = True
        with contextlib.suppress(queue.Empty):
            while True:  # a thread that is blocked on the full queue must wake to see `_is_closed`
                self._waiting.get_nowait()

    def _batches(self) -> Iterator[list[Block | _End]]:
        while not self._is_stopped:
            yield take_waiting(self._waiting, _SLICES_PER_SECOND)
        # After `stop`, give out what waits, which a pipe has already heard; but not all, as a file is read far ahead.
        seconds_waiting = math.ceil(self._waiting.qsize() / _SLICES_PER_SECOND)
        for _ in range(min(seconds_waiting, BACKLOG_SECONDS)):
            yield take_waiting(self._waiting, _SLICES_PER_SECOND)

    def _read(self, recording: Recording) -> None:
        failure = None
        seconds = 0.0
        try:
            for block in _slices(recording):
                seconds += block.gap + block.seconds
                self._waiting.put(block)
                if self._is_closed:
                    break
        except AudioError as error:
            failure = error
        finally:
            self.notices = recording.notices.take(0.0, seconds)
            self._waiting.put(_End(failure))


def _slices(recording: Recording) -> Iterator[Block]:
    for block in recording.blocks():
        samples = block.samples
        gap = block.gap
        if 0 < gap <= _LONGEST_FILL_SECONDS:
            samples = np.pad(samples, ((round(gap * block.rate), 0), (0, 0)))
            gap = 0.0
        frames = block.rate // _SLICES_PER_SECOND
        for start in range(0, len(samples), frames):
            yield block._replace(samples=samples[start : start + frames], gap=0.0 if start else gap)
