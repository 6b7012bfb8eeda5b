"""What is checked, measured and remembered of an adapter: its verdict, each variant's, its pace, and its tuning."""

import contextlib
import json
import re
import shutil
import time
from dataclasses import replace

import pytest
import random_models
import soundfile
from conftest import ROOT, wavo
from gpus import miscompile

from wavo import DeviceError, LanguageModel, Moonshine, UsageError, WavoWarning, backends
from wavo.backends import known_answers
from wavo.backends.records import Records
from wavo.backends.webgpu import adapters, checked
from wavo.backends.webgpu.device import LEAST_WORK, Device, Pace
from wavo.backends.webgpu.kernels.tuning import SIZES, Tuning
from wavo.backends.webgpu.process import DriverProcess
from wavo.backends.webgpu.program import StagedProgram
from wavo.cli import main
from wavo.engine.loaded_model import scheduler_of
from wavo.engine.request import Request
from wavo.engine.runners import run_to_end
from wavo.fs import cache_folder


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs one in this process, where the adapter can be passed off as hardware."""
    monkeypatch.setattr("wavo.cli.terminal.console.set_up", lambda: None)
    monkeypatch.setattr("wavo.cli.interrupts.caught", contextlib.nullcontext)
    return lambda *arguments: (main(list(map(str, arguments))), capsys.readouterr().out)


@pytest.fixture
def unseen(fresh_cache, monkeypatch):
    """An adapter with no records, which is spared the first checks: these tests are about the later ones."""
    passes = Records.passes
    monkeypatch.setattr(Records, "passes", lambda own, *given: "gpus" in own._path.parts or passes(own, *given))
    monkeypatch.delenv("WAVO_PORTABLE", raising=False)
    return fresh_cache


@pytest.fixture
def copied_cache(tiny_path, tmp_path, monkeypatch):
    """What is known so far, where a tuning or a verdict on speed reaches no other test."""
    shutil.copytree(cache_folder(), tmp_path / "cache", ignore=shutil.ignore_patterns("tests", "models", ".*"))
    monkeypatch.setenv("WAVO_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    saved = random_models.save(random_models.llama(num_hidden_layers=1), tmp_path_factory.mktemp("llama"))
    return random_models.convert(saved, "q8_0")


@pytest.fixture(scope="module")
def tokens(llama):
    return LanguageModel.load(llama, "cpu").generate("the ant", 12).tokens


def gpu_of(model):
    return scheduler_of(model).placement.backend


def test_auto_passes_over_a_software_adapter(hardware, tiny_path, monkeypatch):
    adapter = replace(backends.list_adapters()[0], kind="software")
    monkeypatch.setattr(backends, "list_adapters", lambda: [adapter])
    assert Moonshine.load(tiny_path).device == "cpu"


@pytest.mark.slow
def test_a_wrong_gpu_is_caught_remembered_and_cleared_by_doctor(hardware, fresh_cache, tiny_path, monkeypatch, command):
    quick = known_answers.gpu_checks
    monkeypatch.setattr(
        known_answers, "gpu_checks", lambda thorough: (check for check in quick(False) if check[0] == "sample")
    )
    monkeypatch.setattr("wavo.cli.commands.machine.list_adapters", lambda: [hardware])
    with monkeypatch.context() as driver:
        miscompile(driver, "a.logit > b.logit", "a.logit < b.logit")
        with pytest.warns(WavoWarning, match="failed wavo's known-answer checks.*using the CPU"):
            assert Moonshine.load(tiny_path).device == "cpu"
        status, report = command("doctor")
        assert status == 1 and "FAILED: sample" in report
    with pytest.raises(DeviceError, match="known-answer"):
        Moonshine.load(tiny_path, "gpu")
    checked.records_of(hardware).set(checked.VARIANT + "any", False)
    status, report = command("doctor")
    assert (
        status == 0
        and hardware.driver in report
        and checked.records_of(hardware).get(checked.VARIANT + "any", bool) is None
    )
    monkeypatch.setattr(
        "wavo.backends.webgpu.checked.check", lambda *given, **more: pytest.fail("it should be remembered")
    )
    assert Moonshine.load(tiny_path).device == str(hardware)


@pytest.mark.slow
def test_wrong_subgroups_fall_back_to_the_portable_kernels(hardware, fresh_cache, monkeypatch):
    if "subgroup" not in hardware.features:
        pytest.skip("this adapter has no subgroups")
    monkeypatch.delenv("WAVO_PORTABLE", raising=False)
    miscompile(monkeypatch, "sum += subgroupShuffleXor", "sum -= subgroupShuffleXor")
    with pytest.warns(WavoWarning, match="using the portable kernels"):
        assert backends.open_gpu(backends.Auto()).device.features == set()


def test_the_quick_checks_reach_every_kernel(gpu, monkeypatch):
    used, pipeline = set(), gpu.device.pipeline
    monkeypatch.setattr(gpu.device, "pipeline", lambda built: used.add(built.kernel) or pipeline(built))
    assert known_answers.failures(gpu, known_answers.gpu_checks(thorough=False)) == []
    assert used == {path.stem for path in (ROOT / "shaders").glob("*.wgsl")}


@pytest.mark.slow
def test_every_shader_that_runs_is_checked_once_and_dumped(unseen, tiny_path, speech, monkeypatch, tmp_path):
    monkeypatch.setenv("WAVO_DUMP_SHADERS", str(tmp_path / "new" / "shaders"))
    for _ in range(2):
        with Moonshine.load(tiny_path, "gpu") as model:
            assert model.transcribe(speech[:16000]).text == model.transcribe(speech[:16000], beam_size=1).text != ""
            compiled = {built.name: built.source + "\n" for built in gpu_of(model).device._pipelines}
        monkeypatch.setattr(checked, "computes_correctly", lambda *variant: pytest.fail("it should be remembered"))
    (records,) = unseen.glob("gpus/*")
    passed = [key for key, value in json.loads(records.read_text()).items() if value is True]
    assert {name for key in passed for name in key.split()[1:]} == set(compiled) and len(compiled) > 30
    assert {path.name: path.read_text() for path in tmp_path.glob("new/shaders/*")} == {
        f"{name}.wgsl": source for name, source in compiled.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "label"),
    [
        ("lane_sum(sum0, thread)", "sum0", "linear"),
        ("place_in_blocks(slot, quad, CACHE", "place_in_blocks(slot + 1u, quad, CACHE", "linear"),
        ("sum / with_sink(total, peak, head)", "sum", "self-attention"),
        ("embedded[row * QUADS + quad] = SCALE", "embedded[row * QUADS + quad] = -SCALE", "linear"),
    ],
)
def test_a_wrong_variant_never_runs(hardware, unseen, llama, tokens, monkeypatch, old, new, label):
    miscompile(monkeypatch, old, new)
    with LanguageModel.load(llama) as model, pytest.warns(WavoWarning, match=f"wrongly .{label}.*with the CPU"):
        assert model.generate("the ant", 12).tokens == tokens
    with LanguageModel.load(llama, "gpu") as model, pytest.raises(DeviceError, match="computes wrongly"):
        model.generate("the ant", 12)


def emulate_subgroups(monkeypatch, size):
    """In workgroup memory: no adapter here has more than 16 threads in one."""
    shuffle = f"""var<workgroup> exchanged: array<vec4f, THREADS>;
    fn shuffle(thread: u32, value: vec4f, mask: u32) -> vec4f {{
        exchanged[thread] = value;
        workgroupBarrier();
        let other = exchanged[thread ^ (mask % {size}u)];
        workgroupBarrier();
        return other;
    }}
    fn lane_sum("""
    miscompile(monkeypatch, "fn lane_sum(", shuffle)
    miscompile(monkeypatch, "subgroupShuffleXor(", "shuffle(thread, ")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "assumed"), [(4, 4), (8, 4), (16, 4), (16, 32), (32, 32), (64, 32), (128, 32), (128, 4)]
)
def test_subgroups_of_any_size(unseen, llama, tokens, monkeypatch, caplog, size, assumed):
    """If they are smaller than assumed, the checks find that out."""
    if size <= 16:
        monkeypatch.setenv("LP_NATIVE_VECTOR_WIDTH", str(32 * size))
    else:
        emulate_subgroups(monkeypatch, size)
    with LanguageModel.load(llama, "gpu") as model:
        gpu = gpu_of(model)
        if size <= 16 and ("subgroup" not in gpu.device.features or f"{32 * size} bits" not in gpu.name):
            pytest.skip("this adapter's subgroups cannot be set")
        gpu.tuning = Tuning(subgroup=assumed)
        assert model.generate("the ant", 12).tokens == tokens
        assert gpu.tuning.subgroup == (assumed if assumed <= size else 1)
    assert ("using plainer kernels" in caplog.text) == (assumed > size)


def test_the_pace_follows_what_is_proven():
    pace = Pace(remember=(limits := []).append)
    pace.observe(LEAST_WORK, 0, 0.025)  # near the aim
    pace.observe(1e6, 0, 1e-4)  # too small to tell much
    assert limits == []
    pace.observe(LEAST_WORK, 0, 0.0003)
    pace.observe(1e6, 0.5, 0.5)  # held up by something else
    pace.observe(2e11, 0, 5.0)  # the host looked late
    pace.observe(2e11, 0.12, 0.13)
    pace.observe(5e10, 9, 9)
    assert limits == pytest.approx([2e11, 5e10, LEAST_WORK])


@pytest.mark.slow
def test_a_first_batch_on_a_known_fast_gpu_takes_no_more_submissions(unseen, tiny_path, speech, monkeypatch):
    submitted, submit, ask = [], Device.submit, DriverProcess.ask

    def as_if_fast(process, *request):
        reply, data = ask(process, *request)
        return ([seconds / 3000 for seconds in reply] if request == ("wait",) else reply), data

    def submissions(model):
        runner = scheduler_of(model)._new_runner(gpu_of(model))  # no thread's timing decides what goes together
        submitted.clear()
        run_to_end(runner, [Request(prompt=[1], audio=speech[:48000], max_tokens=16)] * 4)
        return len(submitted)

    monkeypatch.setattr(checked, "computes_correctly", lambda *variant: True)
    monkeypatch.setattr(DriverProcess, "ask", as_if_fast)
    monkeypatch.setattr(Device, "submit", lambda device, commands: submitted.append(None) or submit(device, commands))
    with Moonshine.load(tiny_path, "gpu") as model:
        unknown, warm = submissions(model), submissions(model)
    with Moonshine.load(tiny_path, "gpu") as model:
        known = submissions(model)
    print(f"submissions: {unknown} on a new GPU, {known} on a known one, {warm} warm")
    assert known <= 1.5 * warm and known < unknown


def prefer_eight_lanes(monkeypatch):
    """A GPU on which the other candidates take clearly longer."""
    run = StagedProgram.run

    def slowed(program, tables, inputs={}, steps=1):  # noqa: B006
        launches = [launch for stage in program.stages for launch in stage.launches(4)]
        time.sleep(0.05 * steps * any(each.kernel == "matvec" and each.constants["LANES"] != 8 for each in launches))
        return run(program, tables, inputs, steps)

    monkeypatch.setattr(StagedProgram, "run", slowed)


@pytest.mark.slow
def test_tune_finds_the_faster_size_and_remembers_it(hardware, unseen, llama, tokens, monkeypatch, command):
    with monkeypatch.context() as patch:
        prefer_eight_lanes(patch)
        status, report = command("tune", "-m", llama)
    assert status == 0 and re.search(r"^lanes +8 +32: 1.00, 8: 0.\d\d, 16: ", report, re.MULTILINE), report
    with LanguageModel.load(llama) as model:
        assert gpu_of(model).tuning.lanes == 8 and model.generate("the ant", 12).tokens == tokens
    (records,) = unseen.glob("gpus/*")
    for damaged in (records.read_text()[:-9], json.dumps(dict.fromkeys(json.loads(records.read_text()), "x"))):
        records.write_text(damaged)
        with LanguageModel.load(llama) as model:
            assert gpu_of(model).tuning.lanes == Tuning().lanes and model.generate("the ant", 12).tokens == tokens


@pytest.mark.slow
def test_tune_tells_what_it_cannot_do(unseen, llama, monkeypatch, command):
    unseen.mkdir(exist_ok=True)
    (unseen / "gpus").write_text("in the folder's way")
    monkeypatch.setattr(checked, "tune", lambda *given: [])
    assert command("tune", "-m", llama, "--device", "gpu")[0] == 1
    assert command("tune", "-m", unseen / "absent.gguf", "--device", "cpu")[0] == 1


def test_a_bad_folder_for_shaders_is_named(llama, monkeypatch):
    monkeypatch.setenv("WAVO_DUMP_SHADERS", str(llama))
    with pytest.raises(UsageError, match="WAVO_DUMP_SHADERS: cannot write"):
        LanguageModel.load(llama, "gpu")


@pytest.mark.slow
def test_a_winner_that_is_wrong_is_not_taken(unseen, llama, monkeypatch, command):
    prefer_eight_lanes(monkeypatch)
    miscompile(monkeypatch, "lane == 3u);", "lane == 3u && LANES != 8u);")
    status, report = command("tune", "-m", llama, "--device", "gpu")
    assert status == 0 and re.search(r"^lanes +(16|32) .* 8: 0.\d\d but wrong", report, re.MULTILINE), report


@pytest.mark.slow
def test_a_long_job_tunes_unasked_and_once(hardware, unseen, llama, tokens, monkeypatch):
    prefer_eight_lanes(monkeypatch)
    with LanguageModel.load(llama) as model:
        gpu, completion = gpu_of(model), model.complete("the ant", 90)
        next(completion)
        assert gpu.tuning.lanes != 8 and gpu.device.busy_seconds > 0
        gpu.device.busy_seconds = checked.LONG_JOB_SECONDS
        assert list(completion) and gpu.tuning.lanes == 8
    assert completion.tokens == LanguageModel.load(llama, "cpu").generate("the ant", 90).tokens
    monkeypatch.setattr(checked, "LONG_JOB_SECONDS", 0)
    monkeypatch.setattr(checked, "tune", lambda *given: pytest.fail("it should be remembered"))
    with LanguageModel.load(llama) as model:
        assert model.generate("the ant", 12).tokens == tokens and gpu_of(model).tuning.lanes == 8


@pytest.mark.slow
def test_a_live_stream_is_not_held_up_for_tuning(hardware, tiny_path, speech, monkeypatch):
    tunings = []
    monkeypatch.setattr(checked, "LONG_JOB_SECONDS", 0)
    monkeypatch.setattr(checked.CheckedGpu, "tune", lambda gpu: tunings.append(gpu) or [])
    with Moonshine.load(tiny_path) as model:
        stream = model.stream()
        assert model.transcribe(speech[:16000], single_pass=True).text and not tunings
        stream.finish()
        del stream
        assert model.transcribe(speech[:16000], single_pass=True).text and len(tunings) == 1


@pytest.mark.slow
def test_tune_on_real_weights_leaves_the_text_as_it_was(tiny_path, tiny, first_sentence, copied_cache):
    rows = [re.split("  +", line) for line in wavo("tune", "-m", tiny_path, "--device", "gpu").stdout.splitlines()[1:]]
    with Moonshine.load(tiny_path, "gpu") as model:
        tuning = gpu_of(model).tuning
        chosen = {name.replace("_", " "): str(getattr(tuning, name)) for name in SIZES}
        # A slow adapter cannot afford the many rows from which tiles may pay.
        assert [row[:2] for row in rows] == list(map(list, chosen.items()))[: max(len(rows), len(SIZES) - 1)]
        assert model.transcribe(first_sentence).text == tiny.transcribe(first_sentence).text


@pytest.mark.slow
def test_bench_sets_the_cpu_beside_the_gpu_and_auto_takes_the_faster(
    hardware, copied_cache, tiny_path, llama, speech, tmp_path, monkeypatch, command
):
    if not adapters.find_adapters()[0].is_software:
        pytest.skip("only a software adapter is sure to be slower than the CPU")
    monkeypatch.setattr("wavo.cli.commands.bench._SECONDS_EACH", 0.1)
    soundfile.write(clip := tmp_path / "clip.wav", speech[:16000], 16000)
    status, report = command("bench", clip, "-m", tiny_path)
    assert status == 0 and re.match(rf"device +{re.escape(str(hardware))}\n", report) and hardware.driver in report
    assert all(re.search(row, report) for row in ("CPU beside it", "auto +takes the CPU", r"kernels +\d+% linear"))
    assert (Moonshine.load(tiny_path).device, LanguageModel.load(llama).device) == ("cpu", str(hardware))
    assert Moonshine.load(tiny_path, "gpu").device == str(hardware)
    assert re.search("CPU beside it.*takes the CPU", command("bench", clip, "-m", tiny_path)[1], re.DOTALL)
