"""What runs in a Ray worker's process. That lives from batch to batch, and its model with it."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import ray

import wavo
from wavo.archive import report, sizing
from wavo.archive.tasks import Task
from wavo.archive.worker import Answer, Load, Orders, answers
from wavo.errors import DeviceError, WavoError
from wavo.speech.transcriber import Transcriber

_loaded: dict[tuple[str, ...], Transcriber] = {}  # by the GPUs that Ray gave it


@dataclass(frozen=True, kw_only=True)
class RayOrders(Orders):
    device: str
    threads: int
    begun_ns: int
    working_folder: Path
    version: str


def transcribe_batch(load: Load, orders: RayOrders, tasks: Sequence[Task]) -> Iterator[tuple[Answer, str | None]]:
    """Each answer comes with the node's name, if it has no such recording."""
    if orders.version != wavo.__version__:
        raise WavoError(f"{_node()} has wavo {wavo.__version__}, and not {orders.version}")
    with contextlib.suppress(OSError):  # only relative paths need it
        os.chdir(orders.working_folder)
    if not report.is_current(orders.outputs.folder, orders.begun_ns):
        raise unseen(orders.working_folder / orders.outputs.folder, _node())
    try:
        for answer in answers(lambda: _model(load, orders), orders, tasks):
            is_unseen = answer.outcome.error and not os.path.exists(answer.outcome.task.source)
            yield answer, _node() if is_unseen else None
    except DeviceError:
        os._exit(1)  # a worker that has lost its GPU is as good as dead, and Ray starts another


def unseen(path: object, node: str) -> WavoError:
    return WavoError(f"{node} cannot see {path}; every node must have the recordings and the outputs at the same paths")


def _model(load: Load, orders: RayOrders) -> Transcriber:
    given = tuple(map(str, ray.get_gpu_ids()))
    if given not in _loaded:
        while _loaded:
            _loaded.popitem()[1].close()
        try:
            _loaded[given] = load(_adapter(given[0], orders.device) if given else "cpu", orders.threads)
        except DeviceError as error:
            raise WavoError(f"{_node()}: {error}") from None
    return _loaded[given]


def _adapter(gpu: str, device: str) -> int:
    """Ray hides a node's other GPUs from CUDA, but not from Vulkan or Metal."""
    indexes = sizing.gpus_for(device)
    if not indexes:
        raise DeviceError("Ray sees a GPU there, but `wavo devices` does not; install its driver, or use --device cpu")
    return indexes[int(gpu) % len(indexes) if gpu.isdecimal() else 0]


def _node() -> str:
    return f"the node {ray.util.get_node_ip_address()}"
