"""Llama, Gemma 2 and llama2.c on both back ends, against transformers and llama.cpp."""

import json
import os
import shutil
import struct
import subprocess

import gguf
import numpy as np
import pytest
import random_models
import torch
from conftest import DEVICES, IS_FULL_SIZE, ROOT, shared
from gguf_copies import rewrite

from wavo import LanguageModel, ModelError, UsageError
from wavo.backends import known_answers
from wavo.engine.loaded_model import scheduler_of
from wavo.engine.runners.autoregressive.slots import Sequence, token_rows
from wavo.formats.convert.writer import write_gguf
from wavo.formats.gguf import read_gguf
from wavo.formats.model_file import ModelFile, StoredTensor
from wavo.graph import ops
from wavo.graph.rows import table
from wavo.graph.weights import TENSOR_TYPES
from wavo.hub.resolve import locate
from wavo.models import load_text_model
from wavo.nn.decoder import DecoderState

TOKENS = np.random.default_rng(0).integers(3, 320, 600).tolist()
LLAMA3 = random_models.rope(
    rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
)
on_both = pytest.mark.parametrize("device", DEVICES)


def expected_logits(oracle, tokens):
    with torch.no_grad():
        return oracle(torch.tensor([tokens])).logits[0, -1].numpy()


def check_logits(path, oracle, device, **options):
    with LanguageModel.load(path, device, **options) as model:
        for length in (1, 30, 600):  # the last takes two batches of rows
            np.testing.assert_allclose(
                model.logits(TOKENS[:length]), expected_logits(oracle, TOKENS[:length]), atol=1e-3
            )


@pytest.mark.slow
@on_both
@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True},
        {"rope_parameters": LLAMA3, "head_dim": 32},
        {"rope_parameters": random_models.rope(rope_type="linear", factor=4.0), "num_key_value_heads": 4},
    ],
    ids=["tied", "llama 3", "linear scaling"],
)
def test_llama_checkpoints(tmp_path, device, changes):
    oracle = random_models.llama(**changes)
    check_logits(random_models.convert(random_models.save(oracle, tmp_path), "f32"), oracle, device)


def test_a_sharded_bf16_folder_is_converted_once(tmp_path):
    oracle = random_models.llama()
    random_models.save(oracle, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    random_models.llama().to(torch.bfloat16).save_pretrained(tmp_path, max_shard_size="60KB")
    for parameter in oracle.parameters():
        parameter.data = parameter.data.to(torch.bfloat16).float()
    check_logits(tmp_path, oracle, "cpu")
    first = locate(tmp_path)
    written = first.stat().st_mtime_ns
    assert locate(tmp_path).stat().st_mtime_ns == written
    (tmp_path / "config.json").touch()
    assert locate(tmp_path) != first and not first.exists()


@pytest.fixture(scope="module")
def small_llama(tmp_path_factory):
    return random_models.convert(random_models.save(random_models.llama(), tmp_path_factory.mktemp("llama")), "f32")


@on_both
def test_gemma2(tmp_path, small_llama, device):
    oracle, tensors = random_models.gemma2(), {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA2, 2)
    for name, parameter in oracle.named_parameters():
        name = name.replace("post_attention_layernorm", "post_attention_norm")
        target = (
            f"blk.{name.split('.')[2]}.post_attention_norm.weight"
            if "post_attention" in name
            else names.get_name(name, (".weight",))
        )
        tensors[target] = StoredTensor.from_floats(parameter.detach().numpy() + ("norm" in name))
    metadata = {
        key.replace("llama.", "gemma2."): value
        for key, value in read_gguf(small_llama).metadata.items()
        if "rope" not in key
    }
    changes = {"attention.key_length": 32, "attention.value_length": 32, "attention.sliding_window": 8}
    changes |= {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
    metadata |= {"general.architecture": "gemma2"} | {f"gemma2.{key}": value for key, value in changes.items()}
    write_gguf(ModelFile("", metadata, tensors), tmp_path / "gemma.gguf", "f32")
    check_logits(tmp_path / "gemma.gguf", oracle, device)


def write_llama2c(oracle, version, folder):
    """In version 2 the oracle's weights are rounded as the file's are."""
    is_shared, layers = oracle.config.tie_word_embeddings, oracle.model.layers

    def stored(module, heads=0):
        values = module.weight.detach().numpy()
        order = np.arange(len(values)).reshape(heads, 2, -1).swapaxes(1, 2).ravel() if heads else slice(None)
        if version < 2 or values.ndim == 1:
            return values[order].tobytes()
        groups = values[order].reshape(-1, 128)  # wider than a row
        scales = np.abs(groups).max(axis=1, keepdims=True) / 127
        values[order] = (np.rint(groups / scales) * scales).reshape(values.shape)
        return np.rint(groups / scales).astype(np.int8).tobytes() + scales.tobytes()

    def each(*paths):
        heads = {"self_attn.q_proj": 4, "self_attn.k_proj": 2}
        return b"".join(stored(layer.get_submodule(path), heads.get(path, 0)) for path in paths for layer in layers)

    attention = each(*(f"self_attn.{name}_proj" for name in "qkvo"))
    mlp = each("mlp.gate_proj", "mlp.down_proj", "mlp.up_proj")
    norms = each("input_layernorm"), each("post_attention_layernorm"), stored(oracle.model.norm)
    embedding, head = stored(oracle.model.embed_tokens), b"" if is_shared else stored(oracle.lm_head)
    if version:
        header = struct.pack("<I8iBi", 0x616B3432, version, 64, 160, 2, 4, 2, 320, 1024, is_shared, 128).ljust(
            256, b"\0"
        )
        body = [*norms, embedding, attention, mlp, head]
    else:
        header = struct.pack("<7i", 64, 160, 2, 4, 2, 320 if is_shared else -320, 1024)
        body = [embedding, norms[0], attention, norms[1], mlp, norms[2], bytes(4 * 1024 * 16), head]
    (folder / "model.bin").write_bytes(header + b"".join(body))
    vocabulary = random_models.small_sentencepiece().get_vocab()
    pieces = [piece.replace("▁", " ").encode() for piece in sorted(vocabulary, key=vocabulary.get)]
    pieces[1:3] = b"\n<s>\n", b"\n</s>\n"
    entries = (struct.pack("<fI", -index, len(piece)) + piece for index, piece in enumerate(pieces))
    (folder / "words.bin").write_bytes(struct.pack("<I", 6) + b"".join(entries))
    return folder / "model.bin", folder / "words.bin"


@on_both
@pytest.mark.parametrize(("version", "is_shared"), [(0, False), (0, True), (1, False), (2, True)])
def test_llama2c(tmp_path, device, version, is_shared):
    oracle = random_models.llama(tie_word_embeddings=is_shared)
    path, tokenizer = write_llama2c(oracle, version, tmp_path)
    check_logits(path, oracle, device, tokenizer=tokenizer)


def test_llama2c_tokens_and_faults(tmp_path):
    path, tokenizer = write_llama2c(random_models.llama(), 0, tmp_path)
    text = "the ant on the  hill, 雪"
    assert LanguageModel.load(path, "cpu", tokenizer=tokenizer).tokenize(text) == [
        1,
        *random_models.small_sentencepiece().encode(text).ids,
    ]
    with pytest.raises(ModelError, match="needs its tokenizer"):
        LanguageModel.load(path, "cpu")
    tokenizer.write_bytes(tokenizer.read_bytes()[:-20])
    with pytest.raises(ModelError, match=r"words\.bin: not a llama2.c tokenizer of 320 tokens"):
        LanguageModel.load(path, "cpu", tokenizer=tokenizer)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ModelError, match=r"model\.bin: the file is truncated"):
        LanguageModel.load(path, "cpu", tokenizer=tokenizer)


@pytest.mark.slow
@on_both
@pytest.mark.parametrize("file", ["gemma2.gguf", "llama3.gguf", "llama2c-v0.bin", "llama2c-v1.bin", "llama2c-v2.bin"])
def test_files_from_other_converters(device, file):
    name = "tiny-" + file.partition(".")[0].partition("-")[0]
    case, logits = json.loads(shared("text/tiny.json").read_text())[name], np.load(shared(f"text/{name}.logits.npy"))
    tokenizer = shared("text/tiny-llama2c-tokenizer.bin") if file.endswith(".bin") else None
    with LanguageModel.load(shared(f"text/tiny-{file}"), device, tokenizer=tokenizer) as model:
        assert model.tokenize(case["prompt"]) == case["prompt_ids"]
        assert model.generate(case["prompt"], 16).tokens == case["greedy_ids"]
        ours = [model.logits(case["prompt_ids"] + case["greedy_ids"][:step]) for step in range(16)]
    np.testing.assert_allclose(ours, logits, atol=0.02)


@pytest.mark.parametrize("kind", TENSOR_TYPES, ids=lambda kind: kind.name)
def test_each_tensor_type_decodes_as_gguf_does(backend, kind):
    case = known_answers.Case()
    weight, rows = case.weight(kind, 5, 512), case.rows(table(5, token=range(5)), dense=False)
    case.outputs.append(ops.record(ops.Embed(ops.Tensor(rows, 512, case.tape), weight)))
    expected = gguf.dequantize(weight.blocks, gguf.GGMLQuantizationType[kind.name])
    assert gguf.GGMLQuantizationType[kind.name] == kind.ggml_id
    np.testing.assert_allclose(case.run(backend)[0], expected, rtol=1e-6, atol=1e-7)


@on_both
def test_a_q4_0_file_with_q4_1_tensors_equals_its_dequantised_copy(small_llama, tmp_path, device):
    def quantised(tensor):
        if tensor.data.ndim == 1:
            return tensor.data, tensor.tensor_type
        kind = gguf.GGMLQuantizationType["Q4_1" if "ffn_down" in tensor.name else "Q4_0"]
        return gguf.quantize(gguf.dequantize(tensor.data, tensor.tensor_type), kind), kind

    def dequantised(tensor):
        return gguf.dequantize(tensor.data, tensor.tensor_type), gguf.GGMLQuantizationType.F32

    (mixed,) = rewrite(small_llama, tmp_path / "mixed.gguf", change=quantised)
    (floats,) = rewrite(mixed, tmp_path / "floats.gguf", change=dequantised)
    with LanguageModel.load(mixed, device) as model, LanguageModel.load(floats, "cpu") as oracle:
        for length in (1, 30):
            np.testing.assert_allclose(model.logits(TOKENS[:length]), oracle.logits(TOKENS[:length]), atol=2e-3)


def test_a_prompt_read_at_once_equals_stepping_through_it(small_llama, backend):
    state, sequence = DecoderState(load_text_model(read_gguf(small_llama)), backend), Sequence(range(40))
    state.reserve(40)
    state.prefill(token_rows([(sequence, 0, TOKENS[:39])]))
    at_once = state.logits(token_rows([(sequence, 39, TOKENS[39:40])])).result()
    stepped = [state.logits(token_rows([(sequence, position, [token])])) for position, token in enumerate(TOKENS[:40])]
    np.testing.assert_allclose(stepped[-1].result(), at_once, atol=1e-4)


@on_both
def test_a_full_context_shifts_to_keys_as_if_rotated_afresh(tmp_path, device):
    # With one layer, a key depends only on its token and position, so a fresh pass is an exact oracle.
    oracle = random_models.llama(num_hidden_layers=1, rope_parameters=LLAMA3)
    path = random_models.convert(random_models.save(oracle, tmp_path), "f32")
    with LanguageModel.load(path, device, context_length=24) as model:
        window = model.tokenize("the ant on a hill")
        result = model.generate("the ant on a hill", max_tokens=45)
    assert len(result.tokens) == 45 and len(set(result.tokens)) > 10
    for token in result.tokens:
        if len(window) > 24:
            del window[6:15]
        assert token == expected_logits(oracle, window).argmax()
        window.append(token)


def test_numpy_runs_a_model_too_large_to_expand_from_its_blocks(tmp_path, monkeypatch):
    path = random_models.convert(random_models.save(random_models.llama(), tmp_path), "q8_0")
    monkeypatch.setenv("WAVO_CPU", "numpy")
    expected = LanguageModel.load(path, "cpu").logits(TOKENS[:70])
    monkeypatch.setattr("wavo.backends.reference._EXPANDED_BYTES", 0)
    model = LanguageModel.load(path, "cpu")
    np.testing.assert_allclose(model.logits(TOKENS[:70]), expected, atol=1e-4)
    assert scheduler_of(model).placement.backend.memory().weights < path.stat().st_size


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba' is not supported"),
        ({"llama.rope.scaling.type": "yarn"}, "rotary scaling 'yarn'"),
        ({"llama.expert_count": 8}, "expert_count is 8"),
        ({"tokenizer.ggml.model": "bert"}, "tokenizer model 'bert'"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "qwen9"}, "tokenizer rule 'qwen9'"),
        ({"llama.block_count": 1}, r"tensor blk\.1\..* is not part of"),
    ],
)
def test_nothing_unsupported_runs(small_llama, tmp_path, changes, cause):
    file = read_gguf(small_llama)
    write_gguf(ModelFile("", {**file.metadata, **changes}, file.tensors), tmp_path / "a.gguf", "f32")
    with pytest.raises(ModelError, match=rf"a\.gguf: .*{cause}"):
        LanguageModel.load(tmp_path / "a.gguf", "cpu")


def test_lengths_beyond_the_limit(small_llama):
    with pytest.raises(UsageError, match=r"context_length .* 2 to 1024"):
        LanguageModel.load(small_llama, "cpu", context_length=1025)
    model = LanguageModel.load(small_llama, "cpu", context_length=8)
    assert len(model.generate(" ".join(["the"] * 7), 3).tokens) == 3
    with pytest.raises(UsageError, match="the prompt has 9 tokens; the context takes 1 to 8"):
        model.generate_stream(" ".join(["the"] * 8))
    with pytest.raises(UsageError, match="token id"):
        model.logits([320])


@pytest.mark.slow
@on_both
@pytest.mark.parametrize("type_name", ["f16", "q8_0"])
def test_smollm2_reference(device, type_name):
    cases = [json.loads(line) for line in shared("text/smollm2.jsonl").read_text().splitlines()]
    is_cut = device == "gpu" and not IS_FULL_SIZE  # a software adapter takes a second a token
    with LanguageModel.load(f"smollm2-135m:{type_name}", device) as model:
        assert [model.tokenize(case["prompt"]) for case in cases] == [case["prompt_ids"] for case in cases]
        for case in cases[:1] if is_cut else cases:
            expected = case["q8_0"] if type_name == "q8_0" else case
            ids = expected["greedy_ids"][: 8 if is_cut else 32]
            result = (
                model.chat(case["messages"], len(ids))
                if "messages" in case
                else model.generate(case["prompt"], len(ids))
            )
            ours = result.tokens + [2] * (result.finish_reason == "stop")
            parting = next((step for step, token in enumerate(ours) if token != ids[step]), None)
            assert parting is None or expected["margins"][parting] < 0.05, case["name"]
            assert len(ours) == len(ids) or result.finish_reason == "stop"


def llama_cpp(tool, *arguments):
    found = shutil.which(tool, path=os.pathsep.join([str(ROOT / ".tools" / "conda" / "bin"), os.environ["PATH"]]))
    if not found:
        pytest.skip("llama.cpp is absent; `make test-slow` installs it")
    return subprocess.run(
        [found, *map(str, arguments)], capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL
    ).stdout


@pytest.mark.portability
def test_llama_cpp_runs_our_conversion_with_the_same_tokens(tmp_path):
    prompt, path = "In 1969, the first people to walk on the Moon", locate("smollm2-135m:f16")
    model = LanguageModel.load(path, "cpu")
    assert json.loads(
        llama_cpp("llama-tokenize", "-m", path, "-p", prompt, "--ids", "--log-disable")
    ) == model.tokenize(prompt)
    theirs = llama_cpp(
        "llama-completion", "-m", path, "-p", prompt, "-n", 24, "--temp", 0, "-no-cnv", "--no-display-prompt", "-t", 1
    )
    assert theirs.strip() == model.generate(prompt, 24).text.strip()

    folder = random_models.save(random_models.llama(), tmp_path)
    text, path = "the ant on the  hill, 雪", random_models.convert(folder, "f16")
    expected = [1, *random_models.small_sentencepiece().encode(text).ids]
    assert json.loads(llama_cpp("llama-tokenize", "-m", path, "-p", text, "--ids", "--log-disable")) == expected


@pytest.mark.portability
@pytest.mark.parametrize(
    ("mixture", "options", "types"),
    [
        ("Q4_K_M", [], {"Q4_K", "Q5_0", "Q6_K", "Q8_0"}),
        ("Q4_0", ["--tensor-type", "ffn_down=q4_1"], {"Q4_0", "Q4_1"}),  # as an importance matrix has it
    ],
    ids=["Q4_K_M", "Q4_0"],
)
def test_a_file_that_llama_cpp_quantised_generates_sense(tmp_path, mixture, options, types):
    llama_cpp("llama-quantize", *options, locate("smollm2-135m:f16"), tmp_path / "q4.gguf", mixture)
    assert types <= {tensor.type.name for tensor in read_gguf(tmp_path / "q4.gguf").tensors.values()}
    for device in DEVICES:
        with LanguageModel.load(tmp_path / "q4.gguf", device) as model:
            assert "Paris" in model.generate("Rome is the capital of Italy. The capital of France is", 3).text


@pytest.mark.portability
def test_files_that_llama_cpp_split_and_merged(small_llama, tmp_path):
    llama_cpp("llama-gguf-split", "--split-max-tensors", 8, "--no-tensor-first-split", small_llama, tmp_path / "part")
    parts = sorted(tmp_path.glob("part-*.gguf"))
    llama_cpp("llama-gguf-split", "--merge", parts[0], tmp_path / "merged.gguf")
    assert len(parts) == 4
    expected = LanguageModel.load(small_llama, "cpu").logits(TOKENS[:9])
    for path in (*parts, tmp_path / "merged.gguf"):
        with LanguageModel.load(path, "cpu") as model:
            assert np.array_equal(model.logits(TOKENS[:9]), expected)
