"""The first minutes on a new GPU: whether it computes rightly, the 11 s clip's time, and each kernel's.

It needs few packages, so that it fits in the kit's first part. It prints as it goes, in case time runs out.
"""

import argparse
import json
import statistics
import time

import soundfile

import wavo
from benchmarks.manifests import JFK, JFK_TEXT, TINY
from wavo.backends import list_adapters
from wavo.backends.webgpu import checked
from wavo.engine.loaded_model import scheduler_of
from wavo.graph.weights import Floats

_SECONDS, _MOST_CALLS = 5.0, 200  # for the clip's time


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not (adapters := list_adapters()):
        raise SystemExit("there is no WebGPU adapter; on Linux, is libvulkan1 installed?")
    report("adapter", f"{adapters[0]}, {adapters[0].kind}, driver {adapters[0].driver}")
    samples = soundfile.read(JFK, dtype="float32")[0]
    with wavo.load(TINY, "gpu") as model:
        texts = {size: model.transcribe(samples, vad=False, beam_size=size).text for size in (1, 4)}
        wrong = [text for text in texts.values() if _letters(text) != _letters(JFK_TEXT)]
        report("wrong transcripts, greedy and with a beam of 4", wrong)
        report("tiny, 11 s clip, median ms", _median_ms(model, samples))
        timings = scheduler_of(model).placement.backend.timings = dict[str, float]()
        model.transcribe(samples, single_pass=True)
        report("each kernel's ms", {name: round(1000 * spent, 3) for name, spent in timings.items()})
    for portable in (False, True):
        wrong += (found := checked.check(adapters[0], portable, thorough=True))
        report(f"wrong {'portable kernels' if portable else 'kernels with optional features'}", found)
    raise SystemExit(bool(wrong))


def report(name: str, value: object) -> None:
    print(json.dumps({name: value}, ensure_ascii=False), flush=True)


def _letters(text: str) -> str:
    return "".join(filter(str.isalpha, text.lower()))


def _median_ms(model: wavo.Transcriber, samples: Floats) -> float:
    times: list[float] = []
    while sum(times) < _SECONDS and len(times) < _MOST_CALLS:
        began = time.perf_counter()
        model.transcribe(samples, single_pass=True)
        times.append(time.perf_counter() - began)
    return round(1000 * statistics.median(times), 2)


if __name__ == "__main__":
    main()
