"""The launches for attention, for the attention map, and for its time warping. A quad is four values."""

from dataclasses import replace

from wavo.backends.webgpu.kernels.chains import FEW_LANES, Chains
from wavo.backends.webgpu.kernels.launch import MEMORY_BOUND, Launch, Resource
from wavo.backends.webgpu.kernels.tuning import Tuning
from wavo.backends.webgpu.memory import cache_layout
from wavo.backends.webgpu.weights import Shard, Vector
from wavo.graph import ops

_LARGEST_TILED_HEAD = 64  # with a wider head, a tile of keys and values fills too much of a workgroup's memory
_LARGEST_SHARED_HEAD = 256  # with a wider head, four beams' queries fill too much of that memory
_VALUE_LOADS = 5  # values that a thread loads before it uses any, to hide the memory's latency
_MAP_THREADS = 64  # in a workgroup of `attention_map.wgsl`


def attend(op: ops.Attend, tuning: Tuning) -> Launch:
    launch = _over_keys("attention_tile", op)
    if op.sinks is not None:
        buffers = {**launch.buffers, "sinks": Vector(op.sinks)}
        launch = replace(launch, constants={**launch.constants, "SINKS": True}, buffers=buffers)
    quads = op.heads.size // 4
    if op.relative:  # `attention_tile` lacks it, so where no block fits, rows go one by one
        launch = _with_relative(launch, op.relative)
        if queries := _block_queries(quads, tuning):
            return _in_blocks(launch, quads, queries)
    elif op.out.rows.dense and op.heads.size <= _LARGEST_TILED_HEAD:
        queries = _block_queries(quads, tuning)
        return _in_blocks(launch, quads, queries) if queries > 1 else _in_tiles(launch, quads)
    constants = {**launch.constants, "THREADS": tuning.attention_threads, "LOADS": _VALUE_LOADS}
    if op.out.rows.beams and op.heads.cross and op.sinks is None and op.heads.size <= _LARGEST_SHARED_HEAD:
        key_work = launch.key_work * MEMORY_BOUND / 2  # a rough discount, as four rows share each read of a key
        return replace(launch, kernel="attention_beams", constants=constants, group_rows=4, key_work=key_work)
    return replace(
        launch,
        kernel="attention_row",
        constants={**constants, "LINEAGE": op.lineage is not None},
        buffers={**launch.buffers, "lineage": op.lineage},
        key_work=launch.key_work * MEMORY_BOUND,
    )


def _with_relative(launch: Launch, relative: ops.RelativePositions) -> Launch:
    return replace(
        launch,
        constants={**launch.constants, "RELATIVE": True, "REACH": relative.reach},
        buffers={**launch.buffers, "embeddings": relative.embeddings, "position_bias": Vector(relative.bias)},
        key_work=2 * launch.key_work,  # one more product, whose operand no other row shares
    )


def _block_queries(quads: int, tuning: Tuning) -> int:
    """As many of the tuning's queries for each thread as workgroup memory allows, which may be none."""
    queries = tuning.thread_queries  # `attention_block` has 16 × queries rows, and 8 threads share each
    while queries and _block_bytes(16 * queries, quads) > tuning.workgroup_bytes:
        queries //= 2
    return queries


def _in_blocks(launch: Launch, quads: int, queries: int) -> Launch:
    constants = {**launch.constants, "QUERIES": queries, "SUM_QUADS": -(-quads // 8)}
    return replace(launch, kernel="attention_block", constants=constants, group_rows=16 * queries)


def _in_tiles(launch: Launch, quads: int) -> Launch:
    shares = {"QUERY_QUADS": -(-quads // 2), "SUM_QUADS": -(-quads // 4)}  # a thread's part of the query and the sum
    return replace(launch, constants={**launch.constants, **shares}, group_rows=32)  # `attention_tile` takes 32 rows


def _block_bytes(rows: int, quads: int) -> int:
    """The bytes of the workgroup arrays that `attention_block.wgsl` declares."""
    tiles = (rows + 32) * (quads | 1)  # the queries and 32 keys, each padded to an odd number of quads
    return 16 * (tiles + 11 * rows)  # a quad is 16 bytes; a row also has 9 of softmax weights and 2 of partial sums


def attend_with_query(query: ops.Chain, shard: Shard, op: ops.Attend, chains: Chains) -> Launch:
    product = chains.with_matrix(query, shard)  # the attention kernel does this projection itself, to save a dispatch
    launch = attend(op, chains.tuning)
    sizes = chains.product_sizes(product, shard, rows=1, threads=chains.tuning.attention_threads, lanes=FEW_LANES)
    return replace(
        launch,
        constants={**product.constants, **sizes, **launch.constants},
        buffers={**product.buffers, **launch.buffers, "queries": None},  # the queries are never stored
        work=product.work * MEMORY_BOUND,
    )


def attention_map(op: ops.AttentionMap) -> list[Launch]:
    launch = replace(_over_keys("attention_map", op), group_rows=4)  # four rows share each read of a key
    totals = op.out.like(len(op.summed))  # the first launch finds each head's softmax total; the second, the map
    constants = {**launch.constants, "THREADS": _MAP_THREADS, "FIRST_HEAD": op.summed.start, "SUMMED": totals.width}
    return [
        replace(
            launch,
            constants={**constants, "TOTALS": True, "WIDTH": totals.width},
            buffers={**launch.buffers, "out": totals},
            groups=totals.width,
        ),
        replace(
            launch,
            constants={**constants, "WIDTH": op.out.width},
            buffers={**launch.buffers, "totals": totals},
            groups=-(-op.out.width // _MAP_THREADS),
        ),
    ]


def warp(op: ops.Warp) -> Launch:
    constants = {
        "WIDTH": op.source.width,
        "WINDOW": 2 * op.smoothing + 1,
        "BEFORE_PEAK": op.before_peak,
        "AFTER_PEAK": op.after_peak,
        "SINK": op.sink,
    }
    return Launch("warp", constants, {"source": op.source, "paths": op.paths, "out": op.out}, op.sequences)


def _over_keys(kernel: str, op: ops.Attend | ops.AttentionMap) -> Launch:
    heads = op.heads
    constants = {
        **cache_layout(op.cache),
        "HEADS": heads.count,
        "KV_HEADS": heads.kv_count,
        "HEAD_QUADS": heads.size // 4,
        "SCALE": float(heads.scale),
        "CROSS": heads.cross,
        "BEHIND": heads.behind,
        "AHEAD": heads.ahead,
        "SOFT_CAP": float(heads.soft_cap),
    }
    buffers: dict[str, Resource] = {"queries": op.source, "cache": op.cache, "out": op.out}
    key_work = 4.0 * heads.count * heads.size  # a multiply and an add for the key, and the same for the value
    return Launch(kernel, constants, buffers, op.out.rows, groups=heads.count, key_work=key_work, heads=heads)
