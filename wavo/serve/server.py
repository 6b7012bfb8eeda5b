"""The server: its routes, its listening sockets, and how it stops."""

import asyncio
import contextlib
import functools
import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

import prometheus_client
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame

import wavo
from wavo.serve import discovery, models, page, realtime, transcriptions, wyoming
from wavo.serve.guard import Guard
from wavo.serve.live import IS_ALIVE, LARGEST_MESSAGE
from wavo.serve.refusal import RefusalError, quoted
from wavo.serve.service import Service
from wavo.serve.settings import Access
from wavo.serve.uploads import UploadEndpoint

_LONGEST_PING_SECONDS = 20  # proxies drop a connection that is quiet for a minute


class _WatchedConnection(H11Protocol):
    """Drops a connection that sends no request, or reads no answer. uvicorn would keep either for ever."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._check(previous_state=None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def _check(self, previous_state: object) -> None:
        """Aborts if nothing has moved since the last check. The checks go on after an upgrade to a WebSocket."""
        unsent = self.transport.get_write_buffer_size()  # bytes; below, `cycle` is uvicorn's latest request
        is_idle = self.transport.get_protocol() is self and (not self.cycle or self.cycle.response_complete)
        state = (self.cycle, unsent) if unsent or is_idle else None  # None if there is nothing to watch for
        if state and state == previous_state:
            self.transport.abort()
        elif unsent or not self.transport.is_closing():  # closing waits for unsent bytes, so it can hang too
            self._next_check: asyncio.TimerHandle = self.loop.call_later(self.timeout_keep_alive, self._check, state)


class _PingedSocket(WebSocketsSansIOProtocol):
    """Lets the application ask whether the client still answers pings, which ASGI does not tell."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._answered_at = self.loop.time()
        self.app_state = {**self.app_state, IS_ALIVE: self._is_alive}

    def handle_pong(self, event: Frame) -> None:
        self._answered_at = self.loop.time()
        super().handle_pong(event)

    def _is_alive(self) -> bool:
        return self.loop.time() - self._answered_at < self.config.timeout_keep_alive


def _make_app(service: Service, access: Access) -> ASGIApp:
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
        Route("/page/models", functools.partial(page.list_models, service)),
        Route("/page/audio", UploadEndpoint(service, "page", page.audio), methods=["POST"]),
        Route("/page/transcribe", UploadEndpoint(service, "page", page.transcribe), methods=["POST"]),
        Route("/page/render", UploadEndpoint(service, "page", page.render), methods=["POST"]),
        WebSocketRoute("/page/listen", functools.partial(page.listen, service)),
    ]
    handlers = dict.fromkeys((RefusalError, HTTPException, Exception), _error_response)
    guarded = Guard(Starlette(routes=routes, exception_handlers=handlers), access)
    if not access.origins:
        return guarded
    exposed = ["Retry-After", "Wavo-Notices"]  # the headers that another site's script may read
    return CORSMiddleware(guarded, access.origins, ["GET", "POST"], allow_headers=["*"], expose_headers=exposed)


async def _error_response(connection: HTTPConnection, error: Exception) -> Response:
    if isinstance(error, RefusalError):
        return error.response()
    if isinstance(error, HTTPException):
        response = RefusalError(error.status_code, f"{error.detail}: {quoted(connection.scope['path'])}").response()
        response.headers.update(error.headers or {})
        return response
    return RefusalError(500, "wavo has a fault; its log says where").response()


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # prefers IPv4
        listener = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]  # drops the address that Python appends
        raise wavo.WavoError(f"cannot listen on {host}, port {port}: {cause}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets of its own
    return listener


class Server(uvicorn.Server):
    """Serves HTTP and Wyoming until a signal comes, and then finishes the requests that are running."""

    def __init__(
        self, service: Service, access: Access, wyoming_socket: socket.socket | None, on_ready: Callable[[], None]
    ) -> None:
        config = uvicorn.Config(
            _make_app(service, access),
            http=_WatchedConnection,
            ws=_PingedSocket,
            ws_ping_interval=min(service.limits.timeout / 3, _LONGEST_PING_SECONDS),
            ws_max_size=LARGEST_MESSAGE,
            ws_per_message_deflate=False,  # audio hardly shrinks, and a small message could swell to the largest
            ws_ping_timeout=None,  # an answer may wait behind minutes of audio
            timeout_keep_alive=service.limits.timeout,  # type: ignore[arg-type]
            lifespan="off",
            proxy_headers=False,
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
        )
        super().__init__(config)
        self._service = service
        self._wyoming_socket = wyoming_socket
        self._on_ready = on_ready
        self._until_shutdown = contextlib.AsyncExitStack()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        limits = self._service.limits  # every client may block a thread, so the pool has one for each, and a spare
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(limits.live + limits.requests + 1))
        await super().startup(sockets)
        if self._wyoming_socket:
            answer = functools.partial(wyoming.answer, self._service)  # `limit`, below, is the longest line in bytes
            self.servers.append(await asyncio.start_server(answer, sock=self._wyoming_socket, limit=1 << 20))
            await self._until_shutdown.enter_async_context(discovery.announced(self._wyoming_socket))
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Lets the live streams end first, since uvicorn would cut WebSockets off in the middle of a phrase."""
        self._service.stop()
        await self._until_shutdown.aclose()
        await self._service.streams.until_empty()
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:  # this is a second signal, and nothing needs saving
            os._exit(130)  # not an exception, which uvicorn would report as the failure of a request
        self.should_exit = True
