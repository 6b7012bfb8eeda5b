"""Keeps a job supplied with chunks: decodes and cuts its next few recordings at once, each on a thread of its own."""

import atexit
import collections
import math
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from wavo.audio.recording import Audio
from wavo.audio.samples import SAMPLE_RATE
from wavo.speech.chunking.reader import NOT_YET, ChunkReader, Cut
from wavo.speech.options import Options
from wavo.speech.recognize.recognizer import Recognizer

T = TypeVar("T")
RUNS_AHEAD = 2  # encoder runs' worth of chunks to have ready, so that the encoder never waits
_EXIT_SECONDS = 0.2  # the longest wait at exit for each thread

_abandoned: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # threads told to stop, but not waited for


class _Prefetch(Generic[T]):
    """Runs an iterable on a thread, up to `ahead` items ahead. The item in use counts as one of those.

    `next` never waits: it gives NOT_YET until an item is ready, and `on_item` is called when one is.
    """

    def __init__(self, items: Iterable[T], ahead: int, on_item: Callable[[], object]) -> None:
        self._ready: queue.SimpleQueue[T | BaseException] = queue.SimpleQueue()
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()  # one for each item that may be made
        self._owes_permit = False
        self._is_closed = False
        for _ in range(ahead):
            self._permits.put(None)
        self._thread = threading.Thread(target=self._produce, args=(items, on_item), name="wavo-reader", daemon=True)
        self._thread.start()

    def __iter__(self) -> "_Prefetch[T]":
        return self

    def __next__(self) -> T:
        if self._owes_permit:
            self._owes_permit = False
            self._permits.put(None)
        try:
            item = self._ready.get_nowait()
        except queue.Empty:
            return NOT_YET  # type: ignore[no-any-return]
        if isinstance(item, BaseException):
            raise item
        self._owes_permit = True
        return item

    def close(self) -> None:
        """Tells the thread to stop, without waiting for it, since the iterable may be blocked on a pipe."""
        self._is_closed = True
        self._permits.put(None)
        _abandoned.add(self._thread)

    def _produce(self, items: Iterable[T], on_item: Callable[[], object]) -> None:
        """The thread's loop. An iterable that is busy for long may yield NOT_YET now and then, to let it stop."""
        try:
            remaining = iter(items)
            self._permits.get()
            while not self._is_closed:
                if (item := next(remaining)) is not NOT_YET:
                    self._ready.put(item)
                    on_item()
                    self._permits.get()
        except BaseException as ending:  # StopIteration too
            self._ready.put(ending)
            on_item()


@atexit.register
def _before_exit() -> None:
    """Waits briefly for closed threads. One may be in the VAD's kernels, whose code is about to be freed."""
    for thread in list(_abandoned):
        thread.join(_EXIT_SECONDS)


class Lasting:
    """Marks an iterable whose recordings stay valid when the next is asked for, as those in a list do.

    Any other iterable may close its file or refill its array then, so each of its recordings is read to the end first.
    """

    def __init__(self, audios: Iterable[Audio]) -> None:
        self._audios = audios

    def __iter__(self) -> Iterator[Audio]:
        return iter(self._audios)


class Reading(NamedTuple):
    chunk_reader: ChunkReader
    cuts: Iterator[Cut]  # it gives NOT_YET where it would have to wait
    may_overlap: bool  # whether the next recording may be read at the same time

    @property
    def is_on_thread(self) -> bool:
        return isinstance(self.cuts, _Prefetch)

    def close(self) -> None:
        if isinstance(self.cuts, _Prefetch):
            self.cuts.close()


class ReadAhead:
    def __init__(self, audios: Iterable[Audio], recognizer: Recognizer, options: Options, may_be_slow: bool) -> None:
        """If `may_be_slow`, `audios` is iterated on a thread of its own."""
        self._recognizer = recognizer
        self._options = options
        self._are_lasting = isinstance(audios, Lasting | Sequence)
        self._wake: Callable[[], None] = lambda: recognizer.wakeups.put(None)
        self._audios = _Prefetch(audios, ahead=1, on_item=self._wake) if may_be_slow else iter(audios)
        self._open: collections.deque[Reading] = collections.deque()
        self._is_exhausted = False
        self.failure: Exception | None = None  # raised by `audios` itself

    @property
    def are_done(self) -> bool:
        return self._is_exhausted and not self._open

    def first(self) -> Reading | None:
        """Returns the next recording's reading, if it has come. Also starts as many later ones as are worthwhile."""
        while not self._is_exhausted and self._may_open_another():
            try:
                audio = next(self._audios)
            except Exception as error:
                self._is_exhausted = True
                self.failure = None if isinstance(error, StopIteration) else error
                break
            if audio is NOT_YET:
                break
            self._open.append(self._start_reading(audio))
        return self._open[0] if self._open else None

    def finish_first(self) -> None:
        self._open.popleft()

    def close(self) -> None:
        for reader in self._open:
            reader.close()
        if isinstance(self._audios, _Prefetch):
            self._audios.close()

    def _may_open_another(self) -> bool:
        if not self._open:
            return True
        return self._open[-1].may_overlap and len(self._open) < self._recognizer.scheduler.placement.readers

    def _start_reading(self, audio: Audio) -> Reading:
        model = self._recognizer.model
        chunk_reader = ChunkReader(audio, model, self._options)
        # An open file is an Iterator too. Any other, such as a generator of blocks, is the caller's own code.
        if isinstance(audio, Iterator) and not chunk_reader.recording.is_file:
            return Reading(chunk_reader, chunk_reader.cuts(), may_overlap=False)  # so it stays on the caller's thread
        run_samples = self._recognizer.run_frames * model.encoder.frame_samples
        ahead = math.ceil(RUNS_AHEAD * run_samples / (model.longest_chunk * SAMPLE_RATE)) + 1  # chunks; 1 is in use
        # An open file or a pipe may be listed twice, so it is read to its end before the next recording is opened.
        is_pipe = isinstance(audio, str | os.PathLike) and not os.path.isfile(audio)  # noqa: PTH113
        may_overlap = self._are_lasting and not (hasattr(audio, "read") or is_pipe)
        return Reading(chunk_reader, _Prefetch(chunk_reader.cuts(), ahead, self._wake), may_overlap)
