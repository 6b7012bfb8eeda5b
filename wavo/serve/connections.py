"""Drops a connection that sends no request, or reads no answer. uvicorn would keep either for ever."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


class WatchedConnection(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._look(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def _look(self, seen: object) -> None:
        """It goes on after an upgrade, when the transport has a WebSocket for its protocol."""
        unsent = self.transport.get_write_buffer_size()
        is_idle = self.transport.get_protocol() is self and (not self.cycle or self.cycle.response_complete)
        standing = (self.cycle, unsent) if unsent or is_idle else None
        if standing and standing == seen:
            self.transport.abort()
        elif unsent or not self.transport.is_closing():
            self._next_look: asyncio.TimerHandle = self.loop.call_later(self.timeout_keep_alive, self._look, standing)
