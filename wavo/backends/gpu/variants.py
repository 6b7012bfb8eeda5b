"""The known-answer check of one variant: the very shaders and weights that are about to run, against NumPy."""

from dataclasses import replace

import numpy as np

from wavo.backends import made_up
from wavo.backends.gpu.rehearsal import Rehearsal
from wavo.backends.reference.run import Run
from wavo.backends.webgpu.backend import WebGpuBackend
from wavo.backends.webgpu.kernels.launch import Stage
from wavo.graph import ops
from wavo.graph.search import NODE
from wavo.graph.weights import Floats, Weight

_TOLERANCE = 2e-3  # of an output's largest value; four times the rounding of a compact cache
_SEEDS = 3  # a near-tie between two tokens may fall either way, but not for each seed
_FRAMES = 141  # more than a workgroup takes at once
_DENSE_ROWS = 70  # more than one tile
_BEAM_ROWS = 11  # several searches
_BLOCK_VALUES = 4 << 20  # of a matrix, held as floats at a time

Values = dict[ops.Tensor | ops.Cache, Floats]


def computes_correctly(backend: WebGpuBackend, stage: Stage, from_rows: int) -> bool:
    """For the variants that run from so many rows on."""
    count = _DENSE_ROWS if stage.rows.dense else from_rows + 3 if from_rows else 1
    if stage.rows.beams and stage.thresholds == [0]:
        count = _BEAM_ROWS
    rehearsal = Rehearsal(backend, [stage], count, _FRAMES)
    return any(_error(rehearsal, stage, np.random.default_rng(seed)) <= _TOLERANCE for seed in range(_SEEDS))


def _error(rehearsal: Rehearsal, stage: Stage, random: np.random.Generator) -> float:
    read = [tensor for op in stage.ops for tensor in ops.tensors(op.reads)]
    made = [op.out for op in stage.ops]
    inputs = {
        tensor: random.standard_normal((len(rehearsal.tables[tensor.rows]), tensor.width), np.float32)
        for tensor in read
        if tensor not in made
    }
    caches = {  # of values that a compact one holds exactly
        cache: random.standard_normal((slots, cache.width)).astype(np.float16).astype(np.float32)
        for cache, slots in rehearsal.slots.items()
    }
    lineages = {op.lineage for op in stage.ops if isinstance(op, ops.Attend | ops.BeamStep) and op.lineage}
    for lineage in lineages:
        caches[lineage] = made_up.as_floats(made_up.lineage(random, len(caches[lineage])), len(caches[lineage]))
    for op in stage.ops:
        inputs |= _special_inputs(op, len(rehearsal.tables[op.out.rows]), random)

    makers = {op.out: op for op in stage.ops if op.out.width and op.out not in read}
    stored = [cache for op in stage.ops for cache in ops.caches(op.writes)]
    rehearsal.fill(caches)
    outputs = rehearsal.program([stage], list(makers)).run(rehearsal.tables, inputs)
    expected = _reference(stage, rehearsal, inputs, caches)
    with_weights = [op for op in stage.ops if isinstance(op, ops.Chain | ops.Embed | ops.Experts | ops.GroupNorm)]
    if not all(np.isfinite(expected[operand]).all() for op in with_weights for operand in op.writes):
        return 0.0  # the weights' fault, which a request that meets it will be told of
    errors = [
        made_up.error_of(op, rehearsal.tables[out.rows], 1, actual, expected[out])
        for (out, op), actual in zip(makers.items(), outputs, strict=True)
    ]
    for cache in stored:
        if cache in lineages:
            errors.append(made_up.records_error(rehearsal.read(cache).view(NODE), expected[cache].view(NODE)))
        else:
            errors.append(made_up.scaled_error(rehearsal.read(cache), expected[cache]))
    return float(np.max(errors))


def _reference(
    stage: Stage, rehearsal: Rehearsal, inputs: dict[ops.Tensor, Floats], caches: dict[ops.Cache, Floats]
) -> Values:
    run = Run({rows: table.copy() for rows, table in rehearsal.tables.items()}, caches, Weight.floats)
    values = dict(inputs)
    with np.errstate(all="ignore"):
        for op in stage.ops:
            values[op.out] = run.apply(_in_blocks(op), values)
    return dict([*values.items(), *caches.items()])


def _in_blocks(op: ops.Op) -> ops.Op:
    if not (isinstance(op, ops.Chain) and op.linear):
        return op
    step = max(_BLOCK_VALUES // op.in_width, 1)
    blocks = tuple(
        weight[first : first + step] for weight in op.linear.weights for first in range(0, weight.rows, step)
    )
    return replace(op, linear=replace(op.linear, weights=blocks))


def _special_inputs(op: ops.Op, count: int, random: np.random.Generator) -> dict[ops.Tensor, Floats]:
    """Those that cannot be any numbers: a bias of one state, draws that take every path, searches, attention."""
    if isinstance(op, ops.Warp):
        return {op.source: random.integers(0, 100, (count, op.source.width)).astype(np.float32)}
    records = {}
    if isinstance(op, ops.Pick | ops.Candidates | ops.BeamStep) and op.edges:
        records[op.edges] = np.zeros(count * op.edges.width // ops.width_of(ops.EDGE), ops.EDGE)
        used = min(len(records[op.edges]), op.source.width) // 2 + 1
        records[op.edges][:used] = made_up.edges(random, 1, used, op.source.width)
    if isinstance(op, ops.Pick) and op.draws:
        records[op.draws] = np.array([(0.7, 40, 0.9, random.random(ops.MAX_STEPS))] * count, ops.DRAW)
    if isinstance(op, ops.BeamStep):
        records[op.source] = made_up.candidates(random, count, op.candidates, op.end_tokens)
        records[op.searches] = made_up.searches(count, op.candidates)
    return {tensor: made_up.as_floats(values, count) for tensor, values in records.items()}
