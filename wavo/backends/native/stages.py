"""Turns each op into a stage: a kernel, its arguments, and how its work is cut into tasks."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wavo.backends.native.compiler import address_of
from wavo.backends.native.kernels.attention_rounded import TILES, AttentionRounded
from wavo.backends.native.kernels.attention_row import AttentionRow
from wavo.backends.native.kernels.attention_tile import AttentionMap, AttentionTile
from wavo.backends.native.kernels.beam_step import BeamStep
from wavo.backends.native.kernels.chain import Chain, Epilogue
from wavo.backends.native.kernels.embed import Embed
from wavo.backends.native.kernels.experts import Experts, Mix
from wavo.backends.native.kernels.norms import DynamicRange, GroupNorm
from wavo.backends.native.kernels.parts import caches
from wavo.backends.native.kernels.parts.blocks import GROUP, Layout
from wavo.backends.native.kernels.parts.tensor_types import WITH_MINIMUM
from wavo.backends.native.kernels.prepare import Inputs, Prepare
from wavo.backends.native.kernels.product import Product
from wavo.backends.native.kernels.sample import Candidates, Sample
from wavo.backends.native.kernels.vad import Level, Lstm, Spectrum
from wavo.backends.native.kernels.warp import Warp
from wavo.backends.native.language.control import Kernel
from wavo.backends.native.memory import weights_of
from wavo.backends.native.targets import Target
from wavo.graph import ops
from wavo.graph.rows import Rows
from wavo.graph.weights import Bytes, Weight

# An op as the threads see it: a kernel, its arguments, and how its work is cut into tasks.


class Slots(NamedTuple):
    """Stands for the number of slots that lie between a cache's heads."""

    cache: ops.Cache


Argument = int | NDArray[Any] | ops.Tensor | ops.Cache | Slots | None


class Split(NamedTuple):
    tasks: int
    arguments: Mapping[str, int] = {}


@dataclass(frozen=True)
class Stage:
    kernel: Kernel
    rows: Rows  # the kernel gets their `table` and `count`
    arguments: Mapping[str, Argument]
    split: Callable[[int], Split]  # given the count; stages that share one have it called once


@dataclass(frozen=True)
class Machine:
    """What stages are made for."""

    target: Target
    threads: int
    packed_weights: Mapping[tuple[Weight, Layout], Bytes]


@functools.cache
def by_rows(task_rows: int, tasks_each: int = 1) -> Callable[[int], Split]:
    return lambda count: Split(-(-count // task_rows) * tasks_each)


# Chooses the kernel and arguments for each op.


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
    rows = op.out.rows
    arguments = dict[str, Argument](out=op.out)
    match op:
        case ops.Chain(store=ops.Store(cache=ops.Cache(is_compact=True) as cache)):
            arguments |= {"source": op.source, "cache": cache, "slots": Slots(cache)}
            kernel = caches.StoreCompact(cache.width, cache.head_size or cache.width)
            return Stage(kernel, rows, arguments, by_rows(caches.TASK_ROWS))
        case ops.Chain():
            return chain_stage(op, machine)
        case ops.Embed():
            ((weight, layout),) = weights_of(op, machine.target)
            arguments["panels"] = machine.packed_weights[weight, layout]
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
        case ops.Sample():
            arguments |= {"source": op.source, "edges": op.edges, "draws": op.draws}
            pick = Sample(op.source.width, op.end_tokens, bool(op.edges), bool(op.draws))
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
            arguments["panels"] = machine.packed_weights[weight, layout]
            return Stage(Lstm(weight.width), rows, arguments, by_rows(ops.UNLIMITED))


def is_rounded(op: ops.Attend, target: Target) -> bool:
    """Whether it is an encoder's plain, full attention, on a processor that multiplies integers faster than floats."""
    heads = op.heads
    is_plain = op.sinks is None and heads == ops.Heads(heads.count, heads.kv_count, heads.size, heads.scale)
    return target.has_integer_products and op.out.rows.dense and is_plain and not op.cache.is_compact


def _attention(op: ops.Attend | ops.AttentionMap, target: Target) -> Stage:
    heads = op.heads
    is_compact = op.cache.is_compact
    arguments: dict[str, Argument] = {"source": op.source, "out": op.out, "cache": op.cache, "slots": Slots(op.cache)}
    kernel: Kernel
    if isinstance(op, ops.AttentionMap):
        kernel = AttentionMap(heads, is_compact, op.out.width)
        task_rows = target.panel
        tasks = 1
        arguments |= {"first_head": op.summed.start, "stop_head": op.summed.stop}
    elif is_rounded(op, target):
        kernel = AttentionRounded(heads)
        task_rows = TILES * target.panel
        tasks = heads.count
    elif op.out.rows.dense:
        kernel = AttentionTile(heads, is_compact, op.sinks is not None)
        task_rows = target.panel
        tasks = heads.count
        arguments["sinks"] = op.sinks
    else:
        kernel = AttentionRow(heads, is_compact, op.sinks is not None, op.lineage is not None)
        task_rows = 1
        tasks = heads.count
        arguments |= {"sinks": op.sinks, "lineage": op.lineage}
    return Stage(kernel, op.out.rows, arguments, by_rows(task_rows, tasks))


def _spectrum(op: ops.Spectrum, target: Target) -> Stage:
    size, bits = len(op.window), len(op.window).bit_length() - 1
    tables: dict[str, Argument] = {
        "window": op.window,
        "order": np.array([int(f"{index:0{bits}b}"[::-1], 2) for index in range(size)], np.int64),
        "roots": np.exp(-2j * np.pi * np.arange(size // 2) / size).astype(np.complex64),
    }
    kernel = Spectrum(size, op.hop, op.out.width)
    return Stage(kernel, op.out.rows, {"source": op.source, "out": op.out, **tables}, by_rows(target.panel))


# The stages that multiply by matrices, each of which ties three routines together.

_TASKS_PER_THREAD = 16  # so that the last to finish keeps the others waiting for little
_MOST_TASK_WORK = 1 << 27  # multiply-adds; a task cannot be interrupted
_MEMORY_BOUND = 4  # a weight that is read for one row takes as long as this many multiply-adds


def chain_stage(op: ops.Chain, machine: Machine) -> Stage:
    weights = weights_of(op, machine.target)
    linear = op.linear
    norm = op.norm
    inputs = _inputs(op.in_width, weights)
    source_cache = op.source if isinstance(op.source, ops.Cache) else None
    head_size = (source_cache and source_cache.head_size) or op.source.width
    normalising = (norm.epsilon, norm.centred, norm.bias is not None) if norm else (None, False, False)
    prepare = Prepare(inputs, op.source.width, head_size, op.taps, *normalising)
    gate, bias = (linear.gate, linear.bias) if linear else (None, None)
    kernel = Chain(inputs, _epilogue(op, machine.target), linear is not None, bias is not None, gate)
    panels = _panel_list(machine, weights, inputs, is_gated=gate is not None)
    arguments: dict[str, Argument] = {
        "prepare": address_of(prepare, machine.target),
        "source": op.source,
        "source_slots": source_cache and Slots(source_cache),
        "norm_weight": norm.weight_and_bias if norm else None,
        "panels": panels,
        "panel_count": len(panels),
        "bias": bias,
        "residual": op.residual,
        "rope_table": op.store.rotary.table if op.store and op.store.rotary else None,
        "cache": op.store.cache if op.store else None,
        "cache_slots": Slots(op.store.cache) if op.store else None,
        "out": op.out,
    }
    row_work = op.in_width * (linear.columns if linear else _MEMORY_BOUND)
    split = _splitter(
        machine.target.tile_rows, machine.threads, inputs.block_rows(machine.target), len(panels), row_work
    )
    return Stage(kernel, op.out.rows, arguments, split)


def experts_stage(op: ops.Experts, machine: Machine) -> Stage:
    """The tasks of an expert that no row chose end at once."""
    weights = weights_of(op, machine.target)
    experts = op.scores.width
    gate = op.linear.gate
    inputs = _inputs(op.in_width, weights)
    kernel = Experts(inputs, experts, op.chosen, op.source.width == op.in_width, op.width, gate, op.limit)
    prepare = Prepare(inputs, op.in_width, op.in_width, None, None, centred=False, has_norm_bias=False)
    parts = min(-(-_TASKS_PER_THREAD * machine.threads // op.chosen), op.width // machine.target.panel)
    arguments: dict[str, Argument] = {
        "parts": parts,
        "prepare": address_of(prepare, machine.target),
        "source": op.source,
        "scores": op.scores,
        "panels": _panel_list(machine, weights, inputs, is_gated=gate is not None),
        "bias": op.linear.bias,
        "out": op.out,
    }
    return Stage(kernel, op.out.rows, arguments, lambda count: Split(experts * parts))


def _inputs(width: int, weights: list[tuple[Weight, Layout]]) -> Inputs:
    return Inputs(
        -(-width // GROUP) * GROUP,
        is_integer=any(layout.in_pairs for _, layout in weights),
        has_sums=any(layout.type.name in WITH_MINIMUM for _, layout in weights),
    )


def _epilogue(op: ops.Chain, target: Target) -> Epilogue:
    cache, rotary = (op.store.cache, op.store.rotary) if op.store else (None, None)
    cache_width, cache_head = (cache.width, cache.head_size or cache.width) if cache else (0, 0)
    rotary_head, turned = (rotary.head_size, 2 * len(rotary.frequencies)) if rotary else (0, 0)
    edges = [weight.rows for weight in op.linear.weights] if op.linear else []
    lanes = math.gcd(target.lanes, op.out.width, cache_head, rotary_head, *edges)
    columns = op.out.width + cache_width
    has_residual = op.residual is not None
    return Epilogue(columns, lanes, op.activation, has_residual, cache_width, cache_head, rotary_head, turned)


def _panel_list(
    machine: Machine, weights: list[tuple[Weight, Layout]], inputs: Inputs, is_gated: bool
) -> NDArray[np.int64]:
    """[panels, one or with a gate two, the fields of the chain kernel's Panel]"""
    lists = []
    first_column = 0
    width = machine.target.panel
    for weight, layout in weights:
        rows = np.arange(0, weight.rows, width)
        product = np.full(len(rows), address_of(Product(layout, inputs), machine.target))
        addresses = machine.packed_weights[weight, layout].ctypes.data + rows * layout.row_bytes
        lists.append(np.stack([product, addresses, first_column + rows, np.minimum(weight.rows - rows, width)], 1))
        first_column += weight.rows
    if not lists:
        return np.zeros(0, np.int64)
    return np.stack(lists, axis=1) if is_gated else np.concatenate(lists)[:, None]


@functools.cache
def _splitter(*sizes: int) -> Callable[[int], Split]:
    return functools.partial(_split, *sizes)


def _split(tile: int, threads: int, most_rows: int, panels: int, row_work: int, count: int) -> Split:
    blocks = -(-count // most_rows)
    block_rows = -(-count // (blocks * tile)) * tile
    blocks = -(-count // block_rows)
    work = row_work * max(count, _MEMORY_BOUND)
    wanted = max(_TASKS_PER_THREAD * threads, work // _MOST_TASK_WORK)
    block_tasks = max(min(-(-wanted // blocks), panels), 1)
    return Split(blocks * block_tasks, {"block_rows": block_rows, "block_tasks": block_tasks})
