"""A response of server-sent events."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from wavo.serve.refusal import RefusalError

Emit = Callable[[dict[str, Any]], None]  # an empty event only shows a proxy that the work goes on

_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class EventStream(Response):
    """It begins with the first event, so that a refusal until then has its own status."""

    def __init__(self, work: Callable[[Emit], Coroutine[None, None, None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
        working = asyncio.create_task(self._work(events.put_nowait))
        working.add_done_callback(lambda _: events.put_nowait(None))
        try:
            if (event := await events.get()) is None:
                working.result()
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            while event is not None:
                await send({"type": "http.response.body", "body": _encoded(event), "more_body": True})
                event = await events.get()
            await send({"type": "http.response.body", "body": _ending(working)})
        finally:
            working.cancel()


def _ending(finished: asyncio.Task[None]) -> bytes:
    try:
        finished.result()
    except RefusalError as refusal:
        return _encoded({"error": refusal.details})
    return b"data: [DONE]\n\n"


def _encoded(event: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(event)}\n\n".encode() if event else b":\n\n"
