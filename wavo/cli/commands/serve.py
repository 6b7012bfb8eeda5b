"""`wavo serve`: checks the options, opens the ports, loads the models and runs the server."""

import argparse
import contextlib
import functools
import logging
import math
import os
import re
import socket
import warnings
from collections.abc import Callable, Sequence

import wavo
from wavo.cli import options
from wavo.cli.terminal import console
from wavo.serve.settings import Access, Limits

_LOOPBACK = "127.0.0.1"


def add_serve_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", "--model", action="append", help="a name, file or checkpoint; repeat it for more, the default first"
    )
    options.add_device_arguments(parser)
    parser.add_argument("--host", default=_LOOPBACK, help=f"the address to listen on (default: {_LOOPBACK})")
    parser.add_argument("--port", type=_port, default=8000, metavar="N", help="default: 8000; 0 takes any that is free")
    parser.add_argument("--wyoming-port", type=_port, metavar="N", help="also serve Home Assistant; usually 10300")
    parser.add_argument("--wyoming-host", metavar="HOST", help=f"it has no key, so the default is always {_LOOPBACK}")

    group = parser.add_argument_group("who may use it")
    keys = group.add_mutually_exclusive_group()
    keys.add_argument("--api-key", metavar="KEY", help="that clients must send (default: WAVO_API_KEY)")
    keys.add_argument("--no-api-key", action="store_true", help="let in anyone who can reach --host")
    group.add_argument(
        "--allow-host",
        action="append",
        type=_host,
        default=[],
        metavar="NAME",
        help="another name by which clients call it",
    )
    group.add_argument(
        "--allow-origin", action="append", type=_origin, default=[], metavar="URL", help="a web site that may call it"
    )

    group = parser.add_argument_group("limits")
    for flag, kind, default, subject in (
        ("--max-upload-mb", float, 1000, "the size of an upload"),
        ("--max-audio-minutes", float, 360, "the length of a recording, or of a live stream"),
        ("--max-requests", int, 32, "uploads under way"),
        ("--max-live", int, 16, "live streams"),
        ("--timeout", float, 30, "seconds that a client may keep it waiting"),
        ("--max-idle-minutes", float, 120, "how long a live client that answers pings may be muted"),
    ):
        group.add_argument(
            flag, type=_positive(kind), default=default, metavar="N", help=f"{subject} (default: {default})"
        )


def run_serve(arguments: argparse.Namespace) -> None:
    try:
        from wavo.serve import guard, models, server
        from wavo.serve.service import Service
    except ModuleNotFoundError as error:
        raise wavo.WavoError(
            f'it needs {error.name}; install wavo with its extra, as in `pip install ".[serve]"`'
        ) from error
    if arguments.wyoming_host and arguments.wyoming_port is None:
        raise wavo.UsageError("--wyoming-host needs --wyoming-port")
    is_local = guard.is_loopback(arguments.host)
    own_names = [] if is_local else [arguments.host, socket.gethostname(), f"{socket.gethostname()}.local"]
    hosts = [guard.host_name(name) for name in own_names + arguments.allow_host]
    access = Access(api_key=_api_key(arguments, is_local), hosts=hosts, origins=arguments.allow_origin)

    with contextlib.ExitStack() as stack:
        http = stack.enter_context(server.listen(arguments.host, arguments.port))  # fails before a model loads
        wyoming = None
        if arguments.wyoming_port is not None:
            wyoming = stack.enter_context(server.listen(arguments.wyoming_host or _LOOPBACK, arguments.wyoming_port))
        stack.enter_context(console.showing_log(logging.DEBUG if arguments.verbose else logging.INFO))
        # Warnings about a client's upload, stream, prompt or form are of no use in the server's log.
        warnings.filterwarnings("ignore", r"(upload\S*|the stream): |the prompt ", wavo.WavoWarning)
        logging.getLogger("python_multipart").addHandler(logging.NullHandler())
        device = "auto-gpu" if arguments.device == "auto" else arguments.device  # auto-gpu waits for the GPU to open
        loaded = []
        for name in arguments.model or [None]:  # None loads the default model
            served = models.Served(functools.partial(wavo.load, name, device, threads=arguments.threads))
            loaded.append(stack.enter_context(contextlib.closing(served)))
            if [each.id for each in loaded].count(served.id) > 1:
                raise wavo.UsageError(f"two models have the id {served.id}; clients could not tell them apart")
        on_ready = functools.partial(_announce, [served.id for served in loaded], http, wyoming)
        server.Server(Service(loaded, _limits(arguments)), access, wyoming, on_ready).run([http])


def _api_key(arguments: argparse.Namespace, is_local: bool) -> str | None:
    if arguments.no_api_key:
        return None
    key: str | None = arguments.api_key
    if key is None:
        key = os.environ.get("WAVO_API_KEY") or None
    if key is None and not is_local:
        remedy = "set WAVO_API_KEY or --api-key, or let in anyone with --no-api-key"
        raise wavo.UsageError(f"other machines can reach {arguments.host or 'every address'}; {remedy}")
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise wavo.UsageError("the API key must be ASCII with no spaces, and not empty, to fit in a header")
    return key


def _limits(arguments: argparse.Namespace) -> Limits:
    return Limits(
        upload_bytes=round(arguments.max_upload_mb * 1e6),
        audio_seconds=arguments.max_audio_minutes * 60,
        requests=arguments.max_requests,
        live=arguments.max_live,
        timeout=arguments.timeout,
        idle_seconds=arguments.max_idle_minutes * 60,
    )


def _announce(ids: Sequence[str], http: socket.socket, wyoming: socket.socket | None) -> None:
    also = f" and for Wyoming on tcp://{_address(wyoming)}" if wyoming else ""
    console.say(f"wavo: ready: {', '.join(ids)} on http://{_address(http)}{also}")


def _address(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 1 << 16):
        raise argparse.ArgumentTypeError(f"a port is from 0 to 65535, not {text!r}")
    return int(text)


def _host(text: str) -> str:
    if not re.fullmatch(r"[^/*,\s]+", text):
        raise argparse.ArgumentTypeError(f"a host is one name like example.com, with no https:// or *, not {text!r}")
    return text


def _origin(text: str) -> str:
    """The origin as a browser sends it: in lower case, with no default port or final slash."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.lower().rstrip("/"))
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise argparse.ArgumentTypeError(f"an origin is like https://example.com, with no path or *, not {text!r}")
    return origin


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        value = kind(text)
        if not 0 < value < math.inf:
            raise argparse.ArgumentTypeError(f"it must be more than 0, not {text}")
        return value

    return number
