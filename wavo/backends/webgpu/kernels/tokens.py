"""The launches that turn tokens into rows, and logits into tokens."""

from dataclasses import replace

from wavo.backends.webgpu.kernels.chains import Chains
from wavo.backends.webgpu.kernels.launch import Launch, Resource
from wavo.backends.webgpu.shader import Constants
from wavo.backends.webgpu.weights import Shard
from wavo.graph import ops, search
from wavo.graph.rows import ADVANCED

_SCORE_LOADS = 10  # scores that a thread loads before it uses any, to hide the memory's latency
_SAMPLING_PASSES = 25  # about how many times a random draw reads a row's probabilities, as it bisects them
_SCORE_WORK = 20.0  # an estimate of the operations for each score in one pass
_SEARCH_CONSTANTS = (
    *("MAX_BEAMS", "MAX_BONUS_TOKENS", "DEAD", "FORBIDDEN"),
    *("NOT_RUN", "GROWING", "OVER", "FAULTY"),
    *("NO_ENDING", "END_TOKEN", "LOOP", "MAX_TOKENS"),
)


def embed(op: ops.Embed, shard: Shard, chains: Chains) -> Launch:
    constants = {**_lookup(op, shard, chains), "FIRST_TOKEN": shard.first_row, "TOKENS": shard.rows}
    constants["COLUMN"] = op.column
    groups = -(-op.out.width // 256)  # a workgroup has 64 threads, of four values each
    return Launch("embed", constants, {"weights": shard, "out": op.out}, op.out.rows, groups=groups)


def sample(op: ops.Sample) -> Launch:
    launch = _ranking("sample", op, is_edited=bool(op.edges or op.draws))
    constants = {**launch.constants, **_advancing(op), "SAMPLED": op.draws is not None}
    work = _SAMPLING_PASSES * launch.work if op.draws else launch.work
    return replace(launch, constants=constants, buffers={**launch.buffers, "draws": op.draws}, work=work)


def candidates(op: ops.Candidates) -> Launch:
    launch = _ranking("candidates", op, is_edited=op.edges is not None)
    return replace(launch, constants={**launch.constants, "COUNT": op.count})


def beam_step(op: ops.BeamStep) -> Launch:
    constants = {
        **_advancing(op),
        **{name: getattr(search, name) for name in _SEARCH_CONSTANTS},
        "CANDIDATES": op.candidates,
        "BIASED": op.edges is not None,
    }
    buffers: dict[str, Resource | None] = {"candidates": op.source, "searches": op.searches, "edges": op.edges}
    return Launch("beam_step", constants, buffers | {"lineage": op.lineage, "out": op.out}, op.out.rows)


def transduce(op: ops.Transduce) -> Launch:
    launch = _ranking("transduce", op, is_edited=op.edges is not None)
    constants = {
        **launch.constants,
        "DURATIONS": op.durations.width,
        "MAX_SYMBOLS": op.max_symbols,
        "MAX_STEPS": ops.MAX_STEPS,
        "NOT_SAMPLED": float(ops.NOT_SAMPLED),
        "ADVANCED": True,  # it writes the row table
    }
    return replace(launch, constants=constants, buffers={**launch.buffers, "durations": op.durations})


def _ranking(kernel: str, op: ops.Sample | ops.Candidates | ops.Transduce, is_edited: bool) -> Launch:
    """Returns a launch that uses `shaders/parts/ranking.wgsl`. If `is_edited`, it works on a copy of the logits."""
    constants: Constants = {
        "TOKENS": op.source.width,
        "NOT_FINITE": float(ops.NOT_FINITE),
        "LOADS": _SCORE_LOADS,
        "EDITED": is_edited,
        "SCORES": "scores" if is_edited else "logits",
        "BIASED": op.edges is not None,
        "STATES": ("fallback_state", "state"),  # edges that begin a key term, then those that go on with one
    }
    scores = op.source.like(op.source.width) if is_edited else None
    buffers = {"logits": op.source, "edges": op.edges, "scores": scores, "out": op.out}
    return Launch(kernel, constants, buffers, op.out.rows, work=_SCORE_WORK * (1 + is_edited) * op.source.width)


def _advancing(op: ops.Sample | ops.BeamStep) -> Constants:
    return {
        "END_TOKENS": tuple(map(str, op.end_tokens)),
        "MAX_STEPS": ops.MAX_STEPS,
        "NOT_SAMPLED": float(ops.NOT_SAMPLED),
        "ADVANCED": ADVANCED,  # the columns of the row table that grow by one in each step
    }


def from_summaries(launch: Launch, summaries: ops.Tensor) -> Launch:
    """Makes greedy sampling read a `Best` (shaders/parts/best.wgsl) for every 64 logits, in place of them all."""
    constants = {**launch.constants, "SUMMARIES": summaries.width // 4}  # a `Best` is four 32-bit values
    buffers = {**launch.buffers, "logits": None, "summaries": summaries}
    return replace(launch, constants=constants, buffers=buffers, work=_SCORE_WORK * summaries.width)


def then_embedding(launch: Launch, op: ops.Embed, shard: Shard, chains: Chains) -> Launch:
    constants = {**launch.constants, **_lookup(op, shard, chains)}  # so that sampling also embeds the token it chose
    return replace(launch, constants=constants, buffers={**launch.buffers, "weights": shard, "embedded": op.out})


def _lookup(op: ops.Embed, shard: Shard, chains: Chains) -> Constants:
    return {**chains.decoding(shard), "QUADS": op.out.width // 4, "SCALE": float(op.scale)}
