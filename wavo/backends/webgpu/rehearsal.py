"""Runs a model's own stages on made-up rows, to time them or to check them against NumPy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from wavo.backends import made_up
from wavo.backends.reference.run import Run
from wavo.backends.webgpu.backend import WebGpuBackend
from wavo.backends.webgpu.kernels.launch import Stage
from wavo.backends.webgpu.memory import SLOT_BLOCK, in_whole_blocks, stored_type
from wavo.backends.webgpu.program import StagedProgram
from wavo.graph import ops
from wavo.graph.rows import Rows, Table, packed, spans
from wavo.graph.search import NODE
from wavo.graph.weights import Floats, Weight

_TOLERANCE = 2e-3  # as a fraction of an output's largest value; four times the rounding of a 16-bit cache
_SEEDS = 3  # tries, of which one must pass: a near-tie between two tokens may fail one seed, but not all
_FRAMES = 141  # audio frames in a check: more keys than a workgroup takes at once
_DENSE_ROWS = 70  # rows in a check of the encoder or of prefill: more than one tile
_BEAM_ROWS = 11  # rows in a check of beams: several searches
_WITH_WEIGHTS = ops.Chain | ops.Embed | ops.Convolve | ops.Experts | ops.GroupNorm | ops.Attend
_BLOCK_VALUES = 4 << 20  # the most values of a matrix that NumPy holds as floats at a time


class Rehearsal:
    """Made-up row tables for some stages, and buffers that share only their weights with the model's.

    Every set of rows has `count` rows. Audio comes in chunks of `frames` frames, each with a third as many tokens.
    """

    def __init__(self, backend: WebGpuBackend, stages: Sequence[Stage], count: int, frames: int) -> None:
        self._backend = backend
        self._buffers = backend.buffers.apart()
        self.tables: dict[Rows, Table] = {}
        self.slots: dict[ops.Cache, int] = {}
        lengths = [min(frames, count - first) for first in range(0, count, frames)]
        dense = _dense_rows(lengths)
        steps = _step_rows(count, frames)
        for op in (op for stage in stages for op in stage.ops):
            for tensor in ops.tensors(op.reads + op.writes):
                self.tables[tensor.rows] = dense if tensor.rows.dense else steps
            for cache in ops.caches(op.reads + op.writes):
                is_audio = isinstance(op, ops.Attend | ops.AttentionMap) and op.heads.cross
                slots = int(self.tables[op.out.rows]["audio_end" if is_audio else "end"].max())
                self.slots[cache] = max(self.slots.get(cache, 0), in_whole_blocks(slots))
            if isinstance(op, ops.Attend) and op.relative:
                self.slots[op.relative.embeddings] = in_whole_blocks(op.relative.slots)
            if isinstance(op, ops.LstmStep | ops.Transduce):
                self.tables[op.out.rows] = made_up.transducer_rows(count)
                self.slots |= dict.fromkeys(ops.caches(op.reads + op.writes), in_whole_blocks(2 * count + frames))
            if isinstance(op, ops.SequenceOp):
                # Only Warp reads `audio_end`. Its source has a column for each frame, which limits their number.
                self.tables[op.sequences] = spans(lengths, audio_end=min(frames, op.source.width))
            if isinstance(op, ops.BeamStep):
                self.tables[op.out.rows] = made_up.beam_rows(count, is_under_way=True)
                self.slots[op.lineage] = in_whole_blocks(made_up.beam_slots(count))
            if isinstance(op, ops.Embed):
                self.tables[op.out.rows][op.column] %= op.weight.rows  # keeps each id within the embedding
        for cache, slots in self.slots.items():
            self._buffers.reserve_cache(cache, slots)

    def program(self, stages: Sequence[Stage], outputs: Sequence[ops.Tensor] = ()) -> StagedProgram:
        return StagedProgram(self._backend, self._buffers, stages, outputs)

    def fill(self, caches: Mapping[ops.Cache, Floats]) -> None:
        for cache, values in caches.items():
            stored = values
            if cache.head_size:  # an attention cache lies as [block of slots, quad, slot, 4 values]
                stored = values.reshape(-1, SLOT_BLOCK, cache.width // 4, 4).swapaxes(1, 2)
            self._backend.device.write(self._buffers.caches[cache], stored.astype(stored_type(cache)))

    def read(self, cache: ops.Cache) -> Floats:
        device = self._backend.device
        buffer = self._buffers.caches[cache]
        data = device.results_of(device.submit(device.commands([], results=[(buffer, buffer.size)])))
        stored = np.frombuffer(data, stored_type(cache))
        if cache.head_size:  # undo the layout that `fill` describes
            stored = stored.reshape(-1, cache.width // 4, SLOT_BLOCK, 4).swapaxes(1, 2)
        return stored.reshape(-1, cache.width).astype(np.float32)


def _dense_rows(lengths: Sequence[int]) -> Table:
    rows = packed(lengths)
    rows["audio_start"] = rows["source_start"] = rows["start"]
    rows["audio_end"] = rows["source_end"] = rows["end"]
    rows["source"] -= 1  # so that a convolution meets its padding
    rows["token"] = rows["position"] % 4  # ids that any vocabulary has
    return rows


def _step_rows(count: int, frames: int) -> Table:
    rows = _dense_rows([count])
    history = frames // 3  # earlier tokens that each row sees; the rows' ranges overlap, which saves slots
    rows["start"] = rows["slot"]
    rows["slot"] = rows["position"] = rows["start"] + history
    rows["end"] = rows["slot"] + 1
    rows["fork"] = rows["start"] + history // 2
    rows["audio_start"] = rows["start"] // made_up.BEAMS * frames  # neighbours share audio, as beams do
    rows["audio_end"] = rows["audio_start"] + frames
    return rows


def computes_correctly(backend: WebGpuBackend, stage: Stage, from_rows: int) -> bool:
    """Whether the stage's shaders for `from_rows` rows and more agree with NumPy, on the model's own weights."""
    if stage.rows.beams and stage.thresholds == [0]:  # the same shaders serve any number of rows
        count = _BEAM_ROWS
    elif stage.rows.dense or isinstance(stage.ops[0], ops.Pool):
        count = _DENSE_ROWS
    else:
        count = from_rows + 3 if from_rows else 1  # a little past the threshold; the first variant may be for one row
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
    caches = {  # rounded to float16, so that a 16-bit cache holds them exactly
        cache: random.standard_normal((slots, cache.width)).astype(np.float16).astype(np.float32)
        for cache, slots in rehearsal.slots.items()
    }
    lineages = {op.lineage for op in stage.ops if isinstance(op, ops.Attend | ops.BeamStep) and op.lineage}
    for lineage in lineages:
        caches[lineage] = made_up.as_floats(made_up.lineage(random, len(caches[lineage])), len(caches[lineage]))
    for op in stage.ops:
        inputs |= _special_inputs(op, len(rehearsal.tables[op.out.rows]), random)

    # The stage's outputs, with the op that makes each. An op that only stores to a cache has an `out` of no width.
    makers = {op.out: op for op in stage.ops if op.out.width and op.out not in read}
    stored = [cache for op in stage.ops for cache in ops.caches(op.writes)]
    rehearsal.fill(caches)
    outputs = rehearsal.program([stage], list(makers)).run(rehearsal.tables, inputs)
    expected = _reference(stage, rehearsal, inputs, caches)
    with_weights = [op for op in stage.ops if isinstance(op, _WITH_WEIGHTS)]
    if not all(np.isfinite(expected[operand]).all() for op in with_weights for operand in op.writes):
        return 0.0  # the weights are at fault, not the GPU; a request that meets them gets an error
    errors = [
        made_up.error_of(op, rehearsal.tables[out.rows], steps=1, actual=actual, right=expected[out])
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
) -> dict[ops.Tensor | ops.Cache, Floats]:
    run = Run({rows: table.copy() for rows, table in rehearsal.tables.items()}, caches, Weight.floats)
    values = dict(inputs)
    with np.errstate(all="ignore"):
        for op in stage.ops:
            values[op.out] = run.apply(_in_blocks(op), values)
    return dict([*values.items(), *caches.items()])


def _in_blocks(op: ops.Op) -> ops.Op:
    """Returns the op with its matrices cut into blocks of rows, so that NumPy never decodes a whole one."""
    if not (isinstance(op, ops.Chain) and op.linear):
        return op
    step = max(_BLOCK_VALUES // op.in_width, 1)
    blocks = tuple(
        weight[first : first + step] for weight in op.linear.weights for first in range(0, weight.rows, step)
    )
    return replace(op, linear=replace(op.linear, weights=blocks))


def _special_inputs(op: ops.Op, count: int, random: np.random.Generator) -> dict[ops.Tensor, Floats]:
    """Returns the inputs that cannot be arbitrary numbers: a logit bias, DRAWs, searches, and an attention map."""
    if isinstance(op, ops.Warp):  # whole numbers, whose sums are exact
        return {op.source: random.integers(0, 100, (count, op.source.width)).astype(np.float32)}
    records = {}
    if isinstance(op, ops.TokenOp) and op.edges:
        records[op.edges] = np.zeros(count * op.edges.width // ops.width_of(ops.EDGE), ops.EDGE)
        used = min(len(records[op.edges]), op.source.width) // 2 + 1  # edges in its one state; the rest stay zero
        records[op.edges][:used] = made_up.edges(random, states=1, each=used, tokens=op.source.width)
    if isinstance(op, ops.Sample) and op.draws:
        temperature, top_k, top_p = 0.7, 40, 0.9
        records[op.draws] = np.array([(temperature, top_k, top_p, random.random(ops.MAX_STEPS))] * count, ops.DRAW)
    if isinstance(op, ops.BeamStep):
        records[op.source] = made_up.candidates(random, count, op.candidates, op.end_tokens)
        records[op.searches] = made_up.searches(count, op.candidates)
    return {tensor: made_up.as_floats(values, count) for tensor, values in records.items()}
