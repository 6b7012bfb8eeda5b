"""The command line, as a user meets it."""

import contextlib
import fcntl
import json
import os
import pty
import shutil
import signal
import struct
import subprocess
import sys
import termios

import numpy as np
import pytest
import soundfile
import srt
from conftest import ROOT, SAMPLE, SAMPLE_TEXT, WORDS, python, wavo, words_of

from wavo import __version__
from wavo.backends import list_adapters


def test_the_launcher_and_the_version():
    assert subprocess.check_output([sys.executable, ROOT / "cli.py", "--version"], text=True) == f"wavo {__version__}\n"


def test_text_goes_to_stdout_and_all_else_to_stderr(tiny_path):
    done = wavo("transcribe", SAMPLE, "-m", tiny_path, "-v")
    assert done.stdout == SAMPLE_TEXT.replace(". ", ".\n") + "\n"
    assert all(part in done.stderr for part in ("running on", "loaded in", "times real time", "peak memory"))
    assert wavo("transcribe", SAMPLE, "-m", tiny_path).stderr.count("\n") == 1


def test_a_cpu_run_imports_nothing_heavy(tiny_path):
    script = "import sys, wavo.cli; wavo.cli.main(sys.argv[1:]); print(*sys.modules)"
    modules = python(script, "transcribe", SAMPLE, "-m", tiny_path, "--device", "cpu").split()
    assert "river." in modules
    assert not {"wgpu", "av", "gguf", "huggingface_hub", "sounddevice", "tokenizers", "torch", "onnxruntime"} & set(
        modules
    )


@pytest.mark.slow
def test_choosing_a_device(tiny_path):
    adapter = list_adapters()[0]
    assert f"0    {adapter}" in wavo("devices").stdout
    script = "import sys, wavo\nfor it in 'gpu', 0, sys.argv[2]: print(wavo.Moonshine.load(sys.argv[1], it).device)"
    assert python(script, tiny_path, adapter.name[:6].upper()).splitlines() == [str(adapter)] * 3
    done = wavo("transcribe", SAMPLE, "-m", tiny_path, "--device", "voodoo", check=False)
    assert done.returncode == 1 and "'voodoo' is not" in done.stderr and str(adapter) in done.stderr
    done = wavo(
        "transcribe", SAMPLE, "-m", tiny_path, "--device", "gpu", env={"WGPU_BACKEND_TYPE": "WebGPU"}, check=False
    )
    assert done.returncode == 1 and "no WebGPU adapter" in done.stderr


def test_files_in_several_formats_with_clashing_names(tiny_path, speech, tmp_path):
    (tmp_path / "b").mkdir()
    shutil.copy(SAMPLE, tmp_path / "talk.wav")
    soundfile.write(tmp_path / "b" / "Talk.flac", speech[:56000], 16000)
    files, out = (
        (tmp_path / "talk.wav", tmp_path / "gone.wav", tmp_path / "b" / "Talk.flac"),
        tmp_path / "out",
    )
    options = (
        "--output_format",
        "srt,txt",
        "-f",
        "json",
        "--output_dir",
        out,
        "--max_line_width=20",
        "--max_line_count",
        1,
    )
    done = wavo("transcribe", *files[:2], "-m", tiny_path, *options, *files[2:], check=False)
    assert done.returncode == 1 and "gone.wav: No such file" in done.stderr
    assert {path.name for path in out.iterdir()} - {".wavo"} == {
        f"{stem}.{kind}" for stem in ("talk", "Talk-2") for kind in ("srt", "txt", "json")
    }
    assert (words_of((out / "talk.txt").read_text()), words_of((out / "Talk-2.txt").read_text())) == (WORDS, WORDS[:12])
    assert max(len(cue.content) for cue in srt.parse((out / "talk.srt").read_text())) <= 20
    assert "words" not in json.loads((out / "talk.json").read_text())["segments"][0]


def test_whispers_spelling_of_word_timestamps(tiny_path):
    content = json.loads(wavo("transcribe", "--word_timestamps", "True", SAMPLE, "-m", tiny_path, "-f", "json").stdout)
    assert content["segments"][0]["words"][1]["word"] == " morning"


@pytest.mark.slow
def test_output_is_utf8_in_any_locale(tiny_path):
    environment = {"LC_ALL": "C", "PYTHONIOENCODING": "ascii", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "→" in wavo("bench", "-m", tiny_path, "--device", "cpu", "--profile", env=environment).stdout


@pytest.fixture(scope="module")
def long_file(reading, tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "long.wav"
    soundfile.write(path, np.tile(reading, 30), 16000)
    return path


def command(*arguments):
    return [sys.executable, "-m", "wavo", "transcribe", "--device", "cpu", *map(str, arguments)]


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly(tiny_path):
    with subprocess.Popen(command(SAMPLE, "-m", tiny_path), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() == 0


def on_a_terminal(*arguments):
    """What the command shows on stderr."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 20, 200, 0, 0))
    with subprocess.Popen(arguments, stderr=theirs):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    return shown.decode()


def test_quiet_shows_only_what_is_wrong(tiny_path, tmp_path):
    cut = tmp_path / "cut.wav"
    cut.write_bytes(SAMPLE.read_bytes()[:120_000])
    shown = on_a_terminal(*command(cut, "gone.wav", "-m", tiny_path, "--device", "auto", "-o", tmp_path, "-q"))
    error, warning = sorted(shown.splitlines(), key=lambda line: "cut.wav" in line)
    assert error.startswith("wavo: error: gone.wav") and warning.startswith("wavo: ") and "cut short" in warning
    assert words_of((tmp_path / "cut.txt").read_text()) == WORDS[:12]


def test_quiet_keeps_notes_and_the_news_of_a_backup(tiny_path, tmp_path):
    soundfile.write(tmp_path / "a.wav", [0.0] * 16000, 16000)
    (tmp_path / "a.txt").write_text("mine")
    done = wavo("transcribe", "a.wav", "-m", tiny_path, "--output", "a.txt", "-q", cwd=tmp_path)
    assert done.stderr.splitlines() == [
        "wavo: warning: a.txt: what it held is kept as a.txt.~1~",
        "wavo: note: a.wav: no speech was found",
    ]


def test_a_terminal_shows_progress_and_ctrl_c_keeps_what_is_finished(tiny_path, long_file, tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 20, 80, 0, 0))
    with subprocess.Popen(command(long_file, "-m", tiny_path, "-f", "srt", "-o", tmp_path), stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        while b"real time" not in shown:
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
        assert process.wait() == 130 and b"% |" in shown and b" of 22:" in shown and b"Traceback" not in shown
    os.close(ours)
    cues = list(srt.parse((tmp_path / "long.srt").read_text()))
    assert cues[0].content.startswith("It was the best") and cues[-1].end.total_seconds() < 1000
