"""The one decoder, for speech and text: its weights, and its caches and programs on a back end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from wavo.graph import ops
from wavo.graph.backend import Backend, Pending, Program
from wavo.graph.ops import UNLIMITED, Attend, Cache, Embed, Op, Store, Tensor, gather, record
from wavo.graph.rows import Rows, Table, table
from wavo.graph.search import NODE
from wavo.graph.weights import Floats, Ints, Weight
from wavo.nn.aligner import Aligner
from wavo.nn.layers import Layer, Module, with_positions
from wavo.nn.sampler import Histories, Sampled, Sampler, SamplingParams, Variant


@dataclass(frozen=True)
class Decoder:
    embedding: Weight
    layers: Sequence[Layer]
    head: Module  # the final norm, the output matrix and any soft cap on the logits
    max_positions: int
    embedding_scale: float = 1.0
    positions: Weight | None = None  # learned position embeddings; without them the layers use RoPE
    alignment_heads: Sequence[tuple[int, int]] = ()  # the (layer, head) pairs that give word times; by default, all

    @property
    def vocabulary_size(self) -> int:
        return self.embedding.rows

    @property
    def context(self) -> int:
        """The most tokens that attention can see. With RoPE there is no limit, not even the trained length."""
        return self.positions.rows if self.positions else UNLIMITED


class DecoderState:
    """A decoder's caches on a back end, and the programs that work on them. None of its methods waits for a run."""

    def __init__(self, decoder: Decoder, backend: Backend, end_tokens: tuple[int, ...] = ()) -> None:
        self.decoder = decoder
        self.backend = backend
        self.end_tokens = end_tokens
        cross_heads = [layer.cross_attention.heads for layer in decoder.layers if layer.cross_attention]
        self.token_caches = [layer.self_attention.heads.new_cache() for layer in decoder.layers]
        self.audio_caches = [heads.new_cache() for heads in cross_heads]
        self._lineage = Cache(ops.width_of(NODE))  # for beam search: the slots that hold each beam's earlier steps
        self._aligner = Aligner(backend, cross_heads, self.audio_caches, decoder.alignment_heads)
        self._steps = Rows()  # the rows of a decoding step: few of each sequence
        self._bulk = Rows(dense=True)  # the rows of a prefill or a move: many of each sequence
        self._sampler = Sampler(backend, self._record(self._steps), end_tokens)
        self._sampler.program(Variant())  # compiles now, so that a model too large for the device fails as it loads

    def reserve(self, tokens: int = 0, frames: int = 0, most: int = 0) -> None:
        """Makes room for `tokens` and `frames` slots. `most` is how many slots the caches may come to need."""
        by_token = [*self.token_caches, *self._aligner.queries.values(), self._lineage]
        for caches, slots in ((by_token, tokens), (self.audio_caches, frames)):
            if slots:
                for cache in caches:
                    self.backend.reserve(cache, slots, most)

    def store_audio(self, audio: Tensor) -> None:
        """Records the projection of encoded frames into every layer's audio cache."""
        for layer, cache in zip(self.decoder.layers, self.audio_caches, strict=True):
            assert layer.cross_attention
            layer.cross_attention.store(audio, cache)

    def prefill(self, rows: Table) -> Pending[list[Floats]]:
        """Caches the rows' keys and values, without computing logits."""
        return self._prefill.submit({self._bulk: rows})

    def sample(
        self,
        rows: Table,
        samplings: Sequence[SamplingParams],
        histories: Histories,
        steps: int,
        keeps_queries: bool = False,
    ) -> Pending[Sampled]:
        """Samples each row's next tokens, and gives them with their log-probabilities, both as [rows, steps].

        With `keeps_queries`, each step's cross-attention queries are cached, for `align`.
        Where a row's logits are not finite, its token is NOT_FINITE. Tokens after that, or an end token, mean nothing.
        """
        return (self._aligned_sampler if keeps_queries else self._sampler).sample(rows, samplings, histories, steps)

    def search(
        self, rows: Table, searches: NDArray[np.void], samplings: Sequence[SamplingParams], steps: int
    ) -> Pending[NDArray[np.void]]:
        """Runs steps of beam search, and gives a BEAM record for each beam in each step."""
        return self._searcher.search(rows, searches, samplings, steps)

    def candidates(self, rows: Table, samplings: Sequence[SamplingParams]) -> Pending[Sampled]:
        """Each row's best next tokens after its logit bias, best first, and their log-probabilities."""
        return self._sampler.candidates(rows, samplings)

    def logits(self, rows: Table) -> Pending[Floats]:
        return self._logits.submit({self._steps: rows}).then(lambda outputs: outputs[0])

    def align(self, rows: Table, sequences: Table, frame_rate: float) -> Pending[Ints]:
        """The [start, end) audio frames of tokens whose cross-attention queries were kept; see `Aligner`."""
        return self._aligner.submit(rows, sequences, frame_rate)

    def move(self, sources: Sequence[int], targets: Sequence[int], shift: int = 0) -> None:
        """Copies each token slot to its target, and rotates its keys by `shift` positions."""
        self._move.submit({self._bulk: table(len(sources), source=sources, slot=targets, position=shift)})

    def _record(self, rows: Rows, keeps_queries: bool = False) -> Tensor:
        decoder = self.decoder
        x = record(Embed(Tensor(rows, decoder.embedding.width), decoder.embedding, decoder.embedding_scale))
        x = with_positions(x, decoder.positions) if decoder.positions else x
        for index, layer in enumerate(decoder.layers):
            x = layer(x, self.token_caches[index], self.audio_caches[index] if self.audio_caches else None)
        if keeps_queries:
            x.tape[:] = self._aligner.keeping_queries(x.tape)
        return decoder.head(x)

    @cached_property
    def _aligned_sampler(self) -> Sampler:
        return Sampler(self.backend, self._record(self._steps, keeps_queries=True), self.end_tokens)

    @cached_property
    def _searcher(self) -> Sampler:
        logits = self._record(Rows(beams=True), keeps_queries=True)
        for index, op in enumerate(logits.tape):
            if isinstance(op, Attend) and not op.heads.cross:
                logits.tape[index] = replace(op, lineage=self._lineage)
        return Sampler(self.backend, logits, self.end_tokens, self._lineage)

    @cached_property
    def _prefill(self) -> Program:
        # Queries are kept because `align` also times those tokens of a prompt that are spoken in the audio.
        return self.backend.compile(self._record(self._bulk, keeps_queries=True).tape, outputs=[])

    @cached_property
    def _logits(self) -> Program:
        logits = self._record(self._steps)
        return self.backend.compile(logits.tape, [logits])

    @cached_property
    def _move(self) -> Program:
        tape: list[Op] = []
        for layer, cache in zip(self.decoder.layers, self.token_caches, strict=True):
            Store(cache, layer.self_attention.rotary)(gather(cache, taps=1, rows=self._bulk, tape=tape))
        for cache in self._aligner.queries.values():
            Store(cache)(gather(cache, taps=1, rows=self._bulk, tape=tape))
        return self.backend.compile(tape, outputs=[])
