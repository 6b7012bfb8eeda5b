"""A seeded random gpt-oss against transformers and llama.cpp, and its chat format."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
import transformers
from conftest import DEVICES, wavo
from test_text_models import expected_logits, llama_cpp

from benchmarks import random_gpt_oss
from wavo import LanguageModel
from wavo.formats.convert.writer import write_gguf
from wavo.formats.gguf import read_gguf
from wavo.formats.model_file import ModelFile, StoredTensor
from wavo.hub.resolve import locate

SHAPE = random_gpt_oss.Shape(4, 96, 64, experts=8, heads=4, kv_heads=2, window=16, vocabulary=2000)
TOKENS = np.random.default_rng(0).integers(0, 1990, 300).tolist()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return random_gpt_oss.write(tmp_path_factory.mktemp("gpt-oss") / "a.gguf", SHAPE)


@pytest.fixture(scope="module")
def oracle(path):
    """With the file's weights as the gguf package reads them. Its rotary and its gate are transformers' defaults."""
    sizes = {"hidden_size": 96, "intermediate_size": 64, "num_local_experts": 8, "num_hidden_layers": 4}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 16, "vocab_size": 2000}
    model = transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes, attn_implementation="eager")).eval()
    stored = {it.name: gguf.dequantize(it.data, it.tensor_type).copy() for it in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT_OSS, 4)
    for name, parameter in model.named_parameters():
        block, kind = "blk." + "".join(name.split(".")[2:3]), "bias" if name.endswith("bias") else "weight"
        if ".experts." in name:
            parts = [stored[f"{block}.ffn_{part}_exps.{kind}"] for part in ("gate", "up", "down") if part in name]
            values = np.stack([part.swapaxes(1, -1) for part in parts], axis=-1).reshape(parameter.shape)
        elif "sinks" in name or "post_attention" in name:
            values = stored[f"{block}.{'attn_sinks' if 'sinks' in name else 'post_attention_norm'}.weight"]
        else:
            values = stored[names.get_name(name, (".weight", ".bias"))]
        parameter.data = torch.from_numpy(values)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_logits_and_tokens_equal_transformers_past_the_window(path, oracle, device):
    with LanguageModel.load(path, device) as model:
        for length in (1, 16, 17, 300):
            expected = expected_logits(oracle, TOKENS[:length])
            np.testing.assert_allclose(model.logits(TOKENS[:length]), expected, atol=0.02)
        ids, tokens = model.tokenize("Once upon a time"), model.generate("Once upon a time", 24).tokens
    assert tokens == oracle.generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False)[0, len(ids) :].tolist()
    assert len(set(tokens)) > 12


def test_it_takes_about_the_size_of_its_file(tmp_path, backend):
    from wavo.models import load_text_model
    from wavo.nn.decoder import DecoderState

    file = read_gguf(random_gpt_oss.write(tmp_path / "a.gguf", SHAPE._replace(layers=1, width=512, hidden=512)))
    before = backend.memory().weights
    state = DecoderState(load_text_model(file), backend)
    assert 0.97 < (state.backend.memory().weights - before) / file.tensor_bytes < 1.02


@pytest.mark.portability
def test_llama_cpp_gives_the_same_tokens(path):
    prompt = "Once upon a time"
    options = "-n", 24, "--temp", 0, "-no-cnv", "--no-display-prompt", "-t", 1, "-c", 256, "-fa", "off"
    ours = LanguageModel.load(path, "cpu").generate(prompt, 24)
    assert llama_cpp("llama-completion", "-m", path, "-p", prompt, *options).strip() == ours.text.strip()


@pytest.mark.portability
def test_its_tokenizer_rule_splits_as_llama_cpps(tmp_path):
    gpt2 = read_gguf(locate("gpt2"))
    write_gguf(replace(gpt2, metadata={**gpt2.metadata, "tokenizer.ggml.pre": "gpt-4o"}), tmp_path / "a.gguf", "f16")
    text = "YouTube's JavaScript ISN'T 1234567, iPhone://a/b\n\n  McDonald'S naïve 雪だ  ...\n/ 2020"
    ours = LanguageModel.load(tmp_path / "a.gguf", "cpu").tokenize(text)
    assert ours == json.loads(
        llama_cpp("llama-tokenize", "-m", tmp_path / "a.gguf", "-p", text, "--ids", "--log-disable")
    )
    assert ours != LanguageModel.load("gpt2", "cpu").tokenize(text)


def reciting(path, folder, reply):
    """A model with gpt-oss's marks whose every position dictates the next token, so that it replies with `reply`."""
    template = (
        "{% for it in messages %}<|start|>{{ it.role }}<|message|>{{ it.content }}<|end|>{% endfor %}<|start|>assistant"
    )
    with LanguageModel.load(path, "cpu") as model:
        script = model.tokenize("<|start|>user<|message|>Hi<|end|><|start|>assistant" + reply)[1:]
    width = 4 * (len(script) // 4 + 1)
    sizes = {"block_count": 1, "context_length": width, "embedding_length": width, "feed_forward_length": 4}
    keys = {f"gpt2.{key}": value for key, value in sizes.items()} | {"gpt2.attention.head_count": 1}
    keys |= {key: value for key, value in read_gguf(path).metadata.items() if key.startswith("tokenizer")}
    keys |= {
        "general.architecture": "gpt2",
        "gpt2.attention.layer_norm_epsilon": 1e-5,
        "tokenizer.chat_template": template,
    }
    linears = {
        "attn_qkv": (3 * width, width),
        "attn_output": (width, width),
        "ffn_up": (4, width),
        "ffn_down": (width, 4),
    }
    shapes = {
        f"blk.0.{name}": shape for name, shape in (linears | {"attn_norm": (width,), "ffn_norm": (width,)}).items()
    }
    tensors = {f"{name}.weight": np.zeros(shape) for name, shape in shapes.items()}
    tensors |= {f"{name}.bias": np.zeros(shape[0]) for name, shape in shapes.items()}
    tensors |= {"output_norm.weight": np.ones(width), "output_norm.bias": np.zeros(width)}
    tensors |= {"position_embd.weight": np.eye(width), "token_embd.weight": np.zeros((2000, width))}
    tensors["output.weight"] = np.zeros((2000, width))
    tensors["output.weight"][script, np.arange(len(script))] = 1
    stored = {name: StoredTensor.from_floats(values.astype(np.float32)) for name, values in tensors.items()}
    write_gguf(ModelFile("", keys, stored), folder / "reciting.gguf", "f32")
    return folder / "reciting.gguf"


THOUGHT = "<|channel|>analysis<|message|>Not final. 雪<|end|><|start|>assistant"


@pytest.mark.parametrize("ending", ["<|return|>", "<|call|>", "<|end|><|start|>user"])
def test_reasoning_is_kept_apart_and_the_reply_ends_with_its_answer(path, tmp_path, ending):
    model = LanguageModel.load(
        reciting(path, tmp_path, f"{THOUGHT}<|channel|>final<|message|>Hi. é{ending}more"), "cpu"
    )
    messages = [{"role": "user", "content": "Hi"}]
    reply = model.chat(messages)
    assert (reply.text, reply.reasoning, reply.finish_reason) == ("Hi. é", "Not final. 雪", "stop")
    assert model.chat(messages, stop=".").text == "Hi"
    early = model.chat(messages, max_tokens=13)
    assert (early.text, early.reasoning, early.finish_reason) == ("", "Not", "length")


def test_the_command_line_prints_the_answer_alone(path, tmp_path):
    model = reciting(path, tmp_path, f"{THOUGHT}<|channel|>final<|message|>Hello.<|return|>")
    done = wavo("generate", "-m", model, "--chat", "-p", "Hi", "-v")
    assert done.stdout == "Hello.\n" and "wavo: reasoning: Not final. 雪\n" in done.stderr
    for tokens in (2, 13):  # in the first header, and in the reasoning
        done = wavo("chat", "-m", model, "-n", tokens, input=b"Hi\n")
        assert done.stdout == "" and "ended before its answer began" in done.stderr and "Not" not in done.stderr
