"""How work for a GPU is planned, split into shards and submitted."""

import contextlib
from unittest.mock import Mock

import numpy as np
import pytest
from conftest import open_gpu
from kernel_cases import (
    check,
    every_stage,
    other_candidates,
    poisoned_buffers,  # noqa: F401 (a fixture)
    stages,
)

from wavo import DeviceError
from wavo.backends import known_answers as known
from wavo.backends.webgpu import shader
from wavo.backends.webgpu.device import Pace
from wavo.backends.webgpu.kernels.tuning import Tuning
from wavo.backends.webgpu.weights import Shards
from wavo.graph import ops
from wavo.graph.fusion import STAGES, fuse
from wavo.graph.rows import Rows, table
from wavo.graph.weights import F32, MXFP4, Q8_0


def test_other_numbers_of_rows_use_the_same_commands(gpu, monkeypatch):
    known.linear(case := known.Case(), Q8_0, 64, 64, 40, False)
    program, (rows,), planned = gpu.compile(case.tape, case.outputs), case.tables, []
    monkeypatch.setattr(gpu.device, "pace", Mock(Pace, work_limit=1e11))
    (expected,), commands = program.run(case.tables, case.inputs), gpu.device.commands
    monkeypatch.setattr(gpu.device, "commands", lambda *given: planned.append(None) or commands(*given))
    for count in (*range(64, 0, -1), 50, 7):
        (actual,) = program.run(
            {rows: table(count)}, {tensor: values[:count] for tensor, values in case.inputs.items()}
        )
        np.testing.assert_allclose(actual, expected[:count], atol=1e-5)
    assert len(planned) == 6  # for 32, 16, 8, 4, 2 and 1


def test_runs_are_submitted_without_waiting_and_each_keeps_its_own_results(gpu, monkeypatch):
    x = ops.Tensor(Rows(), 4)
    program, asked, ask = gpu.compile(x.tape, [ops.Activation("square")(x)]), [], gpu.device.process.ask
    program.run({x.rows: table(1)}, {x: np.zeros((1, 4), np.float32)})
    monkeypatch.setattr(gpu.device.process, "ask", lambda *request: asked.append(request) or ask(*request))
    runs = [program.submit({x.rows: table(1)}, {x: np.full((1, 4), value, np.float32)}) for value in (2, 3, 4)]
    assert asked == []
    assert [runs[index].result()[0][0, 0] for index in (1, 0)] == [9, 4] and len(asked) == 2
    assert runs[2].result()[0][0, 0] == 16


@pytest.mark.slow
def test_experts_that_lie_across_shards(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "_shards", Shards(largest_buffer=7000))
    check(gpu, known.experts, MXFP4, 9, 96, 6, 3)


def test_audio_keys_and_values_take_half_the_bytes(gpu):
    sizes = {}
    for cross in (False, True):
        gpu.reserve(cache := ops.Heads(8, 8, 36, 1, cross).new_cache(), 1600)
        sizes[cross] = gpu.buffers.caches[cache].size
    assert sizes == {False: 1600 * 576 * 4, True: 1600 * 576 * 2}


def test_the_fullest_chain_leaves_a_binding_to_spare():
    every_stage(case := known.Case(), None, False)
    chain = fuse(case.tape, case.outputs)[0]
    assert all(getattr(chain, stage) for stage in STAGES)
    assert {len(launch.built.bindings) for launch in stages([chain])[0].dispatches[0]} == {7}


def test_a_shader_with_a_ninth_binding_is_refused(tmp_path, monkeypatch):
    for count in (8, 9):
        (tmp_path / f"binds{count}.wgsl").write_text("@bind var<storage, read> x: array<f32>;\n" * count)
    monkeypatch.setattr(shader.resources, "files", lambda package: tmp_path)
    assert len(shader.build("binds8", {}).bindings) == 8
    with pytest.raises(DeviceError, match="binds 9 buffers"):
        shader.build("binds9", {})


@pytest.mark.parametrize(
    ("build", "arguments"),
    [(known.linear, (1, 64, 67, False)), (known.gated, (1, 64, 31, False)), (known.embed, (67, 64))],
    ids=["linear", "gated", "embed"],
)
def test_matrices_larger_than_a_binding_are_split(gpu, monkeypatch, build, arguments):
    uploaded, upload = [], gpu.device.upload
    monkeypatch.setattr(gpu, "_shards", Shards(largest_buffer=2000))
    monkeypatch.setattr(gpu.device, "upload", lambda size, chunks: uploaded.append(size) or upload(size, chunks))
    check(gpu, build, Q8_0, *arguments)
    assert max(uploaded) <= 2000 < sum(uploaded) / 2


@pytest.mark.slow
def test_an_embedding_beyond_the_guaranteed_binding_and_grid(gpu):
    def build(case):
        weight = case.weight(Q8_0, 128_256, 1024)
        assert weight.blocks.nbytes > gpu.largest_buffer == 128 << 20
        rows = case.rows(table(1, token=128_255), dense=False)
        case.outputs.append(ops.Linear((weight,))(ops.record(ops.Embed(ops.Tensor(rows, 1024, case.tape), weight))))

    with contextlib.closing(open_gpu()) as fresh:
        check(fresh, build)


def test_more_rows_than_the_grid_allows(gpu):
    def build(case):
        rows = case.rows(table(70_000, token=np.arange(70_000) % 5), dense=True)
        case.outputs.append(ops.record(ops.Embed(ops.Tensor(rows, 4, case.tape), case.weight(F32, 5, 4))))

    check(gpu, build)


def test_long_work_is_cut_into_short_submissions(gpu, monkeypatch):
    submitted, submit = [], gpu.device.submit
    monkeypatch.setattr(gpu.device, "pace", Mock(Pace, work_limit=3e6))
    monkeypatch.setattr(gpu.device, "submit", lambda commands: submitted.append(commands.work) or submit(commands))
    check(gpu, known.linear, F32, 1000, 288, 65, True)
    assert len(submitted) > 5 and max(submitted) <= 3e6


@other_candidates("tiles_from")
def test_a_step_uses_tiles_from_the_candidate_number_of_rows(gpu, monkeypatch, change):
    monkeypatch.setattr(gpu, "tuning", Tuning(**change))
    used, pipeline = [], gpu.device.pipeline
    monkeypatch.setattr(gpu.device, "pipeline", lambda built: used.append(built.kernel) or pipeline(built))
    for count, kernel in ((change["tiles_from"] - 1, "matvec"), (change["tiles_from"], "matmul")):
        check(gpu, known.linear, Q8_0, count, 288, 33, False)
        assert used[-1] == kernel
