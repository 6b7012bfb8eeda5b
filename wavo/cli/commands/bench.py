"""`wavo bench`: measures load time, latency, throughput and memory, and each kernel's share of the time."""

import argparse
import contextlib
import functools
import os
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import wavo
from wavo.audio.mixing import Mono16k
from wavo.audio.recording import Recording
from wavo.audio.samples import NO_SAMPLES, SAMPLE_RATE
from wavo.backends import hardware_adapter, is_automatic
from wavo.backends.cpu import native_targets
from wavo.backends.webgpu.checked import CheckedGpu
from wavo.cli import options
from wavo.cli.terminal import console
from wavo.engine.loaded_model import scheduler_of
from wavo.errors import AudioError, DeviceError, warn
from wavo.graph.backend import Backend
from wavo.graph.weights import Floats

_CLIP_SECONDS = 30  # the most that is used of the user's file
_SAMPLE_SECONDS = 11  # the bundled sample is repeated to this length, which the figures in docs/performance.md use
_SECONDS_EACH = 3.0  # roughly how long the latency is measured for, and how long one batch should take
_LEAST_SHARE = 0.02  # without --profile, a kernel with a smaller share of the time is not listed

Row = tuple[str, str]  # a label and its value


class _Figures(NamedTuple):
    device: str
    backend: Backend
    rows: list[Row]
    latency: float  # seconds for one pass over the clip, once warm
    throughput: float  # times real time


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", metavar="FILE", help=f"speech; its first {_CLIP_SECONDS} s are used (default: a sample)"
    )
    options.add_speech_arguments(parser)
    parser.add_argument("--profile", action="store_true", help="add the time of each kernel")


def run_bench(arguments: argparse.Namespace) -> None:
    clip = _clip(arguments.file) if arguments.file else np.resize(_clip(options.SAMPLE), _SAMPLE_SECONDS * SAMPLE_RATE)
    timings: dict[str, float] = {}  # seconds, by the name of the kernel
    figures = _measure_chosen_device(arguments, clip, timings)
    rows = [("device", figures.device), *_machine_rows(figures.backend), *figures.rows]
    if figures.device != "cpu":
        rows += _compare(figures, _measure(_with_device("cpu", arguments), clip), arguments)
    total = sum(timings.values())
    slowest = sorted(timings.items(), key=lambda item: -item[1])
    if not arguments.profile:
        shares = [(spent / total, name) for name, spent in slowest if spent >= _LEAST_SHARE * total]
        rows += [("" if index else "kernels", f"{share:4.0%} {name}") for index, (share, name) in enumerate(shares)]
    console.table(rows)
    if arguments.profile:
        kernels = ((name, f"{1000 * spent:8.2f}", f"{spent / total:5.1%}") for name, spent in slowest)
        console.output("\n")
        console.table([("KERNEL", "      MS", "SHARE"), *kernels])


def _measure_chosen_device(arguments: argparse.Namespace, clip: Floats, timings: dict[str, float]) -> _Figures:
    """Measures the chosen device. Under `auto` that is a hardware GPU if one works, even one known to be slower."""
    if not is_automatic(arguments.device):
        return _measure(arguments, clip, timings)
    faults = []
    try:
        if hardware_adapter():
            return _measure(_with_device("gpu", arguments), clip, timings)
    except DeviceError as error:
        fault = f"{error}; using the CPU"
        warn(fault)
        faults.append(("warning", fault))
        timings.clear()
    figures = _measure(_with_device("cpu", arguments), clip, timings)
    return figures._replace(rows=figures.rows + faults)


def _with_device(device: str, arguments: argparse.Namespace) -> argparse.Namespace:
    return argparse.Namespace(**vars(arguments) | {"device": device})


def _measure(arguments: argparse.Namespace, clip: Floats, timings: dict[str, float] | None = None) -> _Figures:
    """Measures one device. Given `timings`, it runs one more pass that adds each kernel's seconds to them."""
    seconds = len(clip) / SAMPLE_RATE
    began = time.perf_counter()
    with options.load_speech(arguments) as model:
        load = time.perf_counter() - began
        placement = scheduler_of(model).placement
        one_pass = functools.partial(model.transcribe, clip, single_pass=True)
        first = _time(one_pass)
        warm = [_time(one_pass)]
        warm += [_time(one_pass) for _ in range(min(int(_SECONDS_EACH / warm[0]), 50))]  # at most 50 more passes
        latency = statistics.median(warm)
        copies = [clip] * min(max(int(_SECONDS_EACH / latency), 2), 256)  # a batch of 2 to 256
        throughput = len(copies) * seconds / min(_time(lambda: model.transcribe_many(copies)) for _ in range(2))
        rows = [
            ("model", Path(scheduler_of(model).name).name),
            ("load", f"{load:.2f} s"),
            ("first call", f"{1000 * first:.0f} ms for {seconds:.1f} s of audio"),
            ("warm latency", f"{1000 * latency:.1f} ms, one pass (median of {len(warm)})"),
            ("batch throughput", f"{console.times_real_time(throughput)} ({len(copies)} copies, with voice detection)"),
            ("memory", _memory(placement.backend)),
        ]
        if timings is not None:
            placement.backend.timings = timings  # the back end times its kernels while this is set
            one_pass()
        return _Figures(model.device, placement.backend, rows, latency, throughput)


def _compare(gpu: _Figures, cpu: _Figures, arguments: argparse.Namespace) -> list[Row]:
    beside = f"{1000 * cpu.latency:.1f} ms warm, {console.times_real_time(cpu.throughput)} in a batch"
    rows = [("CPU beside it", beside)]
    # The verdict is kept for later runs, so it is not taken from a CPU whose threads were set for this one.
    if isinstance(gpu.backend, CheckedGpu) and not gpu.backend.adapter.is_software and not arguments.threads:
        is_slower = gpu.throughput < cpu.throughput
        gpu.backend.remember_if_slower(is_slower)
        verdict = f"takes the {'CPU' if is_slower else 'GPU'} for this model, as it is faster in a batch"
        failure = gpu.backend.records.failure
        rows.append(("auto", f"cannot remember which is faster: {failure}" if failure else verdict))
    return rows


def _machine_rows(backend: Backend) -> list[Row]:
    rows = [("wavo", f"{wavo.__version__}, {platform.system()} {platform.machine()}, {os.cpu_count()} CPUs")]
    with contextlib.suppress(DeviceError):  # there are no native kernels, and `wavo doctor` says why
        best = native_targets()[0]
        rows.append(("processor", f"{best.processor}, {best.name} kernels"))
    if isinstance(backend, CheckedGpu):
        adapter = backend.adapter
        rows.append(("driver", f"{adapter.driver or 'unknown'}; {adapter.kind}; wgpu {adapter.wgpu_version}"))
    return rows


def _clip(path: str) -> Floats:
    mono = Mono16k(path, channel=None)
    blocks = [NO_SAMPLES]
    for block in Recording(path, SAMPLE_RATE).blocks():
        blocks.append(mono.push(block))
        if sum(map(len, blocks)) >= _CLIP_SECONDS * SAMPLE_RATE:
            break
    clip = np.concatenate([*blocks, mono.flush()])[: _CLIP_SECONDS * SAMPLE_RATE]
    if len(clip) < SAMPLE_RATE // 2:
        raise AudioError(f"{path}: too short to measure")
    return clip


def _time(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _memory(backend: Backend) -> str:
    held = ", ".join(f"{name} {console.megabytes(size)}" for name, size in backend.memory()._asdict().items())
    apart = ", without the driver's own" if isinstance(backend, CheckedGpu) else ""
    return f"{held}; peak memory of the process {console.peak_memory()}{apart}"
