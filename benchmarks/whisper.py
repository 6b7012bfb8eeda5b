"""Whisper on the CPU, beside faster-whisper in int8 with the same checkpoint, cores and beam.

It needs the `test` extra, and `pip install faster-whisper`.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable

import faster_whisper
import numpy as np
from ctranslate2.converters import TransformersConverter

import wavo
from benchmarks.engines import in_turns
from benchmarks.manifests import error_rate, read_manifest
from wavo.backends.cpu import thread_count
from wavo.graph.weights import Floats
from wavo.hub.checkpoints import download_source

Engine = Callable[[Floats], str]


def peer(name: str) -> faster_whisper.WhisperModel:
    source = download_source(f"openai/{name}")
    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(str(source), copy_files=["tokenizer.json"]).convert(
            folder, quantization="int8", force=True
        )
        return faster_whisper.WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=thread_count())


def engines(ours: wavo.Transcriber, theirs: faster_whisper.WhisperModel, beam_size: int) -> dict[str, Engine]:
    def text(transcribe: Callable[..., tuple], samples: Floats) -> str:  # type: ignore[type-arg]
        return "".join(segment.text for segment in transcribe(samples, beam_size=beam_size)[0])

    return {
        "wavo": lambda samples: ours.transcribe(samples, beam_size=beam_size).text,
        "faster-whisper, batched": functools.partial(text, faster_whisper.BatchedInferencePipeline(theirs).transcribe),
        "faster-whisper": functools.partial(text, theirs.transcribe),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="whisper-base")
    parser.add_argument("--beam-size", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with wavo.load(arguments.model, "cpu") as ours:
        each = engines(ours, peer(arguments.model), arguments.beam_size)
        for name, language in (("chapters", "en"), ("languages", "und")):
            clips = read_manifest(name)
            for label, engine in each.items():
                texts = [engine(clip.samples()) for clip in clips]
                print(
                    f"{name}, {label}: WER {error_rate([clip.text for clip in clips], texts, language):.1f}", flush=True
                )

        samples = np.concatenate([clip.samples() for clip in read_manifest("chapters")])
        works = {label: functools.partial(engine, samples) for label, engine in list(each.items())[:2]}
        results = in_turns(works, arguments.rounds, seconds=600)
        for label, (figures, _) in results.items():
            speed, ratio = len(samples) / 16 / figures["ms"], figures["ms"] / results["wavo"][0]["ms"]
            print(
                f"10 minutes, {label}: {figures['ms'] / 1000:.1f} s, {speed:.0f} times real time, {ratio:.2f} of wavo's"
            )


if __name__ == "__main__":
    main()
