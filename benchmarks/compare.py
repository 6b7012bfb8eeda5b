"""Times wavo beside transcribe.cpp and Moonshine Voice, and writes results.json and chart.svg.

It needs no network and no attention. A hardware GPU also gets the sweep of kernel sizes.
"""

import argparse
import contextlib
import functools
import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_info

from benchmarks import chart, host, sweep
from benchmarks.engines import Engine, MoonshineVoice, TranscribeCpp, Wavo, in_turns, read
from benchmarks.manifests import DATA, TINY, error_rate, read_manifest
from wavo.backends import list_adapters
from wavo.blas import thread_count

JFK = DATA / "speech" / "jfk.wav"
JFK_TEXT = "And so my fellow Americans, ask not what your country can do for you, ask what you can do for your country."
BUDGET_SECONDS = 400  # no part starts after this, which keeps the whole under 8 minutes

_PEER_SCRIPT = """import sys, soundfile, transcribe_cpp
with transcribe_cpp.Model(sys.argv[1], backend="cpu") as model, model.session(n_threads=int(sys.argv[3])) as session:
    print(session.run(soundfile.read(sys.argv[2], dtype="float32")[0]).text)"""

Table = dict[str, dict[str, float]]


def with_ratios(timed: dict[str, tuple[dict[str, float], Any]], errors: Callable[[Any], float]) -> Table:
    """`speed` is relative to the fastest engine that is not wavo."""
    peer = min(figures["ms"] for name, (figures, _) in timed.items() if not name.startswith("wavo"))
    return {
        name: figures | {"speed": round(peer / figures["ms"], 2), "wer": round(errors(result), 1)}
        for name, (figures, result) in timed.items()
    }


def one_pass(engines: Sequence[Engine], path: Path, seconds: int, reference: str, rounds: int, calls: int) -> Table:
    samples = read(path)[: seconds * 16000]
    works = {engine.name: functools.partial(engine.one_pass, samples) for engine in engines}
    for work in works.values():
        work()

    def errors(text: str) -> float:
        """The clip may end in the middle of its transcript, so take the end that fits best."""
        words = reference.split()
        ends = range(len(words), len(words) + 1) if path == JFK else range(2 * seconds, 4 * seconds)
        return min(error_rate([" ".join(words[:end])], [text]) for end in ends)

    return with_ratios(in_turns(works, rounds, calls), errors)


def ten_minutes(engines: Sequence[Engine], rounds: int) -> Table:
    clips = read_manifest("chapters")
    works = {engine.name: engine.files([clip.path for clip in clips]) for engine in engines}
    return with_ratios(in_turns(works, rounds), lambda texts: error_rate([clip.text for clip in clips], texts))


def whole_process(model: Path) -> Table:
    ours = [sys.executable, "-m", "wavo", "transcribe", str(JFK), "-m", str(model), "--device"]
    commands = {f"wavo, {device}": [*ours, device] for device in ("cpu", "auto")}
    commands["transcribe.cpp, cpu"] = [sys.executable, "-c", _PEER_SCRIPT, str(model), str(JFK), str(thread_count())]
    run = functools.partial(subprocess.run, capture_output=True, check=True, text=True)
    timed = in_turns({name: functools.partial(run, command) for name, command in commands.items()}, rounds=7)
    return with_ratios(timed, lambda done: error_rate([JFK_TEXT], [done.stdout]))


def word_times(engine: Wavo) -> Table:
    works = {
        f"{mode}, word times {'on' if timed else 'off'}": functools.partial(
            engine.model.transcribe, read(JFK), single_pass=mode == "one pass", word_timestamps=timed
        )
        for mode in ("one pass", "default")
        for timed in (False, True)
    }
    return {name: figures for name, (figures, _) in in_turns(works, rounds=7, calls=3).items()}


def an_hour(engine: Wavo) -> Table:
    recordings = [read(clip.path) for clip in read_manifest("chapters")] * 6
    seconds, backend = sum(map(len, recordings)) / 16000, engine.model._engine.backend
    works = {"in the model": lambda: engine.model.transcribe_many(recordings, vad=False)}
    works["with voice detection"] = lambda: engine.model.transcribe_many(recordings)
    timed = in_turns(works, rounds=3).items()
    return {
        f"{backend.name}, {name}": figures | {"times_real_time": round(1000 * seconds / figures["ms"])}
        for name, (figures, _) in timed
    }


def parts(model: Path, software: bool) -> Iterator[tuple[str, Callable[[], Table]]]:
    """The most valuable first, in case time runs out."""
    adapter = next(iter(list_adapters()), None)
    has_gpu = adapter is not None and not adapter.is_software
    ours = Wavo(model, "gpu" if has_gpu else "cpu")
    engines: list[Engine] = [ours, TranscribeCpp(model, "cpu")]
    for backend in ("vulkan", "metal") if has_gpu else ():
        with contextlib.suppress(Exception):  # its wheel has one of them at most
            engines.append(TranscribeCpp(model, backend))
    engines += [MoonshineVoice()] if MoonshineVoice.is_installed() else []
    other = [Wavo(model, "cpu" if has_gpu else "gpu")] if adapter else []
    chapter = next(clip for clip in read_manifest("chapters") if clip.path.stem == "7902-96592")

    yield "11 s clip", lambda: one_pass(engines, JFK, 11, JFK_TEXT, rounds=7, calls=3)
    yield "35 s clip", lambda: one_pass(engines, chapter.path, 35, chapter.text, rounds=5, calls=1)
    if adapter and (has_gpu or software):
        yield "sweep", lambda: sweep.sweep(adapter, model, read(JFK)[: (11 if has_gpu else 1) * 16000])
        yield "text, random weights of SmolLM2-135M's shape", lambda: sweep.text_speed(adapter, 128 if has_gpu else 8)
    if has_gpu:
        yield "an hour of speech", lambda: an_hour(ours)
    yield "10 minutes", lambda: ten_minutes(engines, rounds=2)
    yield "whole process", lambda: whole_process(model)
    yield "word times", lambda: word_times(ours)
    if adapter:
        yield (
            "11 s clip, both back ends",
            lambda: one_pass([*engines[:2], *other], JFK, 11, JFK_TEXT, rounds=2, calls=1),
        )
        yield "host", lambda: host.measure(model)


def machine() -> dict[str, object]:
    cpu_file = Path("/proc/cpuinfo")
    names = (
        [line.partition(": ")[2] for line in cpu_file.read_text().splitlines() if "model name" in line]
        if cpu_file.exists()
        else []
    )
    return {
        "cpu": f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores",
        "blas": [
            f"{library['internal_api']} {library['version']} ({library.get('architecture')})"
            for library in threadpool_info()
        ],
        "adapters": [f"{adapter}, {adapter.kind}" for adapter in list_adapters()],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", type=Path, default=TINY, help="Moonshine tiny as GGUF")
    parser.add_argument("-o", "--output-dir", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--only", help="run only the parts whose names match one of these, separated by commas")
    parser.add_argument("--software", action="store_true", help="rehearse the GPU parts on a software adapter")
    arguments = parser.parse_args()
    if not (arguments.model.exists() and JFK.exists()):
        raise SystemExit(f"the model or the audio is absent: set WAVO_TEST_DATA (looked in {DATA})")
    arguments.output_dir.mkdir(parents=True, exist_ok=True)
    began, results = time.monotonic(), dict[str, Any](machine=machine())
    for name, measure in parts(arguments.model, arguments.software):
        if arguments.only and not any(word in name for word in arguments.only.split(",")):
            continue
        results[name] = measure() if time.monotonic() - began < BUDGET_SECONDS else {"skipped: out of time": {}}
        print(name, *(f"  {row}: {figures}" for row, figures in results[name].items()), sep="\n", flush=True)
        (arguments.output_dir / "results.json").write_text(json.dumps(results, indent=1))
        (arguments.output_dir / "chart.svg").write_text(chart.draw(results), "utf-8")


if __name__ == "__main__":
    main()
