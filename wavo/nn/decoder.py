"""The one decoder, for speech and text: its weights, and its caches and programs on a back end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wavo.errors import NonFiniteError
from wavo.graph.backend import Backend, Program
from wavo.graph.ops import UNLIMITED, Attend, AttentionMap, Embed, Op, Store, Tensor, gather, record
from wavo.graph.rows import Rows, Table, table
from wavo.graph.weights import Floats, Weight
from wavo.nn.choice import Choice
from wavo.nn.layers import Layer, Module, with_positions
from wavo.nn.picker import Histories, Picker, Picks, Variant

_MAP_WIDTH = 1024  # frames; maps come in multiples of this, so that ordinary pieces share one program


@dataclass(frozen=True)
class Decoder:
    embedding: Weight
    layers: Sequence[Layer]
    head: Module  # final norm, output matrix and any cap
    max_positions: int
    embedding_scale: float = 1.0
    positions: Weight | None = None  # learned ones, a row for each; without them the layers have a rotary
    alignment_heads: Sequence[tuple[int, int]] = ()  # the (layer, head)s that follow the speech; by default, all

    @property
    def vocabulary_size(self) -> int:
        return self.embedding.rows

    @property
    def context(self) -> int:
        """The most tokens that it can have in view at all. A rotary goes on past those that it was trained on."""
        return self.positions.rows if self.positions else UNLIMITED


class DecoderState:
    """A decoder's caches on a back end, and the programs that work on them."""

    def __init__(self, decoder: Decoder, backend: Backend, end_tokens: tuple[int, ...] = ()) -> None:
        self.decoder = decoder
        self.backend = backend
        layers = decoder.layers
        self.token_caches = [layer.self_attention.heads.new_cache() for layer in layers]
        self.audio_caches = [layer.cross_attention.heads.new_cache() for layer in layers if layer.cross_attention]
        self._steps = Rows()
        self._runs = Rows(dense=True)
        self._maps: dict[int, Program] = {}
        self._picker = Picker(backend, self._record(self._steps), end_tokens)
        self._picker.program(Variant())  # now, so that the weights are loaded with the model

    def reserve(self, tokens: int = 0, frames: int = 0) -> None:
        for caches, slots in ((self.token_caches, tokens), (self.audio_caches, frames)):
            for cache in caches:
                self.backend.reserve(cache, slots)

    def store_audio(self, audio: Tensor) -> None:
        """Records the projection of encoded frames into every layer's audio cache."""
        for layer, cache in zip(self.decoder.layers, self.audio_caches, strict=True):
            assert layer.cross_attention
            layer.cross_attention.store(audio, cache)

    def read(self, rows: Table) -> None:
        """Caches the rows, and computes nothing else."""
        self._read.run({self._runs: rows})
        self.backend.wait()  # so that the time is counted as the prompt's

    def choose(self, rows: Table, choices: Sequence[Choice], histories: Histories, steps: int) -> Picks:
        """Each row's next tokens and their log-probabilities, both [rows, steps]; none that count after an end token.

        Where a row's logits are not finite, its token is NOT_FINITE, and those after it mean nothing.
        """
        return self._picker.choose(rows, choices, histories, steps)

    def candidates(self, rows: Table, choices: Sequence[Choice], histories: Histories, count: int) -> Picks:
        """For one step, each row's best tokens after its bias, best first, and their log-probabilities."""
        return self._picker.candidates(rows, choices, histories, count)

    def logits(self, rows: Table) -> Floats:
        (logits,) = self._logits.run({self._steps: rows})
        if not np.isfinite(logits).all():
            raise NonFiniteError
        return logits

    def audio_attention(self, rows: Table) -> Floats:
        """[rows, frames]: cross-attention averaged over the alignment heads, zero past a row's audio."""
        frames = int((rows["audio_end"] - rows["audio_start"]).max())
        width = -(-frames // _MAP_WIDTH) * _MAP_WIDTH
        if width not in self._maps:
            self._maps[width] = self._compile_map(width)
        (total,) = self._maps[width].run({self._runs: rows})
        averaged: Floats = total[:, :frames] / total.sum(axis=1, keepdims=True)
        return averaged

    def move(self, sources: Sequence[int], targets: Sequence[int], turn: int = 0) -> None:
        """Copies each token slot to its target, and turns its keys by so many positions."""
        self._move.run({self._runs: table(len(sources), source=sources, slot=targets, position=turn)})

    def _record(self, rows: Rows) -> Tensor:
        decoder = self.decoder
        x = record(Embed(Tensor(rows, decoder.embedding.width), decoder.embedding, decoder.embedding_scale))
        x = with_positions(x, decoder.positions) if decoder.positions else x
        for index, layer in enumerate(decoder.layers):
            x = layer(x, self.token_caches[index], self.audio_caches[index] if self.audio_caches else None)
        return decoder.head(x)

    @cached_property
    def _read(self) -> Program:
        return self.backend.compile(self._record(self._runs).tape, [])

    @cached_property
    def _logits(self) -> Program:
        logits = self._record(self._steps)
        return self.backend.compile(logits.tape, [logits])

    @cached_property
    def _move(self) -> Program:
        tape: list[Op] = []
        for layer, cache in zip(self.decoder.layers, self.token_caches, strict=True):
            Store(cache, layer.self_attention.rotary)(gather(cache, 1, self._runs, tape))
        return self.backend.compile(tape, [])

    def _compile_map(self, width: int) -> Program:
        tape = self._record(self._runs).tape
        crossings = [op for op in tape if isinstance(op, Attend) and op.heads.cross]
        chosen = [(crossings[layer], range(head, head + 1)) for layer, head in self.decoder.alignment_heads]
        maps = [
            record(AttentionMap(op.source.like(width), op.source, op.cache, op.heads, summed))
            for op, summed in chosen or [(op, range(op.heads.count)) for op in crossings]
        ]
        return self.backend.compile(tape, [sum(maps[1:], maps[0])])
