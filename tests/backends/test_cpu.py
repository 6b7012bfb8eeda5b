"""The CPU as users meet it: its code cache, what takes over when kernels cannot run, and its threads."""

import json
import os
import re
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import random_models
import soundfile
from conftest import SAMPLE, WORDS, new_cache, python, wavo, words_of

from wavo import LanguageModel, Moonshine, UsageError
from wavo.backends.cpu import container_quotas, native_targets, open_cpu, thread_count
from wavo.backends.native import compiler
from wavo.backends.native.pool import Pool
from wavo.engine.loaded_model import scheduler_of
from wavo.graph import ops
from wavo.graph.rows import Rows, plain

NO_GPU = {"WGPU_BACKEND_TYPE": "WebGPU"}
COUNT_COMPILES = """if True:
    import json, sys, wavo
    from wavo.backends.native import compiler
    compiled, compile_routine = [], compiler.compile_routine
    compiler.compile_routine = lambda *given: compiled.append(given) or compile_routine(*given)
    exec(sys.argv[2])
    tokens = wavo.LanguageModel.load(sys.argv[1], "cpu").generate("the ant", 8).tokens
    print(json.dumps([len(compiled), tokens]))
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return random_models.convert(random_models.save(random_models.llama(), tmp_path_factory.mktemp("llama")), "q8_0")


@pytest.mark.slow
def test_the_code_cache_only_ever_costs_time(llama, tmp_path):
    def compiles(setup="", cache=tmp_path):
        count, tokens = json.loads(python(COUNT_COMPILES, llama, setup, env={"WAVO_CACHE": str(cache)}))
        assert tokens == expected
        return count

    expected = LanguageModel.load(llama, "cpu").generate("the ant", 8).tokens
    everything = compiles()
    assert everything > 10 and compiles() == 0

    (folder,) = (tmp_path / "kernels").iterdir()
    (driver,), (flipped, swapped, *_) = folder.glob("Driver*"), sorted(folder.glob("Product*"))
    originals = {path: path.read_bytes() for path in folder.iterdir()}
    driver.write_bytes(originals[driver][:-9])
    swapped.write_bytes(originals[flipped])
    flipped.write_bytes(originals[flipped][:200] + b"\xcc" + originals[flipped][201:])
    for verdict in folder.glob("verdict*"):  # all, so that kernels which only a check uses are loaded too
        verdict.write_bytes(b"\0" * 6)
    assert compiles() == 3 and {path: path.read_bytes() for path in folder.iterdir()} == originals

    assert compiles("compiler.llvm.llvm_version_info = (99, 0, 0)") == everything
    assert compiles(cache=driver / "not a folder") == everything


def test_the_cache_is_keyed_by_processor_and_source(monkeypatch):
    target, read_bytes = native_targets()[0], compiler.Path.read_bytes
    folders = {compiler.folder_for(target), compiler.folder_for(replace(target, processor="other"))}
    monkeypatch.setattr(compiler, "_source_digest", compiler._source_digest.__wrapped__)
    for name in ("tiles.py", "rows.py"):
        monkeypatch.setattr(
            compiler.Path, "read_bytes", lambda path, name=name: read_bytes(path) + b"#" * (path.name == name)
        )
        folders.add(compiler.folder_for(target))
    assert len(folders) == 4


def with_startup_code(folder, code):
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])}


@pytest.mark.slow
def test_wrong_kernels_give_way_to_plainer_ones(tiny_path, tmp_path):
    best, *plainer = native_targets()
    if not plainer:
        pytest.skip("this processor has only the portable kernels")
    miscompile = f"""if True:
        from wavo.backends.native.language.control import Routine
        module = Routine.module
        Routine.module = lambda self, name, target: module(self, name, target).replace(
            "fsub", "fadd" if target.name == {best.name!r} else "fsub")
    """
    environment = with_startup_code(tmp_path, miscompile) | {"WAVO_CACHE": str(tmp_path)} | NO_GPU
    done = wavo("transcribe", SAMPLE, "-m", tiny_path, "--device", "cpu", env=environment)
    assert words_of(done.stdout) == WORDS and f"the {best.name} kernels failed their checks" in done.stderr
    done = wavo("doctor", env=environment | {"HF_HUB_CACHE": str(tmp_path)}, check=False)
    assert done.returncode == 1 and f"{best.name} kernels: FAILED" in done.stdout
    assert f"{plainer[0].name} kernels: ok" in done.stdout


# From Linux 6.3 on, the kernel can refuse a process executable memory just as a hardened system does.
REFUSE_EXECUTABLE_MEMORY = "import ctypes, os; ctypes.CDLL(None).prctl(65, 1, 0, 0, 0) and os._exit(77)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("startup", "cause"),
    [
        ("import sys; sys.modules['llvmlite'] = None", "llvmlite is not installed"),
        (REFUSE_EXECUTABLE_MEMORY, "executable memory"),
    ],
    ids=["no llvmlite", "no executable memory"],
)
def test_numpy_takes_over_and_doctor_says_so(tiny_path, tmp_path, startup, cause):
    environment = with_startup_code(tmp_path, startup) | NO_GPU
    soundfile.write(tmp_path / "a.flac", *soundfile.read(SAMPLE))  # libsndfile's callbacks need such memory too
    done = wavo("transcribe", tmp_path / "a.flac", "-m", tiny_path, env=environment, check=False)
    if done.returncode == 77:
        pytest.skip("this system cannot be told to refuse executable memory")
    assert words_of(done.stdout) == WORDS and "in NumPy" in done.stderr
    environment |= {"WAVO_CACHE": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    report = wavo("doctor", env=environment, check=False).stdout  # WebGPU cannot start without such memory either
    assert re.search(f"no native kernels: .*{cause}.*NumPy takes over", report)


@pytest.mark.slow
@pytest.mark.parametrize("name", [target.name for target in native_targets()[1:]])
def test_plainer_kernels_give_the_same_tokens(tiny, tiny_path, speech, monkeypatch, name):
    monkeypatch.setenv("WAVO_CPU", name)
    with Moonshine.load(tiny_path, "cpu") as plainer:
        assert scheduler_of(plainer).placement.backend.target.name == name
        ours, best = (model.transcribe(speech, single_pass=True).segments[0] for model in (plainer, tiny))
    assert ours.tokens == best.tokens and ours.avg_logprob == pytest.approx(best.avg_logprob, abs=1e-3)


def test_an_unknown_instruction_set_is_refused(tiny_path, monkeypatch):
    monkeypatch.setenv("WAVO_CPU", "avx3")
    with pytest.raises(UsageError, match=r"WAVO_CPU must be one of .*portable or numpy, not 'avx3'"):
        Moonshine.load(tiny_path, "cpu")


@pytest.mark.slow
def test_doctor_runs_each_model(tiny_path, llama, tmp_path):
    (tmp_path / "models").mkdir()
    for name, path in (("speech", tiny_path), ("text", llama)):
        (tmp_path / "models" / f"{name}.gguf").symlink_to(path)
    environment = {"WAVO_CACHE": new_cache(tmp_path), "HF_HUB_CACHE": str(tmp_path)} | NO_GPU
    report = wavo("doctor", env=environment).stdout
    assert "speech.gguf: ok, says 'The morning train" in report and "text.gguf: ok" in report
    environment |= with_startup_code(tmp_path, "import tokenizers; del tokenizers.models.BPE")
    done = wavo("doctor", env=environment, check=False)
    assert done.returncode == 1 and "FAILED: text.gguf: AttributeError" in done.stdout


def test_threads_change_no_bit_of_a_result(tiny, tiny_path, speech, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(5)), raising=False)
    for threads, started in ((1, 1), (3, 3), (256, 5)):
        before = set(threading.enumerate())
        with Moonshine.load(tiny_path, "cpu", threads=threads) as model:
            helpers = set(threading.enumerate()) - before
            assert len(helpers) == started
            assert model.transcribe(speech, word_timestamps=True) == tiny.transcribe(speech, word_timestamps=True)
        for helper in helpers:
            helper.join(60)
            assert not helper.is_alive()


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True, 257])
def test_a_bad_number_of_threads_is_refused_before_any_download(threads):
    for kind in (Moonshine, LanguageModel):
        with pytest.raises(UsageError, match="threads must be a whole number from 1 to 256"):
            kind.load("no-such-model", threads=threads)


@pytest.mark.parametrize(
    ("processors", "setting", "expected"),
    [(6, "", 6), (6, "2", 2), (6, " 3,1", 3), (6, "99", 6), (6, "0", 6), (6, "many", 6), (64, "", 16), (64, "48", 48)],
)
def test_the_default_number_of_threads(monkeypatch, processors, setting, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(processors)), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    for quotas, allowed in (([], expected), ([8.0, 2.5], min(expected, 3)), ([0.1], 1)):
        monkeypatch.setattr("wavo.backends.cpu.container_quotas", lambda root, quotas=quotas: quotas)
        assert thread_count() == allowed


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [1.5]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/pods/one", {"pods/one/cpu.max": "max 100000", "pods/cpu.max": "400000 100000"}, [4]),
        (
            "5:memory:/a\n3:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [2],
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_container_limits(tmp_path, memberships, files, expected):
    for name, text in {
        "proc/self/cgroup": memberships,
        **{f"sys/fs/cgroup/{name}": text for name, text in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(container_quotas(tmp_path)) == expected


def test_steps_run_without_python_and_stop_at_the_end_token(tiny, speech, monkeypatch):
    tiny.transcribe(speech, single_pass=True)
    backend, steps, run = scheduler_of(tiny).placement.backend, [], Pool.run

    def counting(pool, stages, most):
        ticks = run(pool, stages, most)
        steps.append(np.count_nonzero(ticks[:, -1]))
        return ticks

    monkeypatch.setattr(Pool, "run", counting)
    tokens = tiny.transcribe(speech, single_pass=True).segments[0].tokens
    assert backend.steps_per_run == 16 < len(tokens) < 31 and steps[1:] == [16, len(tokens) + 1 - 16]


def test_a_fork_waits_for_the_compiler(tmp_path):
    script = """if True:
        import faulthandler, os, sys, threading, time
        from wavo.backends.native import compiler
        from wavo.backends.native.kernels.sample import Sample
        target, is_compiling, compile_routine = compiler.host_targets()[0], threading.Event(), compiler.compile_routine
        compiler.compile_routine = lambda *given: is_compiling.set() or time.sleep(0.2) or compile_routine(*given)
        threading.Thread(target=compiler.address_of, args=(Sample(1, ()), target)).start()
        is_compiling.wait()
        if os.fork() == 0:
            faulthandler.dump_traceback_later(60, exit=True)
            os._exit(not compiler.address_of(Sample(2, ()), target))
        sys.exit(os.wait()[1] != 0)
    """
    assert python(script, env={"WAVO_CACHE": str(tmp_path)}) == ""


@pytest.mark.slow
def test_a_text_model_takes_about_its_files_size(llama, tmp_path):
    wide = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 5, "num_attention_heads": 16}
    path = random_models.convert(random_models.save(random_models.llama(**wide), tmp_path), "q8_0")
    script = """if True:
        import re, sys, wavo
        wavo.LanguageModel.load(sys.argv[1], "cpu").generate("the ant", 4)
        print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
    """
    for each in (llama, path):  # compiles, here and not there
        LanguageModel.load(each, "cpu").generate("the ant", 4)
    small, large = (1024 * int(python(script, each)) for each in (llama, path))
    assert 0.9 < (large - small) / path.stat().st_size < 1.25


def test_a_thread_that_comes_after_its_run_takes_no_task_of_a_larger_one(monkeypatch):
    backend, late = open_cpu(threads=2), []
    if backend.pool.threads < 2:
        pytest.skip("there is only one core")
    monkeypatch.setattr(backend.pool, "_helpers", [SimpleNamespace(jobs=SimpleNamespace(put=late.append))])
    x = ops.Tensor(Rows(dense=True), 256)
    program = backend.compile(x.tape, [ops.Activation("tanh")(x)])
    for count in (1, 4096):
        program.run({x.rows: plain(count)}, {x: np.ones((count, 256), np.float32)})
    progress = late[0].progress.copy()
    late[0].work(1)
    assert np.array_equal(late[0].progress, progress)
