"""Under `auto`, work begins on the CPU, and moves to a GPU only when that is ready and faster."""

import logging
import threading

import psutil
import pytest
from conftest import WORDS, words_of
from servers import eventually

from wavo import LanguageModel, Moonshine, WavoWarning, backends
from wavo.backends.native.program import NativeProgram
from wavo.engine import placement, trial
from wavo.engine.loaded_model import scheduler_of


@pytest.fixture
def opened(hardware, monkeypatch):
    """The GPUs that have been opened. The model is too small to go to one at once."""
    gpus, open_gpu = [], backends.open_gpu
    monkeypatch.setattr(placement, "LARGE_MODEL_BYTES", 1 << 40)
    monkeypatch.setattr(backends, "open_gpu", lambda *given: gpus.append(open_gpu(*given)) or gpus[-1])
    return gpus


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(trial, "WORTHWHILE_SECONDS", 0.0)


@pytest.fixture
def slow_cpu(monkeypatch):
    """Its steps count as a thousand times longer than they are, so that a software adapter is the faster."""
    done = trial._as_far_as_done
    monkeypatch.setattr(trial, "_as_far_as_done", lambda state: (done(state)[0], 1000 * done(state)[1]))


def is_trial_over():
    return all(thread.name != "wavo-trial" for thread in threading.enumerate())


def test_a_short_job_opens_no_gpu(opened, tiny_path, first_sentence):
    with Moonshine.load(tiny_path) as model:
        assert words_of(model.transcribe(first_sentence).text) == WORDS[:12]
        assert model.device == "cpu" and is_trial_over() and not opened


def test_auto_gpu_waits_for_the_gpu(opened, hardware, tiny_path):
    with Moonshine.load(tiny_path, "auto-gpu") as model:
        assert model.device == str(hardware)


@pytest.mark.slow
def test_work_moves_to_a_faster_gpu(opened, eager, slow_cpu, hardware, tiny, tiny_path, speech):
    clip = speech[:26000]
    with Moonshine.load(tiny_path) as model:
        on_cpu = model.transcribe(clip, word_timestamps=True)
        eventually(is_trial_over, 200)
        assert model.transcribe(clip, word_timestamps=True).text == on_cpu.text == tiny.transcribe(clip).text
        assert model.device == str(hardware) and len(opened) == 1


@pytest.mark.slow
def test_a_completion_moves_in_the_middle(opened, eager, slow_cpu, hardware, llama, monkeypatch):
    expected = LanguageModel.load(llama, "cpu").generate("the ant", 20)
    submit = NativeProgram.submit

    def held_until_the_trial_is_over(*given):
        eventually(is_trial_over, 200)
        return submit(*given)

    monkeypatch.setattr(NativeProgram, "submit", held_until_the_trial_is_over)
    with LanguageModel.load(llama) as model:
        scheduler_of(model).placement.backend.steps_per_run = 2
        assert model.generate("the ant", 20) == expected and len(expected.tokens) > 8
        assert model.device == str(hardware)


@pytest.mark.slow
def test_work_stays_off_a_slower_gpu(opened, eager, tiny_path, speech, caplog):
    with caplog.at_level(logging.INFO, "wavo"), Moonshine.load(tiny_path) as model:
        text = model.transcribe(speech[:16000]).text
        eventually(is_trial_over, 200)
        assert model.transcribe(speech[:16000]).text == text and model.device == "cpu"
    assert len(opened) == 1 and "staying on the CPU" in caplog.text


def test_a_gpu_that_fails_its_trial_costs_a_warning(opened, eager, slow_cpu, fault, tiny_path, first_sentence):
    fault("lose")
    with pytest.warns(WavoWarning, match="lost.*using the CPU"), Moonshine.load(tiny_path) as model:
        model.transcribe(first_sentence)
        eventually(is_trial_over, 200)
        assert words_of(model.transcribe(first_sentence).text) == WORDS[:12] and model.device == "cpu"


def test_nothing_waits_for_a_driver_that_is_still_opening(opened, eager, tiny_path, first_sentence, monkeypatch):
    may_open, open_gpu = threading.Event(), backends.open_gpu
    monkeypatch.setattr(backends, "open_gpu", lambda *given: may_open.wait() and open_gpu(*given))
    with Moonshine.load(tiny_path) as model:
        assert words_of(model.transcribe(first_sentence).text) == WORDS[:12]
    assert not is_trial_over() and not opened

    before = set(psutil.Process().children())
    may_open.set()
    eventually(is_trial_over, 200)
    assert len(opened) == 1
    eventually(lambda: set(psutil.Process().children()) <= before, 20)
