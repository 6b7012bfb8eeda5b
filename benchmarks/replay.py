"""A folder of MP3 files on workers whose device costs nothing: its answers were recorded once, and are looked up."""

import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Collection, Sized
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import av
import numpy as np
import soxr

import wavo
from benchmarks.engines import Table, read
from benchmarks.manifests import read_manifest
from wavo.archive import listing
from wavo.archive.job import ArchiveJob
from wavo.archive.outputs import Outputs
from wavo.archive.sizing import Allotment
from wavo.archive.tasks import Task
from wavo.backends import Device
from wavo.backends.webgpu.backend import LARGE_BUDGET
from wavo.engine.request import Decoded, Request, RequestState
from wavo.engine.runners import Finished
from wavo.graph.backend import Backend
from wavo.saving import Style

Answers = dict[object, Decoded]

_COPIES, _ROUNDS, _RATE = 12, 3, 44_100


class _Run(NamedTuple):
    subfolder: str
    workers: int
    cores: set[int]


class _Replay:
    """A runner that answers every request in its first step."""

    in_run: Collection[RequestState] = ()

    def __init__(self, answers: Answers, network: object, backend: Backend, streams: Sized) -> None:
        backend.budget = LARGE_BUDGET
        self._answers = answers
        self.running: list[RequestState] = []
        self.admit, self.drop = self.running.append, self.running.remove

    def has_room(self, state: RequestState) -> bool:
        return True

    def step(self, is_live_turn: bool) -> list[Finished]:
        finished = [Finished(state, self._answers[_key(state.request)]) for state in self.running]
        self.running.clear()
        return finished


def workers(model: Path) -> Table:
    """From the first file listed to the last transcript written, with the workers' start."""
    first, second = sorted(os.sched_getaffinity(0))[:2]
    setups = {
        "one worker on one core": [_Run("", 1, {first})],
        "one worker on two cores": [_Run("", 1, {first, second})],
        "two workers on two cores": [_Run("", 2, {first, second})],
        # They share nothing but the machine, so no design can do better.
        "two runs, each with a core and half the files": [_Run("0", 1, {first}), _Run("1", 1, {second})],
    }
    times = {setup: list[float]() for setup in setups}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        originals = [_as_mp3(clip.path, folder) for clip in read_manifest("chapters")]
        answers, seconds = _recorded(model, originals)
        for copy in range(_COPIES):
            (place := folder / "in" / str(copy % 2) / str(copy)).mkdir(parents=True)
            for path in originals:
                os.link(path, place / path.name)
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as drivers:
            for _ in range(_ROUNDS):
                for setup, runs in setups.items():
                    times[setup].append(max(drivers.map(functools.partial(_time, folder, model, answers), runs)))
    speeds = {setup: _COPIES * seconds / float(np.median(each)) for setup, each in times.items()}
    slowest = next(iter(speeds.values()))
    return {
        setup: {"times_real_time": round(speed), "speed": round(speed / slowest, 2)} for setup, speed in speeds.items()
    }


def _time(folder: Path, model: Path, answers: Answers, run: _Run) -> float:
    os.sched_setaffinity(0, run.cores)
    outputs = Outputs(
        folder=folder / "out" / run.subfolder,
        skips_existing=False,
        overwrite=True,
        style=Style(),
        settings={},
    )
    allotments = [Allotment("cpu", len(run.cores) // run.workers)] * run.workers
    began = time.perf_counter()
    tasks = listing.walk(Task(str(folder / "in" / run.subfolder), "", ("json",)))
    job = ArchiveJob(tasks, outputs, {}, lambda outcome: None)
    with job.settling():
        job.backlog.wait_until_whole(10)
        job.run_on_workers(functools.partial(_replaying, model, answers), allotments)
    assert job.tally.done and not job.tally.failed
    return time.perf_counter() - began


def _replaying(model: Path, answers: Answers, device: Device, threads: int | None) -> wavo.Transcriber:
    with patch("wavo.speech.transcriber.AutoregressiveRunner", functools.partial(_Replay, answers)):
        return wavo.load(model, "cpu", threads=threads)


def _recorded(model: Path, paths: list[Path]) -> tuple[Answers, float]:
    """And the seconds of audio."""
    answers, finish = Answers(), RequestState.finish

    def recording(state: RequestState, decoded: Decoded) -> None:
        answers[_key(state.request)] = decoded
        finish(state, decoded)

    with patch.object(RequestState, "finish", recording), wavo.load(model, "cpu") as loaded:
        return answers, sum(transcript.duration for transcript in loaded.transcribe_many(paths))


def _key(request: Request) -> object:
    assert request.audio is not None
    return request.audio[::997].tobytes(), request.bonus, request.min_tokens


def _as_mp3(source: Path, folder: Path) -> Path:
    """Stereo at 128 kbit/s, as podcasts are."""
    path, samples = folder / f"{source.stem}.mp3", soxr.resample(read(source), 16000, _RATE)
    frame = av.AudioFrame.from_ndarray(np.stack([samples, samples]), "fltp", "stereo")
    frame.sample_rate = _RATE
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mp3", _RATE, layout="stereo", bit_rate=128_000)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path
