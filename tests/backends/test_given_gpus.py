"""wavo takes no GPU that it was not given."""

import os
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest

from wavo import DeviceError, WavoWarning
from wavo.archive import ray_workers, sizing
from wavo.backends import Auto
from wavo.backends.webgpu import adapters
from wavo.backends.webgpu.process import DriverProcess

# CUDA's driver, on a machine where it numbers the Vulkan adapter second, after a card that Vulkan does not list.
CUDA = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = (strlen(getenv("CUDA_VISIBLE_DEVICES")) + 1) / 2; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = getenv("CUDA_VISIBLE_DEVICES")[2 * ordinal] - '0'; return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memcpy(uuid, device == 1 ? UUID : "another graphics", 16); return 0; }
"""


@pytest.fixture(scope="module")
def software():
    """Mesa's adapter, and its UUID."""
    ((name, uuid),), _ = DriverProcess().ask("identify")[0]
    (adapter,) = (each for each in adapters.find_adapters() if each.api == "Vulkan")
    assert name == adapter.name and bytes.fromhex(uuid).startswith(b"mesa")
    return adapter, uuid


@pytest.fixture
def listed(software, monkeypatch):
    """Mesa's adapter passes for NVIDIA's."""
    monkeypatch.setattr(adapters, "NVIDIA", software[0].vendor_id)
    monkeypatch.setenv("WGPU_BACKEND_TYPE", "Vulkan")
    return lambda visible: monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible) or len(adapters.find_adapters())


def test_numbers_are_cudas_own(software, listed, tmp_path, monkeypatch):
    uuid = "".join(f"\\x{byte:02x}" for byte in bytes.fromhex(software[1]))
    command = ["gcc", "-shared", "-fPIC", f'-DUUID="{uuid}"', "-o", tmp_path / "libcuda.so.1", "-xc", "-"]
    subprocess.run(command, input=CUDA, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    assert list(map(listed, ["0", "1", "0,1"])) == [0, 1, 1]


def test_uuids_need_no_cuda(software, listed):
    assert list(map(listed, [f"GPU-{software[1][:8]}-{software[1][8:12]}", "GPU-12345678", "", "-1"])) == [1, 0, 0, 0]


@pytest.fixture
def device_for(software, monkeypatch):
    def choose(gpu_id, vendors, own=(), device="auto"):
        gpus = {index: replace(software[0], vendor_id=vendor) for index, vendor in enumerate(vendors)}
        monkeypatch.setattr(sizing, "gpus_for", lambda device: gpus)
        monkeypatch.setattr(ray_workers, "_node", lambda: "the node")
        return ray_workers._device_for(gpu_id, SimpleNamespace(device=device, own_gpu_ids=own))

    return choose


def test_a_ray_worker_takes_its_own_gpu_or_none(device_for):
    amd = 0x1002
    assert device_for("GPU-1234", [adapters.NVIDIA]) == Auto(0, at_once=True)
    assert [device_for(each, [amd, amd], ["1", "3"], "gpu") for each in "13"] == [0, 1]
    with pytest.warns(WavoWarning, match="uses its CPU: wavo cannot tell"):
        assert device_for("1", [amd, amd]) == "cpu"
    with pytest.warns(WavoWarning, match="NVIDIA_DRIVER_CAPABILITIES"):
        assert device_for("0", []) == "cpu"
    with pytest.raises(DeviceError, match="NVIDIA_DRIVER_CAPABILITIES"):
        device_for("0", [], device="gpu")
