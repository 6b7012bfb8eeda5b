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
from wavo.serve.service import Service, check_keyterm_count

T = TypeVar("T")
Samples = NDArray[np.float32]  # [frames, channels]

IS_ALIVE = "is_alive"  # the key, in a WebSocket's state, of a function that says whether its client answers pings
LARGEST_MESSAGE = 21 << 20  # bytes: enough for OpenAI's limit of 15 MiB of audio, once it is in base64
# Seconds of silence that end a phrase. It is longer than a stream's default, since a client that marks the end of
# speech itself need not wait for it, and fewer cuts give fewer errors.
UTTERANCE_PAUSE = 1.0
_RENEWAL_PER_SECOND = 10  # seconds of idle timeout that each second of audio renews
_UNNOTICED_SECONDS = 2.0  # the most speech that a stream may have heard before it reports a phrase
_WORD_TAIL = 0.2  # seconds for which a word may sound after its stated end
_SAMPLE_BYTES = {"PCM_U8": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "ULAW": 1, "ALAW": 1}  # by libsndfile's names
_GOING_AWAY, _POLICY_VIOLATION, _SERVICE_RESTART = 1001, 1008, 1012  # WebSocket close codes


@dataclass(frozen=True)
class Encoding:
    subtype: str  # the type of a sample: a key of `_SAMPLE_BYTES`
    rate: int
    channels: int = 1


class Decoder:
    """Decodes raw audio from messages that may end in the middle of a sample."""

    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding
        self._rest = b""  # the bytes of an incomplete last sample, kept for the next message

    def decode(self, data: bytes) -> Samples:
        data = self._rest + data
        encoding = self.encoding
        whole = len(data) - len(data) % (_SAMPLE_BYTES[encoding.subtype] * encoding.channels)
        self._rest = data[whole:]
        layout = {"samplerate": encoding.rate, "channels": encoding.channels, "subtype": encoding.subtype}
        samples: Samples = soundfile.read(
            io.BytesIO(data[:whole]), dtype="float32", always_2d=True, format="RAW", endian="LITTLE", **layout
        )[0]
        return samples


class LiveClient:
    """A live client's audio total and idle timeout. It outlasts the client's streams, so limits cover them all."""

    def __init__(self, service: Service, is_alive: Callable[[], bool] | None = None) -> None:
        self.service = service
        self.seconds = 0.0  # of audio so far
        self._timeout = service.live_timeout(is_alive)

    async def wait_for(self, message: Awaitable[T]) -> T:
        return await self._timeout.wait_for(message)

    def add_audio(self, seconds: float) -> None:
        self.service.check_length(self.seconds + seconds)
        self.seconds += seconds
        self._timeout.renew(_RENEWAL_PER_SECOND * seconds)


class LiveStream:
    """A `wavo.Stream` that does not hold up the event loop. It needs no closing: dropping it is enough."""

    def __init__(
        self, client: LiveClient, served: Served, model: wavo.Transcriber, stream: wavo.Stream, rate: int
    ) -> None:
        self._client = client
        self._served = served
        self._model = model
        self._rate = rate
        self.stream = stream
        self.offset = client.seconds  # where the stream's time 0 lies in all of the client's audio
        self.unsettled: Samples = np.zeros((0, 1), np.float32)  # the latest audio, since the last final phrase

    async def take_over(self, earlier: "LiveStream") -> list[wavo.Event]:
        """Begins with the last audio of a stream that has the same rate, and that is dropped between phrases."""
        self.offset -= len(earlier.unsettled) / self._rate
        return await self._feed(earlier.unsettled)

    async def feed(self, samples: Samples) -> list[wavo.Event]:
        seconds = len(samples) / self._rate
        self._client.add_audio(seconds)
        self._client.service.metrics.audio_seconds.labels(self._served.id).inc(seconds)
        return await self._feed(samples)

    async def finish(self) -> list[wavo.Event]:
        return await self._call(self.stream.finish)

    async def _feed(self, samples: Samples) -> list[wavo.Event]:
        events = await self._call(functools.partial(self.stream.feed, samples)) if len(samples) else []
        since_finals = (self._client.seconds - self.offset - event.end - _WORD_TAIL for event in events if event.final)
        kept = round(self._rate * min([_UNNOTICED_SECONDS, *since_finals]))
        recent = np.concatenate([self.unsettled, samples[:, :1]])
        self.unsettled = recent[max(len(recent) - kept, 0) :]
        return events

    async def _call(self, method: Callable[[], list[wavo.Event]]) -> list[wavo.Event]:
        with self._served.using(self._model):
            return await asyncio.to_thread(method)


async def open_stream(
    client: LiveClient,
    served: Served,
    rate: int,
    keywords: Mapping[str, Any],
    pause: float | None,  # seconds of silence that end a phrase; None for the default
    partials: bool = False,  # whether to give events for a phrase that is still in progress
) -> LiveStream:
    check_keyterm_count(keywords["keyterms"])
    model = await served.model()
    with served.using(model):
        stream = await asyncio.to_thread(
            lambda: model.stream(sample_rate=rate, pause=pause, partials=partials, **keywords)
        )
    return LiveStream(client, served, model, stream, rate)


class Socket:
    """A live client's WebSocket, on which waiting for a message uses up the client's idle timeout."""

    def __init__(self, websocket: WebSocket, client: LiveClient) -> None:
        self._websocket = websocket
        self.client = client

    async def receive(self) -> str | bytes:
        message = await self.client.wait_for(self._websocket.receive())
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect(message["code"])
        data: str | bytes = message["bytes"] if "bytes" in message else message["text"]
        return data

    async def send(self, value: object) -> None:
        await self._websocket.send_text(json.dumps(value))


async def serve_websocket(
    service: Service, websocket: WebSocket, protocol: str, handle: Callable[[Socket], Awaitable[None]]
) -> None:
    """Admits a WebSocket and runs `handle` on it. `handle` must send a refusal to the client before raising it."""
    is_accepted = False  # until it is, a refusal can still be an HTTP response
    with contextlib.suppress(WebSocketDisconnect):  # the client may also have left before a refusal's close
        try:
            with service.streams.admitted(protocol), contextlib.suppress(WebSocketDisconnect):  # leaving counts as "ok"
                # A browser offers "realtime" beside the subprotocol with its key, and needs one to be chosen.
                await websocket.accept("realtime" if "realtime" in websocket.scope["subprotocols"] else None)
                is_accepted = True
                await handle(Socket(websocket, LiveClient(service, websocket.scope["state"][IS_ALIVE])))
                await websocket.close()
        except RefusalError as refusal:
            if not is_accepted:
                raise
            fault = _SERVICE_RESTART if refusal.status >= 500 else _POLICY_VIOLATION
            await websocket.close(_GOING_AWAY if refusal.is_for_idling else fault, refusal.code)


class Deltas:
    """Joins segments into text that only grows, as every streaming protocol needs."""

    def __init__(self, language: str) -> None:
        self.language = language  # a default, which each segment replaces with its own
        self.heard: dict[str, None] = {}  # the segments' languages, as an ordered set
        self.text = ""

    def add(self, segment: wavo.Segment) -> str:
        """Appends a segment and returns the delta: its text, after a space if the language uses spaces."""
        self.language = segment.language
        self.heard[segment.language] = None
        last = replace(segment, text=self.text[-1:])  # the last character so far, on which the spacing may depend
        joined = wavo.Transcript(segments=[last, segment], duration=0, language=self.language).text
        delta = joined[len(last.text) :]
        self.text += delta
        return delta
