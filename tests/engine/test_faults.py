"""Values that are not finite; threads, forks, Ctrl-C and leaks."""

import concurrent.futures
import json
import os
import signal
import threading
import warnings

import numpy as np
import pytest
import random_models
from conftest import SAMPLE, WORDS, python, wavo, words_of

from wavo import LanguageModel, ModelError, Moonshine, UsageError, WavoWarning
from wavo.backends import known_answers
from wavo.backends.native.program import NativeProgram
from wavo.backends.webgpu.backend import WebGpuProgram
from wavo.engine.loaded_model import scheduler_of
from wavo.formats.gguf import read_gguf

SPOILT_TOKEN = 4  # the byte 0x01


def test_an_empty_buffer_is_never_bound(gpu):
    case = known_answers.Case()
    rows = case.rows(known_answers.table(0), dense=False)
    case.outputs.append(known_answers.ops.Activation("tanh")(case.input(rows, 8)))
    assert case.run(gpu)[0].shape == (0, 8)


@pytest.fixture(scope="module")
def spoilt_llama(tmp_path_factory):
    """One token's embedding is NaN, so only the prompts that hold it fail."""
    path = random_models.convert(
        random_models.save(random_models.llama(tie_word_embeddings=False), tmp_path_factory.mktemp("spoilt")), "f32"
    )
    embedding = read_gguf(path).tensors["token_embd.weight"]
    row = embedding.data.reshape(embedding.shape[0], -1)[SPOILT_TOKEN].tobytes()
    data = path.read_bytes()
    assert data.count(row) == 1
    spoilt = path.with_name("spoilt.gguf")
    spoilt.write_bytes(data.replace(row, np.full(len(row) // 4, np.nan, np.float32).tobytes()))
    return spoilt


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*on the CPU")
@pytest.mark.parametrize("device", ["cpu", "gpu", "auto"])
def test_a_row_of_nan_fails_its_request_alone(hardware, spoilt_llama, device):
    prompts = ["the ant", "a hill", "on the river"]
    with LanguageModel.load(spoilt_llama, device) as model:
        place, expected = model.device, [model.generate(prompt, 90).tokens for prompt in prompts]
        assert SPOILT_TOKEN in model.tokenize("\x01") and min(map(len, expected)) > 70
        neighbours = [model.complete(prompt, 90) for prompt in prompts]
        for neighbour in neighbours:
            next(neighbour)  # it stays in the batch, since it may run only so far ahead of its reader
        for fail in (lambda: model.generate("the \x01", 9), lambda: model.logits([5, SPOILT_TOKEN])):
            with pytest.raises(ModelError, match=r"spoilt.gguf: .*not finite"):
                fail()
        assert [list(neighbour) and neighbour.tokens for neighbour in neighbours] == expected
        assert model.generate(prompts[0], 90).tokens == expected[0] and model.device == place


def test_a_gpu_that_is_wrong_about_one_request_keeps_the_model(hardware, tiny, tiny_path, speech, monkeypatch):
    clips, run = [speech[:16000], speech[64000:88000]], WebGpuProgram.submit
    expected = [tiny.transcribe(clip, single_pass=True).text for clip in clips]

    def overflowing(program, tables, inputs={}, steps=1):  # noqa: B006
        spoilt = {tensor: values * np.nan if values.size > 20000 else values for tensor, values in inputs.items()}
        return run(program, tables, spoilt, steps)

    with Moonshine.load(tiny_path) as model:
        monkeypatch.setattr(WebGpuProgram, "submit", overflowing)
        with pytest.warns(WavoWarning, match="not finite.*that part of the work on the CPU"):
            assert model.transcribe(clips[1], single_pass=True).text == expected[1]
        with warnings.catch_warnings(action="error"):
            assert model.transcribe(clips[0], single_pass=True).text == expected[0]
        assert model.device == str(hardware)


def test_closing_ends_the_calls_of_other_threads(tiny_path, reading):
    has_begun = threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as pool, Moonshine.load(tiny_path, "cpu") as model:
        call = pool.submit(model.transcribe, np.tile(reading, 60), progress=lambda *done: has_begun.set())
        has_begun.wait()
    with pytest.raises(UsageError, match="closed"):
        call.result()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_program_may_end_with_work_in_flight(tiny_path, device):
    script = """if True:
        import atexit, sys, threading, numpy as np, soundfile, wavo
        speech, has_begun = soundfile.read(sys.argv[2])[0], threading.Event()
        atexit.register(lambda: print(model.transcribe(speech[:16000]).text))
        model = wavo.load(sys.argv[1], sys.argv[3])
        work = lambda: model.transcribe(np.tile(speech, 5), progress=lambda done, total: done > 1 and has_begun.set())
        threading.Thread(target=work, daemon=True).start()
        has_begun.wait()
    """
    assert python(script, tiny_path, SAMPLE, device).startswith("The morning")


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_use_after_close_raises(tiny_path, speech, device):
    with Moonshine.load(tiny_path, device) as model:
        stream, lazy = model.stream(), model.iter_segments(speech)
    model.close()
    for use in (lambda: model.transcribe([0.0]), lambda: stream.feed([0.0]), model.stream, lambda: next(lazy)):
        with pytest.raises(UsageError, match="closed"):
            use()


@pytest.mark.slow
def test_after_a_fork_a_model_raises_and_a_new_one_works(tiny_path):
    script = """if True:
        import gc, os, sys, soundfile, wavo
        clip = soundfile.read(sys.argv[2])[0][:59200]
        models = [wavo.Moonshine.load(sys.argv[1], device) for device in ("cpu", "gpu")]
        if os.fork() == 0:
            for model in models:
                try:
                    model.transcribe(sys.argv[2])
                except wavo.WavoError as error:
                    print(error)
            for device in ("cpu", "gpu"):
                with wavo.Moonshine.load(sys.argv[1], device) as model:
                    print(model.transcribe(clip, single_pass=True).text)
            del models
            gc.collect()
            sys.stdout.flush()
            os._exit(0)
        assert os.wait()[1] == 0
        print(models[1].transcribe(clip, single_pass=True).text)
    """
    lines = python(script, tiny_path, SAMPLE).splitlines()
    assert all("after a fork" in line for line in lines[:2]) and list(map(words_of, lines[2:])) == [WORDS[:12]] * 3


@pytest.mark.slow
def test_ctrl_c_stops_the_device_and_leaves_the_model_usable(model, speech, reading, monkeypatch):
    expected, outcomes = model.transcribe(speech[:16000]), []
    program_class = NativeProgram if model.device == "cpu" else WebGpuProgram
    run = program_class.submit

    def pressing_ctrl_c(program, tables, *more, **options):
        if max(map(len, tables.values())) < 50_000:  # only the long pass has so many rows
            return run(program, tables, *more, **options)
        outcomes.append("interrupted")
        os.kill(os.getpid(), signal.SIGINT)
        outputs = run(program, tables, *more, **options)
        outcomes[-1] = "ran to its end"
        return outputs

    monkeypatch.setattr(program_class, "submit", pressing_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        model.transcribe(np.resize(reading, 300 * 16000), single_pass=True)
    assert model.transcribe(speech[:16000]) == expected
    assert outcomes == ["interrupted"]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_memory_is_flat_over_calls_and_loads(tmp_path, device):
    path = random_models.convert(
        random_models.save(random_models.llama(num_hidden_layers=1, intermediate_size=2048), tmp_path), "f32"
    )
    script = """if True:
        import glob, json, os, sys, threading, wavo
        def usage():
            children = "".join(open(path).read() for path in glob.glob("/proc/self/task/*/children")).split()
            pages = sum(int(open(f"/proc/{each}/statm").read().split()[1]) for each in ("self", *children))
            return pages * 4096 / 1e6, threading.active_count() + len(children), len(os.listdir("/proc/self/fd"))
        def repeat(work, warm_up, count):
            for _ in range(warm_up):
                work()
            before = usage()
            for _ in range(count):
                work()
            return [after - start for start, after in zip(before, usage())]
        def load():
            with wavo.LanguageModel.load(*sys.argv[1:]) as model:
                model.logits([5])
        model = wavo.LanguageModel.load(*sys.argv[1:])
        print(json.dumps([repeat(lambda: model.generate("a", 1), 50, 1000), repeat(load, 5, 50)]))
    """
    for megabytes, threads, files in json.loads(python(script, path, device)):
        assert megabytes < 15 and threads <= 1 and files <= 1


@pytest.mark.slow
def test_stock_wgpu_and_a_damaged_declaration_cache(tmp_path):
    script = """if True:
        from wavo.backends import known_answers, list_adapters
        from wavo.backends.webgpu.backend import WebGpuBackend
        from wavo.backends.webgpu.driver import native
        print(type(native.binding().ffi).__name__)
        known_answers.pick(case := known_answers.Case(), 2, 300)
        assert known_answers.difference(WebGpuBackend(list_adapters()[0]), case) < 1e-4
    """
    environment = {"WAVO_CACHE": str(tmp_path)}
    assert [python(script, env=environment).strip() for _ in range(2)] == ["FFI", "SimpleNamespace"]
    assert python(script, env=environment | {"WAVO_STOCK_WGPU": "1"}).strip() == "FFI"
    (cached,) = tmp_path.glob("wgpu-*.py")
    cached.write_bytes(cached.read_bytes()[:-99])
    assert [python(script, env=environment).strip() for _ in range(2)] == ["FFI", "SimpleNamespace"]


def test_the_profile_of_a_gpu(tiny_gpu, speech, monkeypatch):
    expected = tiny_gpu.transcribe(speech[:12000], single_pass=True)
    monkeypatch.setattr(scheduler_of(tiny_gpu).placement.backend, "timings", timings := {})
    assert tiny_gpu.transcribe(speech[:12000], single_pass=True) == expected
    assert {"sample", "group norm", "cross-attention, steps"} < timings.keys() and min(timings.values()) > 0


@pytest.mark.slow
def test_doctor_finds_a_damaged_model(tiny_path, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "cut.gguf").write_bytes(tiny_path.read_bytes()[:-99])
    environment = {"WAVO_CACHE": str(tmp_path), "WGPU_BACKEND_TYPE": "WebGPU", "WAVO_API_KEY": "s3cret"}
    done = wavo("doctor", env=environment, check=False)
    assert "WAVO_API_KEY=(hidden)" in done.stdout and "s3cret" not in done.stdout
    assert done.returncode == 1 and "cut.gguf: the file is truncated" in done.stdout
    assert all(heading in done.stdout for heading in ("System", "numpy", "GPUs", "Microphone"))
