"""What goes through the pipes to the GPU's process and back: a JSON value, with any bytes after it."""

import json
import struct
from typing import IO, Any

_SIZES = struct.Struct("<QQ")


def head(value: object, payload_size: int) -> bytes:
    """All of a message but its payload."""
    text = json.dumps(value).encode()
    return _SIZES.pack(len(text), payload_size) + text


def receive(pipe: IO[bytes]) -> tuple[Any, bytes]:
    text_size, payload_size = _SIZES.unpack(_read(pipe, _SIZES.size))
    return json.loads(_read(pipe, text_size)), _read(pipe, payload_size)


def _read(pipe: IO[bytes], size: int) -> bytes:
    if len(data := pipe.read(size)) < size:
        raise EOFError
    return data
