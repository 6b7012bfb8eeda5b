"""Makes the test machine's adapter pass for a hardware GPU, and has it or its driver misbehave."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from wavo import backends
from wavo.backends.webgpu import adapters, shader
from wavo.engine import placement


def as_hardware():
    return [replace(adapter, kind="integrated") for adapter in adapters.find_adapters()]


@pytest.fixture
def hardware(monkeypatch):
    """So that `auto` takes it, and at once, as for a large model."""
    monkeypatch.setattr(placement, "LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(backends, "may_have_gpu", lambda: True)
    monkeypatch.setattr(backends, "list_adapters", as_hardware)
    return as_hardware()[0]


@pytest.fixture
def fresh_cache(monkeypatch, tmp_path, tiny_path):
    monkeypatch.setenv("WAVO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def faulty_loader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loader")
    real = subprocess.check_output(["gcc", "-print-file-name=libvulkan.so.1"], text=True).strip()
    source = Path(__file__).with_name("faulty_vulkan.c")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", f'-DLOADER="{real}"', "-o", folder / "libvulkan.so.1", source], check=True
    )
    return folder


@pytest.fixture
def fault(faulty_loader, monkeypatch, tmp_path):
    """Sets the fault of every GPU that is opened from now on; `faulty_vulkan.c` lists them."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(faulty_loader), prepend=os.pathsep)
    monkeypatch.setenv("WAVO_TEST_FAULT", str(tmp_path / "fault"))
    monkeypatch.setenv("WGPU_BACKEND_TYPE", "Vulkan")
    return (tmp_path / "fault").write_text


def miscompile(monkeypatch, old, new):
    build = shader.build
    monkeypatch.setattr(
        shader, "build", lambda *kernel: replace(built := build(*kernel), source=built.source.replace(old, new))
    )
