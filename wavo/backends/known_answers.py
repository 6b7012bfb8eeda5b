"""Small tapes on seeded inputs, whose answers NumPy knows. A device that gives other answers is not used.

Sizes and values are arbitrary unless a comment says why. Many sizes are awkward, to leave a kernel's last tile partial.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from wavo.backends import made_up
from wavo.backends.reference import ReferenceBackend
from wavo.graph import ops
from wavo.graph.backend import Backend
from wavo.graph.rows import Rows, Table, packed, spans, strided, table
from wavo.graph.search import BEAM, CANDIDATE, NODE
from wavo.graph.weights import (
    BF16,
    F16,
    F32,
    MXFP4,
    Q8_0,
    TENSOR_TYPES,
    CoarselyRoundable,
    Floats,
    Roundable,
    TensorType,
    Weight,
)

TOLERANCE = 5e-4  # the error allowed, as a fraction of the largest value in an output
Check = tuple[str, Callable[..., None], tuple[object, ...]]  # a name, what builds its case, and the arguments for that


@dataclass
class Case:
    """Builds a tape with random inputs and weights."""

    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    tape: list[ops.Op] = field(default_factory=list)
    tables: dict[Rows, Table] = field(default_factory=dict)
    inputs: dict[ops.Tensor, Floats] = field(default_factory=dict)
    slots: dict[ops.Cache, int] = field(default_factory=dict)
    outputs: list[ops.Tensor] = field(default_factory=list)
    steps: int = 1

    def floats(self, *shape: int) -> Floats:
        return self.random.standard_normal(shape, np.float32)

    def rows(self, rows_table: Table, dense: bool, beams: bool = False) -> Rows:
        rows = Rows(dense, beams)
        self.tables[rows] = rows_table
        return rows

    def input(self, rows: Rows, width: int, scale: float = 1.0) -> ops.Tensor:
        tensor = ops.Tensor(rows, width, self.tape)
        self.inputs[tensor] = scale * (self.floats(len(self.tables[rows]), width) + 0.25)  # a mean that is not zero
        return tensor

    def records(self, rows: Rows, records: NDArray[np.void]) -> ops.Tensor:
        values = made_up.as_floats(records, len(self.tables[rows]))
        tensor = ops.Tensor(rows, values.shape[1], self.tape)
        self.inputs[tensor] = values
        return tensor

    def cache(self, width: int, slots: int, head_size: int | None = None) -> ops.Cache:
        cache = ops.Cache(width, head_size)
        self.slots[cache] = slots
        return cache

    def weight(self, kind: TensorType, rows: int, width: int) -> Weight:
        values = self.floats(rows, width) / np.float32(width**0.5)
        if kind.block_values == 1:
            halves = {F16: values.astype(np.float16), BF16: (values.view(np.uint32) >> 16).astype(np.uint16)}
            return Weight(kind, halves.get(kind, values).view(np.uint8))
        # Any bytes make a valid quantised block, once its scales are set to moderate values.
        blocks = self.random.integers(0, 256, (values.size // kind.block_values, kind.block_bytes), np.uint8)
        if kind == MXFP4:
            blocks[:, 0] = 120 + blocks[:, 0] % 4  # its scale is a power of two, whose exponent is offset by 127
            return Weight(kind, blocks.reshape(rows, -1))
        factors = (blocks[:, -2:] if kind.name == "Q6_K" else blocks[:, :4]).view(np.float16)  # where the scales lie
        factors[:] = self.random.uniform(1, 2, factors.shape) / 16 / kind.block_values
        return Weight(kind, blocks.reshape(rows, -1))

    def add_output(self, op: ops.Op) -> None:
        self.outputs.append(ops.record(op))

    def run(self, backend: Backend) -> list[Floats]:
        for cache, slots in self.slots.items():
            backend.reserve(cache, slots)
        return backend.compile(self.tape, self.outputs).run(self.tables, self.inputs, self.steps)


def linear(case: Case, kind: TensorType, count: int, width: int, columns: int, dense: bool) -> None:
    rows = case.rows(packed([count]), dense)
    x = ops.Norm(case.floats(width), 1e-5, centred=True, bias=case.floats(width))(case.input(rows, width))
    x = ops.Activation("gelu")(ops.Linear((case.weight(kind, columns, width),), case.floats(columns))(x))
    case.outputs.append(case.input(rows, columns) + x)


def gated(case: Case, kind: TensorType, count: int, width: int, columns: int, dense: bool) -> None:
    x = ops.Norm(case.floats(width), 1e-5, centred=False)(case.input(case.rows(packed([count]), dense), width))
    weights = case.weight(kind, columns, width), case.weight(kind, columns, width)
    case.outputs.append(ops.Linear(weights, case.floats(2 * columns), gate="silu")(x))


def rounded_linear(case: Case, count: int, width: int, columns: int) -> None:
    """Adds a product with roundable weights. Each 32 share a scale: one such group is zeros, one has an outlier."""
    weight = case.weight(F32, columns, width)
    values = weight.blocks.view(np.float32)
    values[0, :32] = 0
    values[1, :32] = values[1, :32] / 1000
    values[1, 7] = -0.25
    x = case.input(case.rows(packed([count]), dense=True), width)
    case.outputs.append(ops.Linear((Roundable(F32, weight.blocks),))(x))


def coarse_linear(case: Case, count: int, width: int, columns: int) -> None:
    """Adds a product with weights that 12 bits hold exactly, so that their rounding hides no fault of the kernel."""
    codes = case.random.integers(-2047, 2048, (columns, width // 32, 32))
    codes[..., 5] = case.random.choice([-2047, 2047], codes.shape[:2])  # a group's largest sets its scale
    scales = case.random.uniform(1e-5, 1e-4, (*codes.shape[:2], 1))
    scales[0, 0] = 0
    weight = CoarselyRoundable.from_floats((codes * scales).reshape(columns, width))
    case.outputs.append(ops.Linear((weight,))(case.input(case.rows(packed([count]), dense=True), width)))


def embed(case: Case, kind: TensorType, tokens: int, width: int) -> None:
    rows = case.rows(table(3, token=[tokens - 1, 0, tokens // 2], position=[1, tokens - 1, 0]), dense=False)
    weight = case.weight(kind, tokens, width)
    for column in ("token", "position"):
        case.add_output(ops.Embed(ops.Tensor(rows, width, case.tape), weight, scale=1.5, column=column))


def activation(case: Case, function: ops.Function) -> None:
    """Adds an activation, on values up to those at which careless drivers overflow."""
    rows = case.rows(packed([5]), dense=False)
    case.outputs += [ops.Activation(function)(case.input(rows, 132, scale)) for scale in (1, 100)]


def stem(case: Case, lengths: list[int], width: int) -> None:  # an encoder's start: GroupNorm, then a convolution
    x = case.input(case.rows(packed(lengths), dense=True), width)
    sequences = case.rows(spans(lengths), dense=False)
    x = ops.record(ops.GroupNorm(x.like(width), x, sequences, case.floats(width), case.floats(width), 1e-5))
    frames = case.rows(strided([-(-length // 2) for length in lengths], lengths, stride=2, padding=1), dense=True)
    case.outputs += [x, ops.Linear((case.weight(F32, 20, 3 * width),))(ops.gather(x, 3, frames, case.tape))]


def subsampling(case: Case, lengths: list[int], bands: int, channels: int) -> None:
    """Adds an instance norm, and each kind of convolution: of one channel, depthwise and full; strided and not."""

    def filters(taps: int, band_taps: int, depth: int, **settings: Any) -> ops.Filters:
        return ops.Filters(case.floats(taps, band_taps, depth, channels), case.floats(channels), **settings)

    x = case.input(case.rows(packed(lengths), dense=True), bands)
    x = ops.record(ops.InstanceNorm(x.like(bands), x, case.rows(spans(lengths), dense=False), epsilon=0.01))
    halved = case.rows(strided([-(-length // 2) for length in lengths], lengths, stride=2), dense=True)
    first = filters(3, 3, 1, activation="relu", band_stride=2)(x, halved)
    depthwise = filters(9, 1, 1, activation="silu", is_depthwise=True)(first)
    case.outputs += [x, first, depthwise, filters(3, 3, channels, band_stride=2)(depthwise)]


def dense_layer(case: Case, lengths: list[int], width: int) -> None:
    """Adds a dilated convolution, gated by each sequence's mean and appended to its input; and the result's moments."""
    x = case.input(case.rows(packed(lengths), dense=True), width)
    sequences = case.rows(spans(lengths), dense=False)
    centred = ops.record(ops.InstanceNorm(x.like(width), x, sequences, epsilon=None))
    new = ops.Filters(case.floats(3, 1, width, width), case.floats(width), dilation=2)(centred)
    gates = ops.record(ops.Pool(ops.Tensor(sequences, width, case.tape), x))
    case.add_output(ops.Append(x.like(2 * width + 4), x, width - 4, new, gates))
    case.add_output(ops.Pool(gates.like(2 * width), new))


def relative_attention(case: Case, heads: ops.Heads, lengths: list[int]) -> None:
    width = heads.count * heads.size
    relative = ops.RelativePositions(
        ops.Cache(width, heads.size, is_compact=True), max(lengths) - 1, case.floats(width)
    )
    case.slots[relative.embeddings] = relative.slots
    embeddings = case.input(case.rows(packed([relative.slots]), dense=True), width)
    case.inputs[embeddings] = case.inputs[embeddings].astype(np.float16).astype(np.float32)  # exact in a 16-bit cache
    ops.Store(relative.embeddings)(embeddings)
    cache = case.cache(heads.cache_width, sum(lengths), heads.size)
    queries = ops.Store(cache)(case.input(case.rows(packed(lengths), dense=True), width + cache.width))
    case.add_output(ops.Attend(queries.like(width), queries, cache, heads, relative=relative))


def transducer(case: Case, count: int, size: int, tokens: int, is_biased: bool) -> None:
    """Adds steps of a small transducer, whose choices depend on its frame, its last token and its LSTM's state."""
    case.steps = 4
    sequences = made_up.transducer_rows(count)
    sequences["position"] = 0  # the LSTM's caches hold nothing yet
    sequences["source_end"] += 2 * case.steps  # no row ends early, since a back end may then leave out all rows' steps
    frame_count = int(sequences["source_end"].max())
    frames = case.cache(size, frame_count)
    recurrent, cells = case.cache(4 * size, 2 * count), case.cache(size, 2 * count)
    ops.Store(frames)(case.input(case.rows(packed([frame_count]), dense=True), size))
    rows = case.rows(sequences, dense=False)
    inputs = ops.record(
        ops.Embed(ops.Tensor(rows, 4 * size, case.tape), case.weight(F32, tokens, 4 * size), scale=20.0)
    )
    hidden = ops.record(ops.LstmStep(inputs.like(size), inputs, recurrent, cells))
    ops.Store(recurrent)(ops.Linear((case.weight(F32, 4 * size, size),))(hidden))
    x = hidden + ops.gather(frames, 1, rows, case.tape)
    favours_blank = 2.5 * np.eye(tokens, dtype=np.float32)[-1]
    logits = ops.Linear((case.weight(F32, tokens, size),), favours_blank)(x)
    durations = ops.Linear((case.weight(F32, 3, size),))(x)
    out = x.like(ops.width_of(ops.EMISSION, ops.MAX_STEPS))
    case.add_output(ops.Transduce(out, logits, durations, 2, _edges(case, tokens) if is_biased else None))


def attention(
    case: Case, heads: ops.Heads, lengths: list[int], dense: bool, has_sinks: bool = False, beams: bool = False
) -> None:
    rows_table = packed(lengths)
    rows_table["audio_start"] = rows_table["start"]
    rows_table["audio_end"] = rows_table["end"]
    rows_table["position"] = rows_table["position"] * 37 - 5  # spread widely, and some negative, to test RoPE
    rows = case.rows(rows_table, dense, beams)
    cache = heads.new_cache()
    case.slots[cache] = sum(lengths)
    if heads.cross:
        stored = case.input(rows, cache.width, scale=1.5)
        ops.Store(cache)(stored)
        case.inputs[stored] = case.inputs[stored].astype(np.float16).astype(np.float32)  # exact in a 16-bit cache
        queries = case.input(rows, heads.count * heads.size, scale=1.5)
    else:
        x = case.input(rows, heads.count * heads.size + cache.width, scale=1.5)
        frequencies = 1e4 ** -np.linspace(0, 1, heads.size // 2 - 2, endpoint=False)  # two pairs do not rotate
        queries = ops.Store(cache, ops.Rotary(heads.size, frequencies))(x)
    sinks = 3 * case.floats(heads.count) if has_sinks else None
    case.add_output(ops.Attend(queries.like(queries.width), queries, cache, heads, sinks, is_roundable=True))
    if heads.cross:
        for summed in (range(heads.count), range(heads.count)[-1:]):
            out = queries.like(max(lengths) // 4 * 4 + 4)  # a multiple of 4, with columns to spare
            case.add_output(ops.AttentionMap(out, queries, cache, heads, summed))


def experts(case: Case, kind: TensorType, count: int, width: int, total: int, chosen: int) -> None:
    """Adds a layer that chooses among `total` experts, with many equal scores and a limit that takes effect."""
    rows = case.rows(packed([count]), dense=count > 1)
    x, scores = case.input(rows, width), case.input(rows, total)
    case.inputs[scores] = case.inputs[scores].round()
    up = tuple(case.weight(kind, total * width, width) for _ in range(2))
    gated = ops.Linear(up, case.floats(2 * total * width), "gelu_sigmoid")
    x = ops.record(ops.Experts(x.like(chosen * width), x, scores, chosen, gated, limit=1.5))
    down = ops.Linear((case.weight(kind, total * width, width),), case.floats(total * width))
    x = ops.record(ops.Experts(x.like(x.width), x, scores, chosen, down))
    case.add_output(ops.Mix(x.like(width), x, scores))


def pick(case: Case, count: int, tokens: int) -> None:
    """Adds one step of greedy sampling."""
    logits = case.input(case.rows(table(count, step=ops.MAX_STEPS - 1), dense=False), tokens, scale=3)
    case.add_output(ops.Sample(logits.like(2 * ops.MAX_STEPS), logits))


def sample(case: Case, tokens: int) -> None:
    """Adds two steps of sampling with a logit bias. Each row has one of `settings`: (temperature, top_k, top_p)."""
    settings = [(0, 0, 1), (1, 0, 1), (2, 5, 1), (1.5, 0, 0.9), (3, 40, 0.8), (1e-30, 0, 0.5)]
    draws = np.array([(*each, case.random.random(ops.MAX_STEPS)) for each in settings], ops.DRAW)
    case.steps = 2
    rows = case.rows(table(len(draws), step=ops.MAX_STEPS - case.steps, state=_edges_per_state(tokens)), dense=False)
    logits = case.input(rows, tokens, scale=3)
    edges = _edges(case, tokens)
    case.add_output(ops.Sample(logits.like(2 * ops.MAX_STEPS), logits, edges=edges, draws=case.records(rows, draws)))


def candidates(case: Case, tokens: int, count: int) -> None:
    rows = case.rows(table(2, state=[0, _edges_per_state(tokens)]), dense=False)
    logits = case.input(rows, tokens, scale=3)
    edges = _edges(case, tokens)
    case.add_output(ops.Candidates(logits.like(ops.width_of(CANDIDATE, count)), logits, edges))


def beam_search(case: Case, count: int, each: int, is_biased: bool) -> None:
    """Adds two steps of `count` beams with `each` candidates. Logits depend on the last token and on the lineage."""
    case.steps = 2
    tokens = each + 30
    slots = made_up.beam_slots(count)
    rows = case.rows(made_up.beam_rows(count, is_under_way=False), dense=False, beams=True)
    heads = ops.Heads(count=2, kv_count=2, size=36, scale=1 / 6)
    width = heads.count * heads.size + heads.cache_width  # [queries | keys | values]
    lineage = case.cache(ops.width_of(NODE), slots)
    cache = case.cache(heads.cache_width, slots, heads.size)
    prompts = case.rows(packed([slots]), dense=True)  # a row for every slot, to fill the whole cache
    ops.Store(cache)(case.input(prompts, cache.width))
    x = ops.record(ops.Embed(ops.Tensor(rows, width, case.tape), case.weight(F32, tokens, width), scale=15.0))
    queries = ops.Store(cache)(x)
    x = ops.record(ops.Attend(queries.like(queries.width), queries, cache, heads, lineage=lineage))
    logits = ops.Linear((case.weight(F32, tokens, x.width),))(x)
    edges = _edges(case, tokens) if is_biased else None
    best = ops.record(ops.Candidates(logits.like(ops.width_of(CANDIDATE, each)), logits, edges))
    searches = case.records(rows, made_up.searches(count, each))
    out = best.like(ops.width_of(BEAM, ops.MAX_STEPS))
    case.add_output(ops.BeamStep(out, best, searches, lineage, end_tokens=(), edges=edges))


def _edges_per_state(tokens: int) -> int:
    """Also the row table's `state` for the second state, since a state goes by the index of its first edge."""
    return -(-tokens // 3)


def _edges(case: Case, tokens: int) -> ops.Tensor:
    """Returns an input that holds a logit bias of three states, each with edges for a third of the tokens."""
    edges = made_up.edges(case.random, states=3, each=_edges_per_state(tokens), tokens=tokens)
    return case.records(case.rows(table(3), dense=False), edges)  # a row for each state


def warp(case: Case, lengths: list[int], frames: list[int]) -> None:
    attention = case.input(case.rows(packed(lengths), dense=True), max(frames) // 4 * 4 + 4)
    case.inputs[attention] = np.square(8 * case.inputs[attention]).round()  # whole numbers, whose sums are exact
    sequences = case.rows(spans(lengths, audio_end=frames), dense=False)
    paths = attention.like(2 * attention.width)  # the op's scratch
    out = attention.like(2)  # each token's [start, end) frames
    case.add_output(ops.Warp(out, attention, sequences, paths, smoothing=2, before_peak=3, after_peak=8, sink=5))


def dynamic_range(case: Case, lengths: list[int], width: int) -> None:
    x = case.input(case.rows(packed(lengths), dense=True), width)
    sequences = case.rows(spans(lengths), dense=False)
    case.add_output(ops.DynamicRange(x.like(width), x, sequences, depth=2.5, scale=0.25, shift=1.0))


def level(case: Case, windows: int) -> None:
    """Adds levelling of a fading sound, so that the peak falls; twice, so that the second starts from the kept peak."""
    samples = case.input(case.rows(packed([1 + 4 * windows]), dense=True), 20)  # a row of context, then 4 to a hop
    case.inputs[samples] *= np.geomspace(1, 1e-5, 1 + 4 * windows, dtype=np.float32)[:, None]
    peak = case.cache(width=1, slots=1)
    rows = case.rows(packed([windows]), dense=True)
    ops.Store(peak)(case.input(case.rows(table(1), dense=False), 1))  # sets the starting peak
    for _ in range(2):
        out = ops.Tensor(rows, 120, case.tape)  # 20 samples of context, the hop, and 20 of padding
        case.add_output(ops.Level(out, samples, peak, hop=80, lopsided=0.5, release=0.7, least=1e-3, target=0.1))


def spectrum(case: Case, frames: int, size: int, hop: int) -> None:
    hops = case.input(case.rows(packed([frames + size // hop]), dense=True), hop)
    rows = case.rows(table(frames, source=case.random.permutation(frames) + 1), dense=True)
    case.add_output(ops.Spectrum(ops.Tensor(rows, size // 2 + 4, case.tape), hops, case.floats(size), hop))


def lstm(case: Case, steps: int, size: int) -> None:
    gates = case.input(case.rows(packed([steps]), dense=True), 4 * size)
    initial = case.input(case.rows(packed([1]), dense=False), 2 * size)
    case.add_output(ops.Lstm(gates.like(2 * size), gates, initial, case.weight(F16, 4 * size, size)))


def difference(backend: Backend, case: Case) -> float:
    makers = {op.out: op for op in case.tape}
    errors = [
        made_up.error_of(makers[out], case.tables[out.rows], case.steps, actual, right)
        for out, right, actual in zip(case.outputs, case.run(ReferenceBackend()), case.run(backend), strict=True)
    ]
    return float(np.max(errors))


def failures(backend: Backend, checks: Iterable[Check]) -> list[str]:
    found = []
    for name, build, arguments in checks:
        case = Case()
        build(case, *arguments)
        error = difference(backend, case)
        if not error <= TOLERANCE:  # NaN fails too
            found.append(f"{name}: off by {error:.2g}")
    return found


def type_checks(kind: TensorType) -> Iterator[Check]:
    yield f"matmul {kind.name}", linear, (kind, 65, 256, 67, True)
    yield f"embed {kind.name}", embed, (kind, 9, 512)
    if kind == MXFP4:  # the type of the only model that has experts
        yield "experts", experts, (MXFP4, 5, 96, 6, 3)
        for dense in (False, True):
            yield "attention with sinks", attention, (ops.Heads(4, 2, 16, 1 / 4, behind=7, ahead=0), [20], dense, True)


def shared_checks() -> Iterator[Check]:
    yield "group norm and convolution", stem, ([130, 7], 36)
    yield "attention by tile, and its map", attention, (ops.Heads(2, 2, 36, 1 / 6, cross=True), [70, 3], True)
    yield "attention by row", attention, (ops.Heads(4, 2, 36, 1 / 6, ahead=0, soft_cap=5), [140], False)
    yield "sample", pick, (2, 1001)
    yield "beam search", beam_search, (7, 5, False)
    yield "time warping", warp, ([9, 1, 5], [70, 3, 4])
    yield "dynamic range", dynamic_range, ([130, 7], 36)


def convolutional_checks() -> Iterator[Check]:
    """Yields the checks of the ops that only Parakeet and the speaker network have."""
    yield "instance norm and convolutions", subsampling, ([21, 2, 7], 28, 12)
    yield "pooling and appending", dense_layer, ([75, 2, 7], 20)
    yield "attention with relative positions", relative_attention, (ops.Heads(2, 2, 36, 1 / 6), [110, 3])
    yield "12-bit weights", coarse_linear, (13, 96, 67)
    yield "transducer", transducer, (5, 20, 101, True)


def _sampling_checks() -> Iterator[Check]:
    yield "sampling with a bias", sample, (1001,)
    yield "candidates", candidates, (1001, 5)
    yield "beam search with a bias", beam_search, (7, 5, True)


def function_checks() -> Iterator[Check]:
    for function in get_args(ops.Function):
        yield function, activation, (function,)


def gpu_checks(thorough: bool) -> Iterator[Check]:
    """Yields a GPU's checks. The quick ones reach every kernel; the thorough ones every tensor type and function."""
    for kind in TENSOR_TYPES if thorough else (Q8_0,):
        yield from type_checks(kind)
        yield f"matvec {kind.name}", gated, (kind, 5, 512, 18, False)
    yield "matvec F16, one row", linear, (F16, 1, 288, 35, False)
    yield from shared_checks()
    yield from convolutional_checks()
    yield "attention of beams", attention, (ops.Heads(2, 2, 36, 1 / 6, cross=True), [4, 2, 5], False, False, True)
    yield from function_checks() if thorough else [("tanh", activation, ("tanh",))]
    if thorough:
        yield from _sampling_checks()
    else:  # the thorough checks have covered experts already, in `type_checks(MXFP4)`
        yield "experts", experts, (Q8_0, 2, 32, 3, 2)


def cpu_checks(thorough: bool) -> Iterator[Check]:
    """Yields the CPU's checks. The quick ones leave out those that run when a model first needs them."""
    yield from shared_checks()
    yield "rounded weights", rounded_linear, (13, 96, 67)
    yield "rounded attention", attention, (ops.Heads(2, 2, 36, 1 / 6), [70, 3], True)
    yield "level", level, (30,)
    yield "spectrum", spectrum, (35, 256, 128)
    yield "LSTM", lstm, (4, 128)
    if thorough:
        yield from convolutional_checks()
        yield "gate", gated, (Q8_0, 5, 256, 18, False)
        yield from function_checks()
        yield from _sampling_checks()
        for kind in TENSOR_TYPES:
            yield from type_checks(kind)
