"""What all the protocols share: the models, admission, timeouts and metrics."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

import wavo
from wavo.serve.models import Served
from wavo.serve.refusal import RefusalError
from wavo.serve.settings import Limits

T = TypeVar("T")

MOST_KEYTERMS = 2000
_MOST_RENDERERS = 2  # processes that format transcripts for the page; further requests wait
_GRACE_SECONDS = 3.0  # for a user to finish a spoken command once the server is stopping
_CHECK_SECONDS = 0.25  # between looks at a client that keeps the server waiting
_FLOWING_SHARE = 0.1  # of its allowance, which an idle client must earn back to count as busy again
_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)  # seconds, for the histogram of request times


class _Metrics:
    """The Prometheus metrics. No label holds anything that a client chose."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "wavo_requests", "Uploads and live streams, by how they ended", ["protocol", "outcome"], registry=registry
        )
        self.running = Gauge("wavo_requests_in_progress", "Those under way", ["protocol"], registry=registry)
        self.seconds = Histogram(
            "wavo_request_seconds", "How long they took", ["protocol"], buckets=_BUCKETS, registry=registry
        )
        self.audio_seconds = Counter("wavo_audio_seconds", "Audio that was transcribed", ["model"], registry=registry)


def _stopping_error() -> RefusalError:
    return RefusalError(503, "the server is stopping", code="server_stopping")


class _Gate:
    """Admits up to `capacity` clients and refuses the rest. There is no queue: the scheduler shares out the model."""

    def __init__(
        self, capacity: int, subject: str, metrics: _Metrics, make_room: Callable[[], bool] = lambda: False
    ) -> None:
        """When it is full, `make_room` may tell a client to leave, and returns whether it has."""
        self._make_room = make_room
        self._capacity = capacity
        self._subject = subject  # what is being limited, as a refusal words it: "uploads", for example
        self._metrics = metrics
        self._admitted = 0
        self._is_empty = asyncio.Event()
        self._is_empty.set()
        self.is_closed = False  # set once the server is stopping

    @contextlib.contextmanager
    def admitted(self, protocol: str) -> Iterator[None]:
        outcome = "cancelled"  # the metric's label, unless the block ends normally or in a refusal
        try:
            with self._slot(), self._metrics.running.labels(protocol).track_inprogress():  # noqa: SIM117
                with self._metrics.seconds.labels(protocol).time():
                    yield
            outcome = "ok"
        except RefusalError as refusal:
            outcome = str(refusal.status)
            raise
        finally:
            self._metrics.requests.labels(protocol, outcome).inc()

    async def until_empty(self) -> None:
        await self._is_empty.wait()

    @contextlib.contextmanager
    def _slot(self) -> Iterator[None]:
        if self.is_closed:
            raise _stopping_error()
        if self._admitted >= self._capacity and not self._make_room():
            message = f"the server is at its limit of {self._subject} ({self._capacity}); try again shortly"
            raise RefusalError(429, message, code="rate_limit_exceeded")
        self._admitted += 1
        self._is_empty.clear()
        try:
            yield
        finally:
            self._admitted -= 1
            if not self._admitted:
                self._is_empty.set()


class IdleTimeout:
    """A time allowance that waiting uses up and traffic renews, so that a trickle times out just as silence does.

    Once it is used up, a client that `is_alive` is idle, as a muted caller is. It may stay so for `most_idle` seconds.
    """

    def __init__(self, seconds: float, is_alive: Callable[[], bool] | None = None, most_idle: float = 0.0) -> None:
        self._limit = self._remaining = seconds  # the allowance starts full, and never grows beyond that
        self._is_alive = is_alive
        self._most_idle = most_idle
        self._ending: RefusalError | None = None  # once this is set, traffic renews nothing
        self.idle_seconds = 0.0  # 0 again once audio flows, or the client has been told to end
        self.is_waiting = False

    def renew(self, seconds: float) -> None:
        if not self._ending:
            self._remaining = min(self._remaining + seconds, self._limit)
            if self._remaining >= _FLOWING_SHARE * self._limit:
                self.idle_seconds = 0.0

    def end(self, refusal: RefusalError, after: float = 0.0) -> None:
        self._ending = self._ending or refusal
        self._remaining = min(self._remaining, after)
        self.idle_seconds = 0.0

    async def wait_for(self, client: Awaitable[T]) -> T:
        waiting = asyncio.ensure_future(client)
        self.is_waiting = True
        try:
            while not waiting.done():
                if not self._remaining:
                    self._require_idle()
                began = time.monotonic()
                # The wait ends with the allowance, or the next drop of a trickle would renew it first.
                await asyncio.wait([waiting], timeout=min(self._remaining or _CHECK_SECONDS, _CHECK_SECONDS))
                waited = time.monotonic() - began
                if self._is_alive and not self._ending:
                    self.idle_seconds += max(waited - self._remaining, 0.0)
                self._remaining = max(self._remaining - waited, 0.0)
            return waiting.result()
        finally:
            self.is_waiting = False
            waiting.cancel()

    def _require_idle(self) -> None:
        """Raises, unless the client may go on with no allowance."""
        if self._ending:
            raise self._ending
        if not (self._is_alive and self._is_alive()):
            raise RefusalError(408, f"too little audio came for {self._limit:g} s", code="timeout")
        if self.idle_seconds > self._most_idle:
            raise RefusalError(408, f"no audio came for {self._most_idle / 60:g} min", code="idle")


class Service:
    def __init__(self, models: Sequence[Served], limits: Limits) -> None:
        self.models = models
        self.limits = limits
        self.metrics = _Metrics()
        self.uploads = _Gate(limits.requests, "uploads", self.metrics)
        self.streams = _Gate(limits.live, "live streams", self.metrics, self._dismiss_longest_idle)
        self.renderers = asyncio.Semaphore(_MOST_RENDERERS)
        self._live_timeouts: weakref.WeakSet[IdleTimeout] = weakref.WeakSet()

    def live_timeout(self, is_alive: Callable[[], bool] | None) -> IdleTimeout:
        """Returns the timeout for a live client. Such a client may never end by itself, so `stop` shortens it."""
        timeout = IdleTimeout(self.limits.timeout, is_alive, self.limits.idle_seconds)
        self._live_timeouts.add(timeout)
        if self.streams.is_closed:
            timeout.end(_stopping_error(), after=_GRACE_SECONDS)
        return timeout

    def stop(self) -> None:
        """Refuses new clients. Uploads run to their end, and live streams get a few more seconds."""
        self.uploads.is_closed = self.streams.is_closed = True
        for timeout in self._live_timeouts:
            timeout.end(_stopping_error(), after=_GRACE_SECONDS)

    def _dismiss_longest_idle(self) -> bool:
        idle = [timeout for timeout in self._live_timeouts if timeout.idle_seconds and timeout.is_waiting]
        if idle:
            refusal = RefusalError(408, "no audio came, and the server is full", code="idle")
            max(idle, key=lambda timeout: timeout.idle_seconds).end(refusal)
        return bool(idle)

    def check_length(self, seconds: float) -> None:
        if seconds > self.limits.audio_seconds:
            message = f"the audio is longer than the limit of {self.limits.audio_seconds / 60:g} min"
            raise RefusalError(413, message, code="audio_too_long")

    async def transcribe(
        self,
        served: Served,
        file: BinaryIO,
        keywords: Mapping[str, Any],
        word_timestamps: bool,
        on_progress: Callable[[float, float | None], object] = lambda done, total: None,
        on_segment: Callable[[wavo.Segment], object] | None = None,
    ) -> wavo.Transcript:
        def progress(done: float, total: float | None) -> None:
            self.check_length(total or done)
            on_progress(done, total)

        check_keyterm_count(keywords["keyterms"])
        model = await served.model()
        with served.using(model):
            transcript = await model.transcribe_async(
                file, word_timestamps=word_timestamps, progress=progress, on_segment=on_segment, **keywords
            )
        self.metrics.audio_seconds.labels(served.id).inc(transcript.duration)
        return transcript


def check_keyterm_count(keyterms: Sequence[object]) -> None:
    if len(keyterms) > MOST_KEYTERMS:
        raise RefusalError(400, f"there can be at most {MOST_KEYTERMS:,} key terms", param="keywords")
