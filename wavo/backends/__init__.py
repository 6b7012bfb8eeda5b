"""Chooses the back end that a `device` argument names."""

from __future__ import annotations

import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from wavo.errors import DeviceError, UsageError

if TYPE_CHECKING:  # the GPU's process imports this package, and has no use for NumPy
    from wavo.backends.webgpu.adapters import Adapter
    from wavo.graph.backend import Backend

_GPU_NODES = ("dri", "nvidia*", "dxg", "mali*", "kgsl*", "galcore")  # patterns of GPU drivers' files in /dev

_log = logging.getLogger("wavo")


class Auto(NamedTuple):
    """The device "auto" or "auto-gpu", with the GPU to try: a worker may be given one of several."""

    gpu: int = 0  # its index in `wavo devices`
    at_once: bool = False  # true for "auto-gpu": wait for the GPU to open, and do not begin on the CPU


Device = str | int | Auto
_AUTOMATIC: dict[Device, Device] = {"auto": Auto(), "auto-gpu": Auto(at_once=True)}


def checked_device(device: Device) -> Device:
    if isinstance(device, bool) or not isinstance(device, Device) or device == "":
        raise UsageError(f"device must be 'auto', 'gpu', 'cpu', or an adapter's index or name, not {device!r}")
    return _AUTOMATIC.get(device, device)


def is_automatic(device: Device) -> bool:
    return isinstance(_AUTOMATIC.get(device, device), Auto)


def open_gpu(device: Device, model: str = "") -> Backend | None:
    """Opens the GPU that `device` names, or returns None for the CPU. `model` is the key to its saved timings."""
    if device == "cpu":
        return None
    adapter = hardware_adapter(device.gpu) if isinstance(device, Auto) else _choose(str(device))
    if not adapter:
        return None
    from wavo.backends.webgpu import checked

    if isinstance(device, Auto) and checked.is_slower_than_cpu(adapter, model):
        _log.info("%s was slower than the CPU in `wavo bench`", adapter)
        return None
    return checked.open_checked(adapter, model)


def hardware_adapter(index: int = 0) -> Adapter | None:
    """Returns the adapter at `index` (0 is the best), or None if it is missing or is a software one."""
    adapters = list_adapters()[index:] if may_have_gpu() else []
    return adapters[0] if adapters and not adapters[0].is_software else None


def list_adapters() -> list[Adapter]:
    from wavo.backends.webgpu.adapters import find_adapters

    return find_adapters()


def may_have_gpu() -> bool:
    """Whether loading the drivers is worth its time. Linux reaches every GPU through a device node."""
    return sys.platform != "linux" or any(any(Path("/dev").glob(pattern)) for pattern in _GPU_NODES)


def _choose(device: str) -> Adapter:
    adapters = list_adapters()
    if not adapters:
        raise DeviceError(f"device {device!r}: no WebGPU adapter was found; install a GPU driver, or use 'cpu'")
    if device == "gpu":
        return adapters[0]
    if device.isdecimal() and len(device) < 3:  # a longer number is part of a name, as in "4060"
        matches = adapters[int(device) :]
    else:
        matches = [adapter for adapter in adapters if device.lower() in str(adapter).lower()]
    if not matches:
        known = "; ".join(f"{index}: {adapter}" for index, adapter in enumerate(adapters))
        raise DeviceError(f"device {device!r} is not auto, gpu, cpu or one of the adapters ({known})")
    return matches[0]
