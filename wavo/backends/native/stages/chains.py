"""The stages that multiply by matrices, each of which ties three routines together."""

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from wavo.backends.native.compiler import address_of
from wavo.backends.native.kernels.chain import Chain
from wavo.backends.native.kernels.experts import Experts
from wavo.backends.native.kernels.parts.blocks import GROUP, Layout
from wavo.backends.native.kernels.parts.epilogue import Epilogue
from wavo.backends.native.kernels.parts.tensor_types import WITH_MINIMUM
from wavo.backends.native.kernels.prepare import Inputs, Prepare
from wavo.backends.native.kernels.product import Product
from wavo.backends.native.panels import weights_of
from wavo.backends.native.stages.stage import Argument, Machine, Slots, Split, Stage
from wavo.backends.native.targets import Target
from wavo.graph import ops
from wavo.graph.weights import Weight

_TASKS_PER_THREAD = 16  # so that the last to finish keeps the others waiting for little
_MOST_TASK_WORK = 1 << 27  # multiply-adds; a task cannot be interrupted
_MEMORY_BOUND = 4  # a weight that is read for one row takes as long as this many multiply-adds


def chain_stage(op: ops.Chain, machine: Machine) -> Stage:
    weights, linear, norm = weights_of(op, machine.target), op.linear, op.norm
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
        "turn_table": op.store.rotary.table if op.store and op.store.rotary else None,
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
    weights, experts, gate = weights_of(op, machine.target), op.scores.width, op.linear.gate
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
    columns, has_residual = op.out.width + cache_width, op.residual is not None
    return Epilogue(columns, lanes, op.activation, has_residual, cache_width, cache_head, rotary_head, turned)


def _panel_list(
    machine: Machine, weights: list[tuple[Weight, Layout]], inputs: Inputs, is_gated: bool
) -> NDArray[np.int64]:
    """[panels, one or with a gate two, the fields of the chain kernel's Panel]"""
    lists, first_column, width = [], 0, machine.target.panel
    for weight, layout in weights:
        rows = np.arange(0, weight.rows, width)
        product = np.full(len(rows), address_of(Product(layout, inputs), machine.target))
        addresses = machine.panels[weight, layout].ctypes.data + rows * layout.row_bytes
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
    blocks, work = -(-count // block_rows), row_work * max(count, _MEMORY_BOUND)
    wanted = max(_TASKS_PER_THREAD * threads, work // _MOST_TASK_WORK)
    block_tasks = max(min(-(-wanted // blocks), panels), 1)
    return Split(blocks * block_tasks, {"block_rows": block_rows, "block_tasks": block_tasks})
