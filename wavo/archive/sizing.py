"""How many workers a machine gets, and which cores and GPU each of them has."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import psutil

from wavo.archive.backlog import Counts
from wavo.backends import Auto, Device, checked_device, is_automatic, list_adapters, may_have_gpu
from wavo.backends.cpu import usable_processors
from wavo.backends.webgpu.adapters import Adapter
from wavo.errors import DeviceError

MAX_WORKERS = 256
_CORES_EACH = 2  # for each worker, by default; beyond that, more workers gain more than more threads
_WORTHWHILE_BYTES = 4 << 20  # the least size of recordings that repays the cost of starting a worker
_WORKING_BYTES = 800 << 20  # a worker's memory besides the weights: caches, audio that is read ahead, and Python
_MOST_ON_A_GPU = 4  # workers
_GPU_BYTES = 6 << 30  # a GPU's assumed memory, since WebGPU does not report it; `auto` copes if there is less
_GPU_WORKING_BYTES = 1200 << 20  # the GPU memory that a worker needs besides the weights


class Allotment(NamedTuple):
    """What one worker runs on."""

    device: Device
    threads: int | None


def allotments_for(
    workers: int | None, device: str, threads: int | None, model_bytes: int, due: Counts
) -> list[Allotment]:
    """The device and threads of each worker; by default, as many as help and fit. `due` is the listing so far."""
    count = workers or _useful_workers(threads, model_bytes, due)
    if due.is_whole:  # the listing has ended, so there need be no more workers than recordings
        count = max(min(count, due.due), 1)
    gpus = []
    if count > 1 and (is_automatic(device) or device == "gpu"):
        with contextlib.suppress(DeviceError):  # the workers will get the same error, and report it
            gpus = list(gpus_for(device))
    uses_gpu = gpus or not (is_automatic(device) or device == "cpu")
    if not workers and uses_gpu:
        count = min(count, max(len(gpus), 1) * workers_on_a_gpu(model_bytes))
    wanted = checked_device(device)  # an `Auto` stays one below, so that it can still fall back to the CPU
    devices: list[Device] = [wanted._replace(gpu=gpu) if isinstance(wanted, Auto) else gpu for gpu in gpus] or [device]
    if count == 1:
        return [Allotment(devices[0], threads)]
    cores = usable_processors()
    shares = [max((cores + number) // count, 1) for number in range(count)]  # the cores, divided as evenly as can be
    return [Allotment(devices[number % len(devices)], threads or share) for number, share in enumerate(shares)]


def workers_on_a_gpu(model_bytes: int) -> int:
    """How many workers share a GPU. One cannot keep a large GPU busy, as all its host work shares one interpreter."""
    return min(max(_GPU_BYTES // (model_bytes + _GPU_WORKING_BYTES), 1), _MOST_ON_A_GPU)


def gpus_for(device: str) -> dict[int, Adapter]:
    """The GPUs to use, by their index in `wavo devices`. A GPU is listed once for each API, so only one API is used."""
    if device == "cpu" or (is_automatic(device) and not may_have_gpu()):
        return {}
    adapters = list_adapters()  # best first; those of the same API and kind as the first are used
    best = [(adapter.api, adapter.kind) for adapter in adapters[:1] if device == "gpu" or not adapter.is_software]
    return {index: adapter for index, adapter in enumerate(adapters) if (adapter.api, adapter.kind) in best}


def _useful_workers(threads: int | None, model_bytes: int, due: Counts) -> int:
    limits = (
        usable_processors() // (threads or _CORES_EACH),
        _free_memory() // (model_bytes + _WORKING_BYTES),
        due.due_bytes // _WORTHWHILE_BYTES,
        round(due.due_bytes / max(due.largest_bytes, 1)),  # more would take cores from the longest recording
    )
    return max(min(limits), 1)


def _free_memory() -> int:
    free: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no container, or "max"
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free
