"""A program written against a release keeps working, and what the release stored still opens.

The release, exported from git, writes the stored files. Then it and today's code each run the program in
tests/compatibility on a copy of them, and today's code must give all that the release gave.
"""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from benchmarks.release import export_release
from compatibility import hub, inputs
from compatibility.__main__ import PARTS
from conftest import ROOT

pytestmark = pytest.mark.slow

TOLERANCE = 0.03  # of seconds and probabilities: a word's time may move by one frame of the encoder
LOGIT_TOLERANCE = 0.005


def published(folder):
    """What the hub holds. The release converts the GGUF files before it first asks for one."""
    checkpoint = {path.name: path for path in (folder / "inputs" / "llama").iterdir()}
    speech, japanese = (folder / "written" / "stored" / name for name in ("speech.gguf", "streaming-ja.gguf"))
    return {
        "HuggingFaceTB/SmolLM2-135M-Instruct": checkpoint,
        "someone/llama": checkpoint,
        "handy-computer/moonshine-tiny-gguf": {
            f"moonshine-tiny-{name}.gguf": speech for name in ("Q8_0", "F16", "F32")
        },
        "handy-computer/moonshine-base-ja-gguf": {"moonshine-base-ja-Q8_0.gguf": japanese},
    }


def run_program(action, code, folder, hub_environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("WAVO_", "HF_"))}
    settings = {
        "PYTHONPATH": os.pathsep.join([str(code), str(ROOT / "tests")]),
        "WAVO_CACHE": str(folder / "cache"),
        "HF_HOME": str(folder / "huggingface"),
        "WAVO_PORTABLE": "1",  # the stored verdict is for these kernels, so ignoring this would leave a second
        "OMP_NUM_THREADS": "1",  # two programs run at once
    }
    command, environment = [sys.executable, "-m", "compatibility", action], inherited | settings | hub_environment
    done = subprocess.run(command, cwd=folder, env=environment, input="", capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """What the program observed on the release, and on today's code."""
    folder = tmp_path_factory.mktemp("compatibility").resolve()
    release, written = export_release(folder / "code"), folder / "written"
    inputs.write_all(folder / "inputs", release / "wavo" / "assets" / "sample.wav")
    written.mkdir()

    with hub.serving(published(folder)) as hub_environment:

        def observe(name, code):
            shutil.copytree(written, folder / name, symlinks=True)
            run_program("observe", code, folder / name, hub_environment)
            report = json.loads((folder / name / "observed.json").read_text())
            assert Path(report["package"]).parent == code / "wavo"
            return report

        run_program("store", release, written, hub_environment)
        with ThreadPoolExecutor() as pool:
            return list(pool.map(observe, ["release", "today"], [release, ROOT]))


def breaks(old, new, place, tolerance=TOLERANCE):
    """Where `new` fails to give what `old` gave. It may have more fields."""
    if type(old) is not type(new) or (isinstance(old, list) and len(old) != len(new)):
        yield f"{place}: {old!r} became {new!r}"
    elif isinstance(old, dict):
        for key, value in old.items():
            if key == "at least":
                yield from breaks(value, list(map(min, value, new[key])), place, tolerance)
            elif key in new:
                yield from breaks(value, new[key], f"{place}/{key}", LOGIT_TOLERANCE if key == "logits" else tolerance)
            else:
                yield f"{place}/{key} is gone"
    elif isinstance(old, list):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from breaks(*pair, f"{place}/{index}", tolerance)
    elif new != (pytest.approx(old, abs=tolerance) if isinstance(old, float) else old):
        yield f"{place}: {old!r} became {new!r}"


@pytest.mark.parametrize("part", [part.__name__ for part in PARTS])
def test_todays_code_gives_what_the_release_gave(reports, part):
    release, today = reports
    assert part not in release["failures"], f"the program is not valid for the release:\n{release['failures'][part]}"
    assert part not in today["failures"], today["failures"][part]
    found = list(breaks(release["seen"][part], today["seen"][part], part))
    assert not found, "\n".join(found)


def test_the_program_uses_every_flag_of_the_release(reports):
    release, _ = reports
    used = {(words[0], word) for words in release["commands"] for word in words[1:]}
    offered = {(command, flag) for command, flags in release["seen"]["help_and_version"].items() for flag in flags}
    assert ("transcribe", "--no-vad") in offered
    assert {(command, flag) for command, flag in offered - used if command != "wavo" and flag != "--help"} == set()
