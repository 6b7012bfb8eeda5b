"""One live client, and its audio on the way through a model."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import wavo
from wavo.serve.models import Served
from wavo.serve.pcm import Samples
from wavo.serve.service import Service, require_few

T = TypeVar("T")

UTTERANCE_PAUSE = 1.0  # where the client says when the speaker is done, shorter pauses stay inside a phrase
_PATIENCE_PER_SECOND = 10  # of audio


class Speaker:
    """It outlasts the streams of its connection, so the limits count them all."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.seconds = 0.0  # of audio so far
        self._patience = service.live_patience()

    async def wait_for(self, message: Awaitable[T]) -> T:
        return await self._patience.wait_for(message)

    def count(self, seconds: float) -> None:
        self.service.require_length(self.seconds + seconds)
        self.seconds += seconds
        self._patience.earn(_PATIENCE_PER_SECOND * seconds)


class LiveStream:
    """A `wavo.Stream` that does not hold up the event loop. Dropping it ends it."""

    def __init__(
        self, speaker: Speaker, served: Served, model: wavo.Transcriber, stream: wavo.Stream, rate: int
    ) -> None:
        self._speaker, self._served, self._model, self._rate = speaker, served, model, rate
        self.stream = stream
        self.offset = speaker.seconds  # of its times, on the connection's clock

    async def feed(self, samples: Samples) -> list[wavo.Event]:
        self._speaker.count(seconds := len(samples) / self._rate)
        self._speaker.service.metrics.audio_seconds.labels(self._served.id).inc(seconds)
        return await self._call(functools.partial(self.stream.feed, samples)) if len(samples) else []

    async def finish(self) -> list[wavo.Event]:
        return await self._call(self.stream.finish)

    async def _call(self, method: Callable[[], list[wavo.Event]]) -> list[wavo.Event]:
        with self._served.using(self._model):
            return await asyncio.to_thread(method)


async def open_stream(
    speaker: Speaker,
    served: Served,
    rate: int,
    keywords: Mapping[str, Any],
    pause: float | None,
    partials: bool = False,
) -> LiveStream:
    require_few(keywords["keyterms"])
    with served.using(model := await served.model()):
        stream = await asyncio.to_thread(
            lambda: model.stream(sample_rate=rate, pause=pause, partials=partials, **keywords)
        )
    return LiveStream(speaker, served, model, stream, rate)
