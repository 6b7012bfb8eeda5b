"""The launches that turn tokens into rows, and logits into tokens."""

from dataclasses import replace

from wavo.backends.webgpu.kernels.chains import Chains
from wavo.backends.webgpu.kernels.launch import Launch
from wavo.backends.webgpu.shader import Constants
from wavo.backends.webgpu.weights import Shard
from wavo.graph import ops
from wavo.graph.rows import ADVANCED

_SCORE_LOADS = 10  # that a thread has in flight
_SAMPLING_PASSES = 50  # over a row's weights, in the usual case


def embed(op: ops.Embed, shard: Shard, chains: Chains) -> Launch:
    constants = {**_lookup(op, shard, chains), "FIRST_TOKEN": shard.first_row, "TOKENS": shard.rows}
    constants["COLUMN"] = op.column
    return Launch("embed", constants, {"weights": shard, "out": op.out}, op.out.rows, groups=-(-op.out.width // 256))


def is_plain(op: ops.Pick) -> bool:
    return not (op.edges or op.draws or op.runners_up)


def pick(op: ops.Pick) -> Launch:
    is_edited = bool(op.edges or op.draws)
    constants: Constants = {
        "TOKENS": op.source.width,
        "END_TOKENS": tuple(map(str, op.end_tokens)),
        "MAX_STEPS": ops.MAX_STEPS,
        "NOT_FINITE": float(ops.NOT_FINITE),
        "NOT_PICKED": float(ops.NOT_PICKED),
        "LOADS": _SCORE_LOADS,
        "ADVANCED": ADVANCED,
        "EDITED": is_edited,
        "SCORES": "scores" if is_edited else "logits",
        "BIASED": op.edges is not None,
        "SAMPLED": op.draws is not None,
        "RUNNERS_UP": op.runners_up,
    }
    scores = op.source.like(op.source.width) if is_edited else None
    buffers = {"logits": op.source, "edges": op.edges, "draws": op.draws, "scores": scores, "out": op.out}
    passes = _SAMPLING_PASSES if op.draws else 1 + is_edited
    return Launch("pick", constants, buffers, op.out.rows, work=20.0 * passes * op.source.width)


def from_summaries(launch: Launch, summaries: ops.Tensor) -> Launch:
    constants = {**launch.constants, "SUMMARIES": summaries.width // 4}
    buffers = {**launch.buffers, "logits": None, "summaries": summaries}
    return replace(launch, constants=constants, buffers=buffers, work=20.0 * summaries.width)


def then_embedding(launch: Launch, op: ops.Embed, shard: Shard, chains: Chains) -> Launch:
    constants = {**launch.constants, **_lookup(op, shard, chains)}
    return replace(launch, constants=constants, buffers={**launch.buffers, "weights": shard, "embedded": op.out})


def _lookup(op: ops.Embed, shard: Shard, chains: Chains) -> Constants:
    return {**chains.decoding(shard), "QUADS": op.out.width // 4, "SCALE": float(op.scale)}
