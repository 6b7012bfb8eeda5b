"""Layers that the model families share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from wavo.graph.ops import Attend, Cache, Embed, Experts, Heads, Linear, Mix, Op, Rotary, Store, Tensor, gather, record
from wavo.graph.rows import Rows
from wavo.graph.weights import Floats, Weight

Module = Callable[[Tensor], Tensor]


def sequence(*modules: Module) -> Module:
    def apply(x: Tensor) -> Tensor:
        for module in modules:
            x = module(x)
        return x

    return apply


def rotary(head_size: int, rotated: int, base: float) -> Rotary:
    """RoPE with the usual frequencies, for the first `rotated` dimensions of each head."""
    return Rotary(head_size, base ** (-np.arange(0, rotated, 2) / rotated))


def with_positions(x: Tensor, learned: Weight) -> Tensor:
    return x + record(Embed(x.like(x.width), learned, column="position"))


@dataclass(frozen=True)
class Conv:
    """A convolution over time: a linear layer on `taps` neighbouring rows. The row table has the stride."""

    taps: int
    linear: Module

    def __call__(self, source: Tensor | Cache, rows: Rows, tape: list[Op]) -> Tensor:
        return self.linear(gather(source, self.taps, rows, tape))


@dataclass(frozen=True)
class SelfAttention:
    qkv: Linear
    out: Module
    heads: Heads
    rotary: Rotary | None
    sinks: Floats | None = None  # for each head, a learned score that joins its softmax but has no value

    def __call__(self, x: Tensor, cache: Cache) -> Tensor:
        return self.attend(self.store(x, cache), cache)

    def store(self, x: Tensor, cache: Cache) -> Tensor:
        """Caches the keys and values of `x`, and returns its queries."""
        return Store(cache, self.rotary)(self.qkv(x))

    def attend(self, queries: Tensor, cache: Cache) -> Tensor:
        # A model whose weights are rounded already may have its attention's inputs rounded too, to 16 bits, for speed.
        is_quantised = any(weight.type.is_quantised for weight in self.qkv.weights)
        op = Attend(queries.like(queries.width), queries, cache, self.heads, self.sinks, is_roundable=is_quantised)
        return self.out(record(op))


@dataclass(frozen=True)
class CrossAttention:
    query: Module  # the norm and the query projection
    key_value: Linear
    out: Linear
    heads: Heads

    def __call__(self, x: Tensor, cache: Cache) -> Tensor:
        queries = self.query(x)
        return self.out(record(Attend(queries.like(queries.width), queries, cache, self.heads)))

    def store(self, audio: Tensor, cache: Cache) -> None:
        Store(cache)(self.key_value(audio))


@dataclass(frozen=True)
class MixtureOfExperts:
    router: Linear
    chosen: int  # how many experts each row goes through
    up: Linear  # gated; `up` and `down` each hold the rows of all experts
    down: Linear
    limit: float  # the gate's inputs are clamped to this

    def __call__(self, x: Tensor) -> Tensor:
        scores = self.router(x)
        hidden = self.down.weights[0].width
        inner = record(Experts(x.like(self.chosen * hidden), x, scores, self.chosen, self.up, self.limit))
        results = record(Experts(x.like(self.chosen * x.width), inner, scores, self.chosen, self.down))
        return record(Mix(x.like(x.width), results, scores))


@dataclass(frozen=True)
class Layer:
    """A pre-norm transformer layer: an encoder's, a text decoder's or, given audio, a speech decoder's."""

    self_norm: Module  # before self-attention
    self_attention: SelfAttention
    mlp: Module  # its norm included
    cross_attention: CrossAttention | None = None  # the query's norm included

    def __call__(self, x: Tensor, tokens: Cache, audio: Cache | None = None) -> Tensor:  # the two KV caches
        x = x + self.self_attention(self.self_norm(x), tokens)
        if self.cross_attention and audio:
            x = x + self.cross_attention(x, audio)
        return x + self.mlp(x)
