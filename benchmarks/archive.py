"""Archives: skipping what is done, Ray's workers against plain processes, and the driver by itself.

Ray runs in a network namespace with no route out, so this needs Linux.
"""

import argparse
import concurrent.futures
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import soundfile

import wavo
from benchmarks.manifests import read_manifest
from benchmarks.process import peak_mib
from wavo.archive import cluster, listing
from wavo.archive.job import ArchiveJob
from wavo.archive.outputs import Outputs
from wavo.archive.tasks import Task
from wavo.saving import Style

Figures = dict[str, object]

_TRANSCRIBE = [sys.executable, "-m", "wavo", "transcribe"]
_SHUT_IN = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_IN_EACH_FOLDER, _STAND_IN_FILES, _COPIES, _ROUNDS = 1000, 20_000, 2, 2


def _copies(original: Path, folder: Path, count: int, name: str, may_link: bool = True) -> Path:
    """Hard links are far quicker to make. `name` has a place for each one's number."""
    for first in range(0, count, _IN_EACH_FOLDER):
        (own := folder / str(first) / name.format(0)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, own)
        for number in range(1, _IN_EACH_FOLDER):
            (os.link if may_link else shutil.copyfile)(own, f"{folder}/{first}/{name.format(number)}")
    return folder


def finished_archive(folder: Path, count: int, model: str) -> tuple[Path, Path]:
    """Its recordings, and their outputs: copies of one that was transcribed, so each is read at the next run."""
    folder.mkdir(parents=True)
    soundfile.write(folder / "a.wav", [0.0] * 1600, 16000)
    subprocess.run([*_TRANSCRIBE, str(folder / "a.wav"), "-m", model, "-o", str(folder), "-q"], check=True)
    _copies(folder / "a.txt", folder / "out", count, "{}.wav.txt")
    _copies(folder / ".wavo/a.txt.origin", folder / "out", count, ".wavo/{}.wav.txt.origin", may_link=False)
    return _copies(folder / "a.wav", folder / "in", count, "{}.wav"), folder / "out"


def skipping(folder: Path, model: str) -> Figures:
    figures: Figures = {}
    for count in (10_000, 100_000):
        recordings, out = finished_archive(folder / str(count), count, model)
        time.sleep(3)  # until then, a file's dates are not trusted
        command = [*_TRANSCRIBE, recordings, "-o", out, "-f", "txt", "--skip-existing", "-q", "-m", model]
        for run in ("after a copy", "again"):
            began, peak = time.perf_counter(), peak_mib(command)
            figures[f"{count} files, {run}"] = {
                "seconds": round(time.perf_counter() - began, 1),
                "peak_mib": round(peak),
            }
        shutil.rmtree(out.parent)
    return figures


def _seconds_of(*commands: Sequence[object]) -> float:
    """Of all at once, from start to exit."""
    began = time.perf_counter()
    with concurrent.futures.ThreadPoolExecutor(len(commands)) as pool:
        list(pool.map(lambda command: subprocess.run(list(map(str, command)), check=True), commands))
    return time.perf_counter() - began


def workers(folder: Path, model: str) -> Figures:
    """Each plain process has a half that is just like the other's, which is the best that could be done by hand."""
    paths = [clip.path for name in ("utterances", "chapters") for clip in read_manifest(name)]
    for half, copy, path in itertools.product("ab", range(_COPIES), paths):
        (place := folder / "in" / half / str(copy)).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, place / path.name)
    audio = 2 * _COPIES * sum(soundfile.info(path).duration for path in paths)
    command, plain, ray = [*_TRANSCRIBE, "-m", model, "--device", "cpu", "--threads", 1, "-q"], [], []
    for number in range(_ROUNDS):
        out = folder / str(number)
        plain.append(_seconds_of(*([*command, folder / "in" / half, "-o", out / half] for half in "ab")))
        ray.append(
            _seconds_of([*_SHUT_IN, "taskset", "-c", "0,1", *command, folder / "in", "-o", out / "ray", "--ray"])
        )
    return {
        "minutes_of_audio": round(audio / 60),
        "plain_times_real_time": [round(audio / each, 1) for each in plain],
        "ray_times_real_time": [round(audio / each, 1) for each in ray],
        "share": round(statistics.median(theirs / ours for theirs, ours in zip(plain, ray, strict=True)), 2),
    }


class _StandIn:
    """A model that takes no time. The workers still write each transcript, and the driver its line."""

    def __init__(self, device: str | int, threads: int | None) -> None:
        pass

    def iter_transcripts(self, sources: Iterable[str], **keywords: object) -> Iterator[tuple[int, wavo.Transcript]]:
        return enumerate(wavo.Transcript(segments=[], duration=1.0, language="en", source=each) for each in sources)


def _drive(folder: Path) -> None:
    outputs = Outputs(folder=folder / "out", skips_existing=False, overwrite=False, style=Style(), settings={})
    stand_in: Any = _StandIn
    with cluster.connected(cluster.LOCAL, "cpu", model_bytes=0):
        began, processor = time.perf_counter(), time.process_time()
        job = ArchiveJob(listing.walk(Task(str(folder / "in"), "", ("json",))), outputs, {}, lambda outcome: None)
        with job.settling():
            job.run_on_ray(stand_in, "cpu", threads=1, model_bytes=0)
        figures = {
            "files": job.tally.done,
            "files_a_second": round(job.tally.done / (time.perf_counter() - began)),
            "for_each_second_of_the_drivers_processor": round(job.tally.done / (time.process_time() - processor)),
        }
    print(json.dumps(figures))


def driver(folder: Path) -> Figures:
    (folder / "empty").touch()
    _copies(folder / "empty", folder / "in", _STAND_IN_FILES, "{}.wav")
    command = [*_SHUT_IN, sys.executable, "-m", "benchmarks.archive", "--drive", str(folder)]
    return dict(json.loads(subprocess.check_output(command)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="moonshine-base")
    parser.add_argument("--only", default="", help="run only the parts with this in their names")
    parser.add_argument("--drive", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.drive:
        return _drive(arguments.drive)
    parts: dict[str, Callable[[Path], Figures]] = {
        "skipping": lambda folder: skipping(folder, arguments.model),
        "driver": driver,
        "workers": lambda folder: workers(folder, arguments.model),
    }
    for name, measure in parts.items():
        if arguments.only in name:
            with tempfile.TemporaryDirectory() as folder:
                print(f"{name}: {json.dumps(measure(Path(folder)))}", flush=True)
    return None


if __name__ == "__main__":
    main()
