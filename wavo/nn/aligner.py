"""Finds the frames of each token: dynamic time warping over the decoder's cross-attention, on the device."""

from collections.abc import Sequence

import numpy as np

from wavo.graph.backend import Backend, Pending, Program
from wavo.graph.ops import Attend, AttentionMap, Cache, Chain, Heads, Op, Store, Tensor, Warp, gather, record
from wavo.graph.rows import Rows, Table
from wavo.graph.weights import Ints

_MAP_WIDTH = 1024  # frames; an attention map's width is a multiple of this, so that most chunks share one program
_PEAK_SECONDS = 0.2  # attention is averaged over this, to find its peak
_BEFORE_PEAK, _AFTER_PEAK = 0.3, 0.8  # seconds around that peak, within which a token's sound lies
_SINK_SECONDS = 0.45  # this opening counts half for the first token, which attends to it whatever it holds


class Aligner:
    """Aligns tokens from the cross-attention queries that each step left in its slot, with no second decoder pass."""

    def __init__(
        self, backend: Backend, heads: Sequence[Heads], audio: Sequence[Cache], chosen: Sequence[tuple[int, int]]
    ) -> None:
        """Takes each layer's heads and audio cache. `chosen` are the (layer, head) pairs to add up; by default, all."""
        self._backend = backend
        self._heads = dict(zip(audio, heads, strict=True))
        self._summed = [(audio[layer], range(head, head + 1)) for layer, head in chosen]  # (a layer's cache, heads)
        self._summed = self._summed or [(cache, range(own.count)) for cache, own in self._heads.items()]
        # A cache of queries for each layer that is used, keyed by the layer's audio cache.
        self.queries = {cache: Cache(self._heads[cache].count * self._heads[cache].size) for cache, _ in self._summed}
        self._rows = Rows(dense=True)
        self._sequences = Rows()
        self._programs: dict[int, Program] = {}

    def keeping_queries(self, tape: Sequence[Op]) -> list[Op]:
        """Returns the tape with ops added that store the cross-attention queries, and have no output."""
        extended: list[Op] = []
        for op in tape:
            extended.append(op)
            if isinstance(op, Attend) and op.cache in self.queries:
                extended.append(Chain(op.source.like(0), op.source, store=Store(self.queries[op.cache])))
        return extended

    def submit(self, rows: Table, sequences: Table, frame_rate: float) -> Pending[Ints]:
        """Gives each token's [start, end) frames. A row's `source` is its queries' slot; `sequences` group the rows."""
        frames = int((rows["audio_end"] - rows["audio_start"]).max())
        width = -(-frames // _MAP_WIDTH) * _MAP_WIDTH
        if width not in self._programs:
            self._programs[width] = self._compile(width, frame_rate)
        spans = self._programs[width].submit({self._rows: rows, self._sequences: sequences})
        return spans.then(lambda outputs: outputs[0].astype(np.int32))

    def _compile(self, width: int, frame_rate: float) -> Program:
        tape: list[Op] = []
        total: Tensor | None = None
        for cache, summed in self._summed:
            queries = gather(self.queries[cache], taps=1, rows=self._rows, tape=tape)
            attention = record(AttentionMap(queries.like(width), queries, cache, self._heads[cache], summed))
            total = total + attention if total else attention
        assert total
        # In frames. The first is halved because `Warp` smooths over that many on each side.
        lengths = (round(each * frame_rate) for each in (_PEAK_SECONDS / 2, _BEFORE_PEAK, _AFTER_PEAK, _SINK_SECONDS))
        # `Warp` gives a start and an end for each row, and needs scratch twice as wide as this map.
        spans = record(Warp(total.like(2), total, self._sequences, total.like(2 * width), *lengths))
        return self._backend.compile(tape, [spans])
