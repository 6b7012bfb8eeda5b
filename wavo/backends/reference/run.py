"""What each op means."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from wavo.backends.reference.attention import attend, attention_map
from wavo.backends.reference.experts import experts, mix
from wavo.backends.reference.functions import FUNCTIONS, sigmoid
from wavo.backends.reference.pick import pick
from wavo.graph import ops
from wavo.graph.rows import Rows, Table
from wavo.graph.weights import Floats, Weight


@dataclass
class Run:
    tables: Mapping[Rows, Table]
    caches: Mapping[ops.Cache, Floats]  # each [slots, width]
    floats: Callable[[Weight], Floats]
    _picks: dict[ops.Tensor, Floats] = field(default_factory=dict)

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
            case ops.Attend():
                return attend(op, values[op.source], self.caches[op.cache], table)
            case ops.AttentionMap():
                return attention_map(op, values[op.source], self.caches[op.cache], table)
            case ops.Experts():
                return experts(op, values[op.source], values[op.scores])
            case ops.Mix():
                return mix(op, values[op.source], values[op.scores])
            case ops.Pick():
                picks = self._picks.setdefault(op.out, np.zeros((len(table), op.out.width), np.float32))
                edges, draws = (values[tensor] if tensor else None for tensor in (op.edges, op.draws))
                pick(op, table, values[op.source], edges, draws, picks)
                return picks
            case ops.Spectrum():
                return _spectrum(op, table, values[op.source])
            case ops.Lstm():
                return _lstm(self.floats(op.weight), values[op.source], values[op.initial])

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


def _spectrum(op: ops.Spectrum, table: Table, hops: Floats) -> Floats:
    frames = hops.reshape(-1)[table["source"][:, None] * op.source.width + np.arange(len(op.taper))]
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
