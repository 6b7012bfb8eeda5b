"""The WebGPU adapters of this machine, best first."""

import os
from dataclasses import dataclass, field
from typing import Any

from wavo.backends.webgpu import native
from wavo.errors import DeviceError

_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "Unknown": "other", "CPU": "software"}
# Vulkan goes before DX12, whose compiler in the wgpu wheel is slow and lacks f16 and subgroups.
_APIS = ["Metal", "Vulkan", "D3D12", "OpenGL"]
_SOFTWARE_NAMES = ("llvmpipe", "softpipe", "swiftshader", "basic render")
_importing_process = os.getpid()  # wgpu hangs in any other


@dataclass(frozen=True)
class Adapter:
    name: str
    api: str
    kind: str
    driver: str
    vendor_id: int
    handle: Any = field(repr=False, compare=False)

    @property
    def is_software(self) -> bool:
        return self.kind == "software"

    def __str__(self) -> str:
        return f"{self.name} ({self.api})"


def find_adapters() -> list[Adapter]:
    """As in wgpu itself, WGPU_BACKEND_TYPE keeps to one API."""
    if _importing_process != os.getpid():
        raise DeviceError("the GPU cannot be used after a fork; start workers with multiprocessing's 'spawn'")
    adapters = [_describe(handle) for handle in native.binding().gpu.enumerate_adapters_sync()]
    wanted = os.environ.get("WGPU_BACKEND_TYPE", "").lower()
    return sorted((adapter for adapter in adapters if wanted in ("", adapter.api.lower())), key=_rank)


def _describe(handle: Any) -> Adapter:
    info = handle.info
    is_software = any(name in info["device"].lower() for name in _SOFTWARE_NAMES)
    kind = "software" if is_software else _KINDS.get(info["adapter_type"], "other")
    driver = f"{info['vendor']} {info['description']}".strip()
    return Adapter(info["device"], info["backend_type"], kind, driver, info["vendor_id"], handle)


def _rank(adapter: Adapter) -> tuple[int, int]:
    return list(_KINDS.values()).index(adapter.kind), [*_APIS, adapter.api].index(adapter.api)
