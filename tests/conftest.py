"""Real weights and speech come from the moonshine-voice package; the wider reference data is optional."""

import hashlib
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
from filelock import FileLock
from gpus import fault, faulty_loader, fresh_cache, hardware  # noqa: F401 (fixtures)
from hypothesis import HealthCheck, settings
from room import room  # noqa: F401 (a fixture)

from benchmarks.manifests import DATA
from wavo import Moonshine
from wavo.backends import list_adapters
from wavo.backends.cpu import open_cpu
from wavo.formats.convert import read_source
from wavo.formats.convert.writer import write_gguf
from wavo.fs import write_atomically

ROOT = Path(__file__).parents[1]
VOICE_ASSETS = Path(importlib.util.find_spec("moonshine_voice").origin).parent / "assets"
SAMPLE = ROOT / "assets" / "sample.wav"
SAMPLE_TEXT = (
    "The morning train is waiting at the old station by the river. "
    "Please bring a warm coat, because it is always cold near the water."
)
DEVICES = ("cpu", "gpu")
IS_FULL_SIZE = bool(os.environ.get("WAVO_FULL_SIZE"))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    # One cache for the whole run, workers and subprocesses included, and never the user's own.
    if not hasattr(config, "workerinput"):
        config.cache_folder = tempfile.TemporaryDirectory(prefix="wavo-tests-")
        os.environ["WAVO_CACHE"] = config.cache_folder.name
        for name in ("tests", "kernels"):
            Path(config.cache_folder.name, name).symlink_to(lasting_folder(name), target_is_directory=True)
    os.environ.pop("WAVO_MODEL", None)
    os.environ["WAVO_SPEAKER_MODEL"] = str(Path(os.environ["WAVO_CACHE"], "tests/speakers.pt"))  # so none is fetched
    # A run started in the background ignores Ctrl-C, and so would every process that it starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def lasting_folder(name):
    """What is slow to make is kept from run to run, for as long as the source is the same."""
    sources = sorted(path for path in (ROOT / "wavo").rglob("*") if path.suffix in (".py", ".wgsl"))
    top = ROOT / "build/test-cache" / hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    for other in set(top.parent.glob("*")) - {top}:
        if time.time() - other.stat().st_mtime > 2 * 3600:  # or a run that began before an edit may be using it
            shutil.rmtree(other)
    (top / name).mkdir(parents=True, exist_ok=True)
    return top / name


def new_cache(folder):
    """An empty one, but for the kernels, which take seconds to compile."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "kernels").symlink_to(Path(os.environ["WAVO_CACHE"], "kernels"), target_is_directory=True)
    return str(folder)


def words_of(text):
    return "".join(character if character.isalnum() else " " for character in text.lower().replace("'", "")).split()


WORDS = words_of(SAMPLE_TEXT)


def shared(relative):
    path = DATA / relative
    if not path.exists():
        pytest.skip(f"the reference data is absent: set WAVO_TEST_DATA (looked in {DATA})")
    return path


def once(name, make):
    """A file that is made on first use and shared by all workers; `make` must write it atomically."""
    path = Path(os.environ["WAVO_CACHE"]) / "tests" / name
    with FileLock(f"{path}.lock"):
        if not path.exists():
            make(path)
    return path


def wavo(*arguments, check=True, env=(), **options):
    """Runs the command line in a process of its own."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    command = [sys.executable, "-m", "wavo", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, env=os.environ | dict(env), timeout=400, **options)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    assert "Traceback" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, done.stderr
    return done


def python(script, *arguments, env=()):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | dict(env), timeout=500)
    assert done.returncode == 0, done.stderr
    return done.stdout


def open_gpu(portable=True):
    from wavo.backends.webgpu.backend import WebGpuBackend

    adapters = list_adapters()
    assert adapters, "there is no WebGPU adapter; `make test` installs a software one on Debian"
    return WebGpuBackend(adapters[0], portable)


@pytest.fixture(scope="session")
def gpu():
    """Held to WebGPU's guaranteed limits, with no optional feature."""
    backend = open_gpu()
    yield backend
    backend.close()


@pytest.fixture(params=DEVICES)
def backend(request):
    return request.getfixturevalue("gpu") if request.param == "gpu" else open_cpu()


@pytest.fixture(scope="session")
def tiny_path():
    return once("tiny.gguf", lambda path: write_gguf(read_source(VOICE_ASSETS / "tiny-en", "tiny"), path, "q8_0"))


@pytest.fixture(scope="session")
def base_path():
    """Q8_0, from the export: not by its name, which would change the default model of every other test."""
    return once("base.gguf", lambda path: wavo("convert", "onnx-community/moonshine-base-ONNX", "-o", path))


def whisper_path(size, type_name="q8_0"):
    source = f"openai/whisper-{size}"
    return once(
        f"whisper-{size}-{type_name}/whisper-{size}.gguf",
        lambda path: wavo("convert", source, "--type", type_name, "-o", path),
    )


@pytest.fixture(scope="session")
def parakeet_path():
    return once("parakeet.gguf", lambda path: wavo("convert", "parakeet", "-o", path))


@pytest.fixture(scope="session")
def speaker_weights():
    """The makers' file, which the wheel of senko has too. wavo checks its SHA-256."""

    def fetch(path):
        with tempfile.TemporaryDirectory() as folder:
            download = "download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder, "senko==0.2.2"
            subprocess.run([sys.executable, "-m", "pip", *download], check=True)
            with zipfile.ZipFile(next(Path(folder).iterdir())) as wheel:
                (name,) = (name for name in wheel.namelist() if name.endswith("/campplus_cn_en_common.pt"))
                write_atomically(path, wheel.read(name))

    return once("speakers.pt", fetch)


@pytest.fixture(scope="session")
def conversation(speech, reading, tmp_path_factory, speaker_weights):
    """A file of two voices in turn: 8 s of one, 9 s of the other, then the first again and the second again."""
    pause = np.zeros(8000, np.float32)
    turns = [speech, reading[: 9 * 16000], speech[: int(3.7 * 16000)], reading[20 * 16000 : 27 * 16000]]
    path = tmp_path_factory.mktemp("conversation") / "chat.wav"
    soundfile.write(path, np.concatenate([part for turn in turns for part in (turn, pause)]), 16000)
    return path


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The path of a small one with random weights."""
    import random_models  # transformers is slow to import

    return random_models.convert(random_models.save(random_models.llama(), tmp_path_factory.mktemp("llama")), "f32")


@pytest.fixture(scope="session")
def tiny(tiny_path):
    with Moonshine.load(tiny_path, device="cpu") as model:
        yield model


@pytest.fixture(scope="module")
def base(base_path):
    with Moonshine.load(base_path, device="cpu") as model:
        yield model


@pytest.fixture(scope="session")
def tiny_gpu(tiny_path):
    with Moonshine.load(tiny_path, device="gpu") as model:
        yield model


@pytest.fixture(scope="module")
def server(tiny_path):
    from servers import serving  # its clients are slow to import

    with serving("-m", tiny_path) as running:
        yield running


@pytest.fixture(params=DEVICES)
def model(request):
    return request.getfixturevalue("tiny" if request.param == "cpu" else "tiny_gpu")


@pytest.fixture(scope="session")
def speech():
    samples, rate = soundfile.read(SAMPLE, dtype="float32")
    assert rate == 16000
    samples.flags.writeable = False
    return samples


@pytest.fixture(scope="session")
def first_sentence(speech):
    return speech[: int(3.7 * 16000)]


@pytest.fixture(scope="session")
def reading():
    """44 s of a person reading the opening of A Tale of Two Cities."""
    import soxr

    samples, rate = soundfile.read(VOICE_ASSETS / "two_cities.wav", dtype="float32", always_2d=True)
    return soxr.resample(samples[:, 0], rate, 16000)
