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
_GRACE_SECONDS = 3.0  # for a user to finish a spoken command once the server is stopping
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

    def __init__(self, capacity: int, subject: str, metrics: _Metrics) -> None:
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
        if self._admitted == self._capacity:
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
    """A time allowance that waiting uses up and traffic renews, so that a trickle times out just as silence does."""

    def __init__(self, seconds: float) -> None:
        self._limit = self._remaining = seconds  # the allowance starts full, and never grows beyond that
        self._timeout: asyncio.Timeout | None = None  # that of the wait in progress, if there is one
        self._is_ending = False  # whether the server is stopping, after which traffic renews nothing

    def renew(self, seconds: float) -> None:
        if not self._is_ending:
            self._remaining = min(self._remaining + seconds, self._limit)

    def end_soon(self) -> None:
        self._is_ending = True
        self._remaining = min(self._remaining, _GRACE_SECONDS)
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(asyncio.get_running_loop().time() + self._remaining)

    async def wait_for(self, client: Awaitable[T]) -> T:
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._remaining) as self._timeout:
                return await client
        except TimeoutError:
            message = f"too little audio came for {self._limit:g} s"
            raise _stopping_error() if self._is_ending else RefusalError(408, message, code="timeout") from None
        finally:
            self._timeout = None
            self._remaining -= time.monotonic() - began


class Service:
    def __init__(self, models: Sequence[Served], limits: Limits) -> None:
        self.models = models
        self.limits = limits
        self.metrics = _Metrics()
        self.uploads = _Gate(limits.requests, "uploads", self.metrics)
        self.streams = _Gate(limits.live, "live streams", self.metrics)
        self._live_timeouts: weakref.WeakSet[IdleTimeout] = weakref.WeakSet()

    def live_timeout(self) -> IdleTimeout:
        """Returns the timeout for a live client. Such a client may never end by itself, so `stop` shortens it."""
        timeout = IdleTimeout(self.limits.timeout)
        self._live_timeouts.add(timeout)
        if self.streams.is_closed:
            timeout.end_soon()
        return timeout

    def stop(self) -> None:
        """Refuses new clients. Uploads run to their end, and live streams get a few more seconds."""
        self.uploads.is_closed = self.streams.is_closed = True
        for timeout in self._live_timeouts:
            timeout.end_soon()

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
