"""What runs in a Ray worker's process. That lives from batch to batch, and its model with it."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ray

import wavo
from wavo.archive import cluster, report
from wavo.archive.outputs import Outputs
from wavo.archive.tasks import Outcome, Task
from wavo.archive.worker import Worker
from wavo.errors import DeviceError, WavoError, WavoWarning
from wavo.speech.transcriber import Transcriber

Load = Callable[[str | int, int | None], Transcriber]  # given a device and threads; it holds the weights

_loaded: dict[tuple[str, ...], Transcriber] = {}  # by the GPUs that Ray gave it


@dataclass(frozen=True, kw_only=True)
class Orders:
    """The same for every batch of a run."""

    keywords: Mapping[str, Any]
    outputs: Outputs
    device: str
    threads: int
    begun_ns: int
    working_folder: Path
    version: str


class Answer(NamedTuple):
    outcome: Outcome
    warnings: list[str]  # since the last
    unseen_by: str | None  # the node, if it has no such recording


def transcribe_batch(load: Load, orders: Orders, tasks: Sequence[Task]) -> Iterator[Answer]:
    if orders.version != wavo.__version__:
        raise WavoError(f"{_node()} has wavo {wavo.__version__}, and not {orders.version}")
    with contextlib.suppress(OSError):  # only relative paths need it
        os.chdir(orders.working_folder)
    if not report.is_current(orders.outputs.folder, orders.begun_ns):
        raise unseen(orders.working_folder / orders.outputs.folder, _node())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", WavoWarning)
        model = _model(load, orders)
        try:
            for outcome in Worker(model, orders.keywords, orders.outputs).run(tasks):
                is_unseen = outcome.error and not os.path.exists(outcome.task.source)
                told = [str(caught.pop(0).message) for _ in range(len(caught))]
                yield Answer(outcome, told, _node() if is_unseen else None)
        except DeviceError:
            os._exit(1)  # a worker that has lost its GPU is as good as dead, and Ray starts another


def unseen(path: object, node: str) -> WavoError:
    return WavoError(f"{node} cannot see {path}; every node must have the recordings and the outputs at the same paths")


def _model(load: Load, orders: Orders) -> Transcriber:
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
    indexes = cluster.gpus_for(device)
    if not indexes:
        raise DeviceError("Ray sees a GPU there, but `wavo devices` does not; install its driver, or use --device cpu")
    return indexes[int(gpu) % len(indexes) if gpu.isdecimal() else 0]


def _node() -> str:
    return f"the node {ray.util.get_node_ip_address()}"
