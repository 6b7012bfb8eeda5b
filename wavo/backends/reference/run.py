"""What each op means."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from wavo.backends.reference.attention import attend, attend_by_lineage, attention_map
from wavo.backends.reference.beams import beam_step
from wavo.backends.reference.experts import experts, mix
from wavo.backends.reference.functions import FUNCTIONS, sigmoid
from wavo.backends.reference.pick import candidates, pick
from wavo.backends.reference.warp import warp
from wavo.graph import ops
from wavo.graph.rows import Rows, Table
from wavo.graph.weights import Floats, Weight


@dataclass
class Run:
    tables: Mapping[Rows, Table]
    caches: Mapping[ops.Cache, Floats]  # each [slots, width]
    floats: Callable[[Weight], Floats]
    _gathered: dict[ops.Tensor, Floats] = field(default_factory=dict)  # outputs to which each step adds

    def apply(self, op: ops.Op, values: Mapping[ops.Tensor, Floats]) -> Floats:
        """The op's output, from the values of the tensors that it reads."""
        table = self.tables[op.out.rows]
        match op:
            case ops.Chain():
                return self._chain(op, table, values)
            case ops.Embed():
                return op.weight[table[op.column]].floats() * np.float32(op.scale)
            case ops.GroupNorm():
                return _group_norm(op, self.tables[op.sequences], values[op.source])
            case ops.DynamicRange():
                return _dynamic_range(op, self.tables[op.sequences], values[op.source])
            case ops.Attend(lineage=ops.Cache() as lineage):
                return attend_by_lineage(op, values[op.source], self.caches[op.cache], table, self.caches[lineage])
            case ops.Attend():
                return attend(op, values[op.source], self.caches[op.cache], table)
            case ops.AttentionMap():
                return attention_map(op, values[op.source], self.caches[op.cache], table)
            case ops.Warp():
                return warp(op, self.tables[op.sequences], values[op.source])
            case ops.Experts():
                return experts(op, values[op.source], values[op.scores])
            case ops.Mix():
                return mix(op, values[op.source], values[op.scores])
            case ops.Pick():
                edges, draws = (values[tensor] if tensor else None for tensor in (op.edges, op.draws))
                pick(table, values[op.source], edges, draws, self._so_far(op.out))
                return self._so_far(op.out)
            case ops.Candidates():
                return candidates(op, table, values[op.source], values[op.edges] if op.edges else None)
            case ops.BeamStep():
                edges, nodes = values[op.edges] if op.edges else None, self.caches[op.lineage]
                beam_step(op, table, values[op.source], values[op.searches], edges, nodes, self._so_far(op.out))
                return self._so_far(op.out)
            case ops.Level():
                return _level(op, values[op.source].reshape(-1), self.caches[op.peak])
            case ops.Spectrum():
                return _spectrum(op, table, values[op.source])
            case ops.Lstm():
                return _lstm(self.floats(op.weight), values[op.source], values[op.initial])

    def _so_far(self, out: ops.Tensor) -> Floats:
        return self._gathered.setdefault(out, np.zeros((len(self.tables[out.rows]), out.width), np.float32))

    def _chain(self, op: ops.Chain, table: Table, values: Mapping[ops.Tensor, Floats]) -> Floats:
        x = self.caches[op.source] if isinstance(op.source, ops.Cache) else values[op.source]
        if op.taps:
            rows = table["source"][:, None] + np.arange(op.taps)
            is_inside = (table["source_start"][:, None] <= rows) & (rows < table["source_end"][:, None])
            x = np.where(is_inside[..., None], x[rows * is_inside], 0).reshape(len(table), op.in_width)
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
                x = gated * FUNCTIONS[op.linear.gate](gates)
        if op.activation:
            x = op.activation.scale * FUNCTIONS[op.activation.function](x / op.activation.scale)
        if op.residual:
            x = x + values[op.residual]
        if op.store:
            if op.store.rotary:
                queries_and_keys, unturned = np.hsplit(x, [-op.store.cache.width // 2])
                x = np.hstack([_turned(queries_and_keys, table, op.store.rotary), unturned])
            x, self.caches[op.store.cache][table["slot"]] = np.hsplit(x, [op.out.width])
        return x


def _turned(x: Floats, table: Table, rotary: ops.Rotary) -> Floats:
    pairs = x.copy().view(np.complex64).reshape(len(x), x.shape[1] // rotary.head_size, rotary.head_size // 2)
    pairs[..., : len(rotary.frequencies)] *= np.exp(1j * table["position"][:, None, None] * rotary.frequencies)
    return pairs.view(np.float32).reshape(x.shape)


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
    heard = sliding_window_view(samples, context + op.hop)[:: op.hop]
    windows = np.hstack([heard, heard[:, -2 : -2 - context : -1]])
    windows -= windows[:, :-context].mean(axis=1, keepdims=True)
    windows = np.maximum(windows, op.lopsided * windows)
    windows -= windows[:, :-context].mean(axis=1, keepdims=True)
    log_rms = 0.5 * np.log(np.maximum(np.square(windows[:, :-context]).mean(axis=1), op.least**2))
    fall = op.release * np.arange(1, len(windows) + 1)
    log_peaks = np.maximum(np.maximum.accumulate(log_rms + fall), peak[0]) - fall
    peak[0] = log_peaks[-1]
    levelled: Floats = windows * (op.target / np.exp(log_peaks)).astype(np.float32)[:, None]
    return levelled


def _spectrum(op: ops.Spectrum, table: Table, hops: Floats) -> Floats:
    frames = hops.reshape(-1)[table["source"][:, None] * op.hop + np.arange(len(op.taper))]
    magnitudes = np.abs(np.fft.rfft(frames * op.taper))
    return np.pad(magnitudes.astype(np.float32), ((0, 0), (0, op.out.width - magnitudes.shape[1])))


def _lstm(recurrent: Floats, inputs: Floats, initial: Floats) -> Floats:
    states, (hidden, cell) = np.empty((len(inputs), initial.size), np.float32), initial.reshape(2, -1)
    for row, gates in enumerate(inputs):
        remember, forget, candidate, show = (gates + recurrent @ hidden).reshape(4, -1)
        cell = sigmoid(forget) * cell + sigmoid(remember) * np.tanh(candidate)
        hidden = sigmoid(show) * np.tanh(cell)
        states[row] = np.concatenate([hidden, cell])
    return states
