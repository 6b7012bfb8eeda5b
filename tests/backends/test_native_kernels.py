"""Each native kernel against the reference, for every instruction set that this processor has.

Native code checks no bound, so every buffer here ends at a page that cannot be touched, and is poisoned before its
start and, unless it must be zeros, throughout.
"""

import contextlib
import ctypes
import mmap
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import HEADS, by_name

from wavo import DeviceError
from wavo.backends import known_answers as known
from wavo.backends.cpu import native_targets
from wavo.backends.native import NativeBackend, memory, stages
from wavo.backends.reference import ReferenceBackend
from wavo.graph import ops
from wavo.graph.rows import COLUMNS, packed, table
from wavo.graph.search import BEAM, SEARCH
from wavo.graph.weights import F16, F32, MXFP4, Q8_0, TENSOR_TYPES, CoarselyRoundable, Roundable, Weight
from wavo.nn.layers import rotary

FLOAT_TOLERANCE = 2e-5
# An input rounded to 16 bits is off by up to 1.5e-5 of its group's largest, and a gate multiplies two such sums.
INTEGER_TOLERANCE = 2e-4
Q4_0, Q5_1 = (kind for kind in TENSOR_TYPES if kind.name in ("Q4_0", "Q5_1"))
POISON = 0xFF  # NaN as a float
margins = []


def guarded(size, is_sparse=False, fill=POISON):
    page = mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, (size // page + 4) * page), np.uint8)
    pages[:] = POISON
    for start in (0, len(pages) - page):
        address = ctypes.c_void_p(pages.ctypes.data + start)
        if sys.platform == "win32":
            assert ctypes.windll.kernel32.VirtualProtect(address, page, 1, ctypes.byref(ctypes.c_ulong()))
        else:
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(page), 0) == 0
    margin, buffer = np.split(pages[page:-page], [len(pages) - 2 * page - size])
    margins.append(margin)
    buffer[:] = fill
    return buffer


class GuardedCase(known.Case):
    def floats(self, *shape):
        values = super().floats(*shape)
        room = guarded(values.nbytes).view(np.float32).reshape(shape)
        room[:] = values
        return room


@pytest.fixture(autouse=True)
def guarded_buffers(monkeypatch):
    pack_weight = memory.pack_weight
    monkeypatch.setattr(memory, "allocate", guarded)
    monkeypatch.setattr(memory, "pack_weight", lambda room, *weight: room.fill(0) or pack_weight(room, *weight))
    yield
    assert all((margin == POISON).all() for margin in margins)
    margins.clear()


@pytest.fixture(scope="module", params=native_targets(), ids=by_name)
def target(request):
    return request.param


def check(target, build, *arguments, threads=2):
    build(case := GuardedCase(), *arguments)
    weights = [weight for op in case.tape if getattr(op, "linear", None) for weight in op.linear.weights]
    is_rounded = target.has_integer_products and any(
        weight.type.block_values > 1 or isinstance(weight, Roundable) for weight in weights
    )
    is_rounded |= any(cache.is_compact for cache in case.slots)
    is_rounded |= any(isinstance(op, ops.Attend) and stages.is_rounded(op, target) for op in case.tape)
    with contextlib.closing(NativeBackend(target, threads)) as backend:
        assert known.difference(backend, case) < (INTEGER_TOLERANCE if is_rounded else FLOAT_TOLERANCE)


@pytest.mark.slow
def test_the_known_answers(target):
    for _, build, arguments in known.cpu_checks(thorough=True):
        check(target, build, *arguments)


@pytest.mark.parametrize("kind", [F16, Q8_0, Q5_1], ids=by_name)
def test_every_height_of_tile_and_block(target, kind):
    for count in (*range(1, 15), 96, 97, 401):
        check(target, known.linear, kind, count, 256, 67, True)


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_number_of_threads(target, threads):
    for count in (1, 401):
        check(target, known.gated, Q8_0, count, 416, 416, True, threads=threads)
    check(target, known.attention, HEADS["tiny"], [33, 1, 17], True, threads=threads)


@pytest.mark.parametrize(("kind", "bits"), [(Roundable, 14), (CoarselyRoundable, 12)])
def test_a_float16_weight_is_rounded_no_further_than_it_allows(target, kind, bits):
    case = GuardedCase()
    weight = kind(F16, case.weight(F16, 67, 96).blocks)
    x = case.input(case.rows(packed([96]), dense=True), 96)
    case.inputs[x] = np.eye(96, dtype=np.float32)
    case.outputs.append(ops.Linear((weight,))(x))
    with contextlib.closing(NativeBackend(target, 2)) as backend:
        error = case.run(backend)[0].T - weight.floats()
    assert np.abs(error).max() < 1.01 * 2**-bits * np.abs(weight.floats()).max()


@pytest.mark.parametrize("width", [4, 620])
def test_widths_that_do_not_fill_a_group(target, width):
    check(target, known.linear, F16, 3, width, 620, True)
    check(target, known.embed, F16, 33, width)


@pytest.mark.parametrize("kind", [MXFP4, Q5_1, F16], ids=by_name)
def test_experts(target, kind):
    for arguments in ((1, 32, 1, 1), (3, 256, 33, 4), (250, 32, 5, 4)):  # the last fills several blocks of rows
        check(target, known.experts, kind, *arguments)


def test_scores_that_are_nan_lead_to_no_expert_outside_the_buffers(target):
    known.experts(case := GuardedCase(), MXFP4, 3, 32, 8, 2)
    scores = case.inputs[case.tape[0].scores]
    scores[0], scores[1, 5] = np.nan, np.nan
    with contextlib.closing(NativeBackend(target, 2)) as backend:
        assert np.isnan(case.run(backend)[0]).all(axis=1).tolist() == [True, True, False]


def test_group_norm_and_convolution(target):
    for lengths in ([1], [129, 1, 5], [1000]):
        check(target, known.stem, lengths, 36)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("dense", [True, False])
def test_attention(target, name, dense):
    for lengths in ([1], [33, 1, 17], [96], [300]):
        check(target, known.attention, HEADS[name], lengths, dense)


@pytest.mark.parametrize("size", [16, 52, 64])
def test_rows_that_share_their_audio_get_what_each_would_alone(target, size):
    """Runs of each length around four, as beams make them; the last has the same first key as the one before."""
    heads, runs = ops.Heads(2, 2, size, size**-0.5, cross=True), [1, 2, 3, 4, 5, 9, 2]
    starts, ends = (np.repeat(each, runs) for each in ([0, 9, 30, 0, 290, 7, 7], [9, 30, 31, 290, 300, 40, 41]))

    def build(case, order):
        case.slots[cache := heads.new_cache()] = 300
        ops.Store(cache)(case.input(case.rows(packed([300]), dense=True), cache.width))
        rows = case.rows(table(len(order), audio_start=starts[order], audio_end=ends[order]), dense=False)
        queries = case.input(rows, 2 * size)
        case.inputs[queries] = case.inputs[queries][order]
        case.outputs.append(ops.record(ops.Attend(queries.like(2 * size), queries, cache, heads)))

    together, apart = np.arange(26), np.arange(26).reshape(2, 13).T.ravel()
    check(target, build, together)
    results = []
    for order in (together, apart):
        build(case := GuardedCase(), order)
        results += case.run(NativeBackend(target, 2))
    assert np.array_equal(results[0][apart], results[1])


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize(
    ("behind", "enlarged"),
    [(300, lambda x: np.round(4 * x)), (ops.UNLIMITED, lambda x: 8 * np.sign(x))],
    ids=["whole numbers, for floats", "one size, for integers"],
)
def test_attention_with_scores_beyond_the_range_of_exp(target, dense, behind, enlarged):
    """Scores in the hundreds, from inputs that lose little to rounding."""

    def build(case):
        known.attention(case, replace(HEADS["tiny"], behind=behind), [300], dense)
        (x,) = case.inputs.values()
        x[:, : 2 * 288] = enlarged(x[:, : 2 * 288])
        (rows,) = case.tables.values()
        rows["position"] = 0

    check(target, build)


@pytest.mark.parametrize("size", [36, 64, 256])
def test_attention_whose_products_all_have_one_sign_does_not_overflow(target, size):
    def build(case):
        known.attention(case, ops.Heads(1, 1, size, size**-0.5), [200], True)
        (x,) = case.inputs.values()
        x[:] = 1
        x[100:, size:] = 0.99
        (rows,) = case.tables.values()
        rows["position"] = 0

    check(target, build)


@pytest.mark.parametrize("dense", [True, False])
def test_a_nan_stays_in_its_own_sequence(target, dense):
    known.attention(case := GuardedCase(), HEADS["tiny"], [5, 3, 40], dense)
    case.outputs.append(ops.Linear((case.weight(Q8_0, 32, 288),))(case.outputs[0]))
    (x,) = case.inputs.values()
    x[6, -1] = np.nan
    results = case.run(NativeBackend(target, 2))[1]
    assert np.isnan(results[5:8]).all() and np.isfinite(np.delete(results, [5, 6, 7], axis=0)).all()


@pytest.mark.parametrize("function", ops.Function.__args__)
def test_functions_from_tiny_to_huge(target, function):
    case, sizes = GuardedCase(), np.logspace(-20, 15, 1998)
    x = case.input(case.rows(packed([1]), dense=False), 4000)
    case.inputs[x][0] = [*sizes, *-sizes, 0, 0, 0, np.nan]
    case.outputs.append(ops.Activation(function)(x))
    np.testing.assert_allclose(case.run(NativeBackend(target, 1))[0], case.run(ReferenceBackend())[0], 2e-6, 1e-5)


def test_every_half_is_decoded_exactly(target):
    halves, case = np.arange(1 << 16).astype(np.uint16).reshape(-1, 512), GuardedCase()
    rows = case.rows(table(len(halves), token=np.arange(len(halves))), dense=True)
    case.outputs.append(ops.record(ops.Embed(ops.Tensor(rows, 512, case.tape), Weight(F16, halves.view(np.uint8)))))
    np.testing.assert_array_equal(case.run(NativeBackend(target, 1))[0], halves.view(np.float16))


def test_an_outlier_costs_only_its_own_group_its_precision(target):
    def build(case):
        x, weight = case.input(case.rows(packed([3]), dense=False), 256), case.weight(Q8_0, 64, 256)
        case.inputs[x][:, 5], weight.blocks[:, :2] = 1e6, 0
        case.inputs[x][1, 32:64] = 0
        case.outputs.append(ops.Linear((weight,))(x))

    check(target, build)


@pytest.mark.parametrize("tokens", [1, 15, 257, 70001])
def test_pick(target, tokens):
    check(target, known.pick, 3, tokens)
    check(target, known.sample, tokens)
    check(target, known.candidates, tokens, min(tokens, 8))


@pytest.mark.parametrize("kinds", [(Q8_0, Q8_0, Q4_0), (Q8_0, F16, Q5_1)], ids=["quantised", "mixed with floats"])
def test_a_projection_of_several_types_is_turned_and_stored(target, kinds):
    def build(case):
        slots = case.random.permutation(14)
        rows = case.rows(table(14, slot=slots, source=slots, position=slots * 80_000 - 3), dense=True)
        cache = case.cache(2 * 72, 14, head_size=36)
        weights = tuple(case.weight(kind, columns, 96) for kind, columns in zip(kinds, (144, 72, 72), strict=True))
        queries = ops.Store(cache, rotary(36, 30, 1e4))(ops.Linear(weights)(case.input(rows, 96)))
        case.outputs += [queries, ops.gather(cache, 1, rows, case.tape)]

    check(target, build)


def test_the_voice_detectors_ops(target):
    for count in (1, 32, 33):
        check(target, known.spectrum, count, 256, 128)
        check(target, known.lstm, count, 128)
        check(target, known.level, count)


def decoder_step(case):
    """Every op that follows a row table."""
    heads, embedding = ops.Heads(2, 2, 16, 0.25), case.weight(Q8_0, 40, 32)
    rows = case.rows(table(2, token=[3, 39], slot=[0, 20], start=[0, 20], end=[1, 21], audio_end=40), dense=False)
    cache = case.cache(heads.cache_width, 40, heads.size)
    x = ops.record(ops.Embed(ops.Tensor(rows, 32, case.tape), embedding)) + ops.gather(
        case.input(rows, 32), 1, rows, case.tape
    )
    x = ops.Store(cache, rotary(16, 16, 1e4))(ops.Linear((case.weight(F32, 96, 32),))(x))
    x = ops.record(ops.Attend(x.like(32), x, cache, heads))
    cross_map = ops.record(ops.AttentionMap(x.like(40), x, cache, ops.Heads(2, 2, 16, 0.25, cross=True), range(2)))
    x = ops.record(
        ops.GroupNorm(x.like(32), x, case.rows(table(1, end=2), False), case.floats(32), case.floats(32), 1e-5)
    )
    logits = ops.Linear((embedding,))(x)
    edges = case.records(
        case.rows(table(1), False), np.array([(0, 1, 1, 1, 0), (3, 2, 0, 3, 0), (39, 9, 1, 3, 0)], ops.EDGE)
    )
    draws = case.records(rows, np.array([(1, 30, 0.9, 0.5)] * 2, ops.DRAW))
    case.outputs += [ops.record(ops.Sample(logits.like(2 * ops.MAX_STEPS), logits, (), edges, draws)), cross_map]


EXTREMES = [-(1 << 31), -(1 << 20), -1, 0, 1, 2, 3, 15, 16, 39, 40, 41, (1 << 20) - 1, 1 << 20, (1 << 31) - 1]


@settings(max_examples=400)
@given(
    st.lists(st.tuples(st.integers(0, 1), st.sampled_from(COLUMNS), st.sampled_from(EXTREMES)), max_size=3),
    st.integers(1, 17),
)
def test_a_row_table_is_refused_or_stays_in_bounds(changes, steps):
    """Going out of bounds would end the process, or spoil a margin."""
    decoder_step(case := GuardedCase())
    for which, column, value in changes:
        list(case.tables.values())[which][column][-1] = value
    with contextlib.closing(NativeBackend(native_targets()[0], 1)) as backend:
        (cache,) = case.slots
        backend.reserve(cache, 40)
        try:
            picks, _ = backend.compile(case.tape, case.outputs).run(case.tables, case.inputs, steps)
        except DeviceError as error:
            assert "would not fit" in str(error) and (changes or steps > ops.MAX_STEPS)
        else:
            assert (picks[:, ::2] < 40).all()
    assert all((margin == POISON).all() for margin in margins)
    margins.clear()


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.integers(0, 6), st.sampled_from((*COLUMNS, *SEARCH.names)), st.sampled_from(EXTREMES)), max_size=3
    ),
    st.integers(1, 17),
)
def test_a_search_is_refused_or_stays_in_bounds(changes, steps):
    """Its lineage is poisoned too, and a row that is not at its first step follows that."""
    known.beam_search(case := GuardedCase(), 7, 5, True)
    rows, searches = case.tables[case.tape[-1].out.rows], case.inputs[case.tape[-1].searches].view(SEARCH)
    for row, field, value in changes:
        (rows if field in COLUMNS else searches)[field][row] = value
    case.steps = steps
    with contextlib.closing(NativeBackend(native_targets()[0], 1)) as backend:
        try:
            (beams,) = case.run(backend)
        except DeviceError as error:
            assert "would not fit" in str(error) and (changes or steps > ops.MAX_STEPS)
        else:
            assert (beams.view(BEAM)["token"] < 35).all()
    assert all((margin == POISON).all() for margin in margins)
    margins.clear()


@pytest.mark.parametrize(
    ("column", "value", "steps"),
    [
        ("token", 40, 1),
        ("slot", 40, 1),
        ("slot", 39, 2),
        ("end", 40, 2),
        ("start", -1, 1),
        ("step", 15, 2),
        ("source", 2, 1),
        ("audio_end", 0, 1),
        ("state", 3, 1),
        ("fallback_state", -1, 1),
    ],
)
def test_a_row_just_out_of_bounds_is_refused(column, value, steps):
    decoder_step(case := GuardedCase())
    next(iter(case.tables.values()))[column][-1] = value
    backend = NativeBackend(native_targets()[0], 1)
    backend.reserve(next(iter(case.slots)), 40)
    with pytest.raises(DeviceError, match="would not fit"):
        backend.compile(case.tape, case.outputs).run(case.tables, case.inputs, steps)


@pytest.mark.parametrize(("field", "value"), [("token", 9), ("token", -1), ("next_state", 9), ("stop", 10)])
def test_an_edge_just_out_of_bounds_is_refused(field, value):
    known.candidates(case := GuardedCase(), 9, 2)
    case.inputs[case.tape[-1].edges].view(ops.EDGE)[field][-1, -1] = value
    with pytest.raises(DeviceError, match=f"an edge's {field} would not fit"):
        case.run(NativeBackend(native_targets()[0], 1))


@pytest.mark.parametrize("value", [np.nan, np.inf, -1, 0, 1e-45, 1, 3e38])
def test_any_settings_draw_some_token(target, value):
    for field in ops.DRAW.names:
        known.sample(case := GuardedCase(), 15)
        case.inputs[case.tape[-1].draws].view(ops.DRAW)[field] = value
        assert np.isin(case.run(NativeBackend(target, 1))[0][:, -4::2], range(15)).all()


@pytest.mark.parametrize(
    "misfit",
    [
        lambda case, x: ops.Linear((case.weight(F32, 8, 64),))(x),
        lambda case, x: ops.Linear((case.weight(F32, 8, 32),), case.floats(7))(x),
        lambda case, x: ops.Linear((case.weight(F32, 8, 32), case.weight(F32, 4, 32)), gate="silu")(x),
        lambda case, x: ops.Norm(case.floats(32).astype(np.float16), 1e-5, centred=True)(x),
        lambda case, x: case.input(x.rows, 16) + x,
        lambda case, x: ops.Store(case.cache(32, 1), rotary(12, 12, 1e4))(x),
        lambda case, x: ops.record(ops.Attend(x.like(32), x, case.cache(32, 1, 16), ops.Heads(2, 2, 16, 1.0))),
    ],
)
def test_shapes_that_do_not_fit_are_refused(misfit):
    case = GuardedCase()
    case.outputs.append(misfit(case, case.input(case.rows(packed([1]), dense=False), 32)))
    with pytest.raises(DeviceError, match="would not fit"):
        case.run(NativeBackend(native_targets()[0], 1))
