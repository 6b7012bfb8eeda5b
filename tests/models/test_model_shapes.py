"""Every published Moonshine shape, with seeded random weights, against transformers and transcribe.cpp.

The cases are cut to three layers and a small vocabulary; WAVO_FULL_SIZE=1 runs them as published.
"""

import copy
import re

import gguf
import numpy as np
import pytest
import random_models
import torch
import transcribe_cpp
from conftest import DEVICES, IS_FULL_SIZE
from stages import stages_and_logits

from wavo import Moonshine
from wavo.formats.gguf import read_gguf
from wavo.models import load_speech_model

TOKENS = [1, 300, 77, 512, 9]
PUBLISHED_BYTES = {
    "tiny": 35_466_912,
    "base": 77_476_480,
    "streaming-tiny": 50_462_816,
    "streaming-small": 198_506_848,
    "streaming-medium": 295_793_568,
}
# Random models never end.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*words may be missing")]


def make(name, *cuts):
    family, _, size = name.rpartition("-")
    return (random_models.streaming if family else random_models.moonshine)(size, *cuts)


@pytest.fixture(scope="module", params=["base", "streaming-tiny", "streaming-small", "streaming-medium"])
def checkpoint(request, tmp_path_factory):
    oracle = make(request.param) if IS_FULL_SIZE else make(request.param, 3, 1024)
    folder = random_models.save(oracle, tmp_path_factory.mktemp(request.param))
    return oracle, {name: random_models.convert(folder, name) for name in ("f32", "q8_0")}


@pytest.fixture
def clip(speech):
    return speech[4000 : 4000 + 80 * 251].copy()


def oracle_outputs(oracle, clip):
    samples, stages = torch.from_numpy(clip)[None], {}
    inputs = {"input_values": samples, "attention_mask": torch.ones_like(samples, dtype=torch.long)}
    encoder = oracle.model.encoder
    hook = encoder.layers[0].register_forward_pre_hook(
        lambda module, given: stages.update(stem=given[0][0].numpy().copy())
    )
    with torch.no_grad():
        stages["encoder"] = encoder(**inputs).last_hidden_state[0].numpy()
        stages["logits"] = oracle(**inputs, decoder_input_ids=torch.tensor([TOKENS])).logits[0].numpy()
    hook.remove()
    return stages


def as_stored(oracle, path):
    """The oracle with each matrix rounded, by the gguf package, to the type that the file gives its shape."""
    types = {tensor.shape: tensor.type.ggml_id for tensor in read_gguf(path).tensors.values()}
    rounded = copy.deepcopy(oracle)
    for parameter in rounded.parameters():
        if parameter.dim() > 1:
            kind = gguf.GGMLQuantizationType(types[tuple(parameter.shape)])
            parameter.data = torch.from_numpy(gguf.dequantize(gguf.quantize(parameter.data.numpy(), kind), kind))
    return rounded


@pytest.mark.parametrize("type_name", ["f32", "q8_0"])
def test_stages_and_logits_equal_transformers(checkpoint, backend, clip, type_name):
    oracle, paths = checkpoint
    ours = stages_and_logits(paths[type_name], backend, clip, TOKENS)
    for name, expected in oracle_outputs(as_stored(oracle, paths[type_name]), clip).items():
        np.testing.assert_allclose(ours[name], expected, atol=1e-3, err_msg=name)


def peer_result(path, clip):
    """A random model never ends, so the peer must stop at its budget of tokens. Any other error fails the test."""
    transcribe_cpp.set_log_callback(lambda level, message: None)
    with transcribe_cpp.Model(str(path), backend="cpu") as peer, peer.session(n_threads=1) as session:
        with pytest.raises(transcribe_cpp.OutputTruncated, match="generation cap") as ending:
            session.run(clip)
        return ending.value.partial_result


@pytest.mark.parametrize("device", DEVICES)
def test_transcribe_cpp_reads_our_files_and_agrees(checkpoint, clip, device):
    oracle, paths = checkpoint
    assert peer_result(paths["q8_0"], clip).text
    expected = peer_result(paths["f32"], clip)
    with Moonshine.load(paths["f32"], device) as model:
        result = model.transcribe(clip, single_pass=True)
    assert result.segments[0].truncated
    if "streaming" in oracle.config.model_type:
        assert result.segments[0].tokens == [token.id for token in expected.tokens] != []
    else:
        assert printing(result.text) == printing(expected.text) and len(set(result.segments[0].tokens)) > 5


def printing(text):
    """Random models say control tokens, control characters and broken UTF-8, which only we leave out."""
    text = re.sub(r"<<ST_\d+>>", "", text)
    return "".join(character for character in text if character.isprintable() and character not in " \ufffd")


@pytest.mark.parametrize("name", PUBLISHED_BYTES if IS_FULL_SIZE else ["tiny", "base"])
def test_full_size_files_are_as_large_as_the_published_ones(name, tmp_path):
    path = random_models.convert(random_models.save(make(name), tmp_path), "q8_0")
    assert path.stat().st_size == pytest.approx(PUBLISHED_BYTES[name], rel=1e-3)


@pytest.fixture(scope="module")
def streaming_path(tmp_path_factory):
    folder = random_models.save(random_models.streaming("tiny", 3, 1024), tmp_path_factory.mktemp("streaming"))
    return random_models.convert(folder, "q8_0")


@pytest.mark.parametrize(("block", "length"), [(1, 700), (79, 2000), (321, 5000), (4096, 20000), (16000, 40001)])
def test_incremental_encoding_equals_one_shot(streaming_path, backend, speech, block, length):
    model, clip = load_speech_model(read_gguf(streaming_path)), speech[6000 : 6000 + length]
    whole, growing = model.encoder.record(backend, False), model.encoder.record(backend, True)
    (expected,) = backend.compile(whole.output.tape, [whole.output]).run(*whole.feed([clip]))
    program, frames = backend.compile(growing.output.tape, [growing.output]), np.full_like(expected, np.nan)
    # The software adapter takes single samples only over the end, which holds the edge of a frame.
    first = length - 90 if block == 1 and backend.name != "cpu" else block
    known = 0
    for stop in [*range(first, length, block), length]:
        tables, inputs = growing.feed([clip[:stop]], known)
        frames[tables[growing.output.rows]["slot"]], known = program.run(tables, inputs)[0], stop
    np.testing.assert_allclose(frames, expected, atol=2e-4)


def test_a_live_phrase_costs_the_same_for_each_block(streaming_path, reading, monkeypatch):
    from wavo.models.moonshine_streaming import EncoderTape

    rows, feed = [], EncoderTape.feed

    def counting(tape, *arguments):
        tables, inputs = feed(tape, *arguments)
        rows.append(sum(map(len, tables.values())))
        return tables, inputs

    with Moonshine.load(streaming_path, "cpu") as model:
        stream = model.stream()
        monkeypatch.setattr(EncoderTape, "feed", counting)
        monkeypatch.setattr(
            "wavo.speech.chunking.vad.VoiceDetector.probabilities", lambda self, chunk: np.ones(1, np.float32)
        )
        for start in range(0, 10 * 16000, 8192):
            stream.feed(reading[start : start + 8192])
    assert len(rows) == 20 and max(rows[2:]) <= rows[1] + 5
