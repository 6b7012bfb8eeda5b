"""Keeps out other web sites, and callers without the key."""

import hashlib
import hmac
import ipaddress
import re
from urllib.parse import unquote

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from wavo.serve.refusal import RefusalError, quoted
from wavo.serve.settings import Access

_KEY_PROTOCOL = "openai-insecure-api-key."  # a browser's WebSocket has no headers, so a subprotocol holds the key
_OPEN_PATHS = re.compile(r"/|/health|/static/.*")  # these need no key


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def host_name(authority: str) -> str:
    """The host in a Host header, in lower case and without its port or IPv6 brackets."""
    return re.sub(r"^\[(.*)\](:\d+)?$|^([^:]*):\d+$", r"\1\3", authority.lower())


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            connection = HTTPConnection(scope)
            self._check_site(connection)
            self._check_key(connection)
        except RefusalError as refusal:
            await refusal.response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check_site(self, connection: HTTPConnection) -> None:
        """Checks Origin, and Host too: by DNS rebinding, another site could otherwise pass for the server's own."""
        authority = connection.headers.get("host", "").lower()
        origin = connection.headers.get("origin")
        host = host_name(authority)
        if not (is_loopback(host) or host == connection.scope["server"][0] or host in self._access.hosts):
            message = f"this server does not answer to the name {quoted(host)}; start it with --allow-host"
            raise RefusalError(403, message, code="host_not_allowed")
        if origin is not None and origin not in (f"http://{authority}", f"https://{authority}", *self._access.origins):
            message = f"pages from {quoted(origin)} may not use this server; start it with --allow-origin"
            raise RefusalError(403, message, code="origin_not_allowed")

    def _check_key(self, connection: HTTPConnection) -> None:
        if not self._access.api_key or _OPEN_PATHS.fullmatch(connection.scope["path"]):
            return
        scheme, _, token = connection.headers.get("authorization", "").partition(" ")
        offers = [token.strip()] if scheme.lower() == "bearer" else []
        protocols = connection.scope.get("subprotocols", ())
        offers += [unquote(name.removeprefix(_KEY_PROTOCOL)) for name in protocols if name.startswith(_KEY_PROTOCOL)]
        # A request gets one try: the header's key if it has one, or else that of its first such subprotocol.
        if not (offers and hmac.compare_digest(_digest(offers[0]), _digest(self._access.api_key))):
            message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
            raise RefusalError(401, message, code="invalid_api_key")


def _digest(key: str) -> bytes:
    """A fixed-length hash, so that the time of a comparison does not give away even the key's length."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
