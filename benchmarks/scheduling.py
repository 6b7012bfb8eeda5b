"""How well one model's scheduler serves several kinds of caller."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import soundfile

from benchmarks.engines import Table, in_turns, read
from benchmarks.manifests import JFK, read_manifest
from wavo import Transcriber
from wavo.engine.loaded_model import scheduler_of

_THREADS, _STREAMS = 8, 1000


@contextlib.contextmanager
def _ten_minutes() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "long.flac")
        soundfile.write(path, np.concatenate([read(clip.path) for clip in read_manifest("chapters")]), 16000)
        yield path


def first_segment(model: Transcriber) -> Table:
    """A file that is watched, against the same file in one call with no progress."""
    shares, gaps = [], []

    def watched(path: Path) -> None:
        times = [time.perf_counter()]
        segments = model.iter_segments(path, progress=lambda done, total: times.append(time.perf_counter()))
        next(segments)
        first = time.perf_counter()
        list(segments)
        shares.append(100 * (first - times[0]) / (time.perf_counter() - times[0]))
        gaps.append(np.diff(times).max())

    with _ten_minutes() as path:
        works = {"watched": lambda: watched(path), "not watched": lambda: model.transcribe(path)}
        timed = {name: figures for name, (figures, _) in in_turns(works, rounds=5, seconds=110).items()}
    timed["watched"] |= {
        "first_segment_percent": round(statistics.median(shares), 1),
        "longest_ms_without_progress": round(1000 * max(gaps)),
        "speed": round(timed["not watched"]["ms"] / timed["watched"]["ms"], 2),
    }
    return timed


def threads(model: Transcriber) -> Table:
    clips = [samples for clip in read_manifest("utterances") if len(samples := read(clip.path)) < 8 * 16000]
    with ThreadPoolExecutor(_THREADS) as pool:
        works = {
            "transcribe_many": lambda: model.transcribe_many(clips),
            f"{_THREADS} threads": lambda: list(pool.map(model.transcribe, clips)),
            "one thread": lambda: list(map(model.transcribe, clips)),
        }
        timed = in_turns(works, rounds=11, seconds=120)
    together, expected = timed["transcribe_many"]
    return {
        name: figures
        | {
            "speed": round(together["ms"] / figures["ms"], 2),
            "clips": len(clips),
            "same_text": sum(ours.text == theirs.text for ours, theirs in zip(results, expected, strict=True)),
        }
        for name, (figures, results) in timed.items()
    }


def many_streams(model: Transcriber) -> Table:
    """Each hears the start of a phrase, which the model reads, and is dropped unfinished."""
    samples, backend = read(JFK)[:16000], scheduler_of(model).placement.backend

    def open_and_drop(count: int) -> float:
        for _ in range(count):
            assert model.stream().feed(samples)
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6

    before = open_and_drop(20)
    with patch.object(backend, "compile", wraps=backend.compile) as compiles:
        after = open_and_drop(_STREAMS)
    return {
        f"{_STREAMS} streams": {"programs_compiled": compiles.call_count, "megabytes_more": round(after - before, 1)}
    }
