"""`wavo serve` in a process of its own, on loopback, for benchmarks and tests."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

_READY = re.compile(r"wavo: ready: .* on http://(\S+):(\d+)(?: and for Wyoming on tcp://\S+:(\d+))?\n")
_START_SECONDS = 300


class RunningServer:
    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self.process, self._log = process, log
        deadline = time.monotonic() + _START_SECONDS
        while not (ready := _READY.search(self.log)):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start: {self.log}")
            time.sleep(0.02)
        self.host, self.port, self.wyoming_port = ready[1], int(ready[2]), int(ready[3] or 0)
        self.url = f"http://{self.host}:{self.port}"

    @property
    def log(self) -> str:
        """All that it has printed."""
        return self._log.read_text("utf-8")

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels."""
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextlib.contextmanager
def running_server(
    *arguments: object, env: Mapping[str, str] = os.environ, program: Sequence[object] = (sys.executable, "-m", "wavo")
) -> Iterator[RunningServer]:
    command = list(map(str, [*program, "serve", "--port", 0, *arguments]))
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, cwd=folder)
        try:
            yield RunningServer(process, Path(log.name))
        finally:
            process.kill()
            process.wait()
