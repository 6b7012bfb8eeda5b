"""A user's folder, with the recordings and the named models that the manual speaks of. Nothing reaches a hub."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from conftest import SAMPLE, new_cache, once, wavo, whisper_path
from huggingface_hub import constants
from recordings import encoded

from compatibility import microphone


@pytest.fixture
def offline(monkeypatch, tmp_path):
    """With an empty Hugging Face cache, which the client has already looked up in this process."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "huggingface"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "huggingface"))


@pytest.fixture(scope="session")
def named_models(tmp_path_factory, tiny_path):
    """A cache in which moonshine-tiny, whisper-base and smollm2-135m are on the machine."""
    kept = {
        "onnx-community--moonshine-tiny-ONNX-q8_0.gguf": tiny_path,
        "openai--whisper-base-q8_0.gguf": whisper_path("base"),
        "HuggingFaceTB--SmolLM2-135M-Instruct-f16.gguf": once(
            "smollm2.gguf", lambda path: wavo("convert", "smollm2-135m", "-o", path)
        ),
    }
    cache = new_cache(tmp_path_factory.mktemp("cache"))
    Path(cache, "models").mkdir()
    for name, path in kept.items():
        Path(cache, "models", name).symlink_to(path)
    return cache


@pytest.fixture(scope="session")
def recordings(tmp_path_factory, speech, first_sentence):
    folder = tmp_path_factory.mktemp("recordings")
    first, second = first_sentence, speech[len(first_sentence) :]
    shutil.copy(SAMPLE, folder / "talk.wav")
    soundfile.write(folder / "first.wav", first, 16000)
    soundfile.write(folder / "late.flac", np.pad(first, (32000, 0)), 16000)
    soundfile.write(folder / "stereo.wav", np.stack([np.pad(first, (0, len(second) - len(first))), second], 1), 16000)
    # Not speech, but the model puts a word to it: the one recording that shows whether voice detection ran.
    soundfile.write(folder / "tone.wav", 0.3 * np.sin(2 * np.pi * 440 * np.arange(32000) / 16000), 16000)
    (32767 * soxr.resample(first, 16000, 48000).clip(-1, 1)).astype("<i2").tofile(folder / "first-48k.raw")
    (folder / "cut.wav").write_bytes(SAMPLE.read_bytes()[: 44 + 2 * len(first)])
    (folder / "memo.m4a").write_bytes(encoded("ipod", "aac", second))
    (folder / "film.mp4").write_bytes(encoded("mp4", "aac", speech, second, video=9))
    return folder


@pytest.fixture
def desk(named_models, recordings, tiny_path, offline, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(recordings, tmp_path / "desk"))
    monkeypatch.setenv("WAVO_CACHE", named_models)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setitem(sys.modules, "sounddevice", microphone)
    Path("tiny.gguf").symlink_to(tiny_path)
