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

# What Prometheus can see. No label holds anything that a client chose.

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "wavo_requests", "Uploads and live streams, by how they ended", ["protocol", "outcome"], registry=registry
        )
        self.running = Gauge("wavo_requests_in_progress", "Those under way", ["protocol"], registry=registry)
        self.seconds = Histogram(
            "wavo_request_seconds", "How long they took", ["protocol"], buckets=_SECONDS, registry=registry
        )
        self.audio_seconds = Counter("wavo_audio_seconds", "Audio that was transcribed", ["model"], registry=registry)


# Lets in so many clients at a time, and counts how they fare.


def stopping() -> RefusalError:
    return RefusalError(503, "the server is stopping", code="server_stopping")


class Gate:
    """Nobody waits here: the model's scheduler already has all who are inside take turns."""

    def __init__(self, capacity: int, of_what: str, metrics: Metrics) -> None:
        self._capacity = capacity
        self._of_what = of_what
        self._metrics = metrics
        self._inside = 0
        self._is_empty = asyncio.Event()
        self._is_empty.set()
        self.is_closed = False

    @contextlib.contextmanager
    def admitted(self, protocol: str) -> Iterator[None]:
        outcome = "cancelled"
        try:
            with self._place(), self._metrics.running.labels(protocol).track_inprogress():  # noqa: SIM117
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
    def _place(self) -> Iterator[None]:
        if self.is_closed:
            raise stopping()
        if self._inside == self._capacity:
            message = f"the server is at its limit of {self._of_what} ({self._capacity}); try again shortly"
            raise RefusalError(429, message, code="rate_limit_exceeded")
        self._inside += 1
        self._is_empty.clear()
        try:
            yield
        finally:
            self._inside -= 1
            if not self._inside:
                self._is_empty.set()


# How long the server waits for one client.

T = TypeVar("T")

_GRACE_SECONDS = 3.0  # for a speaker to end a command, when the server is to stop


class Patience:
    """Waiting uses it up, and what the client sends earns it back. So a trickle runs out of it, as silence does."""

    def __init__(self, seconds: float) -> None:
        self._most = self._left = seconds
        self._timeout: asyncio.Timeout | None = None
        self._is_ending = False

    def earn(self, seconds: float) -> None:
        if not self._is_ending:
            self._left = min(self._left + seconds, self._most)

    def end_soon(self) -> None:
        self._is_ending = True
        self._left = min(self._left, _GRACE_SECONDS)
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(asyncio.get_running_loop().time() + self._left)

    async def wait_for(self, client: Awaitable[T]) -> T:
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._left) as self._timeout:
                return await client
        except TimeoutError:
            message = f"too little audio came for {self._most:g} s"
            raise stopping() if self._is_ending else RefusalError(408, message, code="timeout") from None
        finally:
            self._timeout = None
            self._left = self._left - (time.monotonic() - began)


# What all the protocols share: the models, the limits and the counts.

MOST_KEYTERMS = 2000


class Service:
    def __init__(self, models: Sequence[Served], limits: Limits) -> None:
        self.models = models
        self.limits = limits
        self.metrics = Metrics()
        self.uploads = Gate(limits.requests, "uploads", self.metrics)
        self.streams = Gate(limits.live, "live streams", self.metrics)
        self._listening: weakref.WeakSet[Patience] = weakref.WeakSet()

    def live_patience(self) -> Patience:
        """For a client that need never end by itself."""
        self._listening.add(patience := Patience(self.limits.timeout))
        if self.streams.is_closed:
            patience.end_soon()
        return patience

    def stop(self) -> None:
        """Lets in nobody new. Uploads go on to their ends, and streams for a moment."""
        self.uploads.is_closed = self.streams.is_closed = True
        for patience in self._listening:
            patience.end_soon()

    def require_length(self, seconds: float) -> None:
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
            self.require_length(total or done)
            on_progress(done, total)

        require_few(keywords["keyterms"])
        with served.using(model := await served.model()):
            transcript = await model.transcribe_async(
                file, word_timestamps=word_timestamps, progress=progress, on_segment=on_segment, **keywords
            )
        self.metrics.audio_seconds.labels(served.id).inc(transcript.duration)
        return transcript


def require_few(keyterms: Sequence[object]) -> None:
    if len(keyterms) > MOST_KEYTERMS:
        raise RefusalError(400, f"there can be at most {MOST_KEYTERMS:,} key terms", param="keywords")
