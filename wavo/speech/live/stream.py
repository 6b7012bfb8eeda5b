"""The public stream. It stores each block first, and then works on a thread that Ctrl-C cannot interrupt."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from numpy.typing import ArrayLike

from wavo.audio.arrays import BlockReader
from wavo.engine.request import Wakeups
from wavo.engine.scheduler import Scheduler
from wavo.engine.step_thread import StepThread
from wavo.errors import AudioError, UsageError, WavoError
from wavo.graph.weights import Floats
from wavo.notices import Notice, warn_of
from wavo.output.segment import Event
from wavo.speech.live.captioner import STREAM_NAME, Captioner

_LOUDEST = 1e12  # beyond this, a sum of squares overflows


@dataclass
class _Call:
    """A `feed` or a `finish` that waits for the stream's thread."""

    wakeups: Wakeups = field(default_factory=Wakeups)
    error: BaseException | None = None
    is_done: bool = False


class Stream:
    """Live transcription of audio that is fed to it, by one thread at a time. Made by `Transcriber.stream`."""

    def __init__(self, captioner: Captioner, scheduler: Scheduler) -> None:
        self._captioner = captioner
        self._scheduler = scheduler
        self._queued: collections.deque[Floats] = collections.deque()
        self._reader = BlockReader(STREAM_NAME)
        self._samples_fed = 0
        self._losses: list[Notice] = []  # notices of words that may be missing
        self._language_notices: list[Notice] = []
        self._calls: collections.deque[_Call] = collections.deque()
        self._is_behind = False  # whether audio still awaits the captioner, or events await the caller
        self._is_ending = self._is_finished = False  # `finish` has been called; it has returned
        self._thread = StepThread("wavo-stream", self._serve_call)
        scheduler.streams.add(self)  # so that other work leaves room for live requests

    @property
    def notices(self) -> list[Notice]:
        """The notices about the speech that is final so far."""
        return sorted(self._losses + self._language_notices, key=lambda notice: notice.start)

    @property
    def language(self) -> str:
        """The code of the spoken language: as it was given, or as detected so far."""
        return self._captioner.language_id.language

    @property
    def phrase_start(self) -> float | None:
        """The time at which the phrase in progress begins, with its margin; None while nobody speaks."""
        return self._captioner.phrase_start

    def feed(self, block: ArrayLike, /) -> list[Event]:
        """Takes any number of samples, and returns the new events.

        A call gives at most one partial, so a caller that has fallen behind catches up by passing all that is waiting.
        Unless the block itself is refused, an exception loses nothing: the next call gives the events.
        """
        was_behind = self._is_behind
        self._is_behind = True  # in case an exception comes before it is worked out below
        try:
            samples = self._checked(block)
        except WavoError:
            raise
        except BaseException:  # such as Ctrl-C, in the middle of the copy; the block is kept all the same
            self._queued.append(self._checked(block))
            self._samples_fed += len(self._queued[-1])
            raise
        self._queued.append(samples)
        blocks_before = self._samples_fed // self._captioner.block_size  # the captioner takes only whole blocks
        self._samples_fed += len(samples)
        self._is_behind = was_behind or self._samples_fed // self._captioner.block_size > blocks_before
        return self._catch_up() if self._is_behind else []

    def finish(self) -> list[Event]:
        """Ends the stream, and returns the last events. After an exception it may be called again."""
        self._require_open(self._is_finished)
        self._is_ending = True
        self._scheduler.streams.discard(self)
        events = self._catch_up()
        self._is_finished = True
        return events

    def _require_open(self, is_over: bool) -> None:
        self._scheduler.require_open()
        if is_over:
            raise UsageError("the stream is finished; start another with model.stream()")

    def _checked(self, block: ArrayLike) -> Floats:
        self._require_open(self._is_ending)
        samples = self._reader.read(block)
        if not -_LOUDEST < samples.min(initial=0) <= samples.max(initial=0) < _LOUDEST:
            raise AudioError(f"{STREAM_NAME}: it holds samples that are NaN, infinite or absurdly large")
        return samples

    def _catch_up(self) -> list[Event]:
        call = _Call()
        self._calls.append(call)
        self._thread.wake()
        while not call.is_done:
            self._scheduler.wait(call.wakeups)
        if call.error:
            raise call.error
        losses = self._captioner.notices.take()
        self._language_notices = self._captioner.language_id.notices()
        self._losses += losses
        warn_of(losses, STREAM_NAME)
        self._is_behind = False
        return self._captioner.take_events()

    def _serve_call(self) -> bool:
        """Does the work of one waiting call, on the stream's thread. Returns whether there was one."""
        if not self._calls:
            return False
        call = self._calls.popleft()
        is_last = self._is_ending
        try:
            self._captioner.add([self._queued.popleft() for _ in range(len(self._queued))])
            self._captioner.catch_up(is_last)
        except BaseException as error:
            call.error = error
        call.is_done = True
        call.wakeups.put(None)
        return True
