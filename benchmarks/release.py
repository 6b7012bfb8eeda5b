"""The first release, exported from git and run in a process of its own, as a yardstick beside today's code."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

RELEASE = "4281533"  # 0.1.0
_SERVE = """import json, sys, wavo
model = getattr(wavo, sys.argv[1]).load(sys.argv[2], "cpu")
for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)"""


def export_release(folder: Path, commit: str = RELEASE) -> Path:
    """The folder, fit to be put on PYTHONPATH."""
    command = ["git", "archive", commit, "wavo", "assets", "shaders"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, check=False)
    if done.returncode:
        raise RuntimeError(f"this needs a clone with its history (git fetch --unshallow): {done.stderr.decode()}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    # As in its wheel. Left outside the package, they would be taken from today's editable install.
    for name in ("assets", "shaders"):
        (folder / name).rename(folder / "wavo" / name)
    return folder


@contextlib.contextmanager
def released_model(kind: str, path: Path) -> Iterator[Callable[[str], Any]]:
    """Yields a function that evaluates an expression over there, with the loaded model as `model`."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONPATH": str(export_release(Path(folder)))}
        command, pipe = [sys.executable, "-P", "-c", _SERVE, kind, str(path)], subprocess.PIPE
        with subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True) as process:

            def evaluate(expression: str) -> Any:
                assert process.stdin and process.stdout
                print(expression, file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())

            evaluate("0")  # waits for it to load
            yield evaluate
