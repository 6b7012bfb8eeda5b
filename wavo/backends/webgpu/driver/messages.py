"""What both ends of the pipe to the GPU's process share: messages, and a watchdog for slow ones."""

import contextlib
import json
import queue
import struct
from typing import IO, Any

_SIZES = struct.Struct("<QQ")  # the bytes of a message's JSON, and of its payload


def head(value: object, payload_size: int) -> bytes:
    """Returns all of a message but its payload. A message is two sizes, a JSON value, and then any bytes."""
    text = json.dumps(value).encode()
    return _SIZES.pack(len(text), payload_size) + text


def receive(pipe: IO[bytes]) -> tuple[Any, bytes]:
    text_size, payload_size = _SIZES.unpack(_read(pipe, _SIZES.size))
    return json.loads(_read(pipe, text_size)), _read(pipe, payload_size)


def _read(pipe: IO[bytes], size: int) -> bytes:
    if len(data := pipe.read(size)) < size:
        raise EOFError
    return data


class Watchdog:
    """Notices a request that lasts too long. Each end of the pipe has one, since either process may outlive the other.

    It counts its own sleeps, not the clock's seconds, so that a machine that was suspended is not taken for hung.
    """

    def __init__(self) -> None:
        self.request: object = None  # the request in progress, or None; its owner sets it to a new object for each
        self.is_overdue = False
        self._stops: queue.SimpleQueue[None] = queue.SimpleQueue()

    def watch(self, deadline: int) -> None:
        """Blocks until `stop` is called, or until one request has lasted `deadline` seconds."""
        seen, seconds = None, 0
        while seconds < deadline:
            with contextlib.suppress(queue.Empty):
                return self._stops.get(timeout=1)
            seconds = seconds + 1 if seen is not None and self.request is seen else 0
            seen = self.request
        self.is_overdue = True
        return None

    def stop(self) -> None:
        self._stops.put(None)
