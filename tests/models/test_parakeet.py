"""Parakeet's network: a small random one against transformers, and the real one against reference readings."""

import json

import numpy as np
import pytest
import random_models
import soundfile
import torch
import transformers
from conftest import open_gpu, shared
from conftest import wavo as command
from gguf_copies import rewrite

import wavo
from wavo.backends.cpu import open_cpu
from wavo.backends.reference import ReferenceBackend
from wavo.engine.request import Request, RequestState, Wakeups
from wavo.engine.runners import run_to_end
from wavo.formats.convert import read_source
from wavo.formats.gguf import read_gguf
from wavo.graph.backend import RunInterrupted
from wavo.models import load_speech_model
from wavo.nn.transducer import TransducerState
from wavo.speech.transcriber import runner_of

NEAR_TIE = 0.05  # between two logits
BLANK = 320  # of the random model


@pytest.fixture(scope="module")
def oracle():
    return random_models.parakeet()


@pytest.fixture(scope="module")
def folder(oracle, tmp_path_factory):
    return random_models.save(oracle, tmp_path_factory.mktemp("parakeet"))


@pytest.fixture(scope="module")
def random_path(folder):
    return random_models.convert(folder, "f32")


def runner_for(path, backend):
    return runner_of(load_speech_model(read_gguf(path)))(backend, ())


def decoded(path, backend, clips, **settings):
    return run_to_end(runner_for(path, backend), [Request(audio=clip, **settings) for clip in clips])


def features_of(clip):
    """As the model card has them, by PyTorch's transform and transformers' filters."""
    emphasised = torch.tensor(np.append(clip[0], clip[1:] - 0.97 * clip[:-1]))
    window = torch.hann_window(400, periodic=False)
    spectrum = torch.stft(emphasised, 512, 160, 400, window, pad_mode="constant", return_complex=True)
    filters = transformers.audio_utils.mel_filter_bank(257, 128, 0, 8000, 16000, norm="slaney", mel_scale="slaney")
    bands = torch.log(spectrum.abs().square().T @ torch.tensor(filters).float() + 2**-24)[: len(clip) // 160]
    return ((bands - bands.mean(0)) / (bands.std(0) + 1e-5))[None]


@pytest.mark.parametrize("samples", [320, 1441, 20_000])
def test_features_and_encoder_equal_transformers(oracle, random_path, backend, speech, samples):
    clip = speech[6000:][:samples]
    tape = load_speech_model(read_gguf(random_path)).encoder.record(backend, incremental=False)
    np.testing.assert_allclose(tape.features([clip]), features_of(clip)[0], atol=0.02)
    (ours,) = backend.compile(tape.output.tape, [tape.output]).run(*tape.feed([clip]))
    with torch.no_grad():
        np.testing.assert_allclose(ours, oracle.encoder(features_of(clip)).last_hidden_state[0], atol=0.01)


@pytest.mark.parametrize("device", ["cpu", "gpu", "numpy"])
def test_a_batchs_tokens_and_frames_equal_transformers(oracle, random_path, speech, gpu, device):
    backend = {"cpu": open_cpu, "gpu": lambda: gpu, "numpy": ReferenceBackend}[device]()
    # The CPU's strips end within two of these. None has ten tokens at a frame, after which transformers never moves on.
    clips = [speech[50_000:99_999], speech[30_000:31_500], speech[40_000:110_000]]
    blanks = 0
    for clip, ours in zip(clips, decoded(random_path, backend, clips), strict=True):
        features = features_of(clip)
        mask = torch.ones(features.shape[:2], dtype=bool)
        theirs = oracle.generate(input_features=features, attention_mask=mask, max_new_tokens=500)
        tokens, durations = theirs.sequences[0, 1:].numpy(), theirs.durations[0, 1:].numpy()
        frames = np.cumsum(durations) - durations
        assert ours.tokens.tolist() == tokens[tokens != BLANK].tolist()
        assert ours.start_frames.tolist() == frames[tokens != BLANK].tolist()
        blanks += (tokens == BLANK).sum()
    assert blanks > 3 and len(set(ours.tokens)) > 5 and 0 in np.diff(ours.start_frames)


def test_the_longest_single_pass_runs_and_a_longer_is_refused(random_path, reading):
    with wavo.load(random_path, "cpu") as model:
        assert model.transcribe(reading[: 36 * 16000], single_pass=True).text
        with pytest.raises(wavo.AudioError, match="at most 36 s"):
            model.transcribe(reading[: 36 * 16000 + 1], single_pass=True)
        assert not model.transcribe(reading[20_000:20_319], single_pass=True).text


def test_an_interrupted_run_changes_no_token(random_path, speech, monkeypatch):
    (expected,) = decoded(random_path, open_cpu(), [speech])
    transduce, calls = TransducerState.transduce, []

    def cut_short(state, rows, samplings, histories, steps):
        calls.append(steps)
        if len(calls) != 3:
            return transduce(state, rows, samplings, histories, steps)
        transduce(state, rows, samplings, histories, 5)  # the steps that ran before the interrupt
        raise RunInterrupted

    monkeypatch.setattr(TransducerState, "transduce", cut_short)
    runner = runner_for(random_path, open_cpu())
    runner.admit(RequestState(Request(audio=speech), Wakeups()))
    finished = []
    while not finished:
        try:
            finished = runner.step(is_live_turn=False)
        except RunInterrupted:
            continue
    assert len(calls) > 3 and finished[0].decoded.tokens.tolist() == expected.tokens.tolist()


def test_min_tokens_gets_a_token_from_a_model_that_gives_only_blanks(backend, speech, tmp_path):
    silent = random_models.parakeet()
    silent.joint.head.bias.data[BLANK] += 8
    path = random_models.convert(random_models.save(silent, tmp_path), "f32")
    assert not len(decoded(path, backend, [speech[:9000]])[0].tokens)
    (forced,) = decoded(path, backend, [speech[:9000]], min_tokens=1)
    assert len(forced.tokens) == 1 and -np.log(BLANK) < forced.logprobs[0] < 0  # the best of the 320 others


def test_weights_that_are_not_finite_give_an_error(random_path, speech, tmp_path):
    def spoilt(tensor):
        return (-tensor.data if tensor.name.endswith("running_var") else tensor.data), tensor.tensor_type

    rewrite(random_path, tmp_path / "bad.gguf", change=spoilt)
    with wavo.load(tmp_path / "bad.gguf", "cpu") as model, pytest.raises(wavo.ModelError, match="finite"):
        model.transcribe(speech)


@pytest.mark.parametrize("key", ["attention_bias", "scale_input"])
def test_another_design_is_refused(folder, tmp_path, key):
    for name in ("model.safetensors", "tokenizer.json"):
        (tmp_path / name).symlink_to(folder / name)
    config = json.loads((folder / "config.json").read_text())
    config["encoder_config"][key] = True
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(wavo.ModelError, match=f"{key} is true"):
        read_source(tmp_path, "tuned")


def test_a_fine_tune_takes_a_language_and_the_published_types(folder, speech, tmp_path):
    command("convert", folder, "--language", "sv", "-o", tmp_path / "tuned.gguf")
    types = {name: tensor.type.name for name, tensor in read_gguf(tmp_path / "tuned.gguf").tensors.items()}
    names = "attn.linear_q.weight", "conv.pointwise1.weight", "conv.depthwise.weight", "attn.pos_bias_u"
    assert [types[f"enc.blocks.0.{name}"] for name in names] == ["Q8_0", "F16", "F32", "F32"]
    with wavo.load(tmp_path / "tuned.gguf", "cpu") as model:
        assert type(model) is wavo.Transcriber and model.transcribe(speech, vad=False).language == "sv"


def readings():
    for line in shared("models/parakeet-reference.jsonl").read_text().splitlines():
        entry = json.loads(line)
        yield soundfile.read(shared(f"speech/{entry['file']}"), dtype="float32")[0], entry["q8_0"]


@pytest.mark.slow
def test_tokens_and_frames_equal_the_reference_but_for_near_ties(parakeet_path):
    clips, references = zip(*readings(), strict=True)
    same = 0
    for ours, reference in zip(decoded(parakeet_path, open_cpu(), clips), references, strict=True):
        is_same = (ours.tokens.tolist(), ours.start_frames.tolist()) == (reference["ids"], reference["frames"])
        assert is_same or min(reference["token_margin"], reference["duration_margin"]) < NEAR_TIE
        assert ours.tokens.tolist() == reference["ids"] or reference["token_margin"] < NEAR_TIE
        same += is_same
    assert same >= 10


@pytest.mark.slow
def test_a_short_clip_on_wgsl(parakeet_path):
    clip, reference = min(readings(), key=lambda reading: len(reading[0]))
    backend = open_gpu()
    (ours,) = decoded(parakeet_path, backend, [clip])
    backend.close()
    assert (ours.tokens.tolist(), ours.start_frames.tolist()) == (reference["ids"], reference["frames"])


@pytest.mark.slow
def test_transcribe_cpp_runs_our_conversion(parakeet_path):
    import transcribe_cpp

    clip, reference = next(readings())
    assert transcribe_cpp.Model(str(parakeet_path), backend="cpu").session().run(clip).text == reference["text"]
