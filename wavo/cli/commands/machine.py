"""`wavo devices` and `wavo doctor`: listing and checking this machine's processors, microphones and models."""

import argparse
import importlib.metadata
import os
import platform
import threading
import warnings
from pathlib import Path

import numpy as np

import wavo
from wavo import models
from wavo.audio.microphone import Microphone, microphones
from wavo.backends import cpu, list_adapters
from wavo.cli.options import SAMPLE
from wavo.cli.terminal import console
from wavo.errors import DeviceError, ModelError, WavoError, reason
from wavo.formats.gguf import read_gguf
from wavo.fs import cache_folder
from wavo.hub import installed
from wavo.hub.catalog import CATALOG

_PACKAGES = ("numpy", "wgpu", "av", "soundfile", "sounddevice", "soxr", "gguf", "tokenizers", "huggingface_hub")
_ENV_PREFIXES = ("WAVO_", "WGPU_", "VK_", "OPENBLAS_", "OMP_", "HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_HOME")


def add_devices_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "--device and --mic take an index or a part of a name from these lists."


def run_devices(arguments: argparse.Namespace) -> None:
    console.output("Devices (--device)\n")
    rows = [("", "cpu", _describe_cpu(), "")]
    try:
        rows += [("", str(index), str(adapter), adapter.kind) for index, adapter in enumerate(list_adapters())]
    except WavoError as error:
        rows.append(("", "-", str(error), ""))
    console.table(rows)

    console.output("\nMicrophones (--mic)\n")
    try:
        inputs: list[tuple[str, ...]] = [
            ("", str(mic["index"]), mic["name"], f"{mic['default_samplerate']:.0f} Hz", "default" * mic["is_default"])
            for mic in microphones()
        ]
    except WavoError as error:
        console.table([("", error)])
    else:
        console.table(inputs or [("", "none found")])


def _describe_cpu() -> str:
    try:
        return f"{cpu.native_targets()[0].name} kernels, threads: {cpu.thread_count()}"
    except DeviceError:
        return "NumPy"


def add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The exit status is 1 if kernels compute wrongly or a model does not run. Attach the output to a bug report."
    )


def run_doctor(arguments: argparse.Namespace) -> int:
    _describe_system()
    failures = _check_cpu() + _check_adapters() + _check_models()
    _check_microphone()
    return int(failures > 0)


def _report(line: str) -> None:
    console.table([("", line)])


def _describe_system() -> None:
    console.output("System\n")
    _report(
        f"wavo {wavo.__version__}, Python {platform.python_version()}, {platform.platform()}, {os.cpu_count()} CPUs"
    )
    _report(", ".join(f"{name} {_version(name)}" for name in _PACKAGES))
    for name in sorted(name for name in os.environ if name.startswith(_ENV_PREFIXES)):
        _report(f"{name}={'(hidden)' if name.endswith('_KEY') else os.environ[name]}")  # reports get pasted in public


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(missing)"


def _check_cpu() -> int:
    """Checks the native targets, best first, until one passes. Returns how many failed."""
    console.output("\nCPU\n")
    try:
        targets = cpu.native_targets()
    except DeviceError as error:
        _report(f"no native kernels: {error}; NumPy takes over, and is several times slower")
        return 0
    _report(f"{targets[0].processor}, llvmlite {importlib.metadata.version('llvmlite')}, threads: {cpu.thread_count()}")
    for index, target in enumerate(targets):
        faults = cpu.check_thoroughly(target)
        _report(f"{target.name} kernels: {_verdict(faults)}")
        if not faults:
            return index  # all the targets before this one failed
    _report("NumPy takes over, and is several times slower")
    return len(targets)


def _verdict(faults: list[str]) -> str:
    return "FAILED: " + "; ".join(faults) if faults else "ok"


def _check_adapters() -> int:
    console.output("\nGPUs\n")
    try:
        adapters = list_adapters()
    except WavoError as error:
        _report(str(error))
        return 1
    from wavo.backends.webgpu import checked

    failures = 0
    for index, adapter in enumerate(adapters):
        _report(f"{index}: {adapter}, {adapter.kind}, driver {adapter.driver or 'unknown'}")
        for portable in (True, False):  # without the GPU's optional features, and then with them
            try:
                faults = checked.check(adapter, portable, thorough=True)
            except DeviceError as error:
                faults = [str(error)]
            kernels = "portable kernels" if portable else "with optional features"
            _report(f"   {kernels}: {_verdict(faults)}")
            failures += len(faults)
    if all(adapter.is_software for adapter in adapters):
        _report("no hardware GPU was found; wavo uses the CPU")
    return failures


def _check_models() -> int:
    console.output(f"\nModels (converted ones are kept in {cache_folder()})\n")
    named = [installed.find(entry, name) for entry in CATALOG.values() for name in entry.types]  # None if absent
    paths = dict.fromkeys([*filter(None, named), *sorted(cache_folder().glob("models/*.gguf"))])
    failures = 0
    for path in paths:
        try:
            _report(f"{path.name}: ok, says {_try_model(path)[:44]!r}")  # the start of the text is enough
        except ModelError as error:
            _report(f"FAILED: {error}; remove it, and it will be fetched or converted again")
            failures += 1
        except Exception as error:  # a dependency that has changed can raise anything
            _report(f"FAILED: {path.name}: {type(error).__name__}: {reason(error)}")
            failures += 1
    if not paths:
        _report("none yet")
    return failures


def _try_model(path: Path) -> str:
    """Runs a model as its commands would, and returns the text that it gives."""
    file = read_gguf(path)
    if file.architecture in models.TEXT:
        with wavo.LanguageModel.load(path) as text_model:
            if file.text("tokenizer.chat_template", ""):
                return text_model.chat([{"role": "user", "content": "Hello"}], max_tokens=4).text
            return text_model.generate("Once", max_tokens=4).text
    with wavo.load(path) as model, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*words may be missing")  # the model may not know the sample's language
        return model.transcribe(SAMPLE).text


def _check_microphone() -> None:
    console.output("\nMicrophone\n")
    try:
        with Microphone(None) as microphone:
            threading.Timer(1.0, microphone.stop).start()
            peak = max((float(np.abs(block.samples).max()) for block in microphone.blocks()), default=0.0)
    except WavoError as error:
        _report(str(error))
    else:
        silent = "only digital silence; is it muted, or is a permission missing?"
        _report(f"{microphone.name}: " + (f"ok, peak {20 * np.log10(peak):.0f} dBFS" if peak else silent))
