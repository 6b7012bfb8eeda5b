"""How long the server waits for one client."""

import asyncio
import time
from collections.abc import Awaitable
from typing import TypeVar

from wavo.serve.gate import stopping
from wavo.serve.refusal import RefusalError

T = TypeVar("T")

_GRACE_SECONDS = 3.0  # for a speaker to end a command, when the server is to stop


class Patience:
    """Waiting uses it up, and what the client sends earns it back. So a trickle runs out of it, as silence does."""

    def __init__(self, seconds: float) -> None:
        self._most = self._left = seconds
        self._timeout: asyncio.Timeout | None = None
        self._is_ending = False

    def earn(self, seconds: float) -> None:
        if not self._is_ending:
            self._left = min(self._left + seconds, self._most)

    def end_soon(self) -> None:
        self._is_ending, self._left = True, min(self._left, _GRACE_SECONDS)
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(asyncio.get_running_loop().time() + self._left)

    async def wait_for(self, client: Awaitable[T]) -> T:
        began = time.monotonic()
        try:
            async with asyncio.timeout(self._left) as self._timeout:
                return await client
        except TimeoutError:
            message = f"too little audio came for {self._most:g} s"
            raise stopping() if self._is_ending else RefusalError(408, message, code="timeout") from None
        finally:
            self._timeout, self._left = None, self._left - (time.monotonic() - began)
