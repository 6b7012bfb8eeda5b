"""Whatever a file holds, the outcome is a result or a WavoError, soon and in little memory."""

import contextlib
import functools
import struct
from dataclasses import replace

import numpy as np
import pytest
from conftest import python
from fuzz_targets import NOISE, TARGETS, gguf_file
from hypothesis import given
from hypothesis import strategies as st

from wavo import WavoError
from wavo.formats.gguf import parse_gguf
from wavo.formats.model_file import ModelFile, StoredTensor
from wavo.languages import LanguageChoice
from wavo.speech.loading import transcriber_of

EDGES = [struct.pack("<i", value) for value in (0, 1, 3, -1, 2**31 - 1, -(2**31), 65536)] + [
    b"\0\0\xc0\x7f",
    b"[",
    b'"',
]
edits = st.lists(
    st.tuples(st.integers(0, 1 << 16), st.sampled_from(EDGES) | st.binary(max_size=3), st.booleans()),
    min_size=1,
    max_size=3,
)


@functools.cache
def seeds_of(name):
    return TARGETS[name][1]()


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds_are_valid(name):
    for seed in seeds_of(name):
        assert len(seed) > 50
        TARGETS[name][0](seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
@given(st.data(), edits)
def test_damage_gives_a_result_or_our_error(name, data, changes):
    content = bytearray(data.draw(st.sampled_from(seeds_of(name))))
    for place, patch, cuts in changes:
        at = place * 7919 % (len(content) + 1)
        content[at : None if cuts and not patch else at + len(patch)] = patch
    with contextlib.suppress(WavoError):
        TARGETS[name][0](bytes(content))


ODD_VALUES = [
    0,
    1,
    2,
    3,
    -1,
    1 << 40,
    0.0,
    1e-45,
    1e29,
    np.nan,
    True,
    "",
    "\x1b",
    [],
    [""] * 8,
    np.array([]),
    np.full(8, 4),
    np.full(8, np.nan),
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(7))
def test_any_value_under_any_key(seed, monkeypatch):
    file = parse_gguf(seeds_of("gguf")[seed], "fuzz")
    for key in file.metadata:
        for value in ODD_VALUES:
            changed = ModelFile("fuzz", {**file.metadata, key: value}, file.tensors)
            monkeypatch.setattr("fuzz_targets.parse_gguf", lambda data, name, changed=changed: changed)
            try:
                gguf_file(b"")
            except WavoError as error:
                assert str(error).isprintable()


def header(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def text(value):
    return struct.pack("<Q", len(value)) + value


OVERLAPPING = b"".join(text(b"%d" % index) + struct.pack("<IQIQ", 1, 1 << 20, 0, 0) for index in range(999))
BOMBS = {
    "the limit is 65536": (header(1 << 60, 0), 0),
    "more than 2097152 strings": (header(0, 1) + text(b"a") + struct.pack("<IIQ", 9, 8, 1 << 40), 1 << 32),
    "over the limit of 64 MiB": (header(0, 1) + text(b"a") + struct.pack("<IQ", 8, 3 << 30), 1 << 32),
    "ends before tensor": (header(1, 0) + text(b"a") + struct.pack("<I2QIQ", 2, 1 << 40, 1 << 40, 0, 0), 0),
    "tensors overlap": (header(999, 0) + OVERLAPPING, 5 << 20),
    "general.architecture is missing": (header(0, 1) + text(b"a") + struct.pack("<IIQ", 9, 8, 2_000_000), 1 << 25),
}


@pytest.mark.parametrize("cause", BOMBS)
def test_files_beyond_the_limits_are_refused_under_a_memory_cap(tmp_path, cause):
    content, size = BOMBS[cause]
    with (tmp_path / "bomb.gguf").open("wb") as file:
        file.write(content)
        file.truncate(max(size, len(content)))  # sparse
    script = """if True:
        import resource, sys, wavo
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
        try:
            wavo.Moonshine.load(sys.argv[1], "cpu")
        except wavo.ModelError as error:
            print(error)
    """
    assert cause in python(script, tmp_path / "bomb.gguf")


def test_a_whisper_whose_logits_are_huge_is_called_damaged():
    file = next(each for each in (parse_gguf(seed, "a") for seed in seeds_of("gguf")) if each.architecture == "whisper")
    embedding = np.zeros(file.tensors["dec.token_embd.weight"].shape, np.float32)
    embedding[:2, 0] = 1e12, -1e12
    damaged = replace(file, tensors={**file.tensors, "dec.token_embd.weight": StoredTensor.from_floats(embedding)})
    with pytest.raises(WavoError, match="weights are damaged"):
        transcriber_of(damaged, LanguageChoice(), None, "cpu", None).transcribe(NOISE, single_pass=True)
