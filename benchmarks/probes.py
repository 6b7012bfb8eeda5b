"""Measurements of the engine that are each made in a process of their own, on this checkout or on another.

`python probes.py NAME MODEL FILE...` prints JSON. It imports only wavo, so that it can run beside either.
"""

import dataclasses
import json
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import soundfile

import wavo
from wavo.backends.native import pool, program, stages
from wavo.backends.webgpu.backend import LARGE_BUDGET, WebGpuBackend

_BLOCK = 1600  # 0.1 s
_HAS_RUNNERS = hasattr(program.NativeProgram, "submit")


def host(model_path: str, *paths: str) -> dict[str, float]:
    """The processor time of all threads, less that in machine code; and the runs whose results the host needs.

    The code above the back ends is the same for both, so it runs on the CPU's, with a large GPU's budget and steps.
    """
    recordings = list(map(_read, paths))
    if _HAS_RUNNERS:
        _finish_every_run()
    model = wavo.load(model_path, "cpu", threads=1)
    backend: Any = model._scheduler.placement.backend
    backend.budget, backend.steps_per_run = LARGE_BUDGET, WebGpuBackend.steps_per_run
    model.transcribe_many(recordings)  # a long job's rate is the one that counts, and it has its buffers already
    in_kernels, launching, waits = list[float](), list[float](), list[object]()
    mine = threading.local()

    def timed(work: Callable[..., None], *arguments: object) -> None:
        began = time.thread_time()
        work(*arguments)
        mine.in_kernel = time.thread_time() - began
        in_kernels.append(mine.in_kernel)

    def counted(run: Callable[..., object], own: Any, *arguments: object) -> object:
        began, result = time.thread_time(), run(own, *arguments)
        if own._backend is backend:
            launching.append(time.thread_time() - began - mine.in_kernel)
            waits.extend(own._outputs[:1])
        return result

    _wrap(pool._Job, "work", timed)
    _wrap(program.NativeProgram, "submit" if _HAS_RUNNERS else "run", counted)
    began = time.process_time()
    model.transcribe_many(recordings)
    seconds = time.process_time() - began - sum(in_kernels)
    return {"python_seconds": seconds, "above_the_back_end": seconds - sum(launching), "waits": len(waits)}


def _finish_every_run() -> None:
    """As a GPU does: it cannot stop when one search is over."""
    kernel: Any = vars(stages)["BeamStep"]

    def body(self: Any, record: Any, number: Any, previous: Any, scratch: Any) -> None:
        kernel._from_record(self, record, number, previous, scratch)

    body.__annotations__ = kernel._from_record.__annotations__
    vars(stages)["BeamStep"] = dataclasses.dataclass(frozen=True)(type("WholeRuns", (kernel,), {"_from_record": body}))


def ten_minutes(model_path: str, *paths: str) -> dict[str, float]:
    model = wavo.load(model_path, "cpu")
    model.transcribe(paths[0], end=30)
    began = time.perf_counter()
    model.transcribe_many(paths)
    return {"seconds": time.perf_counter() - began}


def feed(model_path: str, clip: str, *paths: str) -> dict[str, float]:
    """The slowest `feed` of a clip at a microphone's pace: alone, and then beside the model's first long file."""
    model = wavo.load(model_path, "cpu")
    samples, long = np.pad(_read(clip), (0, 16000)), np.concatenate(list(map(_read, paths)))

    def slowest() -> float:
        stream, began, times = model.stream(), time.perf_counter(), []
        for start in range(0, len(samples), _BLOCK):
            time.sleep(max(began + start / 16000 - time.perf_counter(), 0))
            called = time.perf_counter()
            stream.feed(samples[start : start + _BLOCK])
            times.append(1000 * (time.perf_counter() - called))
        return max(times)

    slowest()
    alone = slowest()
    file = threading.Timer(0.2, model.transcribe, [long])
    file.start()
    beside = slowest()
    while file.is_alive():  # the caches may grow at any time
        beside = max(beside, slowest())
    return {"alone_ms": alone, "beside_ms": beside}


def _read(path: str) -> Any:
    return soundfile.read(path, dtype="float32")[0]


def _wrap(owner: type, name: str, wrapper: Callable[..., object]) -> None:
    method = getattr(owner, name)
    setattr(owner, name, lambda *arguments: wrapper(method, *arguments))


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
