"""Peak memory and time of `wavo transcribe` on 20 minutes and on 3 hours."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import soundfile

from benchmarks.engines import read
from benchmarks.manifests import TINY, read_manifest


def main() -> None:
    chapters = [clip.path for clip in read_manifest("chapters")]
    with tempfile.TemporaryDirectory() as folder:
        for laps in (2, 18):
            path = Path(folder, "long.wav")
            with soundfile.SoundFile(path, "w", 16000, 1) as file:
                for chapter in chapters * laps:
                    file.write(read(chapter))
            command = [sys.executable, "-m", "wavo", "transcribe", str(path), "-m", str(TINY), "--device", "cpu"]
            began, process = time.perf_counter(), subprocess.Popen(command, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            spent, seconds = time.perf_counter() - began, soundfile.info(path).duration
            report = f"{spent:.0f} s, {seconds / spent:.0f} times real time, peak {usage.ru_maxrss * 1024 / 1e6:.0f} MB"
            print(f"{seconds / 60:.0f} min: {report if status == 0 else 'failed'}", flush=True)


if __name__ == "__main__":
    main()
