"""Whisper's real weights against transformers and transcribe.cpp."""

import functools
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import random_models
import tokenizers
import torch
import transcribe_cpp
import transformers
from conftest import DEVICES, IS_FULL_SIZE, shared, wavo, whisper_path, words_of
from stages import stages_and_logits

from benchmarks.manifests import read_manifest
from wavo import ModelError, Moonshine, UsageError, Whisper, load
from wavo.formats.convert import read_source
from wavo.formats.gguf import read_gguf
from wavo.hub import client
from wavo.hub.checkpoints import download_source
from wavo.models import load_speech_model

NEAR_TIE = 0.05


@functools.cache
def oracle_of(size):
    return transformers.WhisperForConditionalGeneration.from_pretrained(
        download_source(f"openai/whisper-{size}")
    ).eval()


def features_of(samples, bands=80):
    extractor = transformers.WhisperFeatureExtractor(feature_size=bands)
    return extractor(samples, sampling_rate=16000, return_tensors="pt").input_features


def oracle_words(size, samples):
    tokenizer = tokenizers.Tokenizer.from_file(str(client.download(f"openai/whisper-{size}", "tokenizer.json")))
    return words_of(tokenizer.decode(oracle_of(size).generate(features_of(samples))[0].tolist()))


def require_time_for(size, is_cpu):
    if size != "tiny" and not (is_cpu or IS_FULL_SIZE):
        pytest.skip("minutes on a software adapter: set WAVO_FULL_SIZE=1")


def assert_stages_match(oracle, path, backend, clip, tokens):
    ours, features = stages_and_logits(path, backend, clip, tokens), features_of(clip, oracle.config.num_mel_bins)
    with torch.no_grad():
        theirs = oracle(features, decoder_input_ids=torch.tensor([tokens]))
    np.testing.assert_allclose(ours["encoder"], theirs.encoder_last_hidden_state[0], atol=0.01, rtol=1e-3)
    suppressed = oracle.generation_config.suppress_tokens or []
    allowed = np.setdiff1d(np.arange(oracle.config.eos_token_id + 1), suppressed)
    np.testing.assert_allclose(ours["logits"][:, allowed], theirs.logits[0].numpy()[:, allowed], atol=NEAR_TIE / 2)


@pytest.mark.parametrize("samples", [1, 161, 16_000, 479_900, 480_000])
def test_mel_features_equal_transformers(backend, reading, samples):
    encoder, clip = load_speech_model(read_gguf(whisper_path("tiny"))).encoder, reading[20_000:][:samples]
    tape = encoder.record(backend, incremental=False)
    features = tape.stages["mel"]
    program = backend.compile(features.tape[: [op.out for op in features.tape].index(features) + 1], [features])
    (ours,) = program.run(*tape.feed([np.pad(clip, (0, 480_000 - samples))]))
    np.testing.assert_allclose(ours, features_of(clip)[0].T, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["tiny", "base"])
def test_encoder_and_logits_equal_transformers(size, backend, speech):
    require_time_for(size, backend.name == "cpu")
    assert_stages_match(oracle_of(size), whisper_path(size, "f32"), backend, speech, [50258, 50259, 50359, 50363, 440])


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", ["tiny", "base", "tiny.en"])
def test_greedy_tokens_equal_transformers(size, device, reading):
    require_time_for(size, device == "cpu")
    clip, oracle = reading[: 12 * 16000], oracle_of(size)
    expected = oracle.generate(features_of(clip), do_sample=False)[0].tolist()  # it detects the language too
    with Whisper.load(whisper_path(size, "f32"), device) as model:
        result = model.transcribe(clip, single_pass=True)
    assert (result.segments[0].tokens, result.language) == (expected, "en") and len(expected) > 20


@pytest.mark.slow
@pytest.mark.parametrize("task", ["transcribe", "translate"])
def test_a_language_a_task_and_a_prompt_give_transformers_tokens(task):
    shared("speech/languages.jsonl")
    clip, source = read_manifest("languages")[1].samples(), download_source("openai/whisper-base")
    words = transformers.PreTrainedTokenizerFast(tokenizer_file=str(source / "tokenizer.json"))
    prompt = torch.tensor(words.encode("<|startofprev|> Über den T-Rex.", add_special_tokens=False))
    expected = oracle_of("base").generate(features_of(clip), language="de", task=task, prompt_ids=prompt)[0].tolist()
    with load(whisper_path("base", "f32"), "cpu") as model:
        result = model.transcribe(clip, single_pass=True, language="German", task=task, prompt="Über den T-Rex.")
    assert result.segments[0].tokens == expected
    assert (result.language, result.translated_from) == (("en", "de") if task == "translate" else ("de", None))


@pytest.mark.slow
def test_128_bands_equal_transformers(backend, speech, tmp_path):
    (oracle := random_models.whisper_v3()).save_pretrained(tmp_path)
    shutil.copy(client.download("openai/whisper-large-v3-turbo", "tokenizer.json"), tmp_path)
    path = random_models.convert(tmp_path, "f32")
    assert_stages_match(oracle, path, backend, speech, [50258, 50259, 50360, 50364, 440])
    model = load_speech_model(read_gguf(path))
    assert len(model.languages) == 100 and model.prompt("yue", True, ()) == (50258, 50358, 50359, 50364)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["tiny", "base", "tiny.en"])
def test_transcribe_cpp_runs_our_file(size, speech):
    transcribe_cpp.set_log_callback(lambda level, message: None)
    with transcribe_cpp.Model(str(whisper_path(size)), backend="cpu") as peer, peer.session(n_threads=1) as session:
        assert words_of(session.run(speech.copy()).text) == oracle_words(size, speech)


@pytest.mark.parametrize("size", ["tiny", "base", "tiny.en"])
def test_a_published_file_gets_the_alignment_heads_of_its_size(size):
    file = read_gguf(whisper_path(size))
    published = replace(file, metadata={key: it for key, it in file.metadata.items() if "alignment" not in key})
    expected = list(map(tuple, oracle_of(size).generation_config.alignment_heads))
    assert (
        load_speech_model(published).decoder.alignment_heads
        == load_speech_model(file).decoder.alignment_heads
        == expected
    )


@pytest.mark.slow
def test_a_fine_tune_with_the_old_tokenizer_files_and_one_language(tmp_path, speech):
    folder, source = tmp_path / "tuned", download_source("openai/whisper-tiny")
    folder.mkdir()
    for name in ("config.json", "model.safetensors", "vocab.json", "merges.txt", "added_tokens.json"):
        (folder / name).symlink_to(client.download("openai/whisper-tiny", name))
    settings = json.loads((source / "generation_config.json").read_text()) | {"language": "english"}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.merges"):
        assert read_source(folder, "tuned").metadata[key] == read_source(source, "tiny").metadata[key]
    wavo("convert", folder, "-o", tmp_path / "tuned.gguf")
    with load(tmp_path / "tuned.gguf", "cpu") as model:
        assert (model.languages, words_of(model.transcribe(speech).text)) == (
            {"en": "english"},
            oracle_words("tiny", speech),
        )
    assert len(read_source(folder, "tuned", "auto").metadata["general.languages"]) == 99
    with pytest.raises(UsageError, match="no language 'germn'; did you mean German"):
        read_source(folder, "tuned", "germn")


@pytest.mark.slow
def test_a_fine_tune_is_not_doubted_in_its_own_language(tmp_path):
    shared("speech/languages.jsonl")
    wavo("convert", "openai/whisper-tiny", "--language", "fr", "-o", tmp_path / "french.gguf")
    with load(tmp_path / "french.gguf", "cpu") as model:
        results = model.transcribe_many([clip.path for clip in read_manifest("languages") if clip.language == "fr"])
    assert len(results) == 5 and not any(notice.kind == "language" for each in results for notice in each.notices)


def test_each_class_loads_its_own_family(tiny_path):
    with pytest.raises(ModelError, match=r"a Whisper model; use Whisper\.load"):
        Moonshine.load(whisper_path("tiny"))
    with pytest.raises(ModelError, match="a Whisper model"):
        Moonshine.load("whisper-large-v3")  # before any download
    with pytest.raises(ModelError, match="a Moonshine model"):
        Whisper.load(tiny_path)
    with pytest.raises(UsageError, match="no model for language 'de'"):
        Moonshine.load(language="de")
