"""The tokenizer against the tokenizers library, running each model's own tokenizer.json."""

import numpy as np
import pytest
import tokenizers
from conftest import python, shared
from hypothesis import given
from hypothesis import strategies as st

from wavo import ModelError
from wavo.formats.convert import read_source
from wavo.formats.gguf import read_gguf
from wavo.formats.model_file import ModelFile
from wavo.formats.token_types import LLAMA3_PATTERN
from wavo.hub import client
from wavo.tokens.tokenizer import Tokenizer

PARTS = ["the", " ", "  ", "\n", "\t", "12345", "I'LL", "é", "雪", "🙂", "<", " hello", ".", "ing"]
PARTS += ["<|im_end|>", "</s>", "<<ST_7>>", "<<ST_76>>", " Kubernetes"]
texts = st.lists(st.sampled_from(PARTS) | st.text(max_size=4), max_size=12).map("".join)


def published_tokenizer(repository):
    return tokenizers.Tokenizer.from_file(str(client.download(repository, "tokenizer.json")))


def changed(file, **keys):
    """With these tokenizer keys replaced; None removes one."""
    metadata = {**file.metadata, **{f"tokenizer.ggml.{key}": value for key, value in keys.items()}}
    return ModelFile("model", {key: value for key, value in metadata.items() if value is not None}, {})


@pytest.fixture(scope="module", params=["smollm", "llama-bpe", "sentencepiece"])
def tokenizer_pair(request, tmp_path_factory):
    """A tokenizer.json run by its own library, and ours after conversion."""
    import random_models

    oracle = published_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    if request.param == "sentencepiece":
        oracle = random_models.sentencepiece(32000)
    elif request.param == "llama-bpe":
        split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(LLAMA3_PATTERN), "isolated")
        spell = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        oracle.pre_tokenizer, oracle.model.ignore_merges = tokenizers.pre_tokenizers.Sequence([split, spell]), True
    folder = tmp_path_factory.mktemp("tokenizer")
    random_models.save(random_models.llama(vocab_size=oracle.get_vocab_size()), folder, add_bos_token=False)
    oracle.save(str(folder / "tokenizer.json"))
    return oracle, Tokenizer(read_source(folder, "test"))


@given(texts)
def test_tokenizers_equal_their_source(tokenizer_pair, text):
    oracle, ours = tokenizer_pair
    tokens = oracle.encode(text).ids
    assert ours.encode(text) == tokens
    assert b"".join(map(ours.bytes_of, tokens)).decode(errors="replace") == oracle.decode(tokens)


@pytest.fixture(scope="module")
def moonshine_oracle():
    return published_tokenizer("onnx-community/moonshine-base-ONNX")


@pytest.fixture(scope="module", params=["published", "base_path", "tiny_path"])
def moonshine(request):
    """From the published file, and from our conversions of a tokenizer.json and of a tokenizer.bin."""
    if request.param == "published":
        return Tokenizer(read_gguf(shared("models/moonshine-tiny-Q8_0.gguf")))
    return Tokenizer(read_gguf(request.getfixturevalue(request.param)))


@given(texts)
def test_moonshine_equals_its_source(moonshine, moonshine_oracle, text):
    tokens = moonshine_oracle.encode(text).ids
    assert moonshine.encode(text) == tokens
    assert b"".join(map(moonshine.bytes_of, tokens)).decode().removeprefix(" ") == moonshine_oracle.decode(tokens)


@pytest.mark.parametrize("types", [None, np.ones(32768, int), np.full(32768, 3), np.ones(5, int)])
def test_moonshines_control_tokens_are_silent_whatever_the_file_says(tiny_path, types):
    tokenizer = Tokenizer(changed(read_gguf(tiny_path), token_type=types, model=None, eos_token_id=450))
    assert {tokenizer.bytes_of(token) for token in [0, 1, 2, *range(32000, 32768)]} == {b""}
    assert [tokenizer.bytes_of(token) for token in (3, 258, 450, 31999)] == [b"\0", b"\xff", b" The", "给".encode()]
    assert (tokenizer.bos, tokenizer.ends) == (1, {2})


def test_only_encoding_imports_the_library(tiny_path):
    script = """if True:
        import pathlib, sys
        from wavo.formats.gguf import read_gguf
        from wavo.tokens.tokenizer import Tokenizer
        tokenizer = Tokenizer(read_gguf(pathlib.Path(sys.argv[1])))
        print(tokenizer.bytes_of(450), "tokenizers" in sys.modules)
        print(tokenizer.encode("The"), "tokenizers" in sys.modules)
    """
    assert python(script, tiny_path).splitlines() == ["b' The' False", "[1, 450] True"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"model": "bpe"}, "tokenizer model 'bpe' is not supported"),
        ({"model": "gpt2", "pre": "qwen9"}, "tokenizer rule 'qwen9' is not supported"),
        ({"token_type": np.ones(3, int)}, "token types do not fit"),
        ({"bos_token_id": 2}, "bos_token_id is 2, outside 0 to 1"),
        ({"scores": np.ones(3)}, "token scores do not fit"),
        ({"merges": "a b"}, "merges must be a list of text"),
    ],
)
def test_a_bad_tokenizer_is_refused_before_any_text(keys, cause):
    good = changed(ModelFile("", {}, {}), model="llama", tokens=["a", "b"])
    Tokenizer(good).prepare_encoding()
    with pytest.raises(ModelError, match=f"model: .*{cause}"):
        Tokenizer(changed(good, **keys)).prepare_encoding()
