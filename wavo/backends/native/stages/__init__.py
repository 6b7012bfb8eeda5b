"""Chooses the kernel and arguments for each op."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from wavo.backends.native.compiler import address_of
from wavo.backends.native.kernels import store_compact
from wavo.backends.native.kernels.attention_map import AttentionMap
from wavo.backends.native.kernels.attention_rounded import TILES, AttentionRounded
from wavo.backends.native.kernels.attention_row import AttentionRow
from wavo.backends.native.kernels.attention_tile import AttentionTile
from wavo.backends.native.kernels.beam_step import BeamStep
from wavo.backends.native.kernels.candidates import Candidates
from wavo.backends.native.kernels.dynamic_range import DynamicRange
from wavo.backends.native.kernels.embed import Embed
from wavo.backends.native.kernels.group_norm import GroupNorm
from wavo.backends.native.kernels.level import Level
from wavo.backends.native.kernels.lstm import Lstm
from wavo.backends.native.kernels.mix import Mix
from wavo.backends.native.kernels.pick import Pick
from wavo.backends.native.kernels.prepare import Inputs
from wavo.backends.native.kernels.product import Product
from wavo.backends.native.kernels.spectrum import Spectrum
from wavo.backends.native.kernels.warp import Warp
from wavo.backends.native.language import Kernel
from wavo.backends.native.panels import weights_of
from wavo.backends.native.stages.chains import chain_stage, experts_stage
from wavo.backends.native.stages.stage import Argument, Machine, Slots, Stage, by_rows
from wavo.backends.native.targets import Target
from wavo.graph import ops


def with_compact_stores_apart(fused: Sequence[ops.Op]) -> Iterator[ops.Op]:
    """A head's scale depends on all its values, and a chain's task has only some of them."""
    for op in fused:
        if isinstance(op, ops.Chain) and op.store and op.store.cache.is_compact:
            whole = op.out.like(op.out.width + op.store.cache.width)
            yield replace(op, out=whole, store=None)
            yield ops.Chain(op.out, whole, store=op.store)
        else:
            yield op


def stage_of(op: ops.Op, machine: Machine) -> Stage:
    rows, arguments = op.out.rows, dict[str, Argument](out=op.out)
    match op:
        case ops.Chain(store=ops.Store(cache=ops.Cache(is_compact=True) as cache)):
            arguments |= {"source": op.source, "cache": cache, "slots": Slots(cache)}
            kernel = store_compact.StoreCompact(cache.width, cache.head_size or cache.width)
            return Stage(kernel, rows, arguments, by_rows(store_compact.TASK_ROWS))
        case ops.Chain():
            return chain_stage(op, machine)
        case ops.Embed():
            ((weight, layout),) = weights_of(op, machine.target)
            arguments["panels"] = machine.panels[weight, layout]
            return Stage(Embed(layout, op.out.width, op.scale, op.column), rows, arguments, by_rows(1))
        case ops.GroupNorm():
            arguments |= {"source": op.source, "weight": op.weight, "bias": op.bias}
            return Stage(GroupNorm(op.out.width, op.epsilon), op.sequences, arguments, by_rows(1))
        case ops.DynamicRange():
            arguments["source"] = op.source
            return Stage(DynamicRange(op.out.width, op.depth, op.scale, op.shift), op.sequences, arguments, by_rows(1))
        case ops.Attend() | ops.AttentionMap():
            return _attention(op, machine.target)
        case ops.Warp():
            arguments |= {"source": op.source, "paths": op.paths}
            warp = Warp(op.source.width, op.smoothing, op.before_peak, op.after_peak, op.sink)
            return Stage(warp, op.sequences, arguments, by_rows(1))
        case ops.Experts():
            return experts_stage(op, machine)
        case ops.Mix():
            arguments |= {"source": op.source, "scores": op.scores}
            return Stage(Mix(op.scores.width, op.chosen, op.out.width), rows, arguments, by_rows(1))
        case ops.Pick():
            arguments |= {"source": op.source, "edges": op.edges, "draws": op.draws}
            pick = Pick(op.source.width, op.end_tokens, bool(op.edges), bool(op.draws))
            return Stage(pick, rows, arguments, by_rows(1))
        case ops.Candidates():
            arguments |= {"source": op.source, "edges": op.edges}
            return Stage(Candidates(op.source.width, op.count, bool(op.edges)), rows, arguments, by_rows(1))
        case ops.BeamStep():
            arguments |= {"source": op.source, "searches": op.searches, "edges": op.edges, "lineage": op.lineage}
            return Stage(BeamStep(op.candidates, op.end_tokens, bool(op.edges)), rows, arguments, by_rows(1))
        case ops.Level():
            arguments |= {"source": op.source, "peak": op.peak}
            level = Level(op.source.width, op.hop, op.lopsided, op.release, op.least, op.target)
            return Stage(level, rows, arguments, by_rows(ops.UNLIMITED))
        case ops.Spectrum():
            return _spectrum(op, machine.target)
        case ops.Lstm():
            ((weight, layout),) = weights_of(op, machine.target)
            product = address_of(
                Product(layout, Inputs(layout.width, is_integer=False, has_sums=False)), machine.target
            )
            arguments |= {"source": op.source, "initial": op.initial, "product": product}
            arguments["panels"] = machine.panels[weight, layout]
            return Stage(Lstm(weight.width), rows, arguments, by_rows(ops.UNLIMITED))


def is_rounded(op: ops.Attend, target: Target) -> bool:
    """Whether it is an encoder's plain, full attention, on a processor that multiplies integers faster than floats."""
    heads = op.heads
    is_plain = op.sinks is None and heads == ops.Heads(heads.count, heads.kv_count, heads.size, heads.scale)
    return target.has_integer_products and op.out.rows.dense and is_plain and not op.cache.is_compact


def _attention(op: ops.Attend | ops.AttentionMap, target: Target) -> Stage:
    heads, is_compact = op.heads, op.cache.is_compact
    arguments: dict[str, Argument] = {"source": op.source, "out": op.out, "cache": op.cache, "slots": Slots(op.cache)}
    kernel: Kernel
    if isinstance(op, ops.AttentionMap):
        kernel, task_rows, tasks = AttentionMap(heads, is_compact, op.out.width), target.panel, 1
        arguments |= {"first_head": op.summed.start, "stop_head": op.summed.stop}
    elif is_rounded(op, target):
        kernel, task_rows, tasks = AttentionRounded(heads), TILES * target.panel, heads.count
    elif op.out.rows.dense:
        kernel, task_rows, tasks = AttentionTile(heads, is_compact, op.sinks is not None), target.panel, heads.count
        arguments["sinks"] = op.sinks
    else:
        kernel = AttentionRow(heads, is_compact, op.sinks is not None, op.lineage is not None)
        task_rows, tasks = 1, heads.count
        arguments |= {"sinks": op.sinks, "lineage": op.lineage}
    return Stage(kernel, op.out.rows, arguments, by_rows(task_rows, tasks))


def _spectrum(op: ops.Spectrum, target: Target) -> Stage:
    size, bits = len(op.taper), len(op.taper).bit_length() - 1
    tables: dict[str, Argument] = {
        "taper": op.taper,
        "order": np.array([int(f"{index:0{bits}b}"[::-1], 2) for index in range(size)], np.int64),
        "roots": np.exp(-2j * np.pi * np.arange(size // 2) / size).astype(np.complex64),
    }
    kernel = Spectrum(size, op.hop, op.out.width)
    return Stage(kernel, op.out.rows, {"source": op.source, "out": op.out, **tables}, by_rows(target.panel))
