"""The wheel on Windows' Python, under Wine, which keeps Windows' rules for open, mapped and read-only files."""

import json
import shutil
from pathlib import Path

import httpx2
import pytest
import srt
from archives import files_in, put, report_of
from conftest import SAMPLE, VOICE_ASSETS, WORDS, words_of
from servers import post
from wheels import build_wheel, copy_of_source
from wine import Windows, install, windows_path

from benchmarks.server import running_server

pytestmark = pytest.mark.portability


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("windows")
    install(scratch / "site", "--no-deps", build_wheel(copy_of_source(scratch), scratch))
    return Windows(scratch)


@pytest.fixture
def wavo(windows, tmp_path, tiny_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_path, "tiny.gguf")
    shutil.copy(SAMPLE, "talk.wav")
    return lambda *arguments, **options: windows.run("-m", "wavo", *arguments, **options).stdout


def test_transcribing_over_a_read_only_file(wavo):
    assert words_of(wavo("transcribe", "t*.wav", "-m", "tiny.gguf", "-q")) == WORDS
    for flags, left in (([], ["a.srt", "a.srt.~1~"]), (["--overwrite"], ["a.srt"])):
        shutil.rmtree("out", ignore_errors=True)
        put(Path("out/a.srt"), b"edited").chmod(0o444)
        wavo("transcribe", "talk.wav", "-m", "tiny.gguf", "--output", "out/a.srt", *flags)
        assert files_in("out") == left and not Path("out/a.srt").stat().st_mode & 0o200
        assert words_of(" ".join(cue.content for cue in srt.parse(Path("out/a.srt").read_text()))) == WORDS


def test_a_folder_on_workers_while_its_report_is_open(windows, wavo, first_sentence):
    for name in ("a.wav", "Café/b.flac", "Café/c.wav"):
        put(Path("in", name), first_sentence)
    arguments = ["transcribe", "in", "-o", "out", "-m", "tiny.gguf", "-f", "txt,docx", "--skip-existing"]
    assert "3 transcribed" in wavo(*arguments, "--workers", 2)
    assert words_of(Path("out/Café/b.flac.txt").read_text()) == WORDS[:12] and len(report_of(Path("out"))) == 3
    script = "import sys, wavo.cli\nwith open('out/report.jsonl'): sys.exit(wavo.cli.main(sys.argv[1:]))"
    assert "3 done before" in windows.run("-c", script, *arguments).stdout


def test_two_writers_lose_no_line_of_the_report(windows, tmp_path):
    script = """if True:
        import pathlib, subprocess, sys
        from wavo.archive.outputs import Outputs
        from wavo.archive.report import Report
        from wavo.archive.tasks import Outcome, Task
        from wavo.saving import Style
        other = sys.argv[1] == "a" and subprocess.Popen([*sys.orig_argv[:-1], "b"], stdout=subprocess.PIPE)
        report = Report(Outputs(folder=pathlib.Path(), style=Style(), settings={}))
        other.stdout.readline() if other else print(flush=True)
        for number in range(200):
            report.add(Outcome(Task("", f"{sys.argv[1]}{number}", ())))
        other and other.wait()
    """
    windows.run("-c", script, "a", cwd=tmp_path)
    assert len(report_of(tmp_path)) == 400


def test_converting_and_replacing_a_model_that_was_in_use(windows, wavo):
    shutil.copytree(VOICE_ASSETS / "tiny-en", "tiny-en")
    wavo("convert", "tiny-en", "-o", "converted.gguf")
    script = """if True:
        import os, wavo, wavo.cli
        model = wavo.load("converted.gguf")
        print(model.transcribe("talk.wav").text)
        model.close()
        os.remove("converted.gguf")
        with wavo.load("./tiny-en") as first:
            os.utime("tiny-en/tokenizer.bin", (9, 9))
            second = wavo.load("./tiny-en")
            second.close()
        assert wavo.cli.main(["rm", "-q", "./tiny-en"]) == 0
        assert os.listdir(os.environ["WAVO_CACHE"] + "/models") == []
    """
    assert words_of(windows.run("-c", script).stdout)[: len(WORDS)] == WORDS


def test_serving(windows, tiny_path):
    # Under Wine, Python's standard streams can only be pipes.
    program = ["bash", "-c", 'exec "$@" > >(cat) 2>&1 < <(:)', "bash", *windows.python, "-m", "wavo"]
    with running_server("-m", windows_path(tiny_path), env=windows.env, program=program) as server:
        assert words_of(post(server, SAMPLE.read_bytes()).json()["text"]) == WORDS
        saved = {"file": json.dumps({"segments": [{"start": 0, "end": 1, "text": "Café"}]}).encode()}
        assert (
            httpx2.post(f"{server.url}/page/render", data={"format": "txt"}, files=saved, timeout=60).text == "Café\n"
        )
