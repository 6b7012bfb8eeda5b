"""The WebGPU adapters of this machine, best first."""

import os
from dataclasses import dataclass, field
from typing import Any

from wavo.backends.webgpu.process import DriverProcess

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
    wanted = os.environ.get("WGPU_BACKEND_TYPE", "").lower()
    return sorted((adapter for adapter in adapters if wanted in ("", adapter.api.lower())), key=_rank)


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
