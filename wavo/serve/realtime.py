"""WebSocket /v1/realtime, for transcription."""

import base64
import functools

from starlette.websockets import WebSocket

from wavo.serve import models
from wavo.serve.fields import Fields
from wavo.serve.realtime_session import Session
from wavo.serve.realtime_turns import Turns, new_id
from wavo.serve.refusal import RefusalError
from wavo.serve.service import Service
from wavo.serve.sockets import Socket, converse

_EVENTS = ("session.update", "input_audio_buffer.append", "input_audio_buffer.commit", "input_audio_buffer.clear")


async def answer(service: Service, websocket: WebSocket) -> None:
    session = Session(models.find(service.models, websocket.query_params.get("model")))
    await converse(service, websocket, "realtime", lambda socket: _Conversation(socket, session).run())


async def _tell(socket: Socket, kind: str, /, **fields: object) -> None:
    await socket.send({"type": kind, "event_id": new_id("event"), **fields})


class _Conversation:
    def __init__(self, socket: Socket, session: Session) -> None:
        self._socket, self._id = socket, new_id("sess")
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
            event = Fields.parse(message if isinstance(message, str) else "")
            event_id = event.get("event_id", "") or None
            await self._obey(event)
        except RefusalError as refusal:
            if refusal.status not in (400, 404):
                raise
            await self._tell("error", error=refusal.details | {"event_id": event_id})

    async def _obey(self, event: Fields) -> None:
        match event.get("type", ""):
            case "input_audio_buffer.append":
                await self._turns.append(_audio(event))
            case "input_audio_buffer.commit":
                await self._turns.commit()
            case "input_audio_buffer.clear":
                await self._turns.clear()
            case "session.update":
                loaded = self._socket.speaker.service.models
                await self._turns.update(self._turns.session.updated(event.within("session"), loaded))
                await self._describe("session.updated")
            case _:
                raise event.refusal("type", f"must be one of {', '.join(_EVENTS)}")

    async def _describe(self, kind: str) -> None:
        await self._tell(kind, session={"id": self._id, **self._turns.session.described()})


def _audio(event: Fields) -> bytes:
    try:
        return base64.b64decode(event.values["audio"], validate=True)
    except (KeyError, TypeError, ValueError):
        raise RefusalError(400, "audio must be text in base64", param="audio") from None
