"""Turns each op into a stage: a kernel, its arguments, and how its work is cut into tasks."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wavo.backends.native.compiler import address_of
from wavo.backends.native.kernels import append
from wavo.backends.native.kernels.attention_rounded import TILES, AttentionRounded
from wavo.backends.native.kernels.attention_row import AttentionRow
from wavo.backends.native.kernels.attention_tile import AttentionMap, AttentionTile
from wavo.backends.native.kernels.beam_step import BeamStep
from wavo.backends.native.kernels.chain import Chain, Epilogue
from wavo.backends.native.kernels.convolve import TASK_POSITIONS, Convolve
from wavo.backends.native.kernels.embed import Embed
from wavo.backends.native.kernels.experts import Experts, Mix
from wavo.backends.native.kernels.norms import DynamicRange, GroupNorm, InstanceNorm, Pool
from wavo.backends.native.kernels.parts import caches
from wavo.backends.native.kernels.parts.blocks import GROUP, Layout
from wavo.backends.native.kernels.parts.tensor_types import WITH_MINIMUM
from wavo.backends.native.kernels.prepare import Inputs, Prepare
from wavo.backends.native.kernels.product import Product
from wavo.backends.native.kernels.sample import Candidates, Sample
from wavo.backends.native.kernels.transducer import LstmStep, Transduce
from wavo.backends.native.kernels.vad import Level, Lstm, Spectrum
from wavo.backends.native.kernels.warp import Warp
from wavo.backends.native.language.control import Kernel
from wavo.backends.native.memory import weights_of
from wavo.backends.native.targets import Target
from wavo.graph import ops
from wavo.graph.rows import Rows
from wavo.graph.weights import Bytes, Weight

_TASKS_PER_THREAD = 16  # many small tasks, so that the last thread to finish does not keep the others waiting long
_MAX_TASK_WORK = 1 << 27  # multiply-adds in a task; limited because a task cannot be interrupted
_READ_COST = 4  # reading a weight from memory takes as long as this many multiply-adds


class Slots(NamedTuple):
    """An argument that stands for the number of slots allocated to each head of a cache."""

    cache: ops.Cache


Argument = int | NDArray[Any] | ops.Tensor | ops.Cache | Slots | None


class Split(NamedTuple):
    tasks: int
    arguments: Mapping[str, int] = {}  # the kernel's arguments that depend on how the work was split


@dataclass(frozen=True)
class Stage:
    kernel: Kernel
    rows: Rows  # passed to the kernel as `table` and `count`
    arguments: Mapping[str, Argument]  # by the names of the parameters of the kernel's `write`
    split: Callable[[int], Split]  # takes the number of rows; called once for all the stages that share it


@dataclass(frozen=True)
class Machine:
    """The parts of a back end that a stage depends on."""

    target: Target
    threads: int
    packed_weights: Mapping[tuple[Weight, Layout], Bytes]


@functools.cache  # so that stages with the same sizes share one function
def _by_rows(task_rows: int, tasks_each: int = 1) -> Callable[[int], Split]:
    return lambda count: Split(-(-count // task_rows) * tasks_each)  # `-(-a // b)` divides and rounds up


@functools.cache
def _by_positions(bands: int) -> Callable[[int], Split]:
    return lambda count: Split(-(-count * bands // TASK_POSITIONS))


def split_compact_stores(fused: Sequence[ops.Op]) -> Iterator[ops.Op]:
    """Gives each store into a compact cache an op of its own."""
    for op in fused:
        # A head's scale depends on all its values, but a chain's task computes only some of them.
        if isinstance(op, ops.Chain) and op.store and op.store.cache.is_compact:
            whole = op.out.like(op.out.width + op.store.cache.width)  # the output and the columns to be stored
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
            return Stage(kernel, rows, arguments, _by_rows(caches.TASK_ROWS))
        case ops.Chain():
            return _chain(op, machine)
        case ops.Embed():
            ((weight, layout),) = weights_of(op, machine.target)
            arguments["panels"] = machine.packed_weights[weight, layout]
            return Stage(Embed(layout, op.out.width, op.scale, op.column), rows, arguments, _by_rows(1))
        case ops.Convolve():
            return _convolve(op)
        case ops.InstanceNorm():
            arguments["source"] = op.source
            return Stage(InstanceNorm(op.out.width, op.epsilon), op.sequences, arguments, _by_rows(1))
        case ops.Pool():
            arguments["source"] = op.source
            return Stage(Pool(op.source.width, op.has_deviation), rows, arguments, _by_rows(1))
        case ops.Append():
            arguments |= {"source": op.source, "new": op.new, "gates": op.gates}
            appending = append.Append(op.source.width, op.kept, op.new.width, op.out.width)
            return Stage(appending, rows, arguments, _by_rows(append.TASK_ROWS))
        case ops.GroupNorm():
            arguments |= {"source": op.source, "weight": op.weight, "bias": op.bias}
            return Stage(GroupNorm(op.out.width, op.epsilon), op.sequences, arguments, _by_rows(1))
        case ops.DynamicRange():
            arguments["source"] = op.source
            dynamic_range = DynamicRange(op.out.width, op.depth, op.scale, op.shift)
            return Stage(dynamic_range, op.sequences, arguments, _by_rows(1))
        case ops.Attend() | ops.AttentionMap():
            return _attention(op, machine.target)
        case ops.Warp():
            arguments |= {"source": op.source, "paths": op.paths}
            warp = Warp(op.source.width, op.smoothing, op.before_peak, op.after_peak, op.sink)
            return Stage(warp, op.sequences, arguments, _by_rows(1))
        case ops.Experts():
            return _experts(op, machine)
        case ops.Mix():
            arguments |= {"source": op.source, "scores": op.scores}
            return Stage(Mix(op.scores.width, op.chosen, op.out.width), rows, arguments, _by_rows(1))
        case ops.Sample():
            arguments |= {"source": op.source, "edges": op.edges, "draws": op.draws}
            sample = Sample(op.source.width, op.end_tokens, bool(op.edges), bool(op.draws))
            return Stage(sample, rows, arguments, _by_rows(1))
        case ops.Candidates():
            arguments |= {"source": op.source, "edges": op.edges}
            return Stage(Candidates(op.source.width, op.count, bool(op.edges)), rows, arguments, _by_rows(1))
        case ops.BeamStep():
            arguments |= {"source": op.source, "searches": op.searches, "edges": op.edges, "lineage": op.lineage}
            return Stage(BeamStep(op.candidates, op.end_tokens, bool(op.edges)), rows, arguments, _by_rows(1))
        case ops.LstmStep():
            arguments |= {"source": op.source, "recurrent": op.recurrent, "cells": op.cells}
            return Stage(LstmStep(op.out.width), rows, arguments, _by_rows(1))
        case ops.Transduce():
            arguments |= {"source": op.source, "durations": op.durations, "edges": op.edges}
            transduce = Transduce(op.blank, op.durations.width, op.max_symbols, bool(op.edges))
            return Stage(transduce, rows, arguments, _by_rows(1))
        case ops.Level():
            arguments |= {"source": op.source, "peak": op.peak}
            level = Level(op.source.width, op.hop, op.lopsided, op.release, op.least, op.target)
            return Stage(level, rows, arguments, _by_rows(ops.UNLIMITED))  # one task does all the rows
        case ops.Spectrum():
            return _spectrum(op, machine.target)
        case ops.Lstm():
            ((weight, layout),) = weights_of(op, machine.target)
            inputs = Inputs(layout.width, is_integer=False, has_sums=False)
            product = address_of(Product(layout, inputs), machine.target)
            arguments |= {"source": op.source, "initial": op.initial, "product": product}
            arguments["panels"] = machine.packed_weights[weight, layout]
            return Stage(Lstm(weight.width), rows, arguments, _by_rows(ops.UNLIMITED))


def is_rounded(op: ops.Attend, target: Target) -> bool:
    """Whether the op runs in 16-bit integers: only an encoder's attention may, and only in its plainest form."""
    heads = op.heads
    has_plain_heads = heads == ops.Heads(heads.count, heads.kv_count, heads.size, heads.scale)
    is_plain = has_plain_heads and op.sinks is None and not op.relative
    is_allowed = op.is_roundable and target.has_integer_products
    return is_allowed and op.out.rows.dense and is_plain and not op.cache.is_compact


def _attention(op: ops.Attend | ops.AttentionMap, target: Target) -> Stage:
    heads = op.heads
    is_compact = op.cache.is_compact
    arguments: dict[str, Argument] = {"source": op.source, "out": op.out, "cache": op.cache, "slots": Slots(op.cache)}
    kernel: Kernel
    tasks = heads.count  # for each `task_rows` rows
    if isinstance(op, ops.AttentionMap):
        kernel = AttentionMap(heads, is_compact, op.out.width)
        task_rows = target.panel
        tasks = 1  # one task sums all the heads
        arguments |= {"first_head": op.summed.start, "stop_head": op.summed.stop}
    elif is_rounded(op, target):
        kernel = AttentionRounded(heads)
        task_rows = TILES * target.panel
    elif op.out.rows.dense:  # many rows of each sequence, as in a prompt
        relative = op.relative
        kernel = AttentionTile(heads, is_compact, op.sinks is not None, relative.reach if relative else None)
        task_rows = target.panel
        arguments |= {
            "sinks": op.sinks,
            "embeddings": relative.embeddings if relative else None,
            "embedding_slots": Slots(relative.embeddings) if relative else None,
            "position_bias": relative.bias if relative else None,
        }
    else:
        kernel = AttentionRow(heads, is_compact, op.sinks is not None, op.lineage is not None)
        task_rows = 1
        arguments |= {"sinks": op.sinks, "lineage": op.lineage}
    return Stage(kernel, op.out.rows, arguments, _by_rows(task_rows, tasks))


def _convolve(op: ops.Convolve) -> Stage:
    filters = op.filters
    kernel = Convolve(
        taps=filters.kernel.shape[0],
        band_taps=filters.kernel.shape[1],
        band_stride=filters.band_stride,
        dilation=filters.dilation,
        in_bands=op.in_bands,
        bands=op.bands,
        in_channels=filters.in_channels,
        channels=filters.channels,
        is_depthwise=filters.is_depthwise,
        activation=filters.activation,
        window_columns=op.window_columns,
    )
    arguments: dict[str, Argument] = {
        "source": op.source,
        "zeros": np.zeros(filters.in_channels, np.float32),
        "kernel": filters.kernel,
        "bias": filters.bias,
        "out": op.out,
    }
    return Stage(kernel, op.out.rows, arguments, _by_positions(op.bands))


def _spectrum(op: ops.Spectrum, target: Target) -> Stage:
    size = len(op.window)
    bits = size.bit_length() - 1
    tables: dict[str, Argument] = {
        "window": op.window,
        "order": np.array([int(f"{index:0{bits}b}"[::-1], 2) for index in range(size)], np.int64),  # bit reversal
        "roots": np.exp(-2j * np.pi * np.arange(size // 2) / size).astype(np.complex64),  # of unity, for the FFT
    }
    kernel = Spectrum(size, op.hop, op.out.width)
    return Stage(kernel, op.out.rows, {"source": op.source, "out": op.out, **tables}, _by_rows(target.panel))


def _chain(op: ops.Chain, machine: Machine) -> Stage:
    """The stage of a chain. Its kernel calls two other routines, `Prepare` and `Product`, by their addresses."""
    weights = weights_of(op, machine.target)
    linear = op.linear
    norm = op.norm
    inputs = _inputs(op.in_width, weights)
    source_cache = op.source if isinstance(op.source, ops.Cache) else None
    head_size = (source_cache and source_cache.head_size) or op.source.width
    epsilon = norm.epsilon if norm else None
    centred = norm is not None and norm.centred
    has_norm_bias = norm is not None and norm.bias is not None
    prepare = Prepare(inputs, op.source.width, head_size, op.taps, epsilon, centred, has_norm_bias)
    gate = linear.gate if linear else None
    bias = linear.bias if linear else None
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
    # A chain with no matrix is costed as one read of each input value.
    row_work = op.in_width * (linear.columns if linear else _READ_COST)  # multiply-adds for each row
    max_rows = inputs.block_rows(machine.target)
    split = _splitter(machine.target.tile_rows, machine.threads, max_rows, len(panels), row_work)
    return Stage(kernel, op.out.rows, arguments, split)


def _experts(op: ops.Experts, machine: Machine) -> Stage:
    """The stage of a layer's experts. Every expert gets tasks, which end at once if no row chose that expert."""
    weights = weights_of(op, machine.target)
    experts = op.scores.width
    gate = op.linear.gate
    inputs = _inputs(op.in_width, weights)
    kernel = Experts(inputs, experts, op.chosen, op.source.width == op.in_width, op.width, gate, op.limit)
    prepare = Prepare(inputs, op.in_width, op.in_width, taps=None, epsilon=None, centred=False, has_norm_bias=False)
    # One row gives work to only `chosen` experts, whose tasks must fill the threads. A task has at least a panel.
    parts = min(-(-_TASKS_PER_THREAD * machine.threads // op.chosen), op.width // machine.target.panel)
    arguments: dict[str, Argument] = {
        "parts": parts,  # tasks for each expert, which share out its panels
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
        -(-width // GROUP) * GROUP,  # padded with zeros to whole groups: values that are multiplied under one scale
        is_integer=any(layout.in_pairs for _, layout in weights),
        has_sums=any(layout.type.name in WITH_MINIMUM for _, layout in weights),  # a minimum needs the inputs' sums
    )


def _epilogue(op: ops.Chain, target: Target) -> Epilogue:
    cache_width = op.store.cache.width if op.store else 0
    cache_head = (op.store.cache.head_size or cache_width) if op.store else 0
    rotary = op.store.rotary if op.store else None
    rotary_head = rotary.head_size if rotary else 0
    rotated = 2 * len(rotary.frequencies) if rotary else 0  # values at the front of each head that RoPE rotates
    weight_rows = [weight.rows for weight in op.linear.weights] if op.linear else []
    lanes = math.gcd(target.lanes, op.out.width, cache_head, rotary_head, *weight_rows)  # so no vector crosses an edge
    columns = op.out.width + cache_width
    has_residual = op.residual is not None
    return Epilogue(columns, lanes, op.activation, has_residual, cache_width, cache_head, rotary_head, rotated)


def _panel_list(
    machine: Machine, weights: list[tuple[Weight, Layout]], inputs: Inputs, is_gated: bool
) -> NDArray[np.int64]:
    """Lists the panels, each `Target.panel` rows of a weight, as [panels, 2 if gated else 1, `chain.Panel` fields]."""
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


@functools.cache  # so that stages with the same sizes share one function
def _splitter(*sizes: int) -> Callable[[int], Split]:
    return functools.partial(_split, *sizes)


def _split(tile_rows: int, threads: int, max_rows: int, panels: int, row_work: int, count: int) -> Split:
    """Splits `count` rows into blocks of whole tiles, and shares the panels out among each block's tasks."""
    blocks = -(-count // max_rows)  # `max_rows` is whole tiles, so rounding up below leaves no block empty
    block_rows = -(-count // (blocks * tile_rows)) * tile_rows
    work = row_work * max(count, _READ_COST)  # with few rows, reading the weights takes longer than multiplying
    wanted = max(_TASKS_PER_THREAD * threads, work // _MAX_TASK_WORK)  # tasks in all
    block_tasks = max(min(-(-wanted // blocks), panels), 1)
    return Split(blocks * block_tasks, {"block_rows": block_rows, "block_tasks": block_tasks})
