"""Fixtures of models so small that converting them takes no time."""

import pytest
from compatibility import inputs

from wavo.formats.convert import read_source
from wavo.formats.convert.writer import write_gguf


@pytest.fixture(scope="session")
def text_checkpoint(tmp_path_factory):
    inputs.write_llama(folder := tmp_path_factory.mktemp("small") / "text")
    return folder


@pytest.fixture(scope="session")
def speech_checkpoint(tmp_path_factory):
    """Nothing in it states a language."""
    inputs.write_streaming_moonshine(folder := tmp_path_factory.mktemp("small") / "speech")
    return folder


@pytest.fixture(scope="session")
def text_gguf(text_checkpoint):
    write_gguf(read_source(text_checkpoint, "text"), path := text_checkpoint.with_suffix(".gguf"), "f32")
    return path
