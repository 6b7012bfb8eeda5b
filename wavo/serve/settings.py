"""The server's limits and access rules, as set on the command line."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limits:
    upload_bytes: int
    audio_seconds: float  # the longest recording, and the most audio on one live connection
    requests: int  # concurrent uploads
    live: int  # concurrent live streams
    timeout: float  # seconds that a client may keep the server waiting
    idle_seconds: float  # for which a WebSocket that answers pings may send no audio after that


@dataclass(frozen=True, kw_only=True)
class Access:
    api_key: str | None
    hosts: Sequence[str]  # names by which clients may call the server, besides its own addresses
    origins: Sequence[str]  # the origins of other web pages that may call it, besides the server's own page
