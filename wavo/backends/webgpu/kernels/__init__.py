"""Chooses a tape's kernels and buffers. A quad is four values; a shard is the part of a matrix in one buffer."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from wavo.backends.webgpu.kernels import attention, tokens
from wavo.backends.webgpu.kernels.chains import ROW_LANES, SUMMARY_TOKENS, THREADS, Chains, experts, mix
from wavo.backends.webgpu.kernels.launch import MEMORY_BOUND, Alternatives, Launch, Resource, Stage
from wavo.backends.webgpu.weights import Shard, Vector
from wavo.graph import ops
from wavo.graph.fusion import count_uses


def stages_of(fused: Sequence[ops.Op], outputs: Sequence[ops.Tensor], chains: Chains) -> list[Stage]:
    """Returns a fused tape's stages. Ops are joined where possible, as dispatches dominate a decoder step's time."""
    uses = count_uses(fused, outputs)
    stages: list[Stage] = []
    for before, op in zip([None, *fused], fused, strict=False):
        is_sole_reader = before and before.out in op.reads and uses[before.out] == 1
        joined = _joined(before, op, chains) if is_sole_reader and isinstance(before, ops.Chain) else None
        if joined:
            stages[-1] = joined
        else:
            stages.append(Stage([op], _dispatches(op, chains)))
    return _with_next_input(stages, outputs, chains) if stages else []


def _dispatches(op: ops.Op, chains: Chains) -> list[Alternatives]:
    match op:
        case ops.Chain():
            return chains.dispatches(op)
        case ops.Embed():
            return [(tokens.embed(op, shard, chains),) for shard in chains.shards.split((op.weight,))]
        case ops.Convolve():
            return [(_convolve(op, chains),)]
        case ops.InstanceNorm() | ops.Pool():
            return [(_moments(op, chains),)]
        case ops.Append():
            return [(_append(op),)]
        case ops.GroupNorm():
            return [(launch,) for launch in _group_norm(op, chains)]
        case ops.DynamicRange():
            return [(_dynamic_range(op),)]
        case ops.Attend():
            return [(attention.attend(op, chains.tuning),)]
        case ops.AttentionMap():
            return [(launch,) for launch in attention.attention_map(op)]
        case ops.Warp():
            return [(attention.warp(op),)]
        case ops.Experts():
            return [(experts(op, shard, chains),) for shard in chains.shards_of(op.linear)]
        case ops.Mix():
            return [(mix(op),)]
        case ops.Sample():
            return [(tokens.sample(op),)]
        case ops.Candidates():
            return [(tokens.candidates(op),)]
        case ops.BeamStep():
            return [(tokens.beam_step(op),)]
        case ops.LstmStep():
            return [(_lstm_step(op),)]
        case ops.Transduce():
            return [(tokens.transduce(op),)]
        case ops.Level() | ops.Spectrum() | ops.Lstm():
            raise TypeError(f"only the CPU has {ops.describe(op)}")


def _joined(chain: ops.Chain, op: ops.Op, chains: Chains) -> Stage | None:
    """Returns one stage for a query projection and its attention, or for an LM head and greedy sampling; or None."""
    shard = _only_shard(chain, chains)
    if shard and isinstance(op, ops.Attend) and not (chain.activation or op.out.rows.beams):  # no kernel joins those
        return Stage([chain, op], [(attention.attend_with_query(chain, shard, op, chains),)])
    if shard and isinstance(op, ops.Sample) and not (op.edges or op.draws):
        summaries = chain.out.like(4 * -(-shard.rows // SUMMARY_TOKENS))  # a quad for each group's best logit
        sample = tokens.from_summaries(tokens.sample(op), summaries)
        return Stage([chain, op], [chains.summarised(chain, shard, summaries), (sample,)])
    return None


def _only_shard(chain: ops.Chain, chains: Chains) -> Shard | None:
    """Returns the chain's matrix, if it is one shard in a decoder step with no gate, residual or store; else None."""
    if not chain.linear or chain.out.rows.dense or chain.linear.gate or chain.residual or chain.store:
        return None
    first, *others = chains.shards_of(chain.linear)
    return None if others else first


def _with_next_input(stages: list[Stage], outputs: Sequence[ops.Tensor], chains: Chains) -> list[Stage]:
    """Makes sampling embed its token for the next step, so that only a run's first step begins with a lookup."""
    first, last = stages[0], stages[-1]
    embed = first.ops[0]
    sample = last.ops[-1]
    if not (isinstance(embed, ops.Embed) and isinstance(sample, ops.Sample) and first.rows is last.rows):
        return stages
    shard, *others = chains.shards.split((embed.weight,))
    if others or embed.out in outputs or embed.out in last.ops[0].reads:
        return stages  # sampling can bind only one shard, and must not overwrite an embedding that is still needed
    (launch,) = last.dispatches[-1]
    looping = Stage([*last.ops, embed], [*last.dispatches[:-1], (tokens.then_embedding(launch, embed, shard, chains),)])
    return [replace(first, is_first_step_only=True), *stages[1:-1], looping]


def _convolve(op: ops.Convolve, chains: Chains) -> Launch:
    filters = op.filters
    taps, band_taps, depth, _ = filters.kernel.shape
    span = math.gcd(op.bands, 4)  # a thread's bands
    constants = {
        **dict(zip(("MIDDLE", "START", "END"), op.window_columns, strict=True)),
        "THREADS": THREADS,
        "TAPS": taps,
        "BAND_TAPS": band_taps,
        "BAND_STRIDE": filters.band_stride,
        "DILATION": filters.dilation,
        "IN_BANDS": op.in_bands,
        "BANDS": op.bands,
        "SPAN": span,
        "INPUT": "f32" if filters.in_channels == 1 else "vec4f",
        "IN_LOADS": -(-filters.in_channels // 4),
        "MIXES_CHANNELS": depth > 1,
        "QUADS": filters.channels // 4,
        "FIRST_BIAS": filters.kernel.size // 4,
        "ACTIVATION": filters.activation or "",
    }
    buffers: dict[str, Resource] = {"source": op.source, "out": op.out}
    buffers["kernel_and_bias"] = chains.vectors.kernel_and_bias(filters)
    groups = -(-op.out.width // (4 * span * THREADS))
    work = 2.0 * MEMORY_BOUND * op.bands * filters.kernel.size
    return Launch("convolve", constants, buffers, op.out.rows, groups=groups, work=work)


def _lstm_step(op: ops.LstmStep) -> Launch:
    quads = op.out.width // 4
    buffers: dict[str, Resource] = {"source": op.source, "recurrent": op.recurrent, "cells": op.cells, "out": op.out}
    constants = {"THREADS": THREADS, "QUADS": quads}
    return Launch("lstm_step", constants, buffers, op.out.rows, groups=-(-quads // THREADS))


def _append(op: ops.Append) -> Launch:
    widths = {"SOURCE_QUADS": op.source.width, "KEPT": op.kept, "NEW_QUADS": op.new.width, "QUADS": op.out.width}
    constants = {"THREADS": THREADS, **{name: width // 4 for name, width in widths.items()}}
    buffers = {"source": op.source, "added": op.new, "gates": op.gates, "out": op.out}
    return Launch("append", constants, buffers, op.out.rows, groups=-(-op.out.width // (4 * THREADS)))


def _moments(op: ops.InstanceNorm | ops.Pool, chains: Chains) -> Launch:
    quads = op.source.width // 4
    constants = {**chains.tuning.lane_sum(THREADS, lanes=THREADS), "QUADS": quads}
    if isinstance(op, ops.Pool):
        constants |= {"POOL": True, "DEVIATION": op.has_deviation, "OUT_QUADS": op.out.width // 4}
    elif op.epsilon is not None:
        constants |= {"DEVIATION": True, "EPSILON": op.epsilon}
    return Launch("moments", constants, {"source": op.source, "out": op.out}, op.sequences, groups=quads)


def _group_norm(op: ops.GroupNorm, chains: Chains) -> list[Launch]:
    sizes = {"QUADS": op.source.width // 4, "EPSILON": op.epsilon}
    by_row, by_sequence = op.source.like(4), op.source.like(4)  # a quad that holds a mean and a variance
    factors = Vector(np.concatenate([op.weight, op.bias]))
    to_apply: dict[str, Resource] = {"sequences": by_sequence, "weight_and_bias": factors}
    rows = Launch("group_norm", sizes, {"source": op.source, "out": by_row}, op.out.rows)
    sequences = Launch("group_norm", {"SEQUENCES": True}, {"source": by_row, "out": by_sequence}, op.sequences)
    apply = replace(rows, constants=sizes | {"APPLY": True}, buffers={"source": op.source, "out": op.out, **to_apply})
    # `lanes` threads share each sum. A sequence's is over all of its rows, so it gets more than a row's.
    return [chains.by_rows(rows, ROW_LANES), chains.by_rows(sequences, lanes=64), chains.by_rows(apply, ROW_LANES)]


def _dynamic_range(op: ops.DynamicRange) -> Launch:
    constants = {"QUADS": op.source.width // 4, "DEPTH": op.depth, "SCALE": op.scale, "SHIFT": op.shift}
    return Launch("dynamic_range", constants, {"source": op.source, "out": op.out}, op.sequences)
