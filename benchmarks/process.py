"""wavo as a process among others: its start, its memory, a busy neighbour, and Ctrl-C."""

import functools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.engines import Engine, Table, Wavo, in_turns, read
from benchmarks.manifests import JFK, JFK_TEXT, error_rate
from wavo.backends.cpu import thread_count

_PEER_SCRIPT = """import sys, soundfile, transcribe_cpp
with transcribe_cpp.Model(sys.argv[1], backend="cpu") as model, model.session(n_threads=int(sys.argv[3])) as session:
    print(session.run(soundfile.read(sys.argv[2], dtype="float32")[0]).text)"""
# A child's peak memory starts at its parent's, so a small process in between starts it and reports the peak.
_MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))"""


def whole_process(model: Path) -> Table:
    commands = {
        "wavo": _transcribe(model),
        "transcribe.cpp": [sys.executable, "-c", _PEER_SCRIPT, str(model), str(JFK), str(thread_count())],
    }
    works = {name: functools.partial(_output, command) for name, command in commands.items()}
    in_turns(works, rounds=1)
    table = {}
    for name, (figures, text) in in_turns(works, rounds=9, seconds=40).items():
        peak = peak_mib(commands[name])
        table[name] = figures | {"peak_mib": round(peak), "wer": round(error_rate([JFK_TEXT], [text]), 1)}
    ours, peer = table.values()
    return table | {
        "wavo, as a share of the peer's": {key: round(ours[key] / peer[key], 2) for key in ("ms", "peak_mib")}
    }


def peak_mib(command: Sequence[object], **environment: str) -> float:
    return float(_output([sys.executable, "-c", _MEASURE, *map(str, command)], **environment).split()[-1])


def first_run(model: Path) -> Table:
    """With nothing in the cache, so that every kernel is compiled and checked."""

    def cold() -> str:
        with tempfile.TemporaryDirectory() as empty:
            return _output(_transcribe(model), WAVO_CACHE=empty)

    timed = in_turns({"first": cold, "second": lambda: _output(_transcribe(model))}, rounds=3)
    table = {name: figures for name, (figures, _) in timed.items()}
    return table | {"compiling": {"ms": round(table["first"]["ms"] - table["second"]["ms"])}}


def beside_a_busy_process(engines: Sequence[Engine]) -> Table:
    works = {engine.name: functools.partial(engine.one_pass, read(JFK)) for engine in engines}
    alone = in_turns(works, rounds=3, calls=3, seconds=10)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            crowded = in_turns(works, rounds=3, calls=3, seconds=15)
        finally:
            busy.kill()
    return {
        name: figures | {"times_slower": round(figures["ms"] / alone[name][0]["ms"], 2)}
        for name, (figures, _) in crowded.items()
    }


def ctrl_c(engine: Wavo) -> Table:
    """The wait for KeyboardInterrupt, at moments of the longest run that there is: 300 s in one pass."""
    samples, waits = np.resize(read(JFK), 300 * 16000), []
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a run started in the background ignores it
    for delay in (0.2, 0.5, 1.0, 2.0):
        began = time.perf_counter()
        try:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()
            while True:
                engine.one_pass(samples)
        except KeyboardInterrupt:
            waits.append(time.perf_counter() - began - delay)
    return {engine.name: {"most_ms": round(1000 * max(waits), 1)}}


def _transcribe(model: Path) -> list[str]:
    return [sys.executable, "-m", "wavo", "transcribe", str(JFK), "-m", str(model)]


def _output(command: list[str], **environment: str) -> str:
    return subprocess.run(command, capture_output=True, check=True, text=True, env=os.environ | environment).stdout
