"""Workers on Ray: what runs in each, and the dispatcher that hands them batches."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

import wavo
from wavo.archive import cluster, report, sizing
from wavo.archive.backlog import Backlog
from wavo.archive.tasks import MOST_DEATHS, Outcome, Task
from wavo.archive.worker import Answer, Load, Orders, answers
from wavo.backends import Auto, Device
from wavo.backends.webgpu.adapters import NVIDIA
from wavo.errors import DeviceError, WavoError, warn
from wavo.speech.transcriber import Transcriber

_BATCHES_EACH = 2  # for each worker: one runs and one waits, so that no worker waits for the dispatcher
_POLL_SECONDS = 0.2
_COUNT_SECONDS = 5.0  # between counts of the cluster's workers
_NVIDIA_DRIVER = "/proc/driver/nvidia"
_DIED = (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError, ray.exceptions.OutOfMemoryError)

_log = logging.getLogger("wavo")
_loaded: dict[tuple[str, ...], Transcriber] = {}  # a worker's model, kept between batches, by the GPUs that Ray gave it


@dataclass(frozen=True, kw_only=True)
class RayOrders(Orders):
    device: str
    threads: int
    own_gpu_ids: Sequence[str]  # as `cluster.connected` gives them
    begun_ns: int  # when the run began, by which a node checks that it sees this run's report
    working_folder: Path  # the dispatcher's
    version: str  # the dispatcher's version of wavo


def transcribe_batch(load: Load, orders: RayOrders, tasks: Sequence[Task]) -> Iterator[tuple[Answer, str | None]]:
    """Runs in a Ray worker. Yields each answer, with the node's name if the recording is missing on this node."""
    if orders.version != wavo.__version__:
        raise WavoError(f"{_node()} has wavo {wavo.__version__}, and not {orders.version}")
    with contextlib.suppress(OSError):  # only relative paths need it
        os.chdir(orders.working_folder)
    if not report.is_current(orders.outputs.folder, orders.begun_ns):
        raise _not_visible_error(orders.working_folder / orders.outputs.folder, _node())
    try:
        for answer in answers(lambda: _model(load, orders), orders, tasks):
            is_missing = answer.outcome.error and not os.path.exists(answer.outcome.task.source)
            yield answer, _node() if is_missing else None
    except DeviceError:
        os._exit(1)  # a worker that has lost its GPU is as good as dead, and Ray starts another


def _not_visible_error(path: object, node: str) -> WavoError:
    return WavoError(f"{node} cannot see {path}; every node must have the recordings and the outputs at the same paths")


def _model(load: Load, orders: RayOrders) -> Transcriber:
    gpu_ids = tuple(map(str, ray.get_gpu_ids()))
    if gpu_ids not in _loaded:
        while _loaded:
            _loaded.popitem()[1].close()
        try:
            _loaded[gpu_ids] = load(_device_for(gpu_ids[0], orders) if gpu_ids else "cpu", orders.threads)
        except DeviceError as error:
            raise WavoError(f"{_node()}: {error}") from None  # a DeviceError would only have the worker replaced
    return _loaded[gpu_ids]


def _device_for(gpu_id: str, orders: RayOrders) -> Device:
    """The GPU that Ray has given. If that cannot be told from the others, no GPU is taken."""
    gpus = sizing.gpus_for(orders.device)
    is_nvidia = any(adapter.vendor_id == NVIDIA for adapter in gpus.values())
    if is_nvidia:  # the list has only what Ray has left in CUDA_VISIBLE_DEVICES
        given = list(gpus)
    elif gpu_id in orders.own_gpu_ids:
        given = list(gpus)[orders.own_gpu_ids.index(gpu_id) :][:1]
    else:  # where NVIDIA's driver is loaded, Ray means one of its GPUs
        given = list(gpus) if gpu_id == "0" and not os.path.exists(_NVIDIA_DRIVER) else []
    if len(given) == 1:
        return Auto(given[0], at_once=True) if orders.device == "auto" else given[0]
    advice = "in a container, add graphics to NVIDIA_DRIVER_CAPABILITIES; elsewhere, install its Vulkan driver"
    problem = (
        f"wavo cannot tell which adapter is Ray's GPU {gpu_id}"
        if gpus
        else f"Ray sees a GPU and Vulkan does not; {advice}"
    )
    if orders.device != "auto":
        raise DeviceError(problem)
    warn(f"{_node()} uses its CPU: {problem}")
    return "cpu"


def _node() -> str:
    return f"the node {ray.util.get_node_ip_address()}"


@dataclass
class _Batch:
    unfinished: list[Task]
    deaths: int  # of workers that had its files; after the first, each file is a batch by itself


class Dispatcher:
    """Hands a backlog to Ray in batches. Ray places them; the files of a worker that dies are sent again."""

    def __init__(self, load: Load, orders: RayOrders, share: cluster.Share) -> None:
        self._shared = ray.put(load), ray.put(orders)  # Ray brings each to a node once
        self._share = share
        # By default, Ray would end a GPU's worker after each batch. With any retries, it would retry for ever a batch
        # that its memory monitor kills.
        remote = ray.remote(num_cpus=share.cores, num_gpus=share.gpus, max_calls=0, max_retries=0)
        self._function = remote(transcribe_batch)
        self._batches: dict[Any, _Batch] = {}  # by Ray's generator of the batch's answers
        self._workers = -1  # how many fit on the cluster; -1 until they are first counted
        self._counted_at = -_COUNT_SECONDS  # so that the first count is due at once

    def run(self, backlog: Backlog) -> Iterator[Outcome]:
        while self._batches or backlog.wait():
            self._fill(backlog)
            streams = list(self._batches)
            ray.wait(streams, timeout=_POLL_SECONDS)  # waits for any one; the next line takes all that are ready
            for stream in ray.wait(streams, num_returns=len(streams), timeout=0)[0]:
                yield from self._receive(stream)

    def _fill(self, backlog: Backlog) -> None:
        capacity = _BATCHES_EACH * max(self._count_workers(), 1)
        while len(self._batches) < capacity:
            if not (tasks := backlog.take_batch(capacity)):
                return
            self._submit(tasks, deaths=0)

    def _count_workers(self) -> int:
        if time.monotonic() > self._counted_at + _COUNT_SECONDS:
            count = cluster.worker_count(self._share)
            self._counted_at = time.monotonic()
            if count != self._workers and count:
                _log.info("running on Ray: %d %s of %s", count, "worker" if count == 1 else "workers", self._share)
            elif count != self._workers:
                warn(f"no node of the cluster has {self._share} for a worker; waiting for one to join")
            self._workers = count
        return self._workers

    def _submit(self, tasks: list[Task], deaths: int) -> None:
        self._batches[self._function.remote(*self._shared, tasks)] = _Batch(tasks.copy(), deaths)

    def _receive(self, stream: Any) -> Iterator[Outcome]:
        try:
            (outcome, warnings), missing_on = ray.get(next(stream))
        except StopIteration:
            del self._batches[stream]
        except _DIED:
            yield from self._on_death(self._batches.pop(stream))
        except ray.exceptions.RayError as error:
            raise _explained(error) from None
        else:
            if missing_on and os.path.exists(outcome.task.source):
                raise _not_visible_error(outcome.task.source, missing_on)
            self._batches[stream].unfinished.remove(outcome.task)
            for message in warnings:
                warn(message)
            yield outcome

    def _on_death(self, batch: _Batch) -> Iterator[Outcome]:
        """Resubmits a batch's unfinished files one by one. Ray would retry them all, and give all up because of one."""
        for task in batch.unfinished:
            if batch.deaths + 1 == MOST_DEATHS:
                yield task.given_up()
            else:
                self._submit([task], batch.deaths + 1)


def _explained(error: Exception) -> WavoError:
    cause = getattr(error, "cause", error)
    if isinstance(cause, WavoError):
        return cause
    last_line = str(cause).strip().rpartition("\n")[2]
    remedy = "; install wavo[ray] on every node" if "No module named" in str(cause) else ""
    return WavoError(f"a worker failed: {last_line}{remedy}")
