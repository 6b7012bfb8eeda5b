"""The routes that only the web page uses. Unlike OpenAI's, they give confidences, progress and partial phrases."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, structs
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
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


_RATE = 16000  # of `Transcriber.iter_samples`
_PURPOSES = {  # by the start of a model's name
    "default": "Fast for English, and reads 98 other languages with Whisper.",
    "moonshine-tiny": "The fastest, with the most errors. For live captions on a slow machine.",
    "moonshine": "Fast, and good for clear speech in its one language.",
    "parakeet": "The fewest errors in 25 European languages. For interviews, and text that will be published.",
    "whisper-large": "Few errors in 99 languages, but slow without a GPU.",
    "whisper": "Reads 99 languages, and translates them into English.",
}


class _Settings(Struct):
    model: str | None = None
    language: str | None = None
    keyterms: list[str] = []
    translates: bool = False
    speakers: bool | int = False
    split_channels: bool = False
    track: int | None = None
    channel: int | None = None
    rate: Annotated[int, Meta(ge=8000, le=384_000)] = 16000  # of live audio

    def resolved(self, service: Service, is_live: bool = False) -> tuple[models.Served, dict[str, Any]]:
        """The model, and the keywords for it."""
        languages = self.language.split(",") if self.language else []
        task = "translate" if self.translates else "transcribe"
        served = models.find(service.models, self.model, languages, task)
        of_recording = {name: getattr(self, name) for name in ("speakers", "split_channels", "track", "channel")}
        return served, served.keywords(self.keyterms, languages, task=task) | ({} if is_live else of_recording)


async def file(request: Request) -> Response:
    if not (path := _FILES.get(request.path_params.get("name", "index.html"))):
        raise RefusalError(404, "the page has no such file")
    headers = {"Content-Security-Policy": _CSP, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}
    return Response(path.read_bytes(), headers=headers, media_type=_TYPES[path.suffix])


async def list_models(service: Service, request: Request) -> Response:
    def described(served: models.Served) -> dict[str, object]:
        name = "default" if served.hands_over else served.id
        purpose = next((text for start, text in _PURPOSES.items() if name.startswith(start)), _PURPOSES[served.family])
        return {"id": served.id, "purpose": purpose, "languages": served.languages, "tasks": served.tasks}

    return JSONResponse(list(map(described, service.models)))


async def transcribe(service: Service, form: Form) -> Response:
    file = form.file  # taken now, so that a missing file is refused before the response begins
    served, keywords = _settings_of(form).resolved(service)

    async def stream(emit: Emit) -> None:
        transcript = await service.transcribe(
            served,
            file,
            keywords,
            word_timestamps=True,
            on_progress=lambda done, total: emit({"done": done, "total": total}),
            on_segment=lambda segment: emit({"segment": asdict(segment)}),
        )
        about = replace(transcript, segments=[], source=None).to_dict()
        turns = [{"start": each.start, "speaker": each.speaker} for each in transcript.segments if each.speaker]
        emit({"about": about, "turns": turns if keywords["speakers"] else []})  # voices are told apart only now

    return EventStream(stream)


async def audio(service: Service, form: Form) -> Response:
    """The recording as it is read, in 16-bit samples. A browser's decoder may seek badly, or play another track."""
    served, keywords = _settings_of(form).resolved(service)
    model = await served.model()
    with served.using(model):
        blocks = model.iter_samples(form.file, **keywords)
        first = await asyncio.to_thread(next, blocks, np.zeros(0, np.float32))  # a refusal can still have its status

    def encoded() -> Iterator[bytes]:
        samples_left = service.limits.audio_seconds * _RATE
        with contextlib.suppress(wavo.AudioError):  # the transcription reports it, and what came before can be played
            for block in itertools.chain([first], blocks):
                yield np.rint(32767 * block.clip(-1, 1)).astype("<i2").tobytes()
                if (samples_left := samples_left - len(block)) <= 0:
                    return

    return StreamingResponse(encoded(), media_type="application/octet-stream")


def _settings_of(form: Form) -> _Settings:
    settings = checked(json_object(form.text("settings") or "{}"), _Settings)
    return structs.replace(settings, keyterms=form.keyterms)  # they may be too many for one field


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
        settings = checked(json_object(str(await socket.receive())), _Settings)
        served, keywords = settings.resolved(socket.client.service, is_live=True)
        decoder = Decoder(Encoding("PCM_16", settings.rate))
        live = await open_stream(socket.client, served, settings.rate, keywords, pause=None, partials=True)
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
