"""An upload: its form, taken within the limits, and an answer that is streamed as server-sent events."""

import asyncio
import contextlib
import json
import re
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, BinaryIO, cast

from starlette.datastructures import FormData, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from wavo.serve.refusal import RefusalError, quoted
from wavo.serve.service import MOST_KEYTERMS, IdleTimeout, Service

_SLOWEST_BYTES_PER_SECOND = 4000  # an upload that stays slower than this runs out of time
_MOST_FIELDS = MOST_KEYTERMS + 100  # each key term is a field of its own; 100 is generous for all the others
_BOOLEANS = {"": False, "false": False, "0": False, "true": True, "1": True}
_LARGEST_FIELD = 32 << 10  # bytes; fields stay in memory
# The last header stops nginx from holding events back in its buffer.
_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]

Emit = Callable[[dict[str, Any]], None]  # sends an event; an empty one is a keep-alive for proxies


class _NamedFile:
    """A file with a `name`, since telephone audio has no header and is recognised only by its extension."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self.name = name

    def __getattr__(self, attribute: str) -> object:
        return getattr(self._file, attribute)


class Form:
    """An upload's form. Only a large file goes to disk, and with no name, so even a kill leaves nothing behind."""

    def __init__(self, data: FormData) -> None:
        self._data = data

    @property
    def file(self) -> BinaryIO:
        if not isinstance(upload := self._data.get("file"), UploadFile):
            message = "a file is needed, as the part `file` of multipart/form-data; with curl, -F file=@talk.wav"
            raise RefusalError(400, message, param="file", code="missing_required_parameter")
        suffix = re.search(r"(\.[A-Za-z0-9]{1,5})?\Z", upload.filename or "")  # the extension, or nothing
        return cast(BinaryIO, _NamedFile(upload.file, f"upload{suffix[0] if suffix else ''}"))

    def texts(self, name: str) -> list[str]:
        """The non-empty values of a field, which clients may call `name[]` or `name`."""
        values = self._data.getlist(f"{name}[]") + self._data.getlist(name)
        if not all(isinstance(value, str) for value in values):
            raise RefusalError(400, f"{name} must be text, not a file", param=name)
        return [str(value) for value in values if value]

    @property
    def keyterms(self) -> list[str]:
        if any(term.lstrip().startswith('["') for term in self.texts("keywords")):
            message = "send each key term as a field keywords[] of its own, not as JSON"
            raise RefusalError(400, message, param="keywords")
        return self.texts("keywords")

    def text(self, name: str) -> str:
        values = self.texts(name)
        return values[-1].strip() if values else ""

    def flag(self, name: str) -> bool:
        value = self.text(name).lower()
        if value not in _BOOLEANS:
            raise RefusalError(400, f"{name} must be true or false, not {quoted(value)}", param=name)
        return _BOOLEANS[value]


class UploadEndpoint:
    """An ASGI endpoint that reads a form within the limits, and keeps it only while its client waits for the answer."""

    def __init__(self, service: Service, protocol: str, answer: Callable[[Service, Form], Awaitable[Response]]) -> None:
        self._service = service
        self._protocol = protocol
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond(form: Form) -> None:
            response = await self._answer(self._service, form)
            await response(scope, receive, send)

        with contextlib.suppress(ClientDisconnect), self._service.uploads.admitted(self._protocol):
            data = await self._read(scope, receive)
            try:
                await _while_connected(respond(Form(data)), receive)
            finally:
                await data.close()

    async def _read(self, scope: Scope, receive: Receive) -> FormData:
        timeout = IdleTimeout(self._service.limits.timeout)
        received = 0

        async def receive_within_limits() -> Message:
            nonlocal received
            message = await timeout.wait_for(receive())
            size = len(message.get("body", b""))
            received += size
            self._check_size(received)
            timeout.renew(size / _SLOWEST_BYTES_PER_SECOND)  # the bytes earn this many more seconds of waiting
            return message

        request = Request(scope, receive_within_limits)
        self._check_size(int(request.headers.get("content-length", 0)))
        try:
            return await request.form(max_files=1, max_fields=_MOST_FIELDS, max_part_size=_LARGEST_FIELD)
        except HTTPException as error:
            raise RefusalError(400, f"the form cannot be read: {error.detail}") from None
        except OSError as error:
            raise RefusalError(507, f"the server cannot store the upload: {error.strerror}") from None

    def _check_size(self, size: int) -> None:
        if size > (limit := self._service.limits.upload_bytes):
            message = f"the upload is larger than the limit of {limit / 1e6:g} MB"
            raise RefusalError(413, message, param="file", code="upload_too_large")


async def _while_connected(work: Awaitable[None], receive: Receive) -> None:
    async def disconnection() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working = asyncio.ensure_future(work)
    watching = asyncio.create_task(disconnection())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        working.result()
    finally:
        working.cancel()
        watching.cancel()


class EventStream(Response):
    """Server-sent events. The headers wait for the first event, so that an earlier refusal keeps its HTTP status."""

    def __init__(self, work: Callable[[Emit], Coroutine[None, None, None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()  # None means that the work has ended
        working = asyncio.create_task(self._work(events.put_nowait))
        working.add_done_callback(lambda _: events.put_nowait(None))
        try:
            if (event := await events.get()) is None:
                working.result()  # raises any refusal, while it can still set the HTTP status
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
    return f"data: {json.dumps(event)}\n\n".encode() if event else b":\n\n"  # a comment, which clients ignore
