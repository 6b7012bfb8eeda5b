"""What the engine leaves to the host, and how soon it starts. No GPU is needed or measured."""

import argparse
import compileall
import functools
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import wavo
from benchmarks import process, replay
from benchmarks.engines import Table, in_turns
from benchmarks.manifests import JFK, read_manifest
from wavo.hub.resolve import locate

# The command, on a machine whose adapter passes for hardware, and whose driver's process takes 3 s to answer.
_SLOW_DRIVER = """import dataclasses, sys
from wavo import backends, cli
from wavo.backends.webgpu import adapters, process
process._START = "import time; time.sleep(3)\\n" + process._START
backends.may_have_gpu = lambda: True
backends.list_adapters = lambda: [dataclasses.replace(each, kind="integrated") for each in adapters.find_adapters()]
sys.exit(cli.main(sys.argv[1:]))"""


def probed(other: Path | None, probe: str, rounds: int, *arguments: Path) -> Table:
    """The medians of a probe's figures; with another checkout of wavo, its too, in turns."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("probes.py")), probe, *map(str, arguments)]
    settings = {"wavo": dict[str, str]()} | ({"the other": {"PYTHONPATH": str(other)}} if other else {})
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in settings}
    for _ in range(rounds):
        for name, setting in settings.items():
            runs[name].append(json.loads(subprocess.check_output(command, env=os.environ | setting)))
    table = {name: {key: statistics.median(run[key] for run in own) for key in own[0]} for name, own in runs.items()}
    if other:
        table["as a share of the other's"] = {key: own / table["the other"][key] for key, own in table["wavo"].items()}
    return {name: {key: round(value, 3) for key, value in figures.items()} for name, figures in table.items()}


def slow_driver(model: Path) -> Table:
    command = [sys.executable, "-c", _SLOW_DRIVER, "transcribe", str(JFK), "-m", str(model), "-q", "--device"]
    works = {device: functools.partial(subprocess.check_output, [*command, device]) for device in ("auto", "cpu")}
    in_turns(works, rounds=1)
    table = {device: figures for device, (figures, _) in in_turns(works, rounds=9, seconds=60).items()}
    return table | {"auto, as a share of the CPU's": {"ms": round(table["auto"]["ms"] / table["cpu"]["ms"], 2)}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="moonshine-base")
    parser.add_argument(
        "--only", default="", help="run only the parts with one of these in their names; use semicolons"
    )
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="another version of wavo to compare with")
    arguments = parser.parse_args()
    model, chapters = locate(arguments.model), [clip.path for clip in read_manifest("chapters")]
    compileall.compile_dir(Path(wavo.__file__).parent, quiet=2)  # as in an installed copy, for the start-up times
    parts: dict[str, Callable[[], Table]] = {
        "the host, 10 minutes": lambda: probed(arguments.beside, "host", 2, model, *chapters),
        "the CPU, 10 minutes": lambda: probed(arguments.beside, "ten_minutes", 5, model, *chapters),
        "workers, with answers replayed": lambda: replay.workers(model),
        "the whole process": lambda: process.whole_process(model),
        "a slow driver": lambda: slow_driver(model),
        "feed beside a first long file": lambda: probed(arguments.beside, "feed", 3, model, JFK, *chapters),
    }
    for name, measure in parts.items():
        if any(word in name for word in arguments.only.split(";")):
            print(name, *(f"  {row}: {figures}" for row, figures in measure().items()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
