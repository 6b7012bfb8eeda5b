"""Several processes on one machine: what they give, what they survive, and how many there are."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from archives import WAVO, lines_so_far, put, report_of, started, transcripts_in
from conftest import ROOT, WORDS, wavo, words_of
from servers import eventually

from wavo.archive import sizing
from wavo.archive.backlog import Counts
from wavo.backends import Auto

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture(scope="module")
def clips(speech, tmp_path_factory):
    top = tmp_path_factory.mktemp("clips")
    for number in range(24):
        put(top / f"{number % 3}/{number}.flac", speech[3000 * number :][:30000])
    return top


@pytest.fixture(scope="module")
def expected(clips, tiny_path, tmp_path_factory):
    out = tmp_path_factory.mktemp("expected")
    wavo("transcribe", clips, "-o", out, "-m", tiny_path, "--workers", 0)
    return transcripts_in(out)


def in_every_process(folder, code):
    """An environment in which each Python process runs `code` first."""
    put(folder / "site/sitecustomize.py", code.encode())
    return {"PYTHONPATH": os.pathsep.join([str(folder / "site"), str(ROOT / "tests")])}


def workers_of(process):
    return [child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline())]


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_workers_give_what_one_process_gives(clips, expected, tiny_path, tmp_path):
    done = wavo("transcribe", clips, "-o", tmp_path, "-m", tiny_path, "--workers", 3)
    assert transcripts_in(tmp_path) == expected and len(set(expected.values())) == 24
    assert "24 transcribed" in done.stderr and done.stderr.count("running on the CPU") == 1


def test_a_decoder_that_crashes_costs_one_file(clips, expected, tiny_path, tmp_path):
    crashing = """if True:
        import ctypes, sys
        sys.addaudithook(lambda event, given: event == "open" and str(given[0]).endswith("/7.flac")
                         and "--multiprocessing-fork" in sys.orig_argv and ctypes.string_at(0))
    """
    out, env = tmp_path / "out", in_every_process(tmp_path, crashing)
    done = wavo("transcribe", clips, "-o", out, "-m", tiny_path, env=env, check=False)
    assert done.returncode == 1 and "7.flac" in done.stderr
    assert transcripts_in(out) == {name: data for name, data in expected.items() if name != "1/7.flac.json"}
    assert [name for name, line in report_of(out).items() if line["error"]] == ["1/7.flac"]


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_the_files_of_a_killed_worker_are_done_again(clips, expected, tiny_path, tmp_path, how):
    with started(*WAVO, "transcribe", clips, "-o", tmp_path, "-m", tiny_path, "--workers", 2) as process:
        eventually(lambda: lines_so_far(tmp_path), 200)
        workers_of(process)[0].send_signal(how)
        assert process.wait() == 0, process.stderr.read()
    assert {name: data for name, data in transcripts_in(tmp_path).items() if name[-5:] == ".json"} == expected
    assert not any(line["error"] for line in report_of(tmp_path).values())


@pytest.fixture(scope="module")
def two_long_recordings(reading, tmp_path_factory):
    top = tmp_path_factory.mktemp("long")
    put(top / "a.wav", np.tile(reading, 20)), put(top / "b.wav", np.tile(reading, 20))
    return top


@contextlib.contextmanager
def under_way(top, out, model):
    """Yields once both workers have saved some of their work."""
    arguments = ["transcribe", top, "-o", out, "-m", model, "--workers", 2, "--beam-size", 1]
    with started(*WAVO, *arguments, start_new_session=True) as process:
        eventually(lambda: sum(path.stat().st_size > 0 for path in out.glob(".wavo-checkpoints/*")) == 2, 200)
        yield process, workers_of(process)


@pytest.mark.slow
def test_ctrl_c_saves_what_each_worker_has(two_long_recordings, tiny_path, tmp_path):
    with under_way(two_long_recordings, tmp_path, tiny_path) as (process, workers):
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert process.wait() == 130 and "Traceback" not in process.stderr.read()
    assert len(workers) == 2 and all(map(has_ended, workers))
    for name in ("a.wav", "b.wav"):
        assert "best of times" in json.loads((tmp_path / f"{name}.json").read_text())["text"]
        assert (tmp_path / f"{name}.json.partial").exists() and "partial" in report_of(tmp_path)[name]["error"]


@pytest.mark.slow
def test_no_worker_outlives_a_killed_command(two_long_recordings, tiny_path, tmp_path):
    with under_way(two_long_recordings, tmp_path, tiny_path) as (process, workers):
        process.kill()
        eventually(lambda: all(map(has_ended, workers)), 20)
    assert len(workers) == 2 and not list(tmp_path.glob("*.json"))


@pytest.mark.slow
def test_workers_that_lose_their_gpu_go_on(fault, tiny_path, speech, tmp_path):
    losing = """if True:
        import os, pathlib, sys
        if "--multiprocessing-fork" in sys.orig_argv:
            import gpus
            from wavo import backends
            from wavo.engine import placement
            from wavo.engine.runners.encoding import Encoding
            placement.LARGE_MODEL_BYTES, backends.list_adapters = 0, gpus.as_hardware
            backends.may_have_gpu, run, fault = lambda: True, Encoding.run_part, os.environ["WAVO_TEST_FAULT"]
            Encoding.run_part = lambda *given: (run(*given), pathlib.Path(fault).write_text("lose"))
    """
    put(tmp_path / "in/a.wav", speech[:59200]), put(tmp_path / "in/b.wav", speech[59200:])
    arguments = ["transcribe", tmp_path / "in", "-o", tmp_path / "out", "-m", tiny_path, "-f", "txt", "--workers", 2]
    done = wavo(*arguments, env=in_every_process(tmp_path, losing))
    assert "lost" in done.stderr and "with the CPU" in done.stderr
    assert words_of(b" ".join(transcripts_in(tmp_path / "out").values()).decode()) == WORDS


def test_pipes_are_read_whoever_has_them(tiny_path, first_sentence, tmp_path):
    put(tmp_path / "a.wav", first_sentence), put(tmp_path / "list", b"named\n/dev/fd/7\n")
    script = 'mkfifo named; cat a.wav > named & "$@" 7< <(cat a.wav)'
    command = [*WAVO, "transcribe", "--files-from", "list", "-o", "out", "-f", "txt", "-m", tiny_path]
    subprocess.run(["bash", "-c", script, "bash", *command], cwd=tmp_path, check=True)
    written = {name: words_of(data.decode()) for name, data in transcripts_in(tmp_path / "out").items()}
    assert written == {"named.txt": WORDS[:12], "dev/fd/7.txt": WORDS[:12]}


def test_a_model_that_cannot_load_gets_only_its_error(clips, tiny_path, tmp_path):
    done = wavo("transcribe", clips, "-o", tmp_path, "-m", tiny_path, "--language", "de", check=False)
    assert done.returncode and "not 'de'" in done.stderr and "hint" not in done.stderr


def test_ctrl_c_as_a_worker_starts(clips, tiny_path, tmp_path):
    arguments = ["transcribe", clips, "-o", tmp_path, "-m", tiny_path, "--workers", 2]
    with started(*WAVO, *arguments, start_new_session=True) as process:
        while len(psutil.Process(process.pid).children()) < 3:  # one is the standard library's resource tracker
            assert process.poll() is None
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 130 and "Traceback" not in process.stderr.read()


@pytest.mark.parametrize("given", [["--workers", "-1"], ["--workers", "257"], ["--workers", "2", "--ray"]])
def test_workers_that_cannot_be(given, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "wavo", "transcribe", tmp_path, "-o", tmp_path, *given], capture_output=True, text=True
    )
    assert done.returncode == 2 and "--workers" in done.stderr


def allotted(monkeypatch, workers=None, device="auto", cores=16, memory=64 * GIB, gpus=0, files=1000, model=80 * MIB):
    adapters = [SimpleNamespace(api=api, kind="discrete", is_software=False) for api in ["Vulkan"] * gpus + ["OpenGL"]]
    monkeypatch.setattr(sizing, "usable_processors", lambda: cores)
    monkeypatch.setattr(sizing, "_free_memory", lambda: memory)
    monkeypatch.setattr(sizing, "may_have_gpu", lambda: gpus > 0)
    monkeypatch.setattr(sizing, "list_adapters", lambda: adapters)
    due = Counts(due=files, due_bytes=files * 10 * MIB, largest_bytes=10 * MIB, is_whole=True)
    return sizing.allotments_for(workers, device, None, model, due)


@pytest.mark.parametrize(
    ("machine", "allotments"),
    [
        ({}, [("auto", 2)] * 8),
        ({"cores": 2}, [("auto", None)]),
        ({"device": "auto-gpu", "gpus": 2, "cores": 4}, [(Auto(gpu, at_once=True), 2) for gpu in (0, 1)]),
        ({"files": 1}, [("auto", None)]),
        ({"files": 3}, [("auto", 5), ("auto", 5), ("auto", 6)]),
        ({"memory": 2 * GIB}, [("auto", 8)] * 2),
        ({"gpus": 1}, [(Auto(0), 4)] * 4),
        ({"gpus": 1, "device": "cpu"}, [("cpu", 2)] * 8),
        ({"gpus": 2, "device": "gpu", "model": 3 * GIB}, [(0, 8), (1, 8)]),
        ({"gpus": 2, "workers": 3, "cores": 2}, [(Auto(0), 1), (Auto(1), 1), (Auto(0), 1)]),
    ],
)
def test_as_many_as_help_and_fit(monkeypatch, machine, allotments):
    assert allotted(monkeypatch, **machine) == allotments
