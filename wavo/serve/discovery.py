"""Announces the Wyoming service by zeroconf, by which Home Assistant finds it."""

import contextlib
import ipaddress
import logging
import re
import socket
from collections.abc import AsyncIterator

import psutil

_TYPE = "_wyoming._tcp.local."

_log = logging.getLogger("wavo")


@contextlib.asynccontextmanager
async def announced(listener: socket.socket) -> AsyncIterator[None]:
    """Announces the socket for the block, on the networks that can reach it. On loopback, nothing is sent."""
    async with contextlib.AsyncExitStack() as stack:
        if addresses := _public_addresses(listener):
            from zeroconf import Error, ServiceInfo
            from zeroconf.asyncio import AsyncZeroconf

            port = listener.getsockname()[1]
            name = f"wavo-{re.sub('[^A-Za-z0-9-]', '-', socket.gethostname())[:40]}-{port}"
            service = ServiceInfo(_TYPE, f"{name}.{_TYPE}", port, parsed_addresses=addresses, server=f"{name}.local.")
            try:
                zeroconf = await stack.enter_async_context(AsyncZeroconf(interfaces=addresses))
                await zeroconf.async_register_service(service, allow_name_change=True)
            except (OSError, RuntimeError, Error) as error:
                _log.warning("Wyoming is not announced (%s); give Home Assistant its address by hand", error)
        yield


def _public_addresses(listener: socket.socket) -> list[str]:
    hosts = [listener.getsockname()[0]]
    if ipaddress.ip_address(hosts[0]).is_unspecified:
        entries = (entry for own in psutil.net_if_addrs().values() for entry in own)
        hosts = sorted({entry.address for entry in entries if entry.family == listener.family})
    return [host for host in hosts if not ipaddress.ip_address(host).is_loopback]
