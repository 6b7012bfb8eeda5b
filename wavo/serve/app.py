"""The routes."""

import functools
import time

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.types import ASGIApp

from wavo.serve import models, page, realtime, transcriptions
from wavo.serve.guard import Guard
from wavo.serve.refusal import RefusalError, quoted
from wavo.serve.service import Service
from wavo.serve.settings import Access
from wavo.serve.uploads import UploadEndpoint


def make_app(service: Service, access: Access) -> ASGIApp:
    started = int(time.time())

    def described(served: models.Served) -> dict[str, object]:
        return {"id": served.id, "object": "model", "created": started, "owned_by": "wavo", "language": served.language}

    async def list_models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(described, service.models))})

    async def one_model(request: Request) -> Response:
        return JSONResponse(described(models.find(service.models, request.path_params["name"])))

    async def health(request: Request) -> Response:
        if service.uploads.is_closed or not all(served.is_ready for served in service.models):
            raise RefusalError(503, "the server is stopping, or loading a model anew")
        return JSONResponse({"status": "ok"})

    async def metrics(request: Request) -> Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    translate = functools.partial(transcriptions.answer, task="translate")
    routes = [
        Route("/v1/audio/transcriptions", UploadEndpoint(service, "rest", transcriptions.answer), methods=["POST"]),
        Route("/v1/audio/translations", UploadEndpoint(service, "rest", translate), methods=["POST"]),
        WebSocketRoute("/v1/realtime", functools.partial(realtime.answer, service)),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", one_model),
        Route("/health", health),
        Route("/metrics", metrics),
        Route("/", page.file),
        Route("/static/{name}", page.file),
        Route("/page/transcribe", UploadEndpoint(service, "page", page.transcribe), methods=["POST"]),
        Route("/page/render", UploadEndpoint(service, "page", page.render), methods=["POST"]),
        WebSocketRoute("/page/listen", functools.partial(page.listen, service)),
    ]
    handlers = dict.fromkeys((RefusalError, HTTPException, Exception), _error_response)
    guarded = Guard(Starlette(routes=routes, exception_handlers=handlers), access)
    if not access.origins:
        return guarded
    exposed = ["Retry-After", "Wavo-Notices"]
    return CORSMiddleware(guarded, access.origins, ["GET", "POST"], allow_headers=["*"], expose_headers=exposed)


async def _error_response(connection: HTTPConnection, error: Exception) -> Response:
    if isinstance(error, RefusalError):
        return error.response()
    if isinstance(error, HTTPException):
        response = RefusalError(error.status_code, f"{error.detail}: {quoted(connection.scope['path'])}").response()
        response.headers.update(error.headers or {})
        return response
    return RefusalError(500, "wavo has a fault; its log says where").response()
