"""Times wavo beside transcribe.cpp and Moonshine Voice, and writes results.json and chart.svg.

It needs no network and no attention. A hardware GPU also gets the sweep of kernel sizes.
"""

import argparse
import compileall
import functools
import json
import os
import platform
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_info

import wavo
from benchmarks import chart, gpu, host
from benchmarks.engines import Engine, MoonshineVoice, Table, TranscribeCpp, Wavo, in_turns, read
from benchmarks.manifests import DATA, TINY, error_rate, read_manifest
from wavo.backends import list_adapters
from wavo.blas import thread_count

JFK = DATA / "speech" / "jfk.wav"
JFK_TEXT = "And so my fellow Americans, ask not what your country can do for you, ask what you can do for your country."
BUDGET_SECONDS = 390  # no part starts after this, which keeps the whole under 8 minutes

_PEER_SCRIPT = """import sys, soundfile, transcribe_cpp
with transcribe_cpp.Model(sys.argv[1], backend="cpu") as model, model.session(n_threads=int(sys.argv[3])) as session:
    print(session.run(soundfile.read(sys.argv[2], dtype="float32")[0]).text)"""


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

    return with_ratios(in_turns(works, rounds, calls, seconds=45), errors)


def ten_minutes(engines: Sequence[Engine]) -> Table:
    clips = read_manifest("chapters")
    works = {engine.name: engine.files([clip.path for clip in clips]) for engine in engines}
    timed = in_turns(works, rounds=2, seconds=150)
    return with_ratios(timed, lambda texts: error_rate([clip.text for clip in clips], texts))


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


def profile(engine: Wavo) -> Table:
    timings = engine.model._engine.backend.timings = dict[str, float]()
    engine.one_pass(read(JFK))
    engine.model._engine.backend.timings = None
    return {name: {"ms": round(1000 * spent, 3)} for name, spent in sorted(timings.items(), key=lambda item: -item[1])}


def peers(model: Path, has_gpu: bool) -> Iterator[Engine]:
    yield TranscribeCpp(model, "cpu")
    if has_gpu:
        try:
            yield TranscribeCpp(model, "metal" if sys.platform == "darwin" else "vulkan")
        except Exception as error:
            print(f"transcribe.cpp cannot use the GPU: {error}", file=sys.stderr)
    if MoonshineVoice.is_installed():
        yield MoonshineVoice()


def parts(model: Path, is_rehearsal: bool) -> Iterator[tuple[str, Callable[[], Table]]]:
    """The most valuable first, in case time runs out."""
    adapter = next(iter(list_adapters()), None)
    has_gpu = adapter is not None and (is_rehearsal or not adapter.is_software)
    ours = Wavo(model, "gpu" if has_gpu else "cpu")
    engines = [ours, *peers(model, has_gpu)]
    chapters = read_manifest("chapters")
    chapter = next(clip for clip in chapters if clip.path.stem == "7902-96592")

    yield "11 s clip", lambda: one_pass(engines, JFK, 11, JFK_TEXT, rounds=7, calls=1 if is_rehearsal else 3)
    yield "profile of the 11 s clip", lambda: profile(ours)
    if not is_rehearsal:
        yield "35 s clip", lambda: one_pass(engines, chapter.path, 35, chapter.text, rounds=5, calls=1)
    if adapter and has_gpu:
        clip = read(JFK)[: 16000 if is_rehearsal else None]
        yield "sweep", lambda: gpu.sweep(adapter, model, clip, batch=2 if is_rehearsal else 32)
        yield "text, random weights of SmolLM2-135M's shape", lambda: gpu.text(adapter, 8 if is_rehearsal else 128)
        yield "an hour", lambda: gpu.hour(ours, [clip] if is_rehearsal else [read(each.path) for each in chapters] * 6)
    if is_rehearsal:
        return
    yield "10 minutes", lambda: ten_minutes(engines)
    yield "whole process", lambda: whole_process(model)
    yield "word times", lambda: word_times(ours)
    if adapter:
        yield "host", lambda: host.measure(model)
        other = functools.partial(Wavo, model, "cpu" if has_gpu else "gpu")  # loaded only if its part runs
        yield "both back ends, 11 s", lambda: one_pass([*engines[:2], other()], JFK, 11, JFK_TEXT, rounds=2, calls=1)


def attempt(measure: Callable[[], Table], is_late: bool) -> Table:
    """One part's fault must not cost a short turn on a GPU the others."""
    try:
        return {"skipped: out of time": {}} if is_late else measure()
    except Exception as error:
        traceback.print_exc()
        return {f"failed: {error}": {}}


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
    parser.add_argument("--software", action="store_true", help="rehearse the GPU's parts, cut short, on any adapter")
    arguments = parser.parse_args()
    if not (arguments.model.exists() and JFK.exists()):
        raise SystemExit(f"the model or the audio is absent: set WAVO_TEST_DATA (looked in {DATA})")
    arguments.output_dir.mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(Path(wavo.__file__).parent, quiet=2)  # as in an installed copy, for the start-up times
    began, results = time.monotonic(), dict[str, Any](machine=machine())
    for name, measure in parts(arguments.model, arguments.software):
        if arguments.only and not any(word in name for word in arguments.only.split(",")):
            continue
        results[name] = attempt(measure, is_late=time.monotonic() - began > BUDGET_SECONDS)
        print(name, *(f"  {row}: {figures}" for row, figures in results[name].items()), sep="\n", flush=True)
        (arguments.output_dir / "results.json").write_text(json.dumps(results, indent=1))
        (arguments.output_dir / "chart.svg").write_text(chart.draw(results), "utf-8")
    if failed := [name for name, table in results.items() if any(row.startswith("failed") for row in table)]:
        raise SystemExit(f"these parts failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
