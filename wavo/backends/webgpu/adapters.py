"""The WebGPU adapters of this machine, best first."""

import collections
import itertools
import os
from dataclasses import dataclass, field
from typing import Any

from wavo.backends.webgpu.process import DriverProcess

NVIDIA = 0x10DE  # its vendor id

_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "Unknown": "other", "CPU": "software"}
# Vulkan goes before DX12, whose compiler in the wgpu wheel is slow and lacks f16 and subgroups.
_APIS = ["Metal", "Vulkan", "D3D12", "OpenGL"]
_SOFTWARE_NAMES = ("llvmpipe", "softpipe", "swiftshader", "basic render")  # software, whatever type they report


@dataclass(frozen=True)
class Adapter:
    name: str
    api: str
    kind: str  # one of the values of _KINDS, which lists the best first
    driver: str
    vendor_id: int
    features: frozenset[str]
    wgpu_version: str
    index: int  # its place in wgpu's own list
    spare_processes: list[DriverProcess] = field(repr=False, compare=False)  # the process that listed it, until reused

    @property
    def is_software(self) -> bool:
        return self.kind == "software"

    def __str__(self) -> str:
        return f"{self.name} ({self.api})"


def find_adapters() -> list[Adapter]:
    """Returns the adapters, best first. As in wgpu itself, WGPU_BACKEND_TYPE limits them to one API."""
    spare = [DriverProcess()]
    infos, _ = spare[0].ask("list_adapters")
    adapters = [_describe(info, index, spare) for index, info in enumerate(infos)]
    if (visible := visible_gpu_ids()) is not None and any(adapter.vendor_id == NVIDIA for adapter in adapters):
        (vulkan, cuda), _ = spare[0].ask("identify")
        adapters = _without_hidden(adapters, visible, vulkan, cuda)
    wanted = os.environ.get("WGPU_BACKEND_TYPE", "").lower()
    return sorted((adapter for adapter in adapters if wanted in ("", adapter.api.lower())), key=_rank)


def visible_gpu_ids() -> list[str] | None:
    """The entries of CUDA_VISIBLE_DEVICES, by which Ray, Slurm and users give out NVIDIA's GPUs, if it is set."""
    if (value := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    entries = (entry.strip() for entry in value.split(","))
    return list(itertools.takewhile(lambda entry: entry.isdecimal() or entry.startswith(("GPU-", "MIG-")), entries))


def _without_hidden(
    adapters: list[Adapter], visible: list[str], vulkan: list[tuple[str, str]], cuda: list[str] | None
) -> list[Adapter]:
    """Drops each of NVIDIA's adapters that is not known to be visible. Their drivers hide GPUs from CUDA alone."""
    on_vulkan = [adapter for adapter in adapters if adapter.api == "Vulkan"]
    is_same_list = [adapter.name for adapter in on_vulkan] == [name for name, _ in vulkan]
    uuids = {adapter.index: uuid for adapter, (_, uuid) in zip(on_vulkan, vulkan, strict=True)} if is_same_list else {}
    if cuda is None and all(entry.startswith("GPU-") for entry in visible):
        cuda = [entry.removeprefix("GPU-").replace("-", "").lower() for entry in visible]  # or their beginnings
    counts = collections.Counter(adapter.api for adapter in adapters if adapter.vendor_id == NVIDIA)
    are_all_visible = len(set(visible if cuda is None else cuda)) >= max(counts.values())

    def is_visible(adapter: Adapter) -> bool:
        if cuda is not None and adapter.index in uuids:
            return uuids[adapter.index].startswith(tuple(cuda))
        return are_all_visible

    return [adapter for adapter in adapters if adapter.vendor_id != NVIDIA or is_visible(adapter)]


def _describe(info: dict[str, Any], index: int, spare: list[DriverProcess]) -> Adapter:
    is_software = any(name in info["device"].lower() for name in _SOFTWARE_NAMES)
    kind = "software" if is_software else _KINDS.get(info["adapter_type"], "other")
    driver = f"{info['vendor']} {info['description']}".strip()
    features = frozenset(info["features"])
    return Adapter(
        info["device"], info["backend_type"], kind, driver, info["vendor_id"], features, info["wgpu"], index, spare
    )


def _rank(adapter: Adapter) -> tuple[int, int]:
    return list(_KINDS.values()).index(adapter.kind), [*_APIS, adapter.api].index(adapter.api)  # unknown APIs go last
