"""llama.cpp's own benchmark, on the threads that wavo has."""

import json
import shutil
import subprocess
from pathlib import Path

from wavo.backends.cpu import thread_count

PROMPT_TOKENS, NEW_TOKENS = 256, 64


def print_its_speed(model: Path) -> None:
    if tool := shutil.which("llama-bench"):
        options = f"-p {PROMPT_TOKENS} -n {NEW_TOKENS} -t {thread_count()} -r 2 -o json".split()
        done = subprocess.run([tool, "-m", str(model), *options], capture_output=True, check=True)
        for name, result in zip(("prompt", "generation"), json.loads(done.stdout), strict=True):
            print(f"{name}, llama.cpp: {result['avg_ts']:.1f} tokens/s")
