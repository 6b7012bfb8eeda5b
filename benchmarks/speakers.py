"""Speakers by voice: how many words get the wrong one in `conversations`, and what finding them costs."""

import argparse
import collections
import functools
import itertools
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

import wavo
from benchmarks.engines import in_turns, read
from benchmarks.manifests import DATA, read_manifest
from benchmarks.process import peak_mib

_HOURS = 3


class Score(NamedTuple):
    found: int  # speakers
    actual: int
    wrong: int  # words
    words: int  # that lie in somebody's turn


def score(transcript: wavo.Transcript, reference: Path) -> Score:
    """A word is right if its speaker is among those who talk at its middle, under the best naming of the speakers."""
    fields = [line.split() for line in reference.read_text().splitlines()]
    turns = [(float(each[3]), float(each[3]) + float(each[4]), each[7]) for each in fields]
    agreements = collections.Counter[tuple[str | None, str]]()
    words = 0
    for segment in transcript.segments:
        for word in segment.words:
            talking = {name for start, end, name in turns if start <= (word.start + word.end) / 2 <= end}
            agreements.update((segment.speaker, name) for name in talking)
            words += bool(talking)
    found = {segment.speaker for segment in transcript.segments if segment.speaker}
    names = {name for *_, name in turns}
    namings = itertools.permutations([*found, *[None] * (len(names) - len(found))], len(names))
    right = max(sum(agreements[pair] for pair in zip(naming, names, strict=True)) for naming in namings)
    return Score(len(found), len(names), words - right, words)


def scores(model: wavo.Transcriber, pattern: str) -> dict[str, Score]:
    paths = sorted((DATA / "speech/conversations").glob(f"{pattern}.flac"))
    results = model.transcribe_many(paths, speakers=True, word_timestamps=True)
    return {path.stem: score(result, path.with_suffix(".rttm")) for path, result in zip(paths, results, strict=True)}


def percent_wrong(results: dict[str, Score]) -> float:
    return 100 * sum(each.wrong for each in results.values()) / sum(each.words for each in results.values())


def added_time(model: wavo.Transcriber) -> float:
    """As a share of the time without speakers, on ten minutes."""
    paths = [clip.path for clip in read_manifest("chapters")]
    works = {str(flag): functools.partial(model.transcribe_many, paths, speakers=flag) for flag in (False, True)}
    without, with_speakers = (figures["ms"] for figures, _ in in_turns(works, rounds=3, seconds=100).values())
    return with_speakers / without - 1


def added_megabytes(model: str) -> float:
    """The command's peak memory on three hours of the conversations, each time round at another speed."""
    paths = sorted((DATA / "speech/conversations").glob("spliced-*.flac"))
    samples = np.concatenate(list(map(read, paths)))
    with tempfile.TemporaryDirectory() as folder:
        with soundfile.SoundFile(path := Path(folder, "long.wav"), "w", 16000, 1) as file:
            for turn in itertools.takewhile(lambda _: file.frames < _HOURS * 3600 * 16000, itertools.count()):
                file.write(np.interp(np.arange(0, len(samples), 1 + turn / 1000), np.arange(len(samples)), samples))
        command = [sys.executable, "-m", "wavo", "transcribe", path, "-m", model, "--device", "cpu", "--beam-size", "1"]
        return (peak_mib([*command, "--speakers"]) - peak_mib(command)) * 2**20 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="moonshine-base")
    parser.add_argument("--long", action="store_true", help=f"also measure the memory for {_HOURS} hours")
    arguments = parser.parse_args()
    with wavo.load(arguments.model, "cpu") as model:
        for pattern in ("spliced-*", "ami-*"):
            results = scores(model, pattern)
            for name, each in results.items():
                print(f"{name}: {each.found} of {each.actual} speakers; {each.wrong} of {each.words} words are wrong")
            print(f"{pattern}: {percent_wrong(results):.1f}% of words have the wrong speaker", flush=True)
        print(f"speakers add {added_time(model):.0%} to the time", flush=True)
    if arguments.long:
        print(f"speakers add {added_megabytes(arguments.model):.0f} MB to the memory for {_HOURS} hours")


if __name__ == "__main__":
    main()
