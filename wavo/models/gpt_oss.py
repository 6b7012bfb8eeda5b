"""gpt-oss: a mixture of experts with a clamped gate, attention sinks, a sliding window on every other layer, YaRN."""

import math
from dataclasses import replace

import numpy as np

from wavo.formats.model_file import ModelFile
from wavo.graph.ops import Linear, Rotary
from wavo.graph.weights import Floats, Weight
from wavo.models.loaders import TextLoader, halves_paired
from wavo.nn.decoder import Decoder
from wavo.nn.layers import Layer, MixtureOfExperts, SelfAttention, rotary, sequence

_GATE_LIMIT = 7.0  # an expert's values are clamped to this before its gate
_MAX_EXPERTS = 1024  # a generous round bound


def load(file: ModelFile) -> Decoder:
    loader = TextLoader(file)
    heads = loader.heads()
    rope, gain = _yarn(loader)
    heads = replace(heads, scale=heads.scale * gain**2)  # YaRN scales both queries and keys by the gain

    def layer(index: int, block: str) -> Layer:
        attention = SelfAttention(
            *_projections(loader, block),
            heads if index % 2 else replace(heads, behind=loader.behind),  # even layers have the sliding window
            rope,
            sinks=file.floats(f"{block}.attn_sinks.weight", heads.count),
        )
        mlp = sequence(loader.norm(f"{block}.post_attention_norm"), _experts(loader, block))
        return Layer(loader.norm(f"{block}.attn_norm"), attention, mlp)

    embedding, head = loader.embedding_and_head()
    layers = [layer(index, block) for index, block in enumerate(loader.blocks)]
    return Decoder(embedding, layers, head, loader.max_positions)


def _projections(loader: TextLoader, block: str) -> tuple[Linear, Linear]:
    """Returns the QKV and output projections. The query and key biases are reordered as `halves_paired` does."""
    query, key, value, out = loader.projections(block)
    size = loader.heads().size

    def bias(part: str, weight: Weight) -> Floats:
        return loader.file.floats(f"{block}.attn_{part}.bias", weight.rows)

    paired = np.hstack([bias("q", query), bias("k", key)]).reshape(-1, 2, size // 2).swapaxes(1, 2).ravel()
    weights = halves_paired(query, size), halves_paired(key, size), value
    return Linear(weights, np.hstack([paired, bias("v", value)])), Linear((out,), bias("output", out))


def _experts(loader: TextLoader, block: str) -> MixtureOfExperts:
    file = loader.file
    width = loader.width
    count = file.integer("gpt-oss.expert_count", high=_MAX_EXPERTS)
    hidden = file.integer("gpt-oss.expert_feed_forward_length")
    if width % 32 or hidden % 32:  # the kernels take an expert's inputs and outputs in whole groups of 32
        file.refuse(f"experts of {width} by {hidden} are not supported; both must be multiples of 32")

    def stacked(parts: tuple[str, ...], rows: int, inputs: int) -> Linear:  # all experts' matrices; two parts are gated
        weights = tuple(file.stack(f"{block}.ffn_{part}_exps.weight", count, rows, inputs) for part in parts)
        bias = np.hstack([file.floats(f"{block}.ffn_{part}_exps.bias", count, rows).ravel() for part in parts])
        return Linear(weights, bias, gate="gelu_sigmoid" if len(parts) > 1 else None)

    return MixtureOfExperts(
        loader.linear(f"{block}.ffn_gate_inp", count, width),
        file.integer("gpt-oss.expert_used_count", high=count),
        stacked(("up", "gate"), hidden, width),
        stacked(("down",), width, hidden),
        _GATE_LIMIT,
    )


def _yarn(loader: TextLoader) -> tuple[Rotary, float]:
    """Returns YaRN's RoPE frequencies, and the gain of its sines and cosines."""
    file = loader.file
    size = loader.heads().size
    file.require("gpt-oss.rope.scaling.type", "yarn")
    file.require("gpt-oss.rope.dimension_count", size)
    base = file.number("gpt-oss.rope.freq_base")
    factor = file.number("gpt-oss.rope.scaling.factor")
    trained = file.integer("gpt-oss.rope.scaling.original_context_length")
    fast = file.number("gpt-oss.rope.scaling.yarn_beta_fast", 32)
    slow = file.number("gpt-oss.rope.scaling.yarn_beta_slow", 1)
    # Generous round bounds, which keep the logarithms below finite, and the ramp's two ends apart and in order.
    if base < 2 or factor < 1 or not fast > 2 * slow > 1e-3:
        scaling = f"YaRN by a factor of {factor:g} on base {base:g}, from {fast:g} to {slow:g} turns"
        file.refuse(f"{scaling}, is not supported")
    # A pair of dimensions that turns fewer than `slow` times over the trained context is slowed by the whole factor,
    # and one that turns more than `fast` times not at all. Between is a ramp, whose ends OpenAI's code does not round.
    first, last = (size / 2 * math.log(trained / (2 * math.pi * rotations), base) for rotations in (fast, slow))
    first, last = max(first, 0), min(last, size - 1)  # in pairs; the loose upper bound is transformers' too
    ramp = np.clip((np.arange(size // 2) - first) / max(last - first, 1e-3), 0, 1)
    frequencies = rotary(size, size, base).frequencies * (1 - ramp + ramp / factor)
    return Rotary(size, frequencies), 1 + 0.1 * math.log(factor)  # the gain is by the YaRN paper's formula
