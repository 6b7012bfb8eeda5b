"""Whisper, and speech that is not English."""

import numpy as np
import pytest
from conftest import shared, whisper_path

import wavo
from benchmarks.manifests import error_rate, read_manifest


@pytest.fixture(scope="module")
def whisper():
    with wavo.load(whisper_path("base"), "cpu") as model:
        yield model


@pytest.fixture(scope="module")
def clips():
    shared("speech/languages.jsonl")
    return read_manifest("languages")


@pytest.fixture(scope="module")
def spanish(clips):
    return clips[7]


def joined(*parts):
    return np.concatenate([np.pad(samples, (0, 8000)) for samples in parts])


def errors(clip, text):
    return error_rate([clip.text], [text], "und")
