"""The wheel, installed alone in an empty environment, as a user gets it.

The test extra holds some dependencies back and brings others in, so the rest of the suite cannot see what a plain
install lacks. pip takes the newest versions that pyproject.toml allows; PIP_CONSTRAINT can name others.
"""

import contextlib
import json
import os
import pty
import re
import shutil
import subprocess
import sys
import termios
import zipfile
from pathlib import Path

import av
import httpx2
import pytest
import soundfile
import soxr
from compatibility import hub
from conftest import SAMPLE, VOICE_ASSETS, WORDS, words_of
from networks import machine
from servers import post
from wheels import build_wheel, copy_of_source, run

from benchmarks.server import running_server

pytestmark = pytest.mark.slow

QUESTION = "What is the capital of France?"


class Installation:
    """A virtual environment, whose programs run outside the checkout and with a cache of their own."""

    def __init__(self, folder):
        self.folder, self.programs = folder, folder / "venv" / "bin"
        hidden = ("PYTHON", "VIRTUAL_ENV", "WAVO_")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
        self.env |= {"PATH": os.pathsep.join([str(self.programs), os.defpath]), "WAVO_CACHE": str(folder / "cache")}
        run(sys.executable, "-m", "venv", folder / "venv", env=self.env)

    def run(self, program, *arguments, env=(), **options):
        return run(self.programs / program, *arguments, cwd=self.folder, env=self.env | dict(env), **options)

    def wavo(self, *arguments, **options):
        return self.run("wavo", *arguments, **options)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return copy_of_source(tmp_path_factory.mktemp("source"))


def files_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if ".dist-info" not in name}


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    return build_wheel(source, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    installation = Installation(tmp_path_factory.mktemp("installed"))
    installation.run("pip", "install", "--no-compile", "--only-binary", ":all:", wheel)  # wavo needs no compiler
    return installation


@pytest.fixture
def own_hub(tiny_path, tmp_path):
    """With a cache of its own, so that nothing is removed from the user's."""
    with hub.serving({"handy-computer/moonshine-tiny-gguf": {"moonshine-tiny-Q8_0.gguf": tiny_path}}) as environment:
        yield environment | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}


def test_the_wheel_holds_the_whole_package_and_nothing_else(source, wheel):
    code = {path.relative_to(source).as_posix() for path in (source / "wavo").rglob("*.py")}
    shaders = {f"wavo/{path.relative_to(source).as_posix()}" for path in (source / "shaders").rglob("*.wgsl")}
    names = set(files_of(wheel))
    assert code | shaders | {"wavo/py.typed", "wavo/assets/sample.wav"} <= names
    assert {name.split("/")[0] for name in names} == {"wavo"}


def test_installing_from_git_gives_the_same_files(source, wheel, tmp_path):
    assert files_of(build_wheel(f"git+{source.as_uri()}", tmp_path)) == files_of(wheel)


def test_nothing_is_borrowed_from_the_checkout_or_the_extras(installed):
    script = "import json, sys, wavo; print(json.dumps([wavo.__file__, *sys.path]))"
    package, *path = json.loads(installed.run("python", "-c", script))
    assert Path(package).is_relative_to(installed.folder)
    assert [entry for entry in path if entry.endswith("-packages") and str(installed.folder) not in entry] == []
    packages = {package["name"] for package in json.loads(installed.run("pip", "list", "--format", "json"))}
    assert "wavo" in packages and not packages & {"transformers", "torch", "moonshine-voice", "pytest"}


def test_every_command_has_a_test_here(installed):
    commands = re.findall(r"^    (\S+)", installed.wavo("--help").partition("\ncommands:")[2], re.MULTILINE)
    assert "transcribe" in commands
    assert [name for name in commands if f"test_{name.replace('-', '_')}" not in globals()] == []


def test_transcribe(installed, tiny_path, speech, tmp_path):
    """AAC at 48 kHz, to subtitles: it takes FFmpeg, the resampler and the table of character widths."""
    frame = av.AudioFrame.from_ndarray(soxr.resample(speech, 16000, 48000)[None], "fltp", "mono")
    frame.sample_rate = 48000
    with av.open(tmp_path / "memo.m4a", "w") as container:
        stream = container.add_stream("aac", 48000, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    subtitles = installed.wavo("transcribe", tmp_path / "memo.m4a", "-m", tiny_path, "-f", "vtt")
    header, *lines = subtitles.splitlines()
    assert header == "WEBVTT" and words_of(" ".join(line for line in lines if "-->" not in line)) == WORDS


def test_transcribe_on_the_gpu(installed, tiny_path, first_sentence, tmp_path):
    soundfile.write(tmp_path / "a.flac", first_sentence, 16000)
    assert words_of(installed.wavo("transcribe", tmp_path / "a.flac", "-m", tiny_path, "--device", "gpu")) == WORDS[:12]


def test_transcribe_shows_progress_on_a_terminal(installed, tiny_path):
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [installed.programs / "wavo", "transcribe", SAMPLE, "-m", tiny_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal, env=installed.env, text=True) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux reports that the other end is closed
            while data := os.read(reader, 4096):
                shown += data
        os.close(reader)
        assert words_of(process.stdout.read()) == WORDS, shown
    assert process.returncode == 0 and b"\r" in shown.replace(b"\r\n", b"\n"), shown


def test_transcribe_a_folder(installed, tiny_path, tmp_path):
    shutil.copy(SAMPLE, tmp_path)
    arguments = ["transcribe", tmp_path, "-o", tmp_path, "-m", tiny_path]
    installed.wavo(*arguments)
    assert words_of(json.loads((tmp_path / "sample.wav.json").read_text())["text"]) == WORDS
    command = [installed.programs / "wavo", *arguments, "--ray"]
    refused = subprocess.run(command, capture_output=True, text=True, env=installed.env)
    assert refused.returncode == 1 and "[ray]" in refused.stderr


def test_listen(installed, tiny_path, speech, tmp_path):
    arguments = ["--input", "-", "-m", tiny_path, "--save", tmp_path / "saved.wav"]
    assert words_of(installed.wavo("listen", *arguments, input=SAMPLE.read_bytes())) == WORDS
    assert (soundfile.read(tmp_path / "saved.wav", dtype="float32")[0] == speech).all()


def test_render(installed, tiny_path):
    saved = installed.wavo("transcribe", SAMPLE, "-m", tiny_path, "-f", "json", "--word-timestamps")
    subtitles = installed.wavo("render", "-", "-f", "srt", input=saved.encode())
    assert subtitles == installed.wavo("transcribe", SAMPLE, "-m", tiny_path, "-f", "srt")
    assert [word for word in words_of(subtitles) if not word.isdigit()] == WORDS


def test_generate(installed):
    assert "Paris" in installed.wavo("generate", "-p", "The capital of France is", "-n", 4)


def test_chat(installed):
    assert "Paris" in installed.wavo("chat", "-n", 12, input=QUESTION.encode())


def test_models(installed, own_hub):
    rows = [line.split() for line in installed.wavo("models", env=own_hub).splitlines()]
    assert ["moonshine-tiny", "speech", "en", "no"] in [[*row[:3], row[-1]] for row in rows]


def test_pull(installed, own_hub, tiny_path):
    path = Path(installed.wavo("pull", "moonshine-tiny", env=own_hub).strip())
    assert path.read_bytes() == tiny_path.read_bytes()


def test_rm(installed, own_hub):
    path = Path(installed.wavo("pull", "moonshine-tiny", env=own_hub).strip())
    assert path.exists()
    installed.wavo("rm", "moonshine-tiny", env=own_hub)
    assert not path.exists()


def test_convert(installed, tmp_path):
    installed.wavo("convert", VOICE_ASSETS / "tiny-en", "-o", tmp_path / "converted.gguf")
    assert words_of(installed.wavo("transcribe", SAMPLE, "-m", tmp_path / "converted.gguf")) == WORDS


def test_info(installed, tiny_path):
    assert re.search(r"^architecture +moonshine$", installed.wavo("info", tiny_path), re.MULTILINE)


def test_devices(installed):
    devices, microphones = installed.wavo("devices").split("Microphones")
    assert re.findall(r"^  (\S+)", devices, re.MULTILINE)[:2] == ["cpu", "0"]
    assert "PortAudio" not in microphones, microphones


def test_bench(installed, tiny_path):
    """With no file, it reads the sample that is in the wheel."""
    assert "for 11.0 s of audio" in installed.wavo("bench", "-m", tiny_path, "--device", "cpu")


def test_tune(installed):
    assert "Nothing to tune" in installed.wavo("tune", env={"WGPU_BACKEND_TYPE": "D3D12"})


def test_doctor(installed, own_hub):
    installed.wavo("pull", "moonshine-tiny", env=own_hub)
    # No adapter has this API here. A thorough check of a software one takes minutes, and other tests make it.
    report = installed.wavo("doctor", env=own_hub | {"WGPU_BACKEND_TYPE": "D3D12"})
    assert "moonshine-tiny-Q8_0.gguf: ok" in report and "FAILED" not in report


def test_the_python_api(installed, tiny_path):
    script = """
import json, sys
from wavo import LanguageModel, Moonshine

speech_model, recording, question = sys.argv[1:]
with Moonshine.load(speech_model) as model:
    words = [word.word for word in model.transcribe(recording, word_timestamps=True).words]
with LanguageModel.load() as model:
    reply = model.chat([{"role": "user", "content": question}], max_tokens=12).text
print(json.dumps([words, reply]))
"""
    words, reply = json.loads(installed.run("python", "-c", script, tiny_path, SAMPLE, QUESTION))
    assert words_of("".join(words)) == WORDS and "Paris" in reply


def test_serve(installed, wheel, source, tiny_path):
    """It comes late, since it adds an extra."""
    refused = subprocess.run([installed.programs / "wavo", "serve"], capture_output=True, text=True, env=installed.env)
    assert refused.returncode == 1 and "[serve]" in refused.stderr and "Traceback" not in refused.stderr
    installed.run("pip", "install", "--no-compile", "--only-binary", ":all:", f"{wheel}[serve]")
    with running_server("-m", tiny_path, env=installed.env, program=[installed.programs / "wavo"]) as server:
        assert words_of(post(server, SAMPLE.read_bytes()).json()["text"]) == WORDS
        for path in (source / "wavo/serve/static").iterdir():
            assert httpx2.get(f"{server.url}/static/{path.name}").content == path.read_bytes()


def test_the_ray_extra(installed, wheel, tiny_path, tmp_path):
    installed.run("pip", "install", "--no-compile", "--only-binary", ":all:", f"{wheel}[ray]")
    shutil.copy(SAMPLE, tmp_path)
    with machine() as alone, contextlib.chdir(tmp_path):
        command = [installed.programs / "wavo", "transcribe", ".", "-o", ".", "-m", tiny_path, "-f", "txt", "--ray"]
        alone.run(*command, env=installed.env | {"PATH": os.environ["PATH"]})
    assert words_of((tmp_path / "sample.wav.txt").read_text()) == WORDS
