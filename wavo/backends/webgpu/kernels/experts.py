"""The launches that take rows through their experts, and mix the results."""

from wavo.backends.webgpu.kernels.chains import FEW_LANES, THREADS, Chains
from wavo.backends.webgpu.kernels.launch import MEMORY_BOUND, Launch, Resource
from wavo.backends.webgpu.weights import Shard
from wavo.graph import ops


def experts(op: ops.Experts, shard: Shard, chains: Chains) -> Launch:
    """A prompt's rows go one by one too: few of them share an expert."""
    columns, (vectors, places) = op.linear.columns // op.scores.width, chains.vectors.pack(None, op.linear, None)
    constants = {
        **places,
        **chains.decoding(shard),
        **chains.tuning.lane_sum(THREADS, FEW_LANES),
        "ROWS": 1,
        "FETCHES": 1,
        "QUADS": op.in_width // 4,
        "COLUMNS": shard.rows,
        "FIRST_COLUMN": shard.first_row,
        "EXPERTS": op.scores.width,
        "CHOSEN": op.chosen,
        "EXPERT_COLUMNS": columns,
        "SHARES_INPUT": op.source.width == op.in_width,
        "GATE": op.linear.gate or "",
        "LIMIT": float(op.limit),
        "PACK": "vec2f" if op.linear.gate else "vec4f",
    }
    buffers: dict[str, Resource] = {"source": op.source, "router": op.scores, "out": op.out}
    buffers |= {"weights": shard, "vectors": vectors}
    groups, work = -(-columns * FEW_LANES // (4 * THREADS)), 2.0 * MEMORY_BOUND * op.in_width * columns
    return Launch("experts", constants, buffers, op.out.rows, groups=op.chosen * groups, work=op.chosen * work)


def mix(op: ops.Mix) -> Launch:
    constants = {"THREADS": THREADS, "QUADS": op.out.width // 4, "EXPERTS": op.scores.width, "CHOSEN": op.chosen}
    buffers = {"source": op.source, "router": op.scores, "out": op.out}
    groups, work = -(-op.out.width // (4 * THREADS)), float(op.source.width * op.scores.width)
    return Launch("mix", constants, buffers, op.out.rows, groups=groups, work=work)
