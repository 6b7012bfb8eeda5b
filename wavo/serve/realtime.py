"""WebSocket /v1/realtime, OpenAI's Realtime API for transcription. Each turn of speech becomes an item."""

import base64
import contextlib
import functools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from starlette.websockets import WebSocket

import wavo
from wavo.serve.live import UTTERANCE_PAUSE, Decoder, Deltas, LiveStream, Samples, Socket, open_stream, serve_websocket
from wavo.serve.realtime_session import Session, SessionChanges
from wavo.serve.refusal import RefusalError, checked, json_object, quoted
from wavo.serve.service import Service

_EVENTS = ("session.update", "input_audio_buffer.append", "input_audio_buffer.commit", "input_audio_buffer.clear")
_TRANSCRIPTION = "conversation.item.input_audio_transcription"
# Audio is fed in blocks too short to detect speech in, so a turn's end is always seen before the next one's start.
_BLOCK_SECONDS = 0.08


class _Event(Struct):
    type: str | None = None
    session: SessionChanges | None = None
    audio: str | None = None


async def answer(service: Service, websocket: WebSocket) -> None:
    session = Session.opened(websocket.query_params.get("model"), service.models)
    await serve_websocket(service, websocket, "realtime", lambda socket: _Conversation(socket, session).run())


async def _send(socket: Socket, kind: str, /, **fields: object) -> None:
    await socket.send({"type": kind, "event_id": _new_id("event"), **fields})


class _Conversation:
    """One connection's loop, which reads the client's events and acts on them."""

    def __init__(self, socket: Socket, session: Session) -> None:
        self._socket = socket
        self._id = _new_id("sess")
        self._send = functools.partial(_send, socket)
        self._turns = _Turns(socket, session)

    async def run(self) -> None:
        await self._send_session("session.created")
        try:
            while True:
                await self._handle(await self._socket.receive())
        except RefusalError as refusal:
            try:
                await self._turns.flush()
            except RefusalError as fault:
                await self._turns.fail(fault)
            if not refusal.is_for_idling:  # after a plain close, a client such as LiveKit's connects again
                await self._send("error", error=refusal.details)
            raise

    async def _handle(self, message: str | bytes) -> None:
        """Handles one message. A client's mistake gets an error event, and the connection stays open."""
        event_id = None
        try:
            values = json_object(message if isinstance(message, str) else "")  # so a binary message is refused
            event_id = values["event_id"] if isinstance(values.get("event_id"), str) else None
            await self._dispatch(checked(values, _Event))
        except RefusalError as refusal:
            if refusal.status not in (400, 404):  # any other, such as a limit or a fault, ends the connection
                raise
            await self._send("error", error=refusal.details | {"event_id": event_id})

    async def _dispatch(self, event: _Event) -> None:
        match event.type:
            case "input_audio_buffer.append":
                await self._turns.append(_audio(event))
            case "input_audio_buffer.commit":
                await self._turns.commit()
            case "input_audio_buffer.clear":
                await self._turns.clear()
            case "session.update":
                loaded = self._socket.client.service.models
                await self._turns.update(self._turns.session.updated(event.session or SessionChanges(), loaded))
                await self._send_session("session.updated")
            case _:
                message = f"type must be one of {', '.join(_EVENTS)}, not {quoted(event.type)}"
                raise RefusalError(400, message, param="type")

    async def _send_session(self, kind: str) -> None:
        await self._send(kind, session={"id": self._id, **self._turns.session.described()})


def _audio(event: _Event) -> bytes:
    with contextlib.suppress(ValueError):
        if event.audio is not None:
            return base64.b64decode(event.audio, validate=True)
    raise RefusalError(400, "audio must be text in base64", param="audio")


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(10)}"


@dataclass
class _Item:
    """A conversation item: one turn of speech, or the audio of one commit."""

    id: str
    start: float  # seconds into all of the client's audio
    deltas: Deltas
    is_detected: bool  # whether the VAD began it, in which case the client has been sent `speech_started`


class _Turns:
    """Divides a client's audio into items. No event can take text back, so each delta is a whole final phrase."""

    def __init__(self, socket: Socket, session: Session) -> None:
        self._client = socket.client
        self._send = functools.partial(_send, socket)
        self.session = session
        self._live: LiveStream | None = None
        self._opened_for = session  # the settings with which `_live` was opened
        self._decoder = Decoder(session.encoding)
        self._unfed: Samples = np.zeros((0, 1), np.float32)  # audio that is waiting to fill a block
        self._item: _Item | None = None  # the item in progress
        self._previous_id: str | None = None  # of the last completed item
        self._emptied_at = 0.0  # seconds into the client's audio at which its buffer was last committed or cleared

    async def update(self, session: Session) -> None:
        """Changes the settings from the next phrase on. A change of audio format ends the current phrase at once."""
        if session != self.session:
            await self._open(session)  # only to see whether the model refuses the key terms
            if session.encoding != self.session.encoding:
                await self._send_phrases(await self._finish_stream())
                self._decoder = Decoder(session.encoding)
            self.session = session

    async def append(self, data: bytes) -> None:
        self._unfed = np.concatenate([self._unfed, self._decoder.decode(data)])
        size = round(_BLOCK_SECONDS * self.session.encoding.rate)
        while len(self._unfed) >= size:
            await self._send_phrases(await self._feed(size))

    async def commit(self) -> None:
        if self._client.seconds == self._emptied_at and not (len(self._unfed) or self._item):
            message = "the buffer is empty: there is no audio to commit"
            raise RefusalError(400, message, code="input_audio_buffer_commit_empty")
        phrases = await self._finish_stream()
        await self._complete(self._item or self._begin(self._emptied_at, is_detected=False), phrases)

    async def clear(self) -> None:
        self._client.add_audio(len(self._unfed) / self.session.encoding.rate)  # discarded audio still counts as time
        self._live = None
        self._unfed = self._unfed[:0]
        self._decoder = Decoder(self.session.encoding)
        self._item = None
        self._emptied_at = self._client.seconds
        await self._send("input_audio_buffer.cleared")

    async def flush(self) -> None:
        """Sends the text of all the audio that was fed, before the server closes the connection."""
        self._unfed = self._unfed[:0]
        phrases = await self._finish_stream()
        if phrases or self._item:
            await self._complete(self._item or self._begin(self._emptied_at, is_detected=False), phrases)

    async def fail(self, refusal: RefusalError) -> None:
        if self._item:
            await self._send(f"{_TRANSCRIPTION}.failed", item_id=self._item.id, content_index=0, error=refusal.details)

    async def _open(self, session: Session) -> LiveStream:
        pause = session.silence_ms / 1000 if session.silence_ms else UTTERANCE_PAUSE
        return await open_stream(self._client, session.served, session.encoding.rate, session.keywords, pause)

    async def _feed(self, size: int) -> list[wavo.Event]:
        phrases = []
        # New settings take effect between phrases. Speech may have begun unnoticed, so its audio is handed on.
        if not self._live or (self._opened_for != self.session and self._live.stream.phrase_start is None):
            earlier = self._live
            self._live = await self._open(self.session)
            self._opened_for = self.session
            phrases = await self._live.take_over(earlier) if earlier else []
        block = self._unfed[:size]
        self._unfed = self._unfed[size:]
        phrases += await self._live.feed(block)
        await self._report_speech_start(self._live, phrases)
        return phrases

    async def _finish_stream(self) -> list[wavo.Event]:
        phrases = await self._feed(len(self._unfed)) if len(self._unfed) else []
        live = self._live
        self._live = None
        return phrases + await live.finish() if live else phrases

    async def _report_speech_start(self, live: LiveStream, phrases: Sequence[wavo.Event]) -> None:
        start = phrases[0].start if phrases else live.stream.phrase_start
        # Without `silence_ms`, the client marks the turns itself, and is not told when speech starts.
        if self.session.silence_ms and not self._item and start is not None:
            item = self._begin(live.offset + start, is_detected=True)
            await self._send("input_audio_buffer.speech_started", item_id=item.id, audio_start_ms=_ms(item.start))

    async def _send_phrases(self, phrases: Sequence[wavo.Event]) -> None:
        if not (phrases or self._item):
            return
        item = self._item or self._begin(self._emptied_at, is_detected=False)
        if self.session.silence_ms and (not self._live or self._live.stream.phrase_start is None):
            await self._complete(item, phrases)  # the server detects the turns, and nobody is speaking now
        else:
            await self._send_deltas(item, phrases)

    def _begin(self, start: float, is_detected: bool) -> _Item:
        self._item = _Item(_new_id("item"), start, Deltas(self.session.served.language), is_detected)
        return self._item

    async def _send_deltas(self, item: _Item, phrases: Sequence[wavo.Event]) -> None:
        for phrase in phrases:
            await self._send(f"{_TRANSCRIPTION}.delta", item_id=item.id, content_index=0, delta=item.deltas.add(phrase))

    async def _complete(self, item: _Item, phrases: Sequence[wavo.Event]) -> None:
        now = self._client.seconds
        previous = self._previous_id
        self._item = None
        self._previous_id = item.id
        self._emptied_at = now
        if item.is_detected:
            await self._send("input_audio_buffer.speech_stopped", item_id=item.id, audio_end_ms=_ms(now))
        await self._send("input_audio_buffer.committed", item_id=item.id, previous_item_id=previous)
        message = {"id": item.id, "object": "realtime.item", "type": "message", "role": "user", "status": "completed"}
        for kind in ("conversation.item.added", "conversation.item.done"):
            await self._send(kind, previous_item_id=previous, item=message | {"content": [{"type": "input_audio"}]})
        await self._send_deltas(item, phrases)
        await self._send(
            f"{_TRANSCRIPTION}.completed",
            item_id=item.id,
            content_index=0,
            transcript=item.deltas.text,
            languages=[{"code": code} for code in item.deltas.heard or [item.deltas.language]],
            usage={"type": "duration", "seconds": round(now - item.start, 3)},
        )


def _ms(seconds: float) -> int:
    return round(1000 * seconds)
