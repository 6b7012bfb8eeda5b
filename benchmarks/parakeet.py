"""Parakeet on the CPU: its speed beside transcribe.cpp on the same file and cores, its products, and its memory."""

import argparse
import functools
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import soundfile

from benchmarks import peaks
from benchmarks.engines import Engine, TranscribeCpp, Wavo, in_turns, read
from benchmarks.manifests import JFK, read_manifest
from benchmarks.process import peak_mib
from wavo.backends.native import NativeBackend
from wavo.engine.loaded_model import scheduler_of
from wavo.hub.resolve import locate


def report(label: str, seconds: float, works: Mapping[str, Callable[[], object]], rounds: int) -> None:
    ours, theirs = (figures["ms"] / 1000 for figures, _ in in_turns(works, rounds).values())
    speeds = f"{seconds / ours:.1f} times real time, against {seconds / theirs:.1f}"
    print(f"{label}: {ours:.2f} s; {speeds}; {theirs / ours:.2f} times as fast", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="parakeet")
    path = locate(parser.parse_args().model)
    clip = read(JFK)
    long = np.concatenate([chapter.samples() for chapter in read_manifest("chapters")])
    with tempfile.TemporaryDirectory() as folder:
        recording = Path(folder, "long.flac")
        soundfile.write(recording, long, 16000)
        command = [sys.executable, "-m", "wavo", "transcribe", recording, "-m", path, "--device", "cpu"]
        for run in ("compiling the kernels", "once they are compiled"):
            peak = 2**20 * peak_mib(command, WAVO_CACHE=folder)
            print(f"peak memory, {run}: {peak / 1e6:.0f} MB, {peak / path.stat().st_size:.2f} of the file", flush=True)

        ours = Wavo(path, "cpu")
        engines: list[Engine] = [ours, TranscribeCpp(path, "cpu")]
        for engine in engines:
            engine.one_pass(clip)
        passes = {engine.name: functools.partial(engine.one_pass, clip) for engine in engines}
        report("11 s clip", len(clip) / 16000, passes, rounds=9)
        files = {engine.name: engine.files([recording]) for engine in engines}
        report("10 minutes", len(long) / 16000, files, rounds=1)

    backend = scheduler_of(ours.model).placement.backend
    assert isinstance(backend, NativeBackend)
    for label, figures in peaks.shares(backend, lambda: ours.one_pass(long[: 30 * 16000])).items():
        print(f"{label}: {figures}")


if __name__ == "__main__":
    main()
