"""The real GPT-2 from each of its sources, on both back ends, against transformers."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import random_models
import snapshots
import tokenizers
import torch
import transformers
from conftest import DEVICES, IS_FULL_SIZE, python, wavo
from hypothesis import given
from hypothesis import strategies as st
from test_text_models import expected_logits, llama_cpp

from wavo import LanguageModel, ModelError
from wavo.hub import client
from wavo.hub.resolve import locate, open_model
from wavo.models import load_text_model
from wavo.tokens.tokenizer import Tokenizer

pytestmark = pytest.mark.slow

REPOSITORY = "openai-community/gpt2"
# From the test of the program that snapshots were made for.
PROMPT, PROMPT_IDS = "In the morning I was able to", [818, 262, 3329, 314, 373, 1498, 284]
KNOWN_ANSWER = [651, 257, 922, 804, 379, 262, 2615, 290, 262, 2615]


@pytest.fixture(scope="module")
def oracle():
    locate("gpt2")
    return transformers.GPT2LMHeadModel.from_pretrained(client.download(REPOSITORY, "config.json").parent).eval()


@pytest.fixture(scope="module")
def words():
    return tokenizers.Tokenizer.from_file(str(client.download(REPOSITORY, "tokenizer.json")))


@pytest.fixture(scope="module")
def sources(oracle, words, tmp_path_factory):
    folder, pieces = tmp_path_factory.mktemp("gpt2"), list(map(words.id_to_token, range(50257)))
    parameters = {name: values.detach().numpy() for name, values in oracle.named_parameters()}
    snapshot = snapshots.write(snapshots.files(list(parameters.values()), pieces, 12, 12), folder)

    # With the names that the gguf package gives llama.cpp's converter.
    writer, names = gguf.GGUFWriter(folder / "gpt2.gguf", "gpt2"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, 12)
    writer.add_block_count(12), writer.add_context_length(1024), writer.add_embedding_length(768)
    writer.add_feed_forward_length(3072), writer.add_head_count(12), writer.add_layer_norm_eps(1e-5)
    writer.add_tokenizer_model("gpt2"), writer.add_tokenizer_pre("gpt-2"), writer.add_token_list(pieces)
    writer.add_token_types([1] * 50256 + [3]), writer.add_bos_token_id(50256), writer.add_eos_token_id(50256)
    writer.add_token_merges(client.download(REPOSITORY, "merges.txt").read_text("utf-8").splitlines()[1:])
    for name, values in parameters.items():
        stored = values.T.astype(np.float16, order="C") if ".h." in name and values.ndim == 2 else values
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), stored)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return {"name": "gpt2", "gguf": folder / "gpt2.gguf", "snapshot": snapshot}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("source", ["name", "gguf", "snapshot"])
def test_greedy_tokens(sources, oracle, words, source, device):
    with LanguageModel.load(sources[source], device) as model:
        assert model.tokenize(PROMPT) == PROMPT_IDS and model.generate(PROMPT, 10).tokens == KNOWN_ANSWER
        if device == "cpu" or IS_FULL_SIZE:  # a software adapter takes a second a token
            prompt = "Zoë's café serves naïve crêpes, and"
            ids = words.encode(prompt).ids
            expected = oracle.generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False)[0, len(ids) :].tolist()
            result = model.generate(prompt, 24)
            assert (result.tokens, result.text) == (expected, words.decode(expected))


def test_a_snapshot_has_true_merges_and_true_bytes(sources, words):
    ours, theirs = Tokenizer(open_model(sources["snapshot"])), Tokenizer(open_model(sources["gguf"]))
    assert list(map(ours.bytes_of, range(50257))) == list(map(theirs.bytes_of, range(50257)))
    assert ours.bytes_of(188) == b"\0" and b"".join(map(ours.bytes_of, ours.encode("雪 é\xad"))).decode() == "雪 é\xad"
    for text in (words.decode([token]) for token in range(50256)):
        assert ours.encode(text) == words.encode(text).ids

    @given(st.text(st.characters(codec="utf-8")) | st.lists(st.integers(0, 50255)).map(words.decode))
    def check(text):
        assert ours.encode(text) == words.encode(text).ids

    check()


def test_a_snapshot_is_mapped_and_not_copied(sources):
    tracemalloc.start()
    load_text_model(open_model(sources["snapshot"]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80e6  # its matrices have 498 MB


def test_mlock_holds_for_a_snapshot(tmp_path):
    script = """if True:
        import re, sys, wavo
        model = wavo.LanguageModel.load(sys.argv[1], "cpu", mlock=True)
        print(re.search(r"VmLck:\\s*(\\d+)", open("/proc/self/status").read())[1])
    """
    path = snapshots.write(snapshots.small(), tmp_path)
    assert int(python(script, path)) > 0
    assert "generated: " in wavo("generate", "-m", path, "-p", "a a", "-n", 3, "--mlock").stderr


def test_each_layout_of_a_snapshot_gives_the_same_logits(tmp_path):
    layouts = {}, {"has_masks": False}, {"transposed": True}
    paths = [snapshots.write(snapshots.small(**each), tmp_path / str(index)) for index, each in enumerate(layouts)]
    first, *others = (LanguageModel.load(path, "cpu").logits([0, 2, 1]) for path in paths)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("gpt2_param.data", lambda data: data[:-100], "gpt2_param.data is truncated"),
        ("gpt2_param.meta", lambda data: data[:-16], "17 parameters, where its layers need 18 or 16"),
        ("gpt2_param.meta", lambda data: struct.pack("<QQ", 2**64 - 8, 64) + data[16:], "is truncated"),
        ("gpt2_param.meta", lambda data: struct.pack("<QQ", 0, 60) + data[16:], "parameter 1 has 60 bytes"),
        ("gpt2_vocab.meta", lambda data: data[:-3], "not a list"),
        ("gpt2_vocab.data", lambda data: b"\xff" + data[1:], "not UTF-8"),
        ("gpt2_vocab.data", lambda data: b"", "gpt2_vocab.data: the file is empty"),
        ("gpt2.llmc", lambda data: data.replace(b"version 1", b"version 2"), "version is 2"),
        ("gpt2.llmc", lambda data: data.replace(b"version 1", b"version 2\x1c"), "version is 2"),  # a space, to Unicode
        ("gpt2.llmc", lambda data: data.replace(b"gpt2_vocab.meta", b"gone"), "gone: No such file"),
    ],
)
def test_a_damaged_snapshot_is_refused(tmp_path, name, change, cause):
    contents = snapshots.small()
    with pytest.raises(ModelError, match=cause):
        LanguageModel.load(snapshots.write(contents | {name: change(contents[name])}, tmp_path), "cpu")


def test_a_snapshots_folder_leads_to_its_config(tmp_path):
    with pytest.raises(ModelError, match=r"run it with -m .*gpt2\.llmc"):
        LanguageModel.load(snapshots.write(snapshots.small(), tmp_path).parent, "cpu")


@pytest.mark.parametrize("device", DEVICES)
def test_a_full_context_is_read_afresh(tmp_path, device):
    shape = {"vocab_size": 320, "n_positions": 24, "n_embd": 64, "n_layer": 2, "n_head": 4}
    oracle = random_models.seeded(
        transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, bos_token_id=1, eos_token_id=2))
    )
    with LanguageModel.load(random_models.convert(random_models.save(oracle, tmp_path), "f32"), device) as model:
        window = model.tokenize("the ant on a hill")
        tokens = model.generate("the ant on a hill", max_tokens=45).tokens
    assert len(tokens) == 45 and len(set(tokens)) > 10
    for token in tokens:
        if len(window) > 24:
            del window[6:15]
        assert token == expected_logits(oracle, window).argmax()
        window.append(token)


@pytest.mark.portability
def test_llama_cpp_runs_our_file_and_we_run_what_it_writes(words, tmp_path):
    options = "-p", PROMPT, "-n", 10, "--temp", 0, "-no-cnv", "--no-display-prompt", "-t", 1
    assert llama_cpp("llama-completion", "-m", locate("gpt2"), *options).strip() == words.decode(KNOWN_ANSWER).strip()
    llama_cpp("llama-quantize", locate("gpt2"), tmp_path / "q8.gguf", "Q8_0")
    assert LanguageModel.load(tmp_path / "q8.gguf", "cpu").generate(PROMPT, 6).tokens == KNOWN_ANSWER[:6]
