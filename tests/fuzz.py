"""Coverage-guided fuzzing with atheris: python tests/fuzz.py SECONDS_EACH [TARGET]. Findings go to build/fuzz."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["wavo"]):
    from fuzz_targets import TARGETS

    from wavo import WavoError


def fuzz(name, seconds):
    target, seeds = TARGETS[name]
    corpus = Path("build/fuzz", name)
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds()):
        (corpus / f"seed-{index}").write_bytes(seed)

    def attempt(data):
        with contextlib.suppress(WavoError):
            target(data)

    limits = [f"-max_total_time={seconds}", "-timeout=5", "-rss_limit_mb=2048", "-print_final_stats=1"]
    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}-", *limits], attempt)
    atheris.Fuzz()


def fuzz_all(seconds):
    failures = 0
    for name in TARGETS:
        done = subprocess.run(
            [sys.executable, __file__, seconds, name], capture_output=True, text=True, errors="replace"
        )
        inputs = re.search(r"number_of_executed_units: (\d+)", done.stderr)
        print(
            f"{name}: {inputs and inputs[1]} inputs",
            (done.stdout + done.stderr[-500:]) * bool(done.returncode),
            flush=True,
        )
        failures += bool(done.returncode)
    return failures


sys.exit(fuzz(sys.argv[2], sys.argv[1]) if len(sys.argv) > 2 else fuzz_all(sys.argv[1]))
