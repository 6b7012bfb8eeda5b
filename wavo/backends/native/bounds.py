"""Checks shapes and row tables before a run, because native kernels check no bounds themselves.

A model's file and a caller's arguments have been checked long before. What fails here is a fault in wavo.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wavo.backends.native.kernels.parts.blocks import GROUP  # values that a product multiplies under one scale
from wavo.errors import DeviceError
from wavo.graph import ops
from wavo.graph.rows import ROW, Rows, Table, advance, joined
from wavo.graph.search import BEAM, CANDIDATE, MAX_BEAMS, NODE, SEARCH
from wavo.graph.weights import F16, Floats


def check_shapes(op: ops.Op) -> None:
    match op:
        case ops.Chain():
            _check_chain(op)
        case ops.Embed():
            _require(op.weight.width == op.out.width, "an embedding's width")
        case ops.GroupNorm():
            _require(op.source.rows is op.out.rows and op.source.width == op.out.width, "a group norm's source")
            _require_vectors(op.out.width, op.weight, op.bias)
        case ops.InstanceNorm() | ops.DynamicRange():
            _require(op.source.rows is op.out.rows and op.source.width == op.out.width, "a sequence's source")
        case ops.Convolve():
            _check_convolve(op)
        case ops.Pool():
            _require(op.out.width in (op.source.width, 2 * op.source.width), "a pool's output")
        case ops.Append():
            _require(
                op.source.rows is op.new.rows is op.out.rows and op.new.width == op.gates.width, "the appended columns"
            )
            _require(0 <= op.kept <= min(op.source.width, op.out.width - op.new.width), "the appended columns")
        case ops.Warp():
            _require(op.source.rows is op.paths.rows is op.out.rows, "a warp's rows")
            _require((op.paths.width, op.out.width) == (2 * op.source.width, 2) and op.smoothing >= 0, "a warp")
        case ops.Attend() | ops.AttentionMap():
            heads = op.heads
            _require(heads.size % 4 == heads.count % heads.kv_count == 0, "the heads")
            _require((op.cache.width, op.cache.head_size) == (heads.cache_width, heads.size), "an attention cache")
            _require(op.source.rows is op.out.rows and op.source.width == heads.count * heads.size, "the queries")
            if isinstance(op, ops.AttentionMap):
                _require(heads.cross and op.out.width % 4 == 0, "an attention map")
                _require(0 <= op.summed.start < op.summed.stop <= heads.count, "an attention map's heads")
            else:
                _require(op.out.width == op.source.width, "attention's output")
                _require_vectors(heads.count, op.sinks)
                if op.lineage:
                    is_causal = not (heads.cross or op.out.rows.dense) and heads.behind == ops.UNLIMITED
                    holds_nodes = op.lineage.width == ops.width_of(NODE)
                    _require(is_causal and not op.cache.is_compact and holds_nodes, "attention by lineage")
                if op.relative:
                    _check_relative(op, op.relative)
        case ops.Experts():
            _check_experts(op)
        case ops.Mix():
            _require(op.source.rows is op.scores.rows is op.out.rows, "a mix's rows")
            _require(op.source.width == op.chosen * op.out.width and 0 < op.chosen <= op.scores.width, "a mix")
        case ops.Sample():
            # Each step has two columns: a token and its log-probability.
            _require(op.source.rows is op.out.rows and op.out.width == 2 * ops.MAX_STEPS, "the sampled tokens")
            if op.draws:
                _require(op.draws.rows is op.out.rows and op.draws.width == ops.width_of(ops.DRAW), "the draws")
        case ops.Candidates():
            _require(op.source.rows is op.out.rows and 0 < op.count <= op.source.width, "the candidates")
            _require(op.out.width == ops.width_of(CANDIDATE, op.count), "the candidates")
        case ops.BeamStep():
            _require(op.source.rows is op.searches.rows is op.out.rows, "the beams' rows")
            _require(op.source.width == ops.width_of(CANDIDATE, op.candidates), "the beams' candidates")
            widths = ops.width_of(SEARCH), ops.width_of(NODE), ops.width_of(BEAM, ops.MAX_STEPS)
            _require((op.searches.width, op.lineage.width, op.out.width) == widths, "the beams' records")
        case ops.LstmStep():
            size = op.out.width
            _require(op.source.rows is op.out.rows and op.source.width == 4 * size, "an LSTM's gates")
            _require((op.recurrent.width, op.cells.width) == (4 * size, size), "an LSTM's state")
            _require(
                not any(cache.head_size or cache.is_compact for cache in (op.recurrent, op.cells)), "an LSTM's state"
            )
        case ops.Transduce():
            _require(op.source.rows is op.durations.rows is op.out.rows, "a transducer's rows")
            _require(op.blank > 0 and op.durations.width > 0, "a transducer's logits")
            _require(op.out.width == ops.width_of(ops.EMISSION, ops.MAX_STEPS), "a transducer's emissions")
        case ops.Level():
            context = op.source.width  # samples; a window is context, a hop of new samples, and as much padding
            _require(op.hop % context == 0 and op.hop > 0 and op.out.width == op.hop + 2 * context, "a window")
            _require(op.peak.width == 1 and not op.peak.is_compact, "a peak")
        case ops.Spectrum():
            size = len(op.window)
            _require_vectors(size, op.window)
            _require(size >= 8 and size.bit_count() == 1 and size % op.hop == op.source.width % op.hop == 0, "a frame")
            _require(op.out.width > size // 2 and op.out.width % 4 == 0, "a spectrum")
        case ops.Lstm():
            size = op.weight.width
            _require(op.weight.type == F16 and size % GROUP == 0 and op.weight.rows == 4 * size, "an LSTM's weight")
            _require(op.source.rows is op.out.rows and op.source.width == 4 * size, "an LSTM's gates")  # i, f, g, o
            _require(op.out.width == op.initial.width == 2 * size, "an LSTM's state")  # [hidden | cell]


def _check_chain(op: ops.Chain) -> None:
    _require(bool(op.taps) or (isinstance(op.source, ops.Tensor) and op.source.rows is op.out.rows), "a chain's source")
    for cache in ops.caches(op.reads + op.writes):
        _require(cache.width % (cache.head_size or cache.width) == 0, "a cache's heads")
    _require(not (isinstance(op.source, ops.Cache) and op.source.is_compact), "a gather from a compact cache")
    if op.store and op.store.cache.is_compact:
        _require(op.out.width == 0 and not op.store.rotary, "a store in a compact cache")
    width = op.in_width
    if op.norm:
        _require_vectors(width * (1 if op.norm.bias is None else 2), op.norm.weight_and_bias)
    if linear := op.linear:
        _require(width % 4 == 0 and all(weight.width == width for weight in linear.weights), "a matrix's width")
        _require(not linear.gate or [weight.rows for weight in linear.weights] == [linear.width] * 2, "a gate")
        _require_vectors(linear.columns, linear.bias)
        width = linear.width
    if op.residual:
        _require(op.residual.rows is op.out.rows and op.residual.width == width, "a residual")
    _require(0 <= op.out.width == width - (op.store.cache.width if op.store else 0), "a chain's output")
    if op.store and (rotary := op.store.rotary):
        # The output is whole heads of queries, and the cache has a key and a value for each of its heads.
        is_whole = op.out.width % rotary.head_size == op.store.cache.width % (2 * rotary.head_size) == 0
        _require(is_whole and rotary.head_size % 2 == 0 and 2 * len(rotary.frequencies) <= rotary.head_size, "a rotary")


def _check_convolve(op: ops.Convolve) -> None:
    filters = op.filters
    kernel = filters.kernel
    _require(kernel.ndim == 4 and kernel.dtype == np.float32 and kernel.flags.c_contiguous, "a convolution's kernel")
    depth = 1 if filters.is_depthwise else filters.in_channels
    _require(kernel.shape[2:] == (depth, filters.channels), "a convolution's kernel")
    _require_vectors(filters.channels, filters.bias)
    _require(op.source.width % filters.in_channels == op.out.width % filters.channels == 0, "a convolution's bands")


def _check_relative(op: ops.Attend, relative: ops.RelativePositions) -> None:
    embeddings = relative.embeddings
    _require(op.out.rows.dense and not op.heads.cross and embeddings.is_compact, "relative positions")
    _require((embeddings.width, embeddings.head_size) == (op.source.width, op.heads.size), "relative positions")
    _require_vectors(op.source.width, relative.bias)


def _check_experts(op: ops.Experts) -> None:
    linear = op.linear
    experts = op.scores.width
    _require(op.source.rows is op.scores.rows is op.out.rows and 0 < op.chosen <= experts, "the experts' rows")
    _require(op.source.width in (op.in_width, op.chosen * op.in_width), "the experts' input")
    has_whole_groups = op.width % GROUP == 0 and op.in_width % GROUP == 0
    _require(op.out.width == op.chosen * op.width and has_whole_groups, "the experts' output")
    shapes = [(experts * op.width, op.in_width)] * (2 if linear.gate else 1)
    _require([(weight.rows, weight.width) for weight in linear.weights] == shapes, "the experts")
    _require(linear.bias is not None, "the experts' bias")
    _require_vectors(linear.columns, linear.bias)


class RunBounds:
    """The limits that a tape sets on the row tables and inputs of each run."""

    def __init__(self, fused: Sequence[ops.Op]) -> None:
        # These advance their rows.
        advancing = [op for op in fused if isinstance(op, ops.Sample | ops.BeamStep | ops.Transduce)]
        self._advancing = {op.out.rows: op for op in advancing}
        _require(len(self._advancing) == len(advancing), "the steps")
        choosing = [op for op in fused if isinstance(op, ops.TokenOp)]
        self._vocab_sizes = {op.out: op.source.width for op in choosing if not isinstance(op, ops.BeamStep)}
        self._biased = [op for op in choosing if op.edges]
        self._limits = {limit for op in fused for limit in _limits(op)}
        self.reads_inputs = bool(advancing or self._biased)  # whether `check` depends on more than the row tables

    def check(
        self,
        tables: Mapping[Rows, Table],
        inputs: Mapping[ops.Tensor, Floats],
        slots_of: Callable[[ops.Cache], int],
        steps: int,
    ) -> None:
        """Raises if a run would leave a buffer. Rows that advance are checked for both the first step and the last."""
        _require(0 < steps <= ops.MAX_STEPS, "the steps")
        _require(all(table.dtype == ROW and table.ndim == 1 for table in tables.values()), "a row table")
        for biased in self._biased:
            # A `BeamStep` has no vocabulary size: it only compares an edge's token, and never indexes by it.
            _check_bias(biased, self._vocab_sizes.get(biased.out, ops.UNLIMITED), tables, inputs)
        checked = dict(tables)
        for rows, op in self._advancing.items():
            last = joined([tables[rows]])  # a copy, which becomes the table of the run's last step
            if isinstance(op, ops.Sample):
                last["token"] = op.source.width - 1  # the greatest id that could be sampled
                advance(last, steps - 1)
            elif isinstance(op, ops.Transduce):
                last["token"] = op.blank
                last["slot"] ^= 1
                last["source"] = np.maximum(last["source"], last["source_end"])
                last["step"] += steps - 1
            else:
                last["token"] = self._vocab_sizes.get(op.source, ops.UNLIMITED) - 1
                steps_left = _steps_left(op, last, inputs[op.searches], slots_of(op.lineage))
                advance(last, np.minimum(steps_left, steps) - 1)
                # "step" counts on after a search has ended. The clip keeps a wild value from overflowing.
                last["step"] = tables[rows]["step"].astype(np.int64).clip(max=ops.MAX_STEPS) + steps - 1
            checked[rows] = joined([tables[rows], last]) if steps > 1 else tables[rows]

        def size_of(extent: Any) -> Any:
            if isinstance(extent, ops.Cache):
                return slots_of(extent)
            return len(tables[extent]) if isinstance(extent, Rows) else extent

        # Many layers set the same limit on the same rows, so each distinct limit is checked once.
        limits = {(check, rows, *map(size_of, extents)) for check, rows, *extents in self._limits}
        for check, rows, *sizes in limits:
            if len(checked[rows]):
                check(checked[rows], *sizes)


def _check_bias(
    op: ops.TokenOp,
    tokens: int,  # the size of the vocabulary
    tables: Mapping[Rows, Table],
    inputs: Mapping[ops.Tensor, Floats],
) -> None:
    if not op.edges or not len(tables[op.out.rows]):
        return
    given = inputs[op.edges]
    _require(given.shape == (len(tables[op.edges.rows]), op.edges.width) and given.dtype == np.float32, "a bias")
    _require(op.edges.width % ops.width_of(ops.EDGE) == 0, "a bias")
    edges = given.reshape(-1).view(ops.EDGE)
    for column in ("state", "fallback_state"):
        _check_column(tables[op.out.rows], column, 0, len(edges))
    for field, stop in (("token", tokens), ("next_state", len(edges)), ("stop", len(edges) + 1)):
        _require_within(edges[field], 0, stop, f"an edge's {field}")


def _steps_left(op: ops.BeamStep, table: Table, searches: Floats, slots: int) -> NDArray[np.int64]:
    """Each row's steps until its search reaches `max_tokens`. Checks that each search has its own rows and slots."""
    _require(searches.shape == (len(table), op.searches.width) and searches.dtype == np.float32, "the searches")
    settings = searches.view(SEARCH)[:, 0]
    (firsts,) = settings["beams"].nonzero()  # only the first row of a search has its settings
    beams, max_tokens = (settings[field][firsts].astype(np.int64) for field in ("beams", "max_tokens"))
    _require(np.array_equal([*firsts, len(table)], [0, *np.cumsum(beams)]), "a search's beams")
    if not len(table):
        return max_tokens
    _require_within(beams, 1, MAX_BEAMS + 1, "a search's beams")
    _require_within(settings["candidates"][firsts], 1, op.candidates + 1, "a search's candidates")
    # A loop rule (`search.LoopRule`) that is on must ask for two copies of a block, or any tokens would be a loop.
    _require((settings["least_copies"][settings["longest_block"] > 0] >= 2).all(), "a search's stop rules")
    forks = table["fork"][firsts].astype(np.int64)  # each search's first slot after its prompt
    done = table["end"][firsts] - 1 - forks  # steps so far
    _require(forks.min() >= 0 and (forks + beams * max_tokens).max() <= slots, "a search's lineage")
    _require(done.min() >= 0 and (done < max_tokens).all(), "a search's step")
    return np.repeat(max_tokens - done, beams)


def _limits(op: ops.Op) -> Iterator[tuple[Any, ...]]:
    """Yields the op's limits as (check, rows, *arguments). A cache or row set as an argument stands for its size."""
    rows = op.out.rows
    match op:
        case ops.Chain():
            if op.taps:
                yield _check_gather, rows, op.taps, op.source if isinstance(op.source, ops.Cache) else op.source.rows
            if op.store:
                yield _check_column, rows, "slot", 0, op.store.cache
            if op.store and op.store.rotary:
                # A position is negative when a full context shifts its keys back.
                yield _check_column, rows, "position", 1 - ops.MAX_POSITIONS, ops.MAX_POSITIONS
        case ops.Embed():
            yield _check_column, rows, op.column, 0, op.weight.rows
        case ops.Convolve():
            yield _check_column, rows, op.window_columns[1], 0, ops.UNLIMITED
            yield _check_end, rows, op.window_columns[2], op.source.rows
        case ops.InstanceNorm() | ops.Pool() | ops.GroupNorm() | ops.DynamicRange():
            yield _check_sequences, op.sequences, op.source.rows
        case ops.Append():
            yield _check_column, rows, "sequence", 0, op.gates.rows
        case ops.Warp():
            yield _check_sequences, op.sequences, rows
            yield _check_column, op.sequences, "audio_end", 1, op.source.width + 1  # each sequence's frames
        case ops.Attend():
            yield _check_keys, rows, op.heads, op.cache, ops.UNLIMITED
            if op.lineage:
                yield from ((_check_lineage, rows, cache) for cache in (op.cache, op.lineage))
            if op.relative:
                yield _check_distances, rows, op.relative.reach, op.relative.embeddings
        case ops.AttentionMap():
            yield _check_keys, rows, op.heads, op.cache, op.out.width
        case ops.LstmStep():
            yield from ((_check_slot_pairs, rows, cache) for cache in (op.recurrent, op.cells))
        case ops.Sample() | ops.BeamStep() | ops.Transduce():
            yield _check_column, rows, "step", 0, ops.MAX_STEPS
        case ops.Spectrum():
            yield _check_frames, rows, len(op.window) // op.hop, op.source.width // op.hop, op.source.rows
        case ops.Level():
            yield _check_windows, rows, op.hop // op.source.width, op.source.rows, op.peak
        case ops.Lstm():
            yield _check_lstm_state, rows, op.initial.rows


def _check_sequences(table: Table, rows: int) -> None:
    """Checks that sequences are in range and apart, since each task writes one's rows and may read them back."""
    _check_column(table, "start", 0, rows + 1)
    _check_column(table, "end", 0, rows + 1)
    _require((table["start"][1:] >= np.maximum.accumulate(table["end"][:-1])).all(), "sequences that overlap")


def _check_lineage(table: Table, slots: int) -> None:
    _check_column(table, "slot", 0, slots)
    # A beam's past is the `end` entries of the lineage that stop at its slot, so they must not begin before entry 0.
    _require((table["slot"].astype(np.int64) + 1 >= table["end"]).all(), "a beam's slot")


def _check_distances(table: Table, reach: int, slots: int) -> None:
    _require(slots > 2 * reach and (table["end"].astype(np.int64) - table["start"]).max() <= reach + 1, "a distance")
    _require(((table["start"] <= table["slot"]) & (table["slot"] < table["end"])).all(), "a row's slot")
    goes_on = np.diff(table["start"]) == 0  # whether the next row is of the same sequence
    _require((np.diff(table["slot"])[goes_on] == 1).all() and not np.diff(table["end"])[goes_on].any(), "a row's slot")


def _check_slot_pairs(table: Table, slots: int) -> None:
    _check_column(table, "slot", 0, slots // 2 * 2)


def _check_end(table: Table, column: str, rows: int) -> None:
    _check_column(table, column, 0, rows + 1)


def _check_frames(table: Table, frame_hops: int, row_hops: int, rows: int) -> None:  # two lengths, in hops
    _check_column(table, "source", 0, rows * row_hops - frame_hops + 1)  # "source" is the hop at which a frame begins


def _check_windows(table: Table, hop_rows: int, rows: int, peaks: int) -> None:
    _require(rows == 1 + len(table) * hop_rows and peaks > 0, "the windows")  # one row of context, then the hops


def _check_lstm_state(table: Table, rows: int) -> None:
    _require(rows == 1, "an LSTM's state")


def _check_column(table: Table, column: str, low: int, stop: int) -> None:
    _require_within(table[column], low, stop, f"a row's {column}")


def _check_gather(table: Table, taps: int, length: int) -> None:
    is_inside = table["source_end"].max() <= length  # a quick test, which is enough for convolutions' many rows
    is_inside = is_inside or np.minimum(table["source"].astype(np.int64) + taps, table["source_end"]).max() <= length
    _require(is_inside and table["source_start"].min() >= 0, "a row's source")


def _check_keys(table: Table, heads: ops.Heads, slots: int, most_keys: int) -> None:
    low, high = heads.visible(table)
    _require(low.min() >= 0 and high.max() <= slots, "a row's keys")
    _require_within(high - low, 1, most_keys + 1, "the number of a row's keys")


def _require_within(values: NDArray[Any], low: int, stop: int, what: str) -> None:
    _require(low <= values.min() and values.max() < stop, what)


def _require_vectors(length: int, *vectors: Floats | None) -> None:
    for vector in vectors:
        if vector is not None:
            _require(vector.shape == (length,) and vector.dtype == np.float32 and vector.flags.c_contiguous, "a vector")


def _require(condition: bool | np.bool_, what: str) -> None:
    if not condition:
        raise DeviceError(f"the CPU kernels were not run, since {what} would not fit; please report this")
