"""Real Ray clusters, inside networks of their own. The tests of the two nodes run in order: the last kills one."""

import json
import os
import re
import secrets
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from archives import WAVO, lines_so_far, put, report_of, started, transcripts_in
from conftest import WORDS, shared, wavo, whisper_path, words_of
from networks import machine, wire
from servers import eventually

pytestmark = pytest.mark.slow

HEAD, OTHER = "10.0.0.1", "10.0.0.2"
TOKEN = secrets.token_hex()

# In every process of the nodes. A decoder that crashes on a file takes its process down just so.
_WATCH = """
import logging, os, signal, sys

def note(line):
    with open(os.environ["NOTES"], "a") as notes:
        print(line, file=notes)

def on_event(event, details):
    if event == "open" and str(details[0]).endswith("poison.wav"):
        note("poisoned")
        os.kill(os.getpid(), signal.SIGSEGV)

class Loads(logging.Handler):
    def emit(self, record):
        note(f"{os.environ['NODE']} {record.getMessage()}")

sys.addaudithook(on_event)
logging.getLogger("wavo").setLevel("INFO")
logging.getLogger("wavo").addHandler(Loads())
"""


@pytest.fixture(scope="module")
def archive(tmp_path_factory, tiny_path, reading):
    """Long recordings among short ones, and what one machine makes of them."""
    folder = tmp_path_factory.mktemp("archive")
    for number in range(48):
        samples = np.tile(reading, 3) * (1 - number / 99) if number in (0, 25) else reading[number * 9000 :][:70000]
        put(folder / f"in/{number // 12}/{number}.flac", samples)
    put(folder / "in/bad.wav", b"junk")
    options = ["in", "-m", put(folder / "models/m.gguf", tiny_path.read_bytes()), "-f", "json,srt", "--beam-size", 1]
    wavo("transcribe", *options, "-o", "one", cwd=folder, check=False)
    assert len(transcripts_in(folder / "one")) == 96
    return SimpleNamespace(folder=folder, command=[*WAVO, "transcribe", *options])


@pytest.fixture(autouse=True)
def in_the_archives_folder(archive, monkeypatch):
    monkeypatch.chdir(archive.folder)
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)


def is_as_on_one_machine(out):
    assert transcripts_in(out) == transcripts_in(Path("one"))
    assert report_of(out) == json.loads(json.dumps(report_of(Path("one"))).replace('"one/', f'"{out}/'))
    return True


@pytest.fixture(scope="module")
def cluster(archive):
    """The second node has neither the model nor the folder `private`."""
    notes, private = archive.folder / "notes", put(archive.folder / "private/a.wav", b"").parent
    site = put(archive.folder / "site/sitecustomize.py", _WATCH.encode()).parent
    env = os.environ | {"PYTHONPATH": str(site), "NOTES": str(notes), "RAY_USAGE_STATS_ENABLED": "0"}
    env |= {"http_proxy": "http://127.0.0.1:9", "https_proxy": "http://127.0.0.1:9", "no_proxy": f"{HEAD},{OTHER}"}
    env["RAY_AUTH_TOKEN"] = TOKEN
    start = [Path(sys.executable).with_name("ray"), "start", "--num-cpus=1", f"--object-store-memory={300 << 20}"]
    impatient = {"health_check_period_ms": 1000, "health_check_timeout_ms": 3000, "health_check_failure_threshold": 4}
    with machine() as head, machine(beside=head) as other:
        wire(head, other, (HEAD, OTHER))
        for folder in (private, archive.folder / "models"):
            other.run("mount", "-t", "tmpfs", "none", folder)
        as_head = ["--head", "--include-dashboard=false", f"--system-config={json.dumps(impatient)}"]
        as_head.append(f"--temp-dir=/tmp/ray-{os.getpid()}")  # short, since it holds sockets
        head.run(*start, *as_head, f"--node-ip-address={HEAD}", env=env | {"NODE": "head"})
        other.run(*start, f"--address={HEAD}:6379", f"--node-ip-address={OTHER}", env=env | {"NODE": "other"})
        yield SimpleNamespace(head=head, other=other, notes=notes, ray=["--ray", f"{HEAD}:6379"])
    shutil.rmtree(f"/tmp/ray-{os.getpid()}", ignore_errors=True)


def test_a_local_cluster_keeps_to_itself(archive):
    with machine() as alone, started(*alone.command(*archive.command, "-o", "local", "--ray", "--threads", 1)) as run:
        eventually(lambda: lines_so_far(Path("local")) or run.poll() is not None, 200)
        listening = [line.split()[4] for line in alone.run("ss", "-Hlntu").stdout.splitlines()]
        assert listening and all(re.fullmatch(r"(\[::ffff:)?127\.0\.0\.1\]?:\d+", each) for each in listening)
        assert "127.0.0.1:8265" not in listening  # the dashboard's
        assert "48 transcribed" in run.stderr.read() and is_as_on_one_machine(Path("local"))
        eventually(lambda: alone.processes("ray") == [], 10)
        assert alone.attempts_to_leave() == 0
        done = alone.run(*archive.command, "-o", "none", "--ray", f"{HEAD}:6379", check=False)
        assert "no Ray cluster answers" in done.stderr and alone.attempts_to_leave() > 0


def test_the_model_for_other_languages_travels_with_the_default_one(tmp_path, base_path):
    """Only the command's own process finds the models, and no process can reach a hub."""
    put(tmp_path / "in/german.ogg", shared("speech/languages/fleurs-de-001.ogg").read_bytes())
    script = f"""if True:
        import pathlib, sys
        from wavo import cli
        from wavo.hub import installed
        paths = {{"moonshine-base": {str(base_path)!r}, "whisper-base": {str(whisper_path("base"))!r}}}
        installed.find = lambda entry, tensor_type: pathlib.Path(paths[entry.name])
        sys.exit(cli.main(sys.argv[1:]))
    """
    with machine() as alone:
        alone.run(sys.executable, "-c", script, "transcribe", tmp_path / "in", "-o", tmp_path / "out", "--ray")
        assert alone.attempts_to_leave() == 0
    assert "Dinosaurier" in json.loads((tmp_path / "out/german.ogg.json").read_text("utf-8"))["text"]


def test_a_worker_for_each_gpu(tiny_path, first_sentence):
    put(Path("short/a.wav"), first_sentence)
    with machine() as alone:
        done = alone.run(
            *WAVO, "transcribe", "--ray", "short", "-o", "gpu", "-m", tiny_path, "-ftxt", "--device", "gpu"
        )
    assert (
        re.search(r"\d workers? of (a|1\/\d of a) GPU", done.stderr)
        and words_of(Path("gpu/a.wav.txt").read_text()) == WORDS[:12]
    )


def test_under_uv_with_no_gpu_given_and_a_memory_monitor_that_kills_every_worker(tiny_path, first_sentence):
    """Ray would upload the folder, refuse to start with a GPU that is not listed, and retry the batch for ever."""
    put(Path("hungry/a.wav"), first_sentence)
    # Ray knows uv by the command line of a parent process.
    command = ["bash", "-c", 'exec -a uv sh run "$@"', "uv", *WAVO, "transcribe", "hungry", "-o", "starved", "--ray"]
    put(Path("run"), b'"$@"; exit')
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "RAY_memory_usage_threshold": "0.001"}
    with machine() as alone:
        done = alone.run(*command, "-m", tiny_path, env=env, check=False, timeout=200)
    assert "its worker died 3 times" in done.stderr


def test_two_nodes_each_load_the_model_once(cluster, archive):
    done = cluster.head.run(*archive.command, "-o", "two", *cluster.ray, check=False)
    assert "2 workers of 1 core" in done.stderr and is_as_on_one_machine(Path("two"))
    assert sorted(cluster.notes.read_text().splitlines()) == ["head running on the CPU", "other running on the CPU"]


def test_a_wrong_token(cluster, archive, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    done = cluster.head.run(*archive.command, "-o", "none", *cluster.ray, check=False)
    assert done.returncode == 1 and re.search("wavo: error: cannot use the Ray cluster .*token", done.stderr)


def test_a_file_that_kills_its_worker_three_times_is_passed_over(cluster, tiny_path, first_sentence):
    for name in ("a", "poison", *"rstuvwxyz"):
        put(Path(f"mixed/{name}.wav"), first_sentence)
    done = cluster.head.run(*WAVO, "transcribe", "mixed", "-o", "rest", "-m", tiny_path, *cluster.ray, check=False)
    errors = {name: line["error"] for name, line in report_of(Path("rest")).items() if line["error"]}
    assert done.returncode == 1 and list(errors) == ["poison.wav"] and "died 3 times" in errors["poison.wav"]
    assert done.stdout == ""
    assert cluster.notes.read_text().count("poisoned") == 3 and len(transcripts_in(Path("rest"))) == 10


@pytest.mark.parametrize(("source", "out"), [("private", "seen"), ("in", "private/out")])
def test_a_path_that_a_node_cannot_see(cluster, tiny_path, reading, source, out):
    for number in range(20):
        put(Path(f"private/{number}.wav"), reading)
    done = cluster.head.run(*WAVO, "transcribe", source, "-o", out, "-m", tiny_path, *cluster.ray, check=False)
    assert done.returncode == 1 and re.search(rf"error: the node {OTHER} cannot see \S*private/", done.stderr)


def test_a_worker_and_then_a_node_are_killed(cluster, archive):
    out = Path("killed")

    def worker_of(node, lines):
        """As soon as one is at work, with so many files done."""
        eventually(lambda: lines_so_far(out) >= lines, 200)
        while not (workers := node.processes("ray::transcribe")):
            assert run.poll() is None
        return workers[0]

    with started(*cluster.head.command(*archive.command, "-o", out, *cluster.ray)) as run:
        os.kill(worker_of(cluster.head, lines=2), signal.SIGKILL)
        worker_of(cluster.other, lines=lines_so_far(out) + 1)
        cluster.other.pull_the_plug()
        assert lines_so_far(out) < 49
        log = run.stderr.read()
    assert "48 transcribed" in log and is_as_on_one_machine(out), log
