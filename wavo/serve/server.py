"""Listens, serves until a signal, and then finishes what is running."""

import asyncio
import functools
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

import uvicorn

import wavo
from wavo.serve import wyoming
from wavo.serve.app import make_app
from wavo.serve.connections import WatchedConnection
from wavo.serve.service import Service
from wavo.serve.settings import Access
from wavo.serve.sockets import LARGEST_MESSAGE


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4, if it has that
        listener = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise wavo.WavoError(f"cannot listen on {host}, port {port}: {cause}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio sets it only on sockets of its own
    return listener


class Server(uvicorn.Server):
    def __init__(
        self, service: Service, access: Access, wyoming_socket: socket.socket | None, on_ready: Callable[[], None]
    ) -> None:
        config = uvicorn.Config(
            make_app(service, access),
            http=WatchedConnection,
            ws="websockets-sansio",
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
        self._service, self._wyoming_socket, self._on_ready = service, wyoming_socket, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        limits = self._service.limits  # each client may block a thread
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(limits.live + limits.requests + 1))
        await super().startup(sockets)
        if self._wyoming_socket:
            answer = functools.partial(wyoming.answer, self._service)
            self.servers.append(await asyncio.start_server(answer, sock=self._wyoming_socket, limit=1 << 20))
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would cut WebSockets off in the middle of a phrase."""
        self._service.stop()
        await self._service.streams.until_empty()
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            os._exit(130)  # there is nothing to save, and uvicorn would take an exception for a request's
        self.should_exit = True
