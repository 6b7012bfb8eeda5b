"""Joins a Ray cluster or starts one, and decides how large a worker is."""

import contextlib
import logging
import os
import secrets
import signal
import socket
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

from wavo.archive.sizing import gpus_for, workers_on_a_gpu
from wavo.backends.cpu import usable_processors
from wavo.backends.webgpu.adapters import visible_gpu_ids
from wavo.errors import UsageError, WavoError, reason

LOCAL = "local"  # the address that starts a cluster on this machine
_CORES_PER_WORKER = (2, 3, 4)  # the sizes to choose from; beyond them, more workers gain more than more threads
_SPARE_STORE_BYTES = 200 << 20  # room in Ray's object store besides the model
_CONNECT_SECONDS = 10


class Share(NamedTuple):
    """Cores and GPUs: those of a node, or one worker's share of them."""

    cores: int
    gpus: float

    def __str__(self) -> str:
        if self.gpus:
            return "a GPU" if self.gpus == 1 else f"1/{round(1 / self.gpus)} of a GPU"
        return f"{self.cores} {'core' if self.cores == 1 else 'cores'}"


@contextlib.contextmanager
def connected(address: str, device: str, model_bytes: int) -> Iterator[list[str]]:
    """Yields Ray's ids of the GPUs, in the order of `gpus_for`, if wavo starts the cluster and so owns them all."""
    if device not in ("auto", "gpu", "cpu"):
        raise UsageError(f"with --ray, the device is auto, gpu or cpu, not {device!r}; Ray gives each worker its GPU")
    with contextlib.ExitStack() as stack:
        options = {}
        gpu_ids: list[str] = []
        os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"  # under `uv run`, Ray would upload the current folder
        if address == LOCAL:
            os.environ.update(_private_environment(stack.enter_context(socket.socket())))
            store = model_bytes + _SPARE_STORE_BYTES
            count = len(gpus_for(device))
            visible = visible_gpu_ids()  # Ray takes its ids from these, and refuses to have more
            gpu_ids = list(map(str, range(count))) if visible is None else visible[:count]
            options = {"num_cpus": usable_processors(), "num_gpus": len(gpu_ids), "object_store_memory": store}
        elif address != "auto":
            _require_listener(address)
        import ray  # only now, since Ray reads the environment as it is imported

        on_sigterm = signal.getsignal(signal.SIGTERM)
        stack.callback(ray.shutdown)
        try:
            ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.CRITICAL, **options)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise WavoError(f"cannot use the Ray cluster {address!r}: {reason(error)}") from error
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's handler would exit before the report is settled
        yield gpu_ids


def _private_environment(unused_socket: socket.socket) -> dict[str, str]:
    """The environment of a cluster that sends nothing out, and that no other user or machine can enter."""
    unused_socket.bind(("127.0.0.1", 0))  # it never listens, so as a proxy it refuses every request
    # Even with usage statistics off, Ray asks three clouds' metadata services where it runs. The proxy stops that.
    proxy = f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
    proxies = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost"}
    return proxies | {
        **{name.upper(): value for name, value in proxies.items()},
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # even on Linux, this keeps Ray to the loopback address
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
    }


def _require_listener(address: str) -> None:
    """Raises unless something listens at `address`. Ray itself would keep trying for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.path:
            raise ValueError
    except ValueError:
        raise UsageError(f"--ray takes HOST:PORT or auto, on a node of the cluster, not {address!r}") from None
    try:
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise WavoError(f"no Ray cluster answers at {address}: {reason(error)}") from error


def share_for(device: str, threads: int | None, model_bytes: int) -> Share:
    """One worker's resources. On CPUs, it gets by default the largest of the sizes that leave fewest cores idle."""
    nodes = _nodes()
    if device == "gpu" or (device == "auto" and any(node.gpus for node in nodes)):
        # Ray fills one GPU before the next, so a GPU would stay idle if the others' workers took all the cores.
        cores_each = threads or 1
        most_by_cores = min((int(node.cores / node.gpus) // cores_each for node in nodes if node.gpus), default=1)
        workers_per_gpu = max(min(workers_on_a_gpu(model_bytes), most_by_cores), 1)
        return Share(cores_each, gpus=1 / workers_per_gpu)
    cores = [node.cores for node in nodes if node.cores]
    fitting = [size for size in _CORES_PER_WORKER if all(size <= each for each in cores)] or [1]
    return Share(threads or min(fitting, key=lambda size: (sum(each % size for each in cores), -size)), gpus=0)


def worker_count(share: Share) -> int:
    """How many workers of this size fit on the nodes that are alive now."""
    return sum(
        min(node.cores // share.cores, round(node.gpus / share.gpus) if share.gpus else node.cores) for node in _nodes()
    )


def _nodes() -> list[Share]:
    import ray

    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Share(int(each.get("CPU", 0)), int(each.get("GPU", 0))) for each in resources]
