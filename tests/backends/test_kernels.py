"""Each WGSL kernel against the reference, at awkward sizes, with every buffer poisoned first."""

import contextlib
from unittest.mock import Mock

import numpy as np
import pytest
from conftest import open_gpu

from wavo import DeviceError
from wavo.backends import known_answers as known
from wavo.backends.reference import ReferenceBackend
from wavo.backends.webgpu import shader
from wavo.backends.webgpu.device import Device, Pace
from wavo.backends.webgpu.kernels import stages_of
from wavo.backends.webgpu.kernels.chains import Chains
from wavo.backends.webgpu.kernels.tuning import SIZES, Tuning
from wavo.backends.webgpu.weights import Shards, Vectors
from wavo.graph import ops
from wavo.graph.fusion import STAGES, fuse
from wavo.graph.rows import Rows, packed, table
from wavo.graph.weights import F16, F32, MXFP4, Q8_0, TENSOR_TYPES
from wavo.nn.layers import rotary

TOLERANCE = 5e-5
Q4_0 = TENSOR_TYPES[4]


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """A kernel that skips an output, or reads what nothing wrote, then gives NaN."""
    create = Device.buffer

    def poisoned(device, size):
        buffer = create(device, size)
        device.write(buffer, np.full(buffer.size, 255, np.uint8))  # NaN in 16 bits and in 32
        return buffer

    monkeypatch.setattr(Device, "buffer", poisoned)


def check(backend, build, *arguments):
    backend.buffers.arena.clear()
    build(case := known.Case(), *arguments)
    assert known.difference(backend, case) < TOLERANCE


def stages(fused, outputs=(), tuning=Tuning()):  # noqa: B008
    return stages_of(fused, outputs, Chains(tuning, Shards(1 << 27), Vectors()))


def by_name(value):
    return getattr(value, "name", None)


def test_the_known_answers(gpu):
    for _, build, arguments in known.gpu_checks(thorough=True):
        check(gpu, build, *arguments)


@pytest.mark.parametrize("kind", TENSOR_TYPES, ids=by_name)
def test_every_type_in_every_kernel(gpu, kind):
    width = 288 if kind.block_values <= 32 else 768
    for count in (1, 63, 64, 65):
        check(gpu, known.linear, kind, count, width, 65, True)
    for count in (1, 2, 4, 5):
        check(gpu, known.linear, kind, count, width, 33, False)
    check(gpu, known.embed, kind, 7, width)


@pytest.mark.parametrize("kind", [F32, F16, Q8_0], ids=by_name)
@pytest.mark.parametrize("dense", [True, False])
def test_gated_at_the_width_of_base(gpu, kind, dense):
    for count in (1, 129):
        check(gpu, known.gated, kind, count, 416, 417, dense)


@pytest.mark.parametrize("width", [4, 20, 620])
def test_widths_that_do_not_fill_a_tile(gpu, width):
    check(gpu, known.linear, F16, 3, width, 1, True)
    check(gpu, known.linear, F16, 1, width, 1, False)


def test_a_wide_matrix_and_a_large_batch_of_steps(gpu):
    for count in (1, 16, 17):
        check(gpu, known.linear, Q8_0, count, 32, 8193, False)


@pytest.mark.parametrize("function", ops.Function.__args__)
def test_activations(gpu, function):
    check(gpu, known.activation, function)


@pytest.mark.parametrize("width", [288, 416])
def test_group_norm_and_convolution(gpu, width):
    for lengths in ([1], [129, 1, 5], [1000]):
        check(gpu, known.stem, lengths, width)


HEADS = {
    "tiny": ops.Heads(8, 8, 36, 1 / 6),
    "base, cross": ops.Heads(8, 8, 52, 52**-0.5, cross=True),
    "windowed": ops.Heads(2, 2, 40, 40**-0.5, behind=15, ahead=3),
    "grouped, causal": ops.Heads(9, 3, 64, 1 / 8, ahead=0),
    "gemma": ops.Heads(2, 1, 256, 1 / 16, behind=7, ahead=0, soft_cap=2.0),
}


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("dense", [True, False])
def test_attention(gpu, name, dense):
    for lengths in ([1], [33, 1, 17], [129]):
        check(gpu, known.attention, HEADS[name], lengths, dense)


@pytest.mark.parametrize("size", [16, 52, 64])
def test_beams_that_share_their_audio(gpu, size):
    """Runs of each length around four, so that some workgroups have rows of several searches."""
    heads = ops.Heads(2, 2, size, size**-0.5, cross=True)
    check(gpu, known.attention, heads, [1, 2, 3, 4, 5, 9, 300], False, False, True)
    known.attention(case := known.Case(), heads, [4], False, False, True)
    launches = [launch for stage in stages(fuse(case.tape, case.outputs)) for launch in stage.launches(4)]
    assert [launch.group_rows for launch in launches if launch.kernel == "attention_beams"] == [4]


def test_warping_and_the_dynamic_range(backend):
    for arguments in (([1], [1]), ([300, 2], [40, 1100]), ([7] * 5, [200] * 5)):
        known.warp(case := known.Case(), *arguments)
        assert known.difference(backend, case) == 0
    known.dynamic_range(case := known.Case(), [1, 3000, 2], 80)
    assert known.difference(backend, case) < TOLERANCE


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


@pytest.mark.parametrize("dense", [True, False])
def test_attention_sinks(gpu, dense):
    check(gpu, known.attention, HEADS["grouped, causal"], [33, 1, 140], dense, True)


@pytest.mark.parametrize("kind", [MXFP4, Q8_0, F16], ids=by_name)
def test_experts(gpu, kind):
    for arguments in ((1, 32, 1, 1), (3, 160, 33, 4), (40, 32, 5, 5)):
        check(gpu, known.experts, kind, *arguments)


@pytest.mark.slow
def test_experts_that_lie_across_shards(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "_shards", Shards(largest_buffer=7000))
    check(gpu, known.experts, MXFP4, 9, 96, 6, 3)


def test_only_the_chosen_experts_are_read(backend):
    known.experts(case := known.Case(), F32, 1, 32, 8, 2)
    op = case.tape[0]
    case.inputs[op.scores][:] = [0, 0, 5, 0, 0, 0, 4, 0]
    for weight in (*op.linear.weights, *case.tape[1].linear.weights):
        weight.blocks.view(np.float32).reshape(8, -1)[[0, 1, 3, 4, 5, 7]] = np.nan
    assert known.difference(backend, case) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 255, 257, 32768, 70001])
def test_pick(gpu, tokens):
    check(gpu, known.pick, 3, tokens)
    check(gpu, known.sample, tokens)
    check(gpu, known.candidates, tokens, min(tokens, 8))


def test_pick_takes_the_first_of_equals_and_flags_what_is_not_finite(backend):
    known.pick(case := known.Case(), 4, 600)
    (logits,) = case.inputs.values()
    logits[0, [513, 300, 44]] = 99
    logits[1:, 599] = np.nan, np.inf, -np.inf
    picks = case.run(backend)[0][:, -2:]
    assert picks[:, 0].tolist() == [44, *[ops.NOT_FINITE] * 3]
    assert picks[0, 1] == pytest.approx(np.log(1 / 3), abs=1e-5)


def query_and_attention(case, kind, heads, count):
    audio, cache = case.rows(packed([150]), dense=True), case.cache(heads.cache_width, 150, heads.size)
    ops.Store(cache)(case.input(audio, cache.width))
    rows = case.rows(table(count, audio_start=np.arange(count) * 7, audio_end=150), dense=False)
    x = ops.Norm(case.floats(96), 1e-5, centred=True)(case.input(rows, 96))
    queries = ops.Linear((case.weight(kind, heads.count * heads.size, 96),), case.floats(heads.count * heads.size))(x)
    case.outputs.append(ops.record(ops.Attend(queries.like(queries.width), queries, cache, heads)))


@pytest.mark.parametrize(("kind", "size"), [(Q8_0, 36), (F16, 52), (Q4_0, 128)], ids=by_name)
def test_attention_makes_its_own_query(gpu, kind, size):
    heads = ops.Heads(4, 2, size, size**-0.5, cross=True)
    query_and_attention(case := known.Case(), kind, heads, 3)
    assert [len(stage.ops) for stage in stages(fuse(case.tape, case.outputs))] == [1, 2]
    assert known.difference(gpu, case) < TOLERANCE


def test_audio_keys_and_values_take_half_the_bytes(gpu):
    sizes = {}
    for cross in (False, True):
        gpu.reserve(cache := ops.Heads(8, 8, 36, 1, cross).new_cache(), 1600)
        sizes[cross] = gpu.buffers.caches[cache].size
    assert sizes == {False: 1600 * 576 * 4, True: 1600 * 576 * 2}


def looping(case, kind, count, tokens, end_tokens=(), is_sampled=False):
    """A decoder with no layers, for five steps."""
    case.steps, rows = 5, case.rows(table(count, token=np.arange(count), step=ops.MAX_STEPS - 5), dense=False)
    x = ops.record(ops.Embed(ops.Tensor(rows, 64, case.tape), case.weight(kind, tokens, 64), 1.5))
    logits = ops.Linear((case.weight(kind, tokens, 64),))(ops.Norm(case.floats(64), 1e-5, centred=False)(x))
    draws = np.array([(1, 9, 1, case.random.random(ops.MAX_STEPS)) for _ in range(count)], ops.DRAW)
    draws = case.records(rows, draws) if is_sampled else None
    case.outputs.append(ops.record(ops.Sample(logits.like(2 * ops.MAX_STEPS), logits, end_tokens, None, draws)))


@pytest.mark.slow
@pytest.mark.parametrize(("count", "tokens"), [(1, 65), (5, 1001), (25, 8193), (193, 200)])
def test_a_head_leaves_summaries_and_a_pick_embeds_its_token(gpu, count, tokens):
    check(gpu, looping, Q8_0, count, tokens)
    check(gpu, looping, F16, min(count, 5), tokens, (), True)


def test_a_row_that_has_ended_is_left_out_and_the_others_go_on(gpu):
    looping(case := known.Case(), Q8_0, 6, 1001)
    expected = case.run(ReferenceBackend())[0][:, -10::2]
    ends = (int(expected[0, 1]), int(expected[5, 0]))
    looping(case := known.Case(), Q8_0, 6, 1001, ends)
    has_ended = np.pad(np.isin(expected, ends).cumsum(axis=1) > 0, ((0, 0), (1, 0)))[:, :-1]
    assert not has_ended.all(axis=0).any()
    assert (case.run(gpu)[0][:, -10::2] == np.where(has_ended, ops.NOT_SAMPLED, expected)).all()


def projection(case, kinds, count, dense):
    """Queries, keys and values of different types, turned and stored by the product's epilogue."""
    slots = case.random.permutation(count)
    rows = case.rows(table(count, slot=slots, source=slots, position=slots * 997), dense)
    cache = case.cache(2 * 72, count)
    weights = tuple(case.weight(kind, columns, 96) for kind, columns in zip(kinds, (144, 72, 72), strict=True))
    queries = ops.Store(cache, rotary(36, 32, 1e4))(ops.Linear(weights)(case.input(rows, 96)))
    case.outputs += [queries, ops.gather(cache, 1, rows, case.tape)]


@pytest.mark.parametrize("dense", [True, False])
def test_a_projection_of_mixed_types_is_turned_and_stored(gpu, dense):
    check(gpu, projection, (Q8_0, Q8_0, Q4_0), 6, dense)


def every_stage(case, gate, dense):
    slots = case.random.permutation(6)
    rows = case.rows(table(6, slot=slots, source=slots, source_end=6, position=slots * 209_715 - 1), dense)
    cache, weights = case.cache(2 * 12, 6), tuple(case.weight(F16, 36, 64) for _ in range(2 if gate else 1))
    x = ops.Norm(case.floats(64), 1e-5, centred=True)(ops.gather(case.input(rows, 32), 2, rows, case.tape))
    x = ops.Activation("gelu")(ops.Linear(weights, case.floats(36 * len(weights)), gate)(x))
    queries = ops.Store(cache, rotary(12, 6, 1e4))(case.input(rows, 36) + x)
    case.outputs += [queries, ops.gather(cache, 1, rows, case.tape)]


@pytest.mark.parametrize("gate", [None, "silu"])
@pytest.mark.parametrize("dense", [True, False])
def test_a_chain_of_every_stage(backend, gate, dense):
    every_stage(case := known.Case(), gate, dense)
    assert known.difference(backend, case) < TOLERANCE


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


def test_a_gate_of_another_type_than_its_value(gpu):
    def build(case):
        weights = case.weight(Q8_0, 10, 64), case.weight(Q4_0, 10, 64)
        case.outputs.append(ops.Linear(weights, gate="gelu_tanh")(case.input(case.rows(packed([1]), False), 64)))

    check(gpu, build)


def test_matrices_larger_than_a_binding_are_split(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "_shards", Shards(largest_buffer=2000))
    check(gpu, known.linear, Q8_0, 1, 64, 67, False)
    check(gpu, known.gated, Q8_0, 1, 64, 31, False)
    check(gpu, known.embed, Q8_0, 67, 64)
    assert [len(shards) for shards in gpu._shards._split.values()] == [3, 3, 3]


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


def test_a_norm_keeps_its_precision_beside_a_large_mean(backend):
    case = known.Case()
    x = case.input(case.rows(packed([2]), dense=False), 288)
    case.inputs[x] += 3000
    case.outputs.append(ops.Norm(np.ones(288, np.float32), 1e-5, centred=True)(x))
    exact = case.inputs[x].astype(np.float64)
    exact = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(case.run(backend)[0], exact, atol=2e-3)


TUNINGS = [Tuning(**{name: value}) for name, size in SIZES.items() for value in size.candidates]


def other_candidates(*names):
    changes = [{name: value} for name in names for value in SIZES[name].candidates if value != getattr(Tuning(), name)]
    return pytest.mark.parametrize("change", changes, ids=lambda change: " ".join(map(str, *change.items())))


@pytest.mark.slow
@other_candidates("wide_tile", "narrow_tile")
def test_every_candidate_tile(gpu, monkeypatch, change):
    monkeypatch.setattr(gpu, "tuning", Tuning(**change))
    check(gpu, known.linear, Q8_0, 129, 288, 513 if "wide_tile" in change else 65, True)
    if "narrow_tile" in change:  # a step's tile also normalises its rows
        check(gpu, known.gated, F16, 129, 20, 65, False)


@pytest.mark.slow
@other_candidates("lanes", "attention_threads")
def test_every_candidate_size_of_a_step(gpu, monkeypatch, change):
    monkeypatch.setattr(gpu, "tuning", Tuning(**change))
    check(gpu, known.linear, Q8_0, 5, 288, 33, False)
    check(gpu, known.attention, HEADS["tiny"], [257], False)
    check(gpu, known.attention, HEADS["base, cross"], [4, 257], False, False, True)
    check(gpu, query_and_attention, Q8_0, HEADS["base, cross"], 3)


@other_candidates("tiles_from")
def test_a_step_uses_tiles_from_the_candidate_number_of_rows(gpu, monkeypatch, change):
    monkeypatch.setattr(gpu, "tuning", Tuning(**change))
    used, pipeline = [], gpu.device.pipeline
    monkeypatch.setattr(gpu.device, "pipeline", lambda built: used.append(built.kernel) or pipeline(built))
    for count, kernel in ((change["tiles_from"] - 1, "matvec"), (change["tiles_from"], "matmul")):
        check(gpu, known.linear, Q8_0, count, 288, 33, False)
        assert used[-1] == kernel


@other_candidates("thread_queries")
@pytest.mark.parametrize("name", ["base, cross", "windowed", "grouped, causal"])
def test_the_candidate_attention_in_register_tiles(gpu, monkeypatch, change, name):
    monkeypatch.setattr(gpu, "tuning", Tuning(**change, workgroup_bytes=32 << 10))
    check(gpu, known.attention, HEADS[name], [33, 1, 17, 129], True, name == "grouped, causal")
    assert any(built.kernel == "attention_block" for built in gpu.device._pipelines)


@pytest.mark.parametrize("queries", [1, 4])
def test_a_nan_stays_in_its_own_sequence(gpu, monkeypatch, queries):
    monkeypatch.setattr(gpu, "tuning", Tuning(thread_queries=queries, workgroup_bytes=32 << 10))
    known.attention(case := known.Case(), HEADS["tiny"], [5, 3, 40], True)
    (x,) = case.inputs.values()
    x[6, -1] = np.nan
    assert np.flatnonzero(np.isnan(case.run(gpu)[0]).any(axis=1)).tolist() == [5, 6, 7]


@pytest.mark.parametrize("lanes", [4, 32])
def test_subgroup_and_f16_variants_equal_the_portable_kernels(gpu, lanes):
    with contextlib.closing(open_gpu(portable=False)) as featured:
        if not {"subgroup", "shader-f16"} <= featured.device.features:
            pytest.skip("this adapter has no subgroups or no f16")
        featured.tuning = Tuning(lanes=lanes, subgroup=4, native_f16=True)
        for count, dense in ((65, True), (1, False), (5, False)):
            known.linear(case := known.Case(), F16, count, 288, 65, dense)
            np.testing.assert_allclose(case.run(featured)[0], case.run(gpu)[0], atol=2e-5)
        sources = "".join(built.source for built in featured.device._pipelines)
        assert "subgroupShuffleXor" in sources and "vec4<f16>" in sources
