"""The routes that only the web page uses. Unlike OpenAI's, they give confidences, progress and partial phrases."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.websockets import WebSocket

import wavo
from wavo.serve import models
from wavo.serve.live import Decoder, Encoding, LiveStream, Socket, open_stream, serve_websocket
from wavo.serve.refusal import RefusalError, checked, json_object, one_of
from wavo.serve.rendering import rendered
from wavo.serve.service import Service
from wavo.serve.uploads import Emit, EventStream, Form

_CSP = "default-src 'self'; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_TYPES = {".html": "text/html; charset=utf-8", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir() if path.suffix in _TYPES}


class _LiveSettings(Struct):
    model: str | None = None
    rate: Annotated[int, Meta(ge=8000, le=384_000)] = 16000
    keywords: list[str] | None = None  # key terms


async def file(request: Request) -> Response:
    if not (path := _FILES.get(request.path_params.get("name", "index.html"))):
        raise RefusalError(404, "the page has no such file")
    headers = {"Content-Security-Policy": _CSP, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
    return Response(path.read_bytes(), headers=headers, media_type=_TYPES[path.suffix])


async def transcribe(service: Service, form: Form) -> Response:
    file = form.file  # taken now, so that a missing file is refused before the response begins
    served = models.find(service.models, form.text("model"))
    keywords = served.keywords(form.keyterms)

    async def stream(emit: Emit) -> None:
        transcript = await service.transcribe(
            served,
            file,
            keywords,
            word_timestamps=True,
            on_progress=lambda done, total: emit({"done": done, "total": total}),
            on_segment=lambda segment: emit({"segment": asdict(segment)}),
        )
        emit({"duration": transcript.duration, "notices": list(map(asdict, transcript.notices))})

    return EventStream(stream)


async def render(service: Service, form: Form) -> Response:
    """Converts a transcript that the user may have corrected. `read_transcript` times the corrected words."""
    output_format = one_of(wavo.OUTPUT_FORMATS + wavo.DOCUMENT_FORMATS, "format", form.text("format"))
    try:
        async with service.renderers:
            return Response(await rendered(form.file, output_format), media_type="application/octet-stream")
    except wavo.WavoError as error:
        raise RefusalError(400, str(error)) from None


async def listen(service: Service, websocket: WebSocket) -> None:
    await serve_websocket(service, websocket, "page", _caption)


async def _caption(socket: Socket) -> None:
    """Captions live audio. The page sends its settings, more audio after each reply, and a text message to end."""
    live = None
    try:
        # `str` makes a binary message into text that is no JSON, so it is refused.
        settings = checked(json_object(str(await socket.receive())), _LiveSettings)
        served = models.find(socket.client.service.models, settings.model)
        decoder = Decoder(Encoding("PCM_16", settings.rate))
        keywords = served.keywords(settings.keywords or [])
        rate = decoder.encoding.rate
        live = await open_stream(socket.client, served, rate, keywords, pause=None, partials=True)
        await socket.send({"events": []})  # the first reply, which tells the page to start sending audio
        while isinstance(message := await socket.receive(), bytes):
            await socket.send({"events": list(map(asdict, await live.feed(decoder.decode(message))))})
        await _finish(socket, live)
    except RefusalError as refusal:
        await socket.send({"error": refusal.details})
        if live and refusal.code != "device_failed":  # the last phrase is still sent, if the model can run
            await _finish(socket, live)
        raise


async def _finish(socket: Socket, live: LiveStream) -> None:
    events = list(map(asdict, await live.finish()))
    await socket.send({"events": events, "notices": list(map(asdict, live.stream.notices))})
