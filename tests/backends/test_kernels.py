"""Each WGSL kernel against the reference, at awkward sizes, with every buffer poisoned first."""

import contextlib
import re
from dataclasses import replace

import numpy as np
import pytest
from conftest import open_gpu
from kernel_cases import (
    HEADS,
    TOLERANCE,
    by_name,
    check,
    every_stage,
    looping,
    other_candidates,
    poisoned_buffers,  # noqa: F401 (a fixture)
    query_and_attention,
    stages,
)

from wavo.backends import known_answers as known
from wavo.backends.reference import ReferenceBackend
from wavo.backends.webgpu import shader
from wavo.backends.webgpu.kernels.tuning import Tuning
from wavo.graph import ops
from wavo.graph.fusion import fuse
from wavo.graph.rows import packed, table
from wavo.graph.weights import F16, F32, MXFP4, Q8_0, TENSOR_TYPES
from wavo.nn.layers import rotary

Q4_0 = TENSOR_TYPES[4]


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


@pytest.mark.parametrize("function", ["tanh", "gelu_tanh"])
def test_activations_with_a_tanh_that_overflows_as_metals_does(gpu, monkeypatch, function):
    overflowing = "fn metal(x: vec4f) -> vec4f { return select(tanh(x), vec4f(1e30), abs(x) > vec4f(44.0)); }"
    sources, build = [], shader.build

    def as_on_metal(*kernel):
        built = build(*kernel)
        sources.append(re.sub(r"\btanh\(", "metal(", built.source))
        return replace(built, source=f"{sources[-1]}\n{overflowing}")

    monkeypatch.setattr(shader, "build", as_on_metal)
    case = known.Case()
    x = case.input(case.rows(packed([1]), dense=False), 8)
    case.inputs[x][:] = [-1000, -45, -12, -1, 1, 12, 45, 1000]
    case.outputs.append(ops.Activation(function)(x))
    assert known.difference(gpu, case) < TOLERANCE and "metal(" in "".join(sources)


@pytest.mark.parametrize("width", [288, 416])
def test_group_norm_and_convolution(gpu, width):
    for lengths in ([1], [129, 1, 5], [1000]):
        check(gpu, known.stem, lengths, width)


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


def test_convolutions_and_instance_norm(backend):
    for arguments in (([2], 4, 4), ([50, 3, 2, 9], 128, 32), ([7, 300], 20, 36)):
        known.subsampling(case := known.Case(), *arguments)
        assert known.difference(backend, case) < TOLERANCE


@pytest.mark.parametrize("size", [16, 128])
def test_relative_positions(backend, size):
    for lengths in ([1], [33, 1, 17], [200, 40]):
        known.relative_attention(case := known.Case(), ops.Heads(2, 2, size, size**-0.5), lengths)
        assert known.difference(backend, case) < TOLERANCE


@pytest.mark.parametrize("is_biased", [False, True])
def test_a_transducers_steps(backend, is_biased):
    for count, tokens in ((1, 3), (7, 8193), (70, 40)):
        known.transducer(case := known.Case(), count, 36, tokens, is_biased)
        assert known.difference(backend, case) < TOLERANCE


@pytest.mark.parametrize(
    ("token", "duration", "expected"),
    [(0, 0, [0, 0, 1] * 2), (2, 0, [1, 1]), (1, 1, [1, 1]), (0, 3, [3])],  # 2 is the blank
)
def test_a_transducer_moves_on_after_a_blank_or_too_many_tokens_and_stops_at_its_end(
    backend, token, duration, expected
):
    case = known.Case(steps=8)
    rows = case.rows(table(1, source=5, source_end=7), dense=False)
    logits, durations = case.input(rows, 3), case.input(rows, 4)
    case.inputs[logits][:] = np.eye(3)[token]
    case.inputs[durations][:] = np.eye(4)[duration]
    case.add_output(ops.Transduce(logits.like(3 * ops.MAX_STEPS), logits, durations, max_symbols=3))
    steps = case.run(backend)[0].view(ops.EMISSION)[0, : case.steps]
    taken = steps[steps["token"] != ops.NOT_SAMPLED]
    assert taken["duration"].tolist() == expected and set(taken["token"]) == {token}
    np.testing.assert_allclose(taken["logprob"], 1 - np.log(np.e + 2), atol=1e-5)


def test_warping_and_the_dynamic_range(backend):
    for arguments in (([1], [1]), ([300, 2], [40, 1100]), ([7] * 5, [200] * 5)):
        known.warp(case := known.Case(), *arguments)
        assert known.difference(backend, case) == 0
    known.dynamic_range(case := known.Case(), [1, 3000, 2], 80)
    assert known.difference(backend, case) < TOLERANCE


@pytest.mark.parametrize("dense", [True, False])
def test_attention_sinks(gpu, dense):
    check(gpu, known.attention, HEADS["grouped, causal"], [33, 1, 140], dense, True)


@pytest.mark.parametrize("kind", [MXFP4, Q8_0, F16], ids=by_name)
def test_experts(gpu, kind):
    for arguments in ((1, 32, 1, 1), (3, 160, 33, 4), (40, 32, 5, 5)):
        check(gpu, known.experts, kind, *arguments)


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


@pytest.mark.parametrize(("kind", "size"), [(Q8_0, 36), (F16, 52), (Q4_0, 128)], ids=by_name)
def test_attention_makes_its_own_query(gpu, kind, size):
    heads = ops.Heads(4, 2, size, size**-0.5, cross=True)
    query_and_attention(case := known.Case(), kind, heads, 3)
    assert [len(stage.ops) for stage in stages(fuse(case.tape, case.outputs))] == [1, 2]
    assert known.difference(gpu, case) < TOLERANCE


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


@pytest.mark.parametrize("gate", [None, "silu"])
@pytest.mark.parametrize("dense", [True, False])
def test_a_chain_of_every_stage(backend, gate, dense):
    every_stage(case := known.Case(), gate, dense)
    assert known.difference(backend, case) < TOLERANCE


def test_a_gate_of_another_type_than_its_value(gpu):
    def build(case):
        weights = case.weight(Q8_0, 10, 64), case.weight(Q4_0, 10, 64)
        case.outputs.append(ops.Linear(weights, gate="gelu_tanh")(case.input(case.rows(packed([1]), False), 64)))

    check(gpu, build)


def test_a_norm_keeps_its_precision_beside_a_large_mean(backend):
    case = known.Case()
    x = case.input(case.rows(packed([2]), dense=False), 288)
    case.inputs[x] += 3000
    case.outputs.append(ops.Norm(np.ones(288, np.float32), 1e-5, centred=True)(x))
    exact = case.inputs[x].astype(np.float64)
    exact = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(case.run(backend)[0], exact, atol=2e-3)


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
