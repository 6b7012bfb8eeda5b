"""WebSocket /v1/realtime, for transcription: its events, and the items that they make of the audio."""

import base64
import contextlib
import functools
import secrets
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from msgspec import Struct
from starlette.websockets import WebSocket

import wavo
from wavo.serve import models
from wavo.serve.live import (
    UTTERANCE_PAUSE,
    Decoder,
    Deltas,
    LiveStream,
    Samples,
    Socket,
    Speaker,
    converse,
    open_stream,
)
from wavo.serve.realtime_session import Session, SessionChanges
from wavo.serve.refusal import RefusalError, checked, json_object, quoted
from wavo.serve.service import Service

# WebSocket /v1/realtime, for transcription.

_EVENTS = ("session.update", "input_audio_buffer.append", "input_audio_buffer.commit", "input_audio_buffer.clear")


class _Event(Struct):
    type: str | None = None
    session: SessionChanges | None = None
    audio: str | None = None


async def answer(service: Service, websocket: WebSocket) -> None:
    session = Session(models.find(service.models, websocket.query_params.get("model")))
    await converse(service, websocket, "realtime", lambda socket: _Conversation(socket, session).run())


async def _tell(socket: Socket, kind: str, /, **fields: object) -> None:
    await socket.send({"type": kind, "event_id": new_id("event"), **fields})


class _Conversation:
    def __init__(self, socket: Socket, session: Session) -> None:
        self._socket = socket
        self._id = new_id("sess")
        self._tell = functools.partial(_tell, socket)
        self._turns = Turns(socket.speaker, self._tell, session)

    async def run(self) -> None:
        await self._describe("session.created")
        try:
            while True:
                await self._take(await self._socket.receive())
        except RefusalError as refusal:
            try:
                await self._turns.settle()
            except RefusalError as fault:
                await self._turns.fail(fault)
            await self._tell("error", error=refusal.details)
            raise

    async def _take(self, message: str | bytes) -> None:
        """A mistake costs the client only that event."""
        event_id = None
        try:
            values = json_object(message if isinstance(message, str) else "")
            event_id = values["event_id"] if isinstance(values.get("event_id"), str) else None
            await self._obey(checked(values, _Event))
        except RefusalError as refusal:
            if refusal.status not in (400, 404):
                raise
            await self._tell("error", error=refusal.details | {"event_id": event_id})

    async def _obey(self, event: _Event) -> None:
        match event.type:
            case "input_audio_buffer.append":
                await self._turns.append(_audio(event))
            case "input_audio_buffer.commit":
                await self._turns.commit()
            case "input_audio_buffer.clear":
                await self._turns.clear()
            case "session.update":
                loaded = self._socket.speaker.service.models
                await self._turns.update(self._turns.session.updated(event.session or SessionChanges(), loaded))
                await self._describe("session.updated")
            case _:
                message = f"type must be one of {', '.join(_EVENTS)}, not {quoted(event.type)}"
                raise RefusalError(400, message, param="type")

    async def _describe(self, kind: str) -> None:
        await self._tell(kind, session={"id": self._id, **self._turns.session.described()})


def _audio(event: _Event) -> bytes:
    with contextlib.suppress(ValueError):
        if event.audio is not None:
            return base64.b64decode(event.audio, validate=True)
    raise RefusalError(400, "audio must be text in base64", param="audio")


# Turns a Realtime client's audio into items: one for each turn of speech, or for each commit.

# Speech takes longer than this to be noticed, so a turn's end is always seen before the next one's start.
_BLOCK_SECONDS = 0.08
_TRANSCRIPTION = "conversation.item.input_audio_transcription"


class Tell(Protocol):
    def __call__(self, kind: str, /, **fields: object) -> Awaitable[None]: ...


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(10)}"


@dataclass
class _Item:
    id: str
    start: float
    deltas: Deltas
    is_detected: bool  # and so the client has heard that speech began


class Turns:
    """No event takes text back, so a delta is a whole phrase that has settled."""

    def __init__(self, speaker: Speaker, tell: Tell, session: Session) -> None:
        self._speaker = speaker
        self._tell = tell
        self.session = session
        self._live: LiveStream | None = None
        self._opened_for = session
        self._decoder = Decoder(session.encoding)
        self._unfed: Samples = np.zeros((0, 1), np.float32)
        self._item: _Item | None = None
        self._previous_id: str | None = None
        self._emptied_at = 0.0  # when the buffer was last committed or cleared

    async def update(self, session: Session) -> None:
        """What was heard so far keeps the old settings; and so does the rest of its phrase, if its format stays."""
        if session != self.session:
            await self._open(session)  # only to see whether it refuses the key terms
            if session.encoding != self.session.encoding:
                await self._pass_on(await self._last_phrases())
                self._decoder = Decoder(session.encoding)
            self.session = session

    async def append(self, data: bytes) -> None:
        self._unfed = np.concatenate([self._unfed, self._decoder.decode(data)])
        size = round(_BLOCK_SECONDS * self.session.encoding.rate)
        while len(self._unfed) >= size:
            await self._pass_on(await self._feed(size))

    async def commit(self) -> None:
        if self._speaker.seconds == self._emptied_at and not (len(self._unfed) or self._item):
            raise RefusalError(
                400, "the buffer is empty: there is no audio to commit", code="input_audio_buffer_commit_empty"
            )
        phrases = await self._last_phrases()
        await self._complete(self._item or self._begin(self._emptied_at, is_detected=False), phrases)

    async def clear(self) -> None:
        self._speaker.count(len(self._unfed) / self.session.encoding.rate)
        self._live = None
        self._unfed = self._unfed[:0]
        self._decoder = Decoder(self.session.encoding)
        self._item = None
        self._emptied_at = self._speaker.seconds
        await self._tell("input_audio_buffer.cleared")

    async def settle(self) -> None:
        """The server is about to hang up, so the client gets all that it has said."""
        self._unfed = self._unfed[:0]
        if (phrases := await self._last_phrases()) or self._item:
            await self._complete(self._item or self._begin(self._emptied_at, is_detected=False), phrases)

    async def fail(self, refusal: RefusalError) -> None:
        if self._item:
            await self._tell(f"{_TRANSCRIPTION}.failed", item_id=self._item.id, content_index=0, error=refusal.details)

    async def _open(self, session: Session) -> LiveStream:
        pause = session.silence_ms / 1000 if session.silence_ms else UTTERANCE_PAUSE
        return await open_stream(self._speaker, session.served, session.encoding.rate, session.keywords, pause)

    async def _feed(self, size: int) -> list[wavo.Event]:
        if self._live and self._opened_for != self.session and self._live.stream.phrase_start is None:
            self._live = None
        if not self._live:
            self._live = await self._open(self.session)
            self._opened_for = self.session
        block = self._unfed[:size]
        self._unfed = self._unfed[size:]
        phrases = await self._live.feed(block)
        await self._notice_speech(self._live, phrases)
        return phrases

    async def _last_phrases(self) -> list[wavo.Event]:
        phrases = await self._feed(len(self._unfed)) if len(self._unfed) else []
        live = self._live
        self._live = None
        return phrases + await live.finish() if live else phrases

    async def _notice_speech(self, live: LiveStream, phrases: Sequence[wavo.Event]) -> None:
        start = phrases[0].start if phrases else live.stream.phrase_start
        if self.session.silence_ms and not self._item and start is not None:
            item = self._begin(live.offset + start, is_detected=True)
            await self._tell("input_audio_buffer.speech_started", item_id=item.id, audio_start_ms=_ms(item.start))

    async def _pass_on(self, phrases: Sequence[wavo.Event]) -> None:
        if not (phrases or self._item):
            return
        item = self._item or self._begin(self._emptied_at, is_detected=False)
        if self.session.silence_ms and (not self._live or self._live.stream.phrase_start is None):
            await self._complete(item, phrases)
        else:
            await self._add(item, phrases)

    def _begin(self, start: float, is_detected: bool) -> _Item:
        self._item = _Item(new_id("item"), start, Deltas(self.session.served.language), is_detected)
        return self._item

    async def _add(self, item: _Item, phrases: Sequence[wavo.Event]) -> None:
        for phrase in phrases:
            await self._tell(f"{_TRANSCRIPTION}.delta", item_id=item.id, content_index=0, delta=item.deltas.add(phrase))

    async def _complete(self, item: _Item, phrases: Sequence[wavo.Event]) -> None:
        now = self._speaker.seconds
        previous = self._previous_id
        self._item = None
        self._previous_id = item.id
        self._emptied_at = now
        if item.is_detected:
            await self._tell("input_audio_buffer.speech_stopped", item_id=item.id, audio_end_ms=_ms(now))
        await self._tell("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous)
        message = {"id": item.id, "object": "realtime.item", "type": "message", "role": "user", "status": "completed"}
        for kind in ("conversation.item.added", "conversation.item.done"):
            await self._tell(kind, previous_item_id=previous, item=message | {"content": [{"type": "input_audio"}]})
        await self._add(item, phrases)
        await self._tell(
            f"{_TRANSCRIPTION}.completed",
            item_id=item.id,
            content_index=0,
            transcript=item.deltas.text,
            languages=[{"code": item.deltas.language}],
            usage={"type": "duration", "seconds": round(now - item.start, 3)},
        )


def _ms(seconds: float) -> int:
    return round(1000 * seconds)
