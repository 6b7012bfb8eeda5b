"""Archives to transcribe, and looking at what came of them."""

import contextlib
import json
import os
import subprocess
import sys

import soundfile

WAVO = [sys.executable, "-m", "wavo"]


def put(path, content):
    """Samples or bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        with path.open("wb") as file:
            soundfile.write(file, content, 16000, format="FLAC" if path.suffix == ".flac" else "WAV")
    return path


def files_in(folder):
    """Hidden ones too, but for the report's lock and the outputs' records."""
    found = (os.path.relpath(f"{top}/{name}", folder) for top, _, names in os.walk(folder) for name in names)
    return sorted(name for name in found if name != ".report.lock" and not name.endswith(".origin"))


def transcripts_in(folder):
    return {name: (folder / name).read_bytes() for name in files_in(folder) if name != "report.jsonl"}


def report_of(folder):
    lines = [json.loads(line) for line in (folder / "report.jsonl").read_text("utf-8").splitlines()]
    assert len({line["name"] for line in lines}) == len(lines)
    return {line["name"]: line for line in lines}


def lines_so_far(folder):
    with contextlib.suppress(FileNotFoundError):
        return (folder / "report.jsonl").read_bytes().count(b"\n")
    return 0


@contextlib.contextmanager
def started(*command, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()
