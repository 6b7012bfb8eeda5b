"""The Wyoming protocol, which Home Assistant speaks."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Annotated, Any, cast

from msgspec import Meta, Struct
from wyoming.asr import Transcript, TranscriptChunk, TranscriptStart, TranscriptStop
from wyoming.error import Error
from wyoming.event import Event, Eventable, async_read_event, async_write_event
from wyoming.info import AsrModel, AsrProgram, Attribution, Info
from wyoming.ping import Pong

import wavo
from wavo.serve import models
from wavo.serve.live import UTTERANCE_PAUSE, Decoder, Deltas, Encoding, LiveClient, open_stream
from wavo.serve.models import Served
from wavo.serve.refusal import RefusalError, checked
from wavo.serve.service import MOST_KEYTERMS, Service

_LARGEST_PART = 16 << 20  # bytes in an event's data, and in its payload
_SUBTYPES = {1: "PCM_U8", 2: "PCM_16", 3: "PCM_24", 4: "PCM_32"}  # libsndfile's names, by bytes in a sample
_LINGER_SECONDS = 2
_LONGEST_TERM = 100  # characters in a key term
_MAKERS = {
    "moonshine": Attribution(name="Moonshine AI", url="https://huggingface.co/UsefulSensors/moonshine"),
    "parakeet": Attribution(name="NVIDIA", url="https://huggingface.co/nvidia"),
    "whisper": Attribution(name="OpenAI", url="https://huggingface.co/openai"),
}


class _Transcribe(Struct):
    name: str | None = None  # of the model
    language: str | None = None
    context: dict[str, Any] | None = None  # the client's own data, which is sent back with the transcript
    transcript_names: list[str] | None = None  # these and the terms are hints, which are used as key terms
    transcript_terms: list[str] | None = None


class _AudioFormat(Struct):
    width: Annotated[int, Meta(ge=1, le=4)] | None = None  # bytes in a sample
    rate: Annotated[int, Meta(ge=8000, le=96000)] | None = None
    channels: Annotated[int, Meta(ge=1, le=8)] | None = None


class _Ping(Struct):
    text: str | None = None


class _BoundedReader:
    """Limits an event's size, and raises at the end of the input, which `wyoming` would take for a bad event."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self._reader = reader

    async def readline(self) -> bytes:
        return await self._reader.readuntil()

    async def readexactly(self, size: int) -> bytes:
        if size > _LARGEST_PART:
            raise RefusalError(413, f"an event can have at most {_LARGEST_PART >> 20} MiB", code="event_too_large")
        return await self._reader.readexactly(size)


async def answer(service: Service, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    connection = _Connection(service, reader, writer)
    try:
        with contextlib.suppress(OSError, EOFError):  # the client has left, or a wait timed out (an OSError too)
            try:
                await connection.run()
            except RefusalError as refusal:
                await connection.send(Error(str(refusal), refusal.code))
                await _linger(reader, writer)
    finally:
        writer.transport.abort()


async def _linger(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Discards input for a moment. Closing at once would reset the connection before the client read the error."""
    writer.write_eof()
    async with asyncio.timeout(_LINGER_SECONDS):
        while await reader.read(1 << 16):
            pass


class _Connection:
    def __init__(self, service: Service, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._service = service
        self._writer = writer
        self._reader = cast(asyncio.StreamReader, _BoundedReader(reader))
        self._client = LiveClient(service)
        writer.transport.set_write_buffer_limits(0)  # so that nothing is still buffered when the connection is aborted

    async def run(self) -> None:
        request = _Transcribe()
        while True:
            event = await self._receive()
            if event.type == "transcribe":
                request = checked(event.data, _Transcribe)
            elif event.type in ("audio-start", "audio-chunk", "audio-stop"):
                with self._service.streams.admitted("wyoming"):
                    await self._transcribe(request, event)
                request = _Transcribe()
                self._client = LiveClient(self._service)  # the limit on audio is for each utterance

    async def send(self, message: Eventable) -> None:
        try:
            async with asyncio.timeout(self._service.limits.timeout):
                await async_write_event(message.event(), self._writer)
        except UnicodeError:  # in the client's own text or context, which is sent back
            raise RefusalError(400, "an event's text is not valid Unicode", code="invalid_event") from None

    async def _receive(self) -> Event:
        """Returns the next event, after answering any `describe` or `ping` that comes first."""
        while True:
            try:
                event = await self._client.wait_for(async_read_event(self._reader))
            except (AttributeError, KeyError, TypeError, RecursionError, asyncio.LimitOverrunError):
                event = None  # these come from reading a line that is malformed or too long
            if not event or not isinstance(event.data, dict):
                raise RefusalError(400, "this is not a Wyoming event", code="invalid_event")
            if event.type == "describe":
                await self.send(_info(self._service.models))
            elif event.type == "ping":
                await self.send(Pong(checked(event.data, _Ping).text or None))
            else:
                return event

    async def _transcribe(self, request: _Transcribe, event: Event) -> None:
        """Transcribes the audio as it arrives, so that the text is ready when the user stops speaking."""
        languages = [request.language or ""]
        context = request.context or None
        served = models.find(self._service.models, request.name, languages)
        hints = (request.transcript_names or []) + (request.transcript_terms or [])
        # Hints beyond the limits are dropped, since refusing them would lose the user's command.
        keyterms = [term for term in hints if len(term) <= _LONGEST_TERM][:MOST_KEYTERMS]
        keywords = served.keywords(keyterms, languages)
        decoder = Decoder(_encoding(event))
        deltas = Deltas(served.first_language(languages))
        live = await open_stream(self._client, served, decoder.encoding.rate, keywords, UTTERANCE_PAUSE)

        async def send_phrases(phrases: Sequence[wavo.Event]) -> None:
            for phrase in phrases:
                deltas.add(phrase)
                await self.send(TranscriptChunk(deltas.text))  # each replaces the last

        await self.send(TranscriptStart(context, deltas.language))
        try:
            while event.type != "audio-stop":
                if event.type == "audio-chunk":
                    if _encoding(event) != decoder.encoding:
                        raise RefusalError(400, "the audio's rate, width or channels changed after it began")
                    await send_phrases(await live.feed(decoder.decode(event.payload or b"")))
                event = await self._receive()
        except RefusalError as refusal:
            if refusal.code != "device_failed":  # the last phrase is still sent, if the model can run
                await send_phrases(await live.finish())  # but no Transcript: half a command must not be obeyed
            raise
        await send_phrases(await live.finish())
        await self.send(Transcript(deltas.text, context, deltas.language))
        await self.send(TranscriptStop())


def _encoding(event: Event) -> Encoding:
    audio = checked(event.data, _AudioFormat)
    return Encoding(_SUBTYPES[audio.width or 2], audio.rate or 16000, audio.channels or 1)


def _info(loaded: Sequence[Served]) -> Info:
    listed = [  # the fields are name, attribution, installed, description, version and languages
        AsrModel(served.id, _MAKERS[served.family], True, served.id, None, list(served.languages) or [served.language])
        for served in loaded
    ]
    program = AsrProgram(
        "wavo",
        _MAKERS[loaded[0].family],
        installed=True,
        description="Local speech-to-text",
        version=wavo.__version__,
        models=listed,
        supports_transcript_streaming=True,
        prefers_auto_gain_enabled=False,  # wavo levels the audio itself
    )
    return Info(asr=[program])
