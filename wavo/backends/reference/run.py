"""Defines each op in plain NumPy. Those that sample or search are in `tokens.py`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from wavo.backends.reference.tokens import beam_step, candidates, sample, transduce
from wavo.graph import ops
from wavo.graph.rows import Rows, Table, packed
from wavo.graph.search import NODE
from wavo.graph.weights import Floats, Weight

_ATTENTION_ROWS = 128  # queries that attend at a time, which bounds the memory of their scores


@dataclass
class Run:
    tables: Mapping[Rows, Table]
    caches: Mapping[ops.Cache, Floats]  # each [slots, width]
    floats: Callable[[Weight], Floats]  # decodes a weight
    _step_outputs: dict[ops.Tensor, Floats] = field(default_factory=dict)  # outputs that every step writes a part of

    def apply(self, op: ops.Op, values: Mapping[ops.Tensor, Floats]) -> Floats:
        table = self.tables[op.out.rows]
        match op:
            case ops.Chain():
                return self._chain(op, table, values)
            case ops.Embed():
                return op.weight[table[op.column]].floats() * np.float32(op.scale)
            case ops.Convolve():
                return _convolve(op, table, values[op.source])
            case ops.InstanceNorm():
                return _instance_norm(op, self.tables[op.sequences], values[op.source])
            case ops.Pool():
                return _pool(op, table, values[op.source])
            case ops.Append():
                x = np.hstack([values[op.source][:, : op.kept], values[op.new] * values[op.gates][table["sequence"]]])
                return np.pad(x, ((0, 0), (0, op.out.width - x.shape[1])))
            case ops.GroupNorm():
                return _group_norm(op, self.tables[op.sequences], values[op.source])
            case ops.DynamicRange():
                return _dynamic_range(op, self.tables[op.sequences], values[op.source])
            case ops.Attend(lineage=ops.Cache() as lineage):
                return _attend_by_lineage(op, values[op.source], self.caches[op.cache], table, self.caches[lineage])
            case ops.Attend():
                embeddings = self.caches[op.relative.embeddings] if op.relative else None
                return _attend(op, values[op.source], self.caches[op.cache], table, embeddings)
            case ops.AttentionMap():
                return _attention_map(op, values[op.source], self.caches[op.cache], table)
            case ops.Warp():
                return _warp(op, self.tables[op.sequences], values[op.source])
            case ops.Experts():
                return _experts(op, values[op.source], values[op.scores])
            case ops.Mix():
                return _mix(op, values[op.source], values[op.scores])
            case ops.Sample():
                edges = values[op.edges] if op.edges else None
                draws = values[op.draws] if op.draws else None
                sample(table, values[op.source], edges, draws, self._step_output(op.out))
                return self._step_output(op.out)
            case ops.Candidates():
                return candidates(op, table, values[op.source], values[op.edges] if op.edges else None)
            case ops.BeamStep():
                edges = values[op.edges] if op.edges else None
                nodes = self.caches[op.lineage]
                beam_step(op, table, values[op.source], values[op.searches], edges, nodes, self._step_output(op.out))
                return self._step_output(op.out)
            case ops.LstmStep():
                return _lstm_step(table, values[op.source], self.caches[op.recurrent], self.caches[op.cells])
            case ops.Transduce():
                edges = values[op.edges] if op.edges else None
                transduce(op, table, values[op.source], values[op.durations], edges, self._step_output(op.out))
                return self._step_output(op.out)
            case ops.Level():
                return _level(op, values[op.source].reshape(-1), self.caches[op.peak])
            case ops.Spectrum():
                return _spectrum(op, table, values[op.source])
            case ops.Lstm():
                return _lstm(self.floats(op.weight), values[op.source], values[op.initial])

    def _step_output(self, out: ops.Tensor) -> Floats:
        return self._step_outputs.setdefault(out, np.zeros((len(self.tables[out.rows]), out.width), np.float32))

    def _chain(self, op: ops.Chain, table: Table, values: Mapping[ops.Tensor, Floats]) -> Floats:
        x = self.caches[op.source] if isinstance(op.source, ops.Cache) else values[op.source]
        if op.taps:
            rows = table["source"][:, None] + np.arange(op.taps)
            is_inside = (table["source_start"][:, None] <= rows) & (rows < table["source_end"][:, None])
            safe_rows = rows * is_inside  # a tap outside its sequence reads row 0, and is then zeroed
            x = np.where(is_inside[..., None], x[safe_rows], 0).reshape(len(table), op.in_width)
        if op.norm:
            x = x - x.mean(axis=1, keepdims=True) if op.norm.centred else x
            x = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + op.norm.epsilon) * op.norm.weight
            x = x if op.norm.bias is None else x + op.norm.bias
        if op.linear:
            x = np.hstack([x @ self.floats(weight).T for weight in op.linear.weights])
            if op.linear.bias is not None:
                x = x + op.linear.bias
            if op.linear.gate:
                gated, gates = np.hsplit(x, 2)
                x = gated * _FUNCTIONS[op.linear.gate](gates)
        if op.activation:
            x = op.activation.scale * _FUNCTIONS[op.activation.function](x / op.activation.scale)
        if op.residual:
            x = x + values[op.residual]
        if op.store:
            if op.store.rotary:
                queries_and_keys, value_columns = np.hsplit(x, [-op.store.cache.width // 2])  # the values come last
                x = np.hstack([_rotated(queries_and_keys, table, op.store.rotary), value_columns])
            x, stored = np.hsplit(x, [op.out.width])
            self.caches[op.store.cache][table["slot"]] = stored
        return x


def _rotated(x: Floats, table: Table, rotary: ops.Rotary) -> Floats:
    pairs = x.copy().view(np.complex64).reshape(len(x), x.shape[1] // rotary.head_size, rotary.head_size // 2)
    pairs[..., : len(rotary.frequencies)] *= np.exp(1j * table["position"][:, None, None] * rotary.frequencies)
    return pairs.view(np.float32).reshape(x.shape)


def _convolve(op: ops.Convolve, table: Table, x: Floats) -> Floats:
    filters = op.filters
    taps, band_taps = filters.kernel.shape[:2]
    middle, start, end = (table[column] for column in op.window_columns)
    padded = np.pad(x.reshape(len(x), op.in_bands, -1), ((0, 0), (band_taps // 2, band_taps // 2), (0, 0)))
    out = np.tile(filters.bias, (len(table), op.bands, 1))
    for tap in range(taps):
        rows = middle + (tap - taps // 2) * filters.dilation
        is_inside = (start <= rows) & (rows < end)
        moments = np.where(is_inside[:, None, None], padded[rows * is_inside], 0)
        for band_tap, weights in enumerate(filters.kernel[tap]):
            inputs = moments[:, band_tap :: filters.band_stride][:, : op.bands]
            out += inputs * weights[0] if filters.is_depthwise else inputs @ weights
    out = out.reshape(len(table), op.out.width)
    return _FUNCTIONS[filters.activation](out) if filters.activation else out


def _instance_norm(op: ops.InstanceNorm, sequences: Table, x: Floats) -> Floats:
    out = np.empty_like(x)
    for rows in map(slice, sequences["start"], sequences["end"]):
        own = x[rows].astype(np.float64)
        out[rows] = (own - own.mean(axis=0)) / (1 if op.epsilon is None else own.std(axis=0, ddof=1) + op.epsilon)
    return out


def _pool(op: ops.Pool, sequences: Table, x: Floats) -> Floats:
    out = np.empty((len(sequences), op.out.width), np.float32)
    for row, rows in zip(out, map(slice, sequences["start"], sequences["end"]), strict=True):
        own = x[rows].astype(np.float64)
        row[:] = np.concatenate([own.mean(axis=0), own.std(axis=0, ddof=1)])[: op.out.width]
    return out


def _group_norm(op: ops.GroupNorm, sequences: Table, x: Floats) -> Floats:
    out = np.empty_like(x)
    for rows in map(slice, sequences["start"], sequences["end"]):
        out[rows] = (x[rows] - x[rows].mean()) / np.sqrt(x[rows].var() + op.epsilon) * op.weight + op.bias
    return out


def _dynamic_range(op: ops.DynamicRange, sequences: Table, x: Floats) -> Floats:
    out = np.empty_like(x)
    for rows in map(slice, sequences["start"], sequences["end"]):
        out[rows] = np.maximum(x[rows], x[rows].max() - op.depth) * op.scale + op.shift
    return out


def _level(op: ops.Level, samples: Floats, peak: Floats) -> Floats:
    context = op.source.width
    unpadded = sliding_window_view(samples, context + op.hop)[:: op.hop]
    windows = np.hstack([unpadded, unpadded[:, -2 : -2 - context : -1]])  # reflected padding
    windows -= windows[:, :-context].mean(axis=1, keepdims=True)
    windows = np.maximum(windows, op.lopsided * windows)  # the distortion restores a telephone's lost fundamental
    windows -= windows[:, :-context].mean(axis=1, keepdims=True)
    log_rms = 0.5 * np.log(np.maximum(np.square(windows[:, :-context]).mean(axis=1), op.least**2))
    fall = op.release * np.arange(1, len(windows) + 1)  # the decay from the start to each window
    log_peaks = np.maximum(np.maximum.accumulate(log_rms + fall), peak[0]) - fall  # a decaying running maximum
    peak[0] = log_peaks[-1]  # a cache, so the next run starts from it
    levelled: Floats = windows * (op.target / np.exp(log_peaks)).astype(np.float32)[:, None]
    return levelled


def _spectrum(op: ops.Spectrum, table: Table, hops: Floats) -> Floats:
    frames = hops.reshape(-1)[table["source"][:, None] * op.hop + np.arange(len(op.window))]
    magnitudes = np.abs(np.fft.rfft(frames * op.window))
    return np.pad(magnitudes.astype(np.float32), ((0, 0), (0, op.out.width - magnitudes.shape[1])))


def _lstm(recurrent: Floats, inputs: Floats, initial: Floats) -> Floats:
    states = np.empty((len(inputs), initial.size), np.float32)
    hidden, cell = initial.reshape(2, -1)
    for row, gates in enumerate(inputs):
        hidden, cell = _lstm_cell(gates + recurrent @ hidden, cell)
        states[row] = np.concatenate([hidden, cell])
    return states


def _lstm_step(table: Table, inputs: Floats, recurrent: Floats, cells: Floats) -> Floats:
    before = table["slot"] ^ 1
    has_begun = table["position"][:, None] > 0
    gates = inputs + np.where(has_begun, recurrent[before], 0)
    hidden, cells[table["slot"]] = _lstm_cell(gates, np.where(has_begun, cells[before], 0))
    return hidden


def _lstm_cell(gates: Floats, cell: Floats) -> tuple[Floats, Floats]:
    """Returns the next hidden state and cell."""
    i, f, g, o = np.split(gates, 4, axis=-1)
    cell = _sigmoid(f) * cell + _sigmoid(i) * np.tanh(g)
    return _sigmoid(o) * np.tanh(cell), cell


def _attend(op: ops.Attend, queries: Floats, cache: Floats, table: Table, embeddings: Floats | None = None) -> Floats:
    out = np.empty_like(queries)
    heads = op.heads
    position_products = None
    if op.relative and embeddings is not None:
        position_products = functools.partial(_position_products, op, queries + op.relative.bias, embeddings, table)
    for rows, slots, weights in _attention_weights(queries, cache, table, heads, op.sinks, position_products):
        values = cache[slots].reshape(-1, 2, heads.kv_count, 1, heads.size)[:, 1].transpose(1, 2, 0, 3)
        out[rows] = (weights @ values).transpose(2, 0, 1, 3).reshape(-1, heads.count * heads.size)
    return out


def _position_products(
    op: ops.Attend, queries: Floats, embeddings: Floats, table: Table, rows: slice, slots: slice
) -> Floats:
    """Returns each query's product with the embedding of its distance to each key: [heads, rows, slots]."""
    assert op.relative
    shape = -1, op.heads.count, op.heads.size
    by_distance = queries[rows].reshape(shape).swapaxes(0, 1) @ embeddings.reshape(shape).transpose(1, 2, 0)
    distances = np.arange(slots.start, slots.stop) - table["slot"][rows, None]
    return np.take_along_axis(by_distance, op.relative.reach + distances[None], axis=2)


def _attend_by_lineage(op: ops.Attend, queries: Floats, cache: Floats, table: Table, lineage: Floats) -> Floats:
    out = np.empty_like(queries)
    for index, (start, fork, end, slot) in enumerate(table[["start", "fork", "end", "slot"]].tolist()):
        earlier_steps = end - 1 - fork
        ancestors = lineage.view(NODE)["slot"][slot - earlier_steps : slot, 0]  # the slots of the beam's earlier keys
        seen = cache[[*range(start, fork), *ancestors, slot]]
        out[index] = _attend(op, queries[index : index + 1], seen, packed([len(seen)])[-1:])  # it sees all of `seen`
    return out


def _attention_map(op: ops.AttentionMap, queries: Floats, cache: Floats, table: Table) -> Floats:
    out = np.zeros((len(queries), op.out.width), np.float32)
    for rows, slots, weights in _attention_weights(queries, cache, table, op.heads):
        out[rows, : slots.stop - slots.start] = np.concatenate(weights)[op.summed].sum(axis=0)
    return out


def _attention_weights(
    queries: Floats,
    cache: Floats,
    table: Table,
    heads: ops.Heads,
    sinks: Floats | None = None,
    position_products: Callable[[slice, slice], Floats] | None = None,
) -> Iterator[tuple[slice, slice, Floats]]:
    """Yields rows of one sequence, the slots they see, and the softmax: [KV heads, heads of each, rows, slots]."""
    low, high = heads.visible(table)
    sequence = table["audio_start" if heads.cross else "start"]
    sequence_starts = (np.flatnonzero(np.diff(sequence)) + 1).tolist()
    cuts = {*sequence_starts, *range(0, len(table), _ATTENTION_ROWS), len(table)}
    for rows in itertools.starmap(slice, itertools.pairwise(sorted(cuts))):
        slots = slice(low[rows].min(), high[rows].max())
        keys = cache[slots].reshape(-1, 2, heads.kv_count, 1, heads.size)[:, 0].transpose(1, 2, 3, 0)
        by_head = queries[rows].reshape(rows.stop - rows.start, heads.kv_count, -1, heads.size).transpose(1, 2, 0, 3)
        scores = by_head @ keys * heads.scale
        if position_products:
            scores += position_products(rows, slots).reshape(scores.shape) * heads.scale
        if heads.soft_cap:
            scores = heads.soft_cap * np.tanh(scores / heads.soft_cap)
        slot = np.arange(slots.start, slots.stop)
        scores = np.where((low[rows, None] <= slot) & (slot < high[rows, None]), scores, -np.inf)
        best = scores.max(axis=-1, keepdims=True)
        weights = np.exp(scores - best)
        sink_weights = 0 if sinks is None else np.exp(sinks.reshape(heads.kv_count, -1, 1, 1) - best)
        yield rows, slots, weights / (weights.sum(axis=-1, keepdims=True) + sink_weights)


def _sigmoid(x: Floats) -> Floats:
    result: Floats = 1 / (1 + np.exp(-x))
    return result


def _erf(x: Floats) -> Floats:
    """The error function, which NumPy lacks: formula 7.1.26 of Abramowitz and Stegun, which is within 2e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    erf: Floats = np.copysign(1 - series * np.exp(-x * x), x)
    return erf


_FUNCTIONS: dict[ops.Function, Callable[[Floats], Floats]] = {
    "tanh": np.tanh,
    "sigmoid": _sigmoid,
    "asinh": np.arcsinh,
    "gelu": lambda x: x * (1 + _erf(x / 2**0.5)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x))) / 2,
    "gelu_sigmoid": lambda x: x * _sigmoid(1.702 * x),
    "silu": lambda x: x * _sigmoid(x),
    "relu": lambda x: np.maximum(x, 0),
    "half": lambda x: x * np.float32(0.5),
    "square": np.square,
    "log10": lambda x: np.log10(np.maximum(x, ops.LEAST_POWER)),
}


def _experts(op: ops.Experts, x: Floats, scores: Floats) -> Floats:
    """Passes each row through its experts. Only the chosen experts' weights are decoded, and none is kept."""
    linear = op.linear
    routes = _routes(scores, op.chosen)
    inputs = np.broadcast_to(x.reshape(len(x), -1, op.in_width), (len(x), op.chosen, op.in_width))
    biases = np.zeros(linear.columns, np.float32) if linear.bias is None else linear.bias
    out = np.empty((len(x), op.chosen, op.width), np.float32)
    for expert in np.unique(routes):
        own = slice(expert * op.width, (expert + 1) * op.width)
        value, *gates = (
            inputs[routes == expert] @ weight[own].floats().T + bias[own]
            for weight, bias in zip(linear.weights, biases.reshape(len(linear.weights), -1), strict=True)
        )
        if linear.gate:  # the clamps and the + 1 are gpt-oss's; see `ops.Experts`
            value = (value.clip(-op.limit, op.limit) + 1) * _FUNCTIONS[linear.gate](np.minimum(gates[0], op.limit))
        out[routes == expert] = value
    return out.reshape(len(x), op.out.width)


def _mix(op: ops.Mix, results: Floats, scores: Floats) -> Floats:
    best = np.take_along_axis(scores, _routes(scores, op.chosen), axis=1)
    weights = np.exp(best - scores.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    mixed: Floats = np.einsum("rc,rcw->rw", weights, results.reshape(len(results), op.chosen, op.out.width))
    return mixed


def _routes(scores: Floats, chosen: int) -> NDArray[np.intp]:
    return np.argsort(-scores, axis=1, kind="stable")[:, :chosen]


def _warp(op: ops.Warp, sequences: Table, attention: Floats) -> Floats:
    spans = np.zeros((len(attention), 2), np.float32)
    for start, end, frames in sequences[["start", "end", "audio_end"]].tolist():
        own = attention[start:end, :frames]
        for token, (first, stop) in enumerate(itertools.pairwise([*_starts(own), frames])):
            spans[start + token] = _around_peak(op, own[token], first, stop, is_first=not token)
    return spans


def _starts(attention: Floats) -> list[int]:
    """The frame at which each row begins, on the monotonic path through [rows, frames] with most attention."""
    running = np.cumsum(attention, axis=1, dtype=np.float64)
    entering = np.zeros_like(running)  # the best total on entering a row at a frame, less the row's sum before it
    best = running[0]  # for each frame, the best total of a path that ends there in the latest row
    for row in range(1, len(attention)):
        entering[row] = best - (running[row] - attention[row])
        best = np.fmax.accumulate(entering[row]) + running[row]
    starts = [attention.shape[1] - 1]  # the path is traced back from the last frame of the last row
    for entry in entering[:0:-1]:
        starts.append(int(entry[: starts[-1] + 1].argmax()))
    return [0, *starts[:0:-1]]


def _around_peak(op: ops.Warp, weights: Floats, first: int, stop: int, is_first: bool) -> tuple[int, int]:
    if stop - first <= op.before_peak:  # nothing would be trimmed, as `after_peak` is larger
        return first, stop
    smooth = np.convolve(weights[first:stop], np.ones(2 * op.smoothing + 1))[op.smoothing :][: stop - first]
    smooth[: op.sink if is_first else 0] /= 2  # opening frames draw the first token's attention even if silent
    peak = first + int(smooth.argmax())
    return max(first, peak - op.before_peak), min(stop, peak + op.after_peak)
