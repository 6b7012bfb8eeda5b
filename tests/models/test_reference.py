"""The bare model with real weights, against outputs that transformers gave.

On WebGPU only the shortest clips run, as a software adapter is slow; WAVO_FULL_SIZE=1 runs them all.
"""

import json
from unittest.mock import Mock

import jiwer
import numpy as np
import pytest
import soundfile
from conftest import IS_FULL_SIZE, WORDS, shared, words_of
from stages import ROUNDED_TOLERANCE, keep_audio_in_floats, stages_and_logits

from wavo import Moonshine
from wavo.backends.cpu import open_cpu
from wavo.engine.loaded_model import scheduler_of
from wavo.nn.decoder import DecoderState


def tokens_of(result):
    return [token for segment in result.segments for token in segment.tokens]


def test_the_sample(model, speech):
    result = model.transcribe(speech, single_pass=True)
    assert words_of(result.text) == WORDS
    (segment,) = result.segments
    assert (segment.start, segment.end, result.duration) == (0, len(speech) / 16000, len(speech) / 16000)
    assert -0.3 < segment.avg_logprob < 0 and not segment.truncated


@pytest.mark.slow
def test_reference_tokens(model):
    cases = [json.loads(line) for line in shared("models/moonshine-tiny-reference.jsonl").read_text().splitlines()]
    assert len(cases) == 50
    if model.device != "cpu" and not IS_FULL_SIZE:
        cases = sorted(cases, key=lambda case: len(case["ids"]))[:5]
    parted = []
    for case in cases:
        result = model.transcribe(shared(case["file"]), single_pass=True)
        if tokens_of(result) == case["ids"]:
            assert result.text == case["text"], case["file"]
            continue
        pairs = enumerate(zip([*tokens_of(result), 2], [*case["ids"], 2], strict=False))
        parting = next(step for step, (ours, theirs) in pairs if ours != theirs)
        assert case["margins"][parting] < 0.05, case["file"]
        # A near-tie changes a word or a mark, and not all that follows.
        assert jiwer.wer(*(" ".join(words_of(text)) for text in (case["text"], result.text))) < 0.2, case["file"]
        parted.append(case["file"])
    assert len(parted) <= 2, "rounding seldom turns even a near-tie, of which eight clips have one"


@pytest.mark.slow
def test_base_gives_numpys_tokens_on_the_gpu(base_path, first_sentence, monkeypatch):
    monkeypatch.setenv("WAVO_CPU", "numpy")
    clips = [first_sentence, *(sorted(shared("speech/utterances").glob("*.flac"))[:20] if IS_FULL_SIZE else ())]
    with Moonshine.load(base_path, "cpu") as reference, Moonshine.load(base_path, "gpu") as model:
        for clip in clips:
            expected = tokens_of(reference.transcribe(clip, single_pass=True))
            assert tokens_of(model.transcribe(clip, single_pass=True)) == expected != []


@pytest.mark.parametrize("kernels", ["numpy", "portable", "gpu, all in floats", "gpu", "best"])
def test_reference_stages(request, monkeypatch, kernels):
    monkeypatch.setenv("WAVO_CPU", kernels if kernels in ("numpy", "portable") else "")
    backend = request.getfixturevalue("gpu") if "gpu" in kernels else open_cpu()
    if "floats" in kernels:
        keep_audio_in_floats(monkeypatch)
    # A GPU rounds audio keys and values, and x86's best kernels their inputs too.
    tolerance = ROUNDED_TOLERANCE if kernels in ("gpu", "best") else 1e-3
    expected = np.load(shared("models/moonshine-tiny-stages.npz"))
    clip, _ = soundfile.read(shared("speech/utterances/1688-142285-0002.flac"), dtype="float32")
    path, tokens = shared("models/moonshine-tiny-Q8_0.gguf"), [1, expected["logits"][0].argmax()]
    for name, values in stages_and_logits(path, backend, clip, tokens).items():
        np.testing.assert_allclose(values, expected[name], atol=tolerance, err_msg=name)


@pytest.mark.slow
def test_a_clip_does_not_depend_on_the_one_before(tiny_path, tiny, model, speech):
    short, long = speech[:20000], speech[30000:90000]
    with Moonshine.load(tiny_path, "cpu" if model is tiny else "gpu") as fresh:
        short_first, long_after_short, short_after_long = (
            fresh.transcribe(clip, single_pass=True) for clip in (short, long, short)
        )
    with Moonshine.load(tiny_path, "cpu" if model is tiny else "gpu") as fresh:
        assert fresh.transcribe(long, single_pass=True) == long_after_short
    assert short_first == short_after_long and short_first.text


@pytest.mark.skipif(not IS_FULL_SIZE, reason="minutes on a software adapter; WAVO_FULL_SIZE=1 runs it")
@pytest.mark.filterwarnings("ignore:.*words may be missing")
def test_two_minutes_in_one_pass_match_between_back_ends(tiny, tiny_gpu, reading):
    clip = np.resize(reading, 120 * 16000)
    on_cpu, on_gpu = (model.transcribe(clip, single_pass=True) for model in (tiny, tiny_gpu))
    assert tokens_of(on_cpu) == tokens_of(on_gpu) != []
    assert on_cpu.segments[0].avg_logprob == pytest.approx(on_gpu.segments[0].avg_logprob, abs=1e-3)


@pytest.mark.slow
def test_dispatches_readbacks_and_reuse(tiny_gpu, speech, monkeypatch):
    clip, device = speech[:104000], scheduler_of(tiny_gpu).placement.backend.device
    monkeypatch.setattr(device, "pace", Mock(work_limit=1e11))  # as a hardware GPU's is
    requests, runs, tell, sample = [], [], device.process.tell, DecoderState.sample

    def counting(state, rows, choices, histories, steps, *more):
        before = len(requests)
        picks = sample(state, rows, choices, histories, steps, *more)
        runs.append((steps, requests[before:]))
        return picks

    monkeypatch.setattr(
        device.process, "tell", lambda *request, **more: (requests.append(request), tell(*request, **more))
    )
    monkeypatch.setattr(DecoderState, "sample", counting)
    tiny_gpu.transcribe(clip, single_pass=True)
    warmed_up = len(requests)
    assert tiny_gpu.transcribe(clip[:15000], single_pass=True).text
    runs.clear()
    assert len(tokens_of(tiny_gpu.transcribe(clip, single_pass=True))) > 16
    assert not {"buffer", "pipeline", "bind"} & {request[0] for request in requests[warmed_up:]}

    # A later run of several steps is one submission, of commands that exist, and the next is recorded meanwhile.
    steps, sent = runs[1]
    (submitted,) = (request[1] for request in sent if request[0] == "submit")
    assert steps > 1 and {request[0] for request in sent} & {"commands", "record"} == {"record"}
    # A budget: each of tiny's six layers has five products and two attentions, and the rest may take three more.
    dispatches = {request[1]: len(request[2]) for request in requests if request[0] == "commands"}
    assert steps < dispatches[submitted] <= steps * (6 * (5 + 2) + 3)


@pytest.mark.parametrize("length", [0, 1, 894])
def test_audio_too_short_for_a_frame_is_empty(model, speech, length):
    for single_pass in (True, False):
        result = model.transcribe(speech[8000 : 8000 + length], single_pass=single_pass, vad=False)
        assert (result.text, result.segments, result.duration) == ("", [], length / 16000)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*words may be missing")
def test_one_frame_runs(tiny, tiny_gpu, speech):
    on_cpu, on_gpu = (model.transcribe(speech[8000:8895], single_pass=True) for model in (tiny, tiny_gpu))
    assert tokens_of(on_cpu) == tokens_of(on_gpu)
