"""What the two WebSocket routes share."""

import contextlib
import json
from collections.abc import Awaitable, Callable

from starlette.websockets import WebSocket, WebSocketDisconnect

from wavo.serve.live import Speaker
from wavo.serve.refusal import RefusalError
from wavo.serve.service import Service

LARGEST_MESSAGE = 21 << 20  # OpenAI's 15 MiB of audio, in base64
_POLICY_VIOLATION, _SERVICE_RESTART = 1008, 1012


class Socket:
    def __init__(self, websocket: WebSocket, speaker: Speaker) -> None:
        self._websocket, self.speaker = websocket, speaker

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
