"""A driver that loses the device, drops work, hangs, crashes or has no memory; and Ctrl-C at any moment."""

import contextlib
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import soundfile
from conftest import ROOT, WORDS, python, words_of

from wavo import DeviceError, LanguageModel, Moonshine, WavoWarning
from wavo.backends.webgpu.device import Device
from wavo.backends.webgpu.process import DriverProcess
from wavo.engine.loaded_model import scheduler_of
from wavo.engine.runners.encoding import Encoding
from wavo.nn.decoder import DecoderState


def before_call(monkeypatch, owner, name, number, action):
    calls, method = [], getattr(owner, name)

    def counting(*arguments):
        calls.append(None)
        if len(calls) == number:
            action()
        return method(*arguments)

    monkeypatch.setattr(owner, name, counting)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "cause", "owner", "name", "number", "beam_size"),
    [
        ("lose", "lost", Encoding, "run_part", 1, 4),
        ("lose", "lost", DecoderState, "sample", 2, 1),
        ("lose", "lost", DecoderState, "search", 1, 4),
        ("lose", "lost", DecoderState, "search", 2, 4),
        ("lose", "lost", DecoderState, "align", 1, 1),
        ("cancel", "cancelled its work", DecoderState, "sample", 2, 1),
        ("crash", "Segmentation fault", DecoderState, "search", 2, 4),
    ],
)
def test_the_cpu_takes_over(
    hardware, fault, tiny, tiny_path, speech, monkeypatch, kind, cause, owner, name, number, beam_size
):
    clip = speech[:26000]
    expected = tiny.transcribe(clip, beam_size=beam_size, word_timestamps=True)
    with Moonshine.load(tiny_path) as model:
        assert model.device == str(hardware)
        scheduler_of(model).placement.backend.steps_per_run = 3
        before_call(monkeypatch, owner, name, number, lambda: fault(kind))
        with pytest.warns(WavoWarning, match=f"{cause}.*carrying on with the CPU"):
            result = model.transcribe(clip, beam_size=beam_size, word_timestamps=True)
        assert (result.text, result.segments[0].words[-1].end) == (expected.text, expected.segments[0].words[-1].end)
        assert model.device == "cpu"


def test_a_loss_while_the_weights_go_up(hardware, fault, tiny_path, first_sentence, monkeypatch):
    Moonshine.load(tiny_path, "gpu").close()  # so that the adapter has its verdict
    monkeypatch.setattr("wavo.backends.webgpu.device._UPLOAD_BYTES", 1 << 20)  # as a larger model's do
    before_call(monkeypatch, Device, "upload", 5, lambda: fault("lose"))
    with pytest.warns(WavoWarning, match="lost.*carrying on with the CPU"), Moonshine.load(tiny_path) as model:
        assert model.device == "cpu" and words_of(model.transcribe(first_sentence).text) == WORDS[:12]


def test_a_loss_in_the_first_checks_is_no_verdict(fault, fresh_cache, tiny_path):
    fault("lose")
    with pytest.raises(DeviceError, match="failed: the device is lost"):
        Moonshine.load(tiny_path, "gpu")
    assert not (fresh_cache / "gpus").exists()


def test_a_named_gpu_raises_and_can_be_opened_again(fault, tiny_path, speech):
    with Moonshine.load(tiny_path, "gpu") as model:
        expected = model.transcribe(speech[:16000], single_pass=True)
        fault("lose")
        for _ in range(2):
            with pytest.raises(DeviceError, match="lost"):
                model.transcribe(speech[:16000], single_pass=True)
    fault("")
    with Moonshine.load(tiny_path, "gpu") as model:
        assert model.transcribe(speech[:16000], single_pass=True) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "cause"), [("lose", "lost"), ("hang", "no answer for 10 s"), ("stop", "no answer for 10 s")]
)
def test_generation_goes_on_where_the_gpu_stopped(hardware, fault, llama, monkeypatch, kind, cause):
    expected = LanguageModel.load(llama, "cpu").generate("the ant", 20)
    monkeypatch.setattr("wavo.backends.webgpu.process.DEADLINE_SECONDS", 10)
    with LanguageModel.load(llama) as model:
        before_call(monkeypatch, DecoderState, "sample", 2, lambda: fault(kind))
        with pytest.warns(WavoWarning, match=f"{cause}.*carrying on with the CPU"):
            assert model.generate("the ant", 20) == expected and len(expected.tokens) > 8


def test_the_command_finishes_its_files(fault, tiny_path, speech, tmp_path):
    script = """if True:
        import os, pathlib, sys, gpus
        from wavo import backends, cli
        from wavo.engine import placement
        placement.LARGE_MODEL_BYTES = 0
        from wavo.engine.runners.encoding import Encoding
        backends.may_have_gpu, backends.list_adapters, run = lambda: True, gpus.as_hardware, Encoding.run_part
        Encoding.run_part = lambda *given: (run(*given), pathlib.Path(os.environ["WAVO_TEST_FAULT"]).write_text("lose"))
        sys.stderr = sys.stdout
        sys.exit(cli.main(sys.argv[1:]))
    """
    clips = {tmp_path / "first.wav": speech[:59200], tmp_path / "second.wav": speech[59200:]}
    for path, clip in clips.items():
        soundfile.write(path, clip, 16000)
    arguments = ("transcribe", *clips, "-m", tiny_path, "-o", tmp_path / "out")
    said = python(script, *arguments, env={"PYTHONPATH": str(ROOT / "tests")})
    assert "lost" in said and said.count("carrying on with the CPU") == 1
    assert [word for path in sorted(tmp_path.glob("out/*.txt")) for word in words_of(path.read_text())] == WORDS


@pytest.mark.slow
def test_running_out_of_memory(hardware, fault, tiny, tiny_path, speech):
    clips = [speech[:14000], speech[64000:78000], speech[92000:106000]] * 2
    expected = [result.text for result in tiny.transcribe_many(clips)]
    with Moonshine.load(tiny_path) as model, Moonshine.load(tiny_path, "gpu") as named:
        model.transcribe(clips[0])  # uploads the kernels' constants
        fault("limit 1200000")
        with pytest.warns(WavoWarning, match="out of memory.*smaller batch"):
            assert [result.text for result in model.transcribe_many(clips)] == expected
        assert model.device == str(hardware)
        fault("limit 100000")
        with pytest.warns(WavoWarning) as caught:
            assert words_of(model.transcribe(speech).text) == WORDS
        assert "that part of the work on the CPU" in str(caught[-1].message) and model.device == str(hardware)
        with pytest.raises(DeviceError, match="out of memory"):
            named.transcribe(speech)
    with pytest.raises(DeviceError, match="out of memory"):
        Moonshine.load(tiny_path, "gpu")


def children():
    found = set()
    for path in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(OSError):  # the thread has ended
            found.update(path.read_text().split())
    return found


def eventually(holds):
    deadline = time.monotonic() + 30
    while not holds() and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.1)
    return holds()


def press_ctrl_c_during(work, seconds):
    """Repeats the work until the signal comes. Python drops one that lands in a finaliser, so it may come again."""
    with pytest.raises(KeyboardInterrupt):
        while True:
            (timer := threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT))).start()
            while timer.is_alive():
                work()


@pytest.mark.slow
def test_ctrl_c_at_random_moments_of_a_call(tiny_gpu, speech):
    clip, chance = speech[:16000], random.Random(0)
    expected, began = tiny_gpu.transcribe(clip), time.perf_counter()
    tiny_gpu.transcribe(clip)
    seconds = time.perf_counter() - began
    for presses in (1, 1, 2, 3, 5, 8):
        for _ in range(presses):
            press_ctrl_c_during(lambda: tiny_gpu.transcribe(clip), chance.uniform(0.001, seconds))
        assert tiny_gpu.transcribe(clip) == expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_random_moments_of_loading(llama):
    def load_and_generate():
        with LanguageModel.load(llama, "gpu") as model:
            return model.generate("the ant", 9)

    expected, chance, before = load_and_generate(), random.Random(0), children()
    for _ in range(6):
        press_ctrl_c_during(load_and_generate, chance.uniform(0.001, 0.8))
    assert load_and_generate() == expected and eventually(lambda: children() <= before)


def test_ctrl_c_just_as_the_gpus_process_starts(monkeypatch):
    def interrupted(*arguments, start=subprocess.Popen, **options):
        process = start(*arguments, **options)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.2)
        return process

    before = children()
    monkeypatch.setattr(subprocess, "Popen", interrupted)
    with pytest.raises(KeyboardInterrupt):
        DriverProcess()
    assert eventually(lambda: children() <= before)


def is_running(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def test_the_gpus_process_outlasts_a_terminals_ctrl_c_but_not_its_parent(llama):
    script = """if True:
        import sys, time, wavo
        from wavo.engine.loaded_model import scheduler_of
        model = wavo.LanguageModel.load(sys.argv[1], "gpu")
        expected = model.generate("the ant", 9)
        try:
            print(scheduler_of(model).placement.backend.device.process._process.pid, flush=True)
            while True:
                model.generate("the ant", 9)
        except KeyboardInterrupt:
            print(model.generate("the ant", 9) == expected, flush=True)
        time.sleep(300)
    """
    with subprocess.Popen([sys.executable, "-c", script, llama], stdout=subprocess.PIPE, process_group=0) as parent:
        child = int(parent.stdout.readline())
        os.killpg(parent.pid, signal.SIGINT)
        outlasted = parent.stdout.readline() == b"True\n" and is_running(child)
        parent.kill()
    assert outlasted and eventually(lambda: not is_running(child))


def test_kernels_are_timed_though_every_timestamp_is_zero(fault, tiny_path, speech):
    fault("zeros")
    with Moonshine.load(tiny_path, "gpu") as model:
        timings = scheduler_of(model).placement.backend.timings = {}
        model.transcribe(speech[:8000], single_pass=True)
    assert len(timings) > 5 and all(seconds > 0 for seconds in timings.values())
