"""Times wavo beside transcribe.cpp and Moonshine Voice, and writes results.json and chart.svg.

It needs no attention. With no network, it leaves out the models that are not on the machine. A hardware GPU also gets
tuned, and then runs the clip again.
"""

import argparse
import compileall
import functools
import itertools
import json
import math
import os
import platform
import string
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import wavo
from benchmarks import chart, front_end, gpu, host, peaks, process, scheduling
from benchmarks.engines import Engine, MoonshineVoice, Table, TranscribeCpp, Wavo, in_turns, read
from benchmarks.manifests import DATA, JFK, JFK_TEXT, TINY, error_rate, read_manifest
from wavo.backends import list_adapters
from wavo.backends.cpu import native_targets, thread_count
from wavo.backends.native import NativeBackend
from wavo.engine.loaded_model import scheduler_of
from wavo.hub.resolve import locate

Parts = Iterator[tuple[str, Callable[[], Table]]]
_STORY, _STORY_TOKENS = "Once upon a time", 64
_TERMS = 10_000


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


def ten_minutes(ours: Wavo, engines: Sequence[Engine]) -> Table:
    """The peers take minutes, so they run once; wavo takes turns with its greedy self."""
    clips = read_manifest("chapters")
    paths = [clip.path for clip in clips]
    peers = {engine.name: engine.files(paths) for engine in engines if engine is not ours}
    works = {ours.name: ours.files(paths), "wavo, greedy": ours.files(paths, beam_size=1)}
    timed = in_turns(works, rounds=5, seconds=120) | in_turns(peers, rounds=1)
    return with_ratios(timed, lambda texts: error_rate([clip.text for clip in clips], texts))


def key_terms(ours: Wavo) -> Table:
    """Each round has a list of its own to load, since a model keeps the last few ready."""
    path, silence = read_manifest("chapters")[0].path, np.zeros(1, np.float32)
    letters = np.random.default_rng(0).choice(list(string.ascii_lowercase), (_TERMS, 8))
    terms, rounds = ["".join(word).capitalize() for word in letters], itertools.count()
    works = {
        f"loading {_TERMS} terms": lambda: ours.model.transcribe(silence, keyterms=[*terms, f"R{next(rounds)}"]),
        "a chapter without them": ours.files([path]),
        "a chapter with them": ours.files([path], keyterms=terms),
    }
    return {name: figures for name, (figures, _) in in_turns(works, rounds=7, seconds=60).items()}


def generation() -> Table:
    with wavo.LanguageModel.load("smollm2-135m:q8_0", "cpu") as model:
        works = {"wavo, cpu": lambda: model.generate(_STORY, _STORY_TOKENS).tokens}
        in_turns(works, rounds=1)
        timed = in_turns(works, rounds=5).items()
    return {
        name: figures | {"tokens_per_second": round(1000 * len(tokens) / figures["ms"], 1)}
        for name, (figures, tokens) in timed
    }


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
    backend, samples = scheduler_of(engine.model).placement.backend, read(JFK)
    if isinstance(backend, NativeBackend):
        return peaks.shares(backend, lambda: engine.one_pass(samples))
    timings = backend.timings = dict[str, float]()
    engine.one_pass(samples)
    backend.timings = None
    return {name: {"ms": round(1000 * spent, 3)} for name, spent in sorted(timings.items(), key=lambda item: -item[1])}


def engines_for(model: Path, has_gpu: bool) -> tuple[Wavo, list[Engine]]:
    """Ours, and it together with its peers."""
    ours = Wavo(model, "gpu" if has_gpu else "cpu")
    engines: list[Engine] = [ours, TranscribeCpp(model, "cpu")]
    if has_gpu:
        try:
            engines.append(TranscribeCpp(model, "metal" if sys.platform == "darwin" else "vulkan"))
        except Exception as error:
            print(f"transcribe.cpp cannot use the GPU: {error}", file=sys.stderr)
    if model == TINY and MoonshineVoice.is_installed():  # its package has no other weights
        engines.append(MoonshineVoice())
    return ours, engines


def parts(base_name: str, is_rehearsal: bool) -> Parts:
    """The most valuable first, in case time runs out."""
    adapter = next(iter(list_adapters()), None)
    has_gpu = adapter is not None and (is_rehearsal or not adapter.is_software)
    ours, engines = engines_for(TINY, has_gpu)
    base, chapters = on_hand(base_name), read_manifest("chapters")
    chapter = next(clip for clip in chapters if clip.path.stem == "7902-96592")

    yield "tiny, 11 s clip", lambda: one_pass(engines, JFK, 11, JFK_TEXT, rounds=7, calls=1 if is_rehearsal else 3)
    yield "tiny, profile", lambda: profile(ours)
    if not is_rehearsal:
        yield "tiny, 35 s clip", lambda: one_pass(engines, chapter.path, 35, chapter.text, rounds=5, calls=1)
    if adapter and has_gpu:
        clip = read(JFK)[: 16000 if is_rehearsal else None]
        yield "tuning", lambda: gpu.tuning(ours, clip)
        if not is_rehearsal:
            yield "tiny, 11 s clip, tuned", lambda: one_pass(engines, JFK, 11, JFK_TEXT, rounds=7, calls=3)
        if base:
            paths = [JFK] if is_rehearsal else [each.path for each in chapters] * 60
            yield "base, a folder", lambda: gpu.folder(base, paths)
        yield "text, random weights of SmolLM2-135M's shape", lambda: gpu.text(adapter, 8 if is_rehearsal else 128)
        yield "an hour", lambda: gpu.hour(ours, [clip] if is_rehearsal else [read(each.path) for each in chapters] * 6)
    if is_rehearsal:
        return
    yield "front end", lambda: front_end.speed(TINY)
    yield "voice detector, profile", front_end.detector_profile
    if base:
        yield from base_parts(base, has_gpu)
    if on_hand("smollm2-135m:q8_0"):
        yield "SmolLM2, generating", generation
    if adapter:
        yield "host", lambda: host.measure(TINY)


def base_parts(model: Path, has_gpu: bool) -> Parts:
    ours, engines = engines_for(model, has_gpu)
    yield "base, 11 s clip", lambda: one_pass(engines, JFK, 11, JFK_TEXT, rounds=7, calls=3)
    yield "base, profile", lambda: profile(ours)
    yield "base, first run", lambda: process.first_run(model)
    yield "base, beside a busy process", lambda: process.beside_a_busy_process(engines)
    yield "base, Ctrl-C", lambda: process.ctrl_c(ours)
    yield "base, word times", lambda: word_times(ours)
    yield "base, key terms", lambda: key_terms(ours)
    yield "base, 10 minutes", lambda: ten_minutes(ours, engines)
    yield "base, scheduler, first segment", lambda: scheduling.first_segment(ours.model)
    yield "base, scheduler, threads", lambda: scheduling.threads(ours.model)
    yield "base, scheduler, streams", lambda: scheduling.many_streams(ours.model)


def on_hand(name: str) -> Path | None:
    try:
        return locate(name)
    except wavo.ModelError as error:
        print(f"leaving out {name}: {error}", file=sys.stderr)
        return None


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
        "kernels": f"{native_targets()[0].name}, {thread_count()} threads",
        "adapters": [f"{adapter}, {adapter.kind}" for adapter in list_adapters()],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no part after so long")
    parser.add_argument("-o", "--output-dir", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--only", help="run only the parts whose names match one of these, separated by semicolons")
    parser.add_argument("--base", default="moonshine-base", help="its name or file")
    parser.add_argument("--software", action="store_true", help="rehearse the GPU's parts, cut short, on any adapter")
    arguments = parser.parse_args()
    if not (TINY.exists() and JFK.exists()):
        raise SystemExit(f"the model or the audio is absent: set WAVO_TEST_DATA (looked in {DATA})")
    arguments.output_dir.mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(Path(wavo.__file__).parent, quiet=2)  # as in an installed copy, for the start-up times
    began, results = time.monotonic(), dict[str, Any](machine=machine())
    for name, measure in parts(arguments.base, arguments.software):
        if arguments.only and not any(word in name for word in arguments.only.split(";")):
            continue
        results[name] = attempt(measure, is_late=time.monotonic() - began > arguments.seconds)
        print(name, *(f"  {row}: {figures}" for row, figures in results[name].items()), sep="\n", flush=True)
        (arguments.output_dir / "results.json").write_text(json.dumps(results, indent=1))
        (arguments.output_dir / "chart.svg").write_text(chart.draw(results), "utf-8")
    if failed := [name for name, table in results.items() if any(row.startswith("failed") for row in table)]:
        raise SystemExit(f"these parts failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
