"""What the live protocols share: raw audio, a client's stream, its WebSocket, and text deltas."""

import asyncio
import contextlib
import functools
import io
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import soundfile
from numpy.typing import NDArray
from starlette.websockets import WebSocket, WebSocketDisconnect

import wavo
from wavo.serve.models import Served
from wavo.serve.refusal import RefusalError
from wavo.serve.service import Service, require_few

# Raw audio, in messages that may end in the middle of a sample.

Samples = NDArray[np.float32]  # [frames, channels]

WIDTHS = {"PCM_U8": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "ULAW": 1, "ALAW": 1}  # by libsndfile's names


@dataclass(frozen=True)
class Encoding:
    subtype: str
    rate: int
    channels: int = 1


class Decoder:
    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self._rest = b""

    def decode(self, data: bytes) -> Samples:
        data = self._rest + data
        encoding = self.encoding
        whole = len(data) - len(data) % (WIDTHS[encoding.subtype] * encoding.channels)
        self._rest = data[whole:]
        layout = {"samplerate": encoding.rate, "channels": encoding.channels, "subtype": encoding.subtype}
        samples: Samples = soundfile.read(
            io.BytesIO(data[:whole]), dtype="float32", always_2d=True, format="RAW", endian="LITTLE", **layout
        )[0]
        return samples


# One live client, and its audio on the way through a model.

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
        self._speaker = speaker
        self._served = served
        self._model = model
        self._rate = rate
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


# What the two WebSocket routes share.

LARGEST_MESSAGE = 21 << 20  # OpenAI's 15 MiB of audio, in base64
_POLICY_VIOLATION, _SERVICE_RESTART = 1008, 1012


class Socket:
    def __init__(self, websocket: WebSocket, speaker: Speaker) -> None:
        self._websocket = websocket
        self.speaker = speaker

    async def receive(self) -> str | bytes:
        message = await self.speaker.wait_for(self._websocket.receive())
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect(message["code"])
        data: str | bytes = message["bytes"] if "bytes" in message else message["text"]
        return data

    async def send(self, value: object) -> None:
        await self._websocket.send_text(json.dumps(value))


async def converse(
    service: Service, websocket: WebSocket, protocol: str, talk: Callable[[Socket], Awaitable[None]]
) -> None:
    """`talk` tells the client of a refusal before it lets that end the connection."""
    is_accepted = False
    with contextlib.suppress(WebSocketDisconnect):
        try:
            with service.streams.admitted(protocol), contextlib.suppress(WebSocketDisconnect):
                await websocket.accept("realtime" if "realtime" in websocket.scope["subprotocols"] else None)
                is_accepted = True
                await talk(Socket(websocket, Speaker(service)))
                await websocket.close()
        except RefusalError as refusal:
            if not is_accepted:
                raise
            await websocket.close(_SERVICE_RESTART if refusal.status >= 500 else _POLICY_VIOLATION, refusal.code)


# Text that only grows, as every streaming protocol wants it.


class Deltas:
    def __init__(self, language: str) -> None:
        self.language = language  # until a segment tells
        self.text = ""

    def add(self, segment: wavo.Segment) -> str:
        """Returns what it adds: its text, after a space if the language has one."""
        self.language = segment.language
        last = replace(segment, text=self.text[-1:])
        joined = wavo.Transcript(segments=[last, segment], duration=0, language=self.language).text
        self.text += (delta := joined[len(last.text) :])
        return delta
