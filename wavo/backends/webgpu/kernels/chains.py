"""The launches for chains and for experts: row-wise work, and products with matrices.

A quad is four values. Lanes are the threads that share one sum. A shard is a part of a matrix that fits one buffer.
A team is the threads of a workgroup that work on the same input rows.
"""

from dataclasses import dataclass, replace

from wavo.backends.webgpu.kernels.launch import MEMORY_BOUND, Alternatives, Launch, Resource
from wavo.backends.webgpu.kernels.tuning import LARGE_TILE, Tile, Tuning
from wavo.backends.webgpu.memory import SLOT_BLOCK, cache_layout
from wavo.backends.webgpu.shader import Constant, Constants
from wavo.backends.webgpu.weights import Shard, Shards, Vectors
from wavo.graph import ops
from wavo.graph.weights import F16

THREADS = 128  # in a workgroup
ROW_LANES = 32  # threads that share a row, in a chain with no matrix
FEW_LANES = 8  # lanes for a matrix with enough columns to fill any GPU, for which fewer lanes are faster
SUMMARY_TOKENS = 4 * THREADS // FEW_LANES  # the logits that one workgroup makes: a quad for each set of lanes

_NARROW_COLUMNS = 512  # a matrix with at most this many outputs uses the narrow tile
_MANY_COLUMNS = 8192  # a matrix with this many outputs, such as an LM head, fills any GPU
_HEAD_TILES_FROM = 17  # rows from which such a matrix is multiplied in tiles


@dataclass(frozen=True)
class Chains:
    tuning: Tuning
    shards: Shards
    vectors: Vectors

    def dispatches(self, op: ops.Chain) -> list[Alternatives]:
        if not op.linear:
            return [(self.by_rows(self._plain(op), ROW_LANES),)]
        if op.norm and op.out.rows.dense:  # a dispatch for the norm alone; otherwise every tile would redo it
            normed = ops.Chain(op.out.like(op.in_width), op.source, op.taps, op.norm)
            return self.dispatches(normed) + self.dispatches(replace(op, source=normed.out, taps=None, norm=None))
        return [self._product(self.with_matrix(op, shard), shard) for shard in self.shards_of(op.linear)]

    def summarised(self, op: ops.Chain, shard: Shard, summaries: ops.Tensor) -> Alternatives:
        """Returns the launches of an LM head that writes, in place of each SUMMARY_TOKENS logits, a summary of them.

        A summary is one quad: the best logit, its token, a sum for the softmax, and faults (`shaders/parts/best.wgsl`).
        """
        head = self.with_matrix(op, shard)
        constants = {**head.constants, "SUMMARIES": summaries.width // 4, "TOKENS": shard.rows}
        head = replace(head, constants=constants, buffers={**head.buffers, "out": summaries})
        return self._for_steps(head, shard, FEW_LANES, LARGE_TILE)

    def shards_of(self, linear: ops.Linear) -> list[Shard]:
        return self.shards.split(linear.weights, is_gated=bool(linear.gate))

    def decoding(self, shard: Shard) -> Constants:  # the constants with which a shader decodes its weights
        return {**shard.constants, "NATIVE_F16": self.tuning.native_f16 and shard.type == F16}

    def by_rows(self, launch: Launch, lanes: int) -> Launch:
        constants = {**launch.constants, **self.tuning.lane_sum(THREADS, lanes)}
        return replace(launch, constants=constants, group_rows=THREADS // lanes)

    def with_matrix(self, op: ops.Chain, shard: Shard) -> Launch:
        """All of a product's launch but its kernel and that kernel's sizes."""
        plain = self._plain(op)
        constants = {**plain.constants, **self.decoding(shard), "COLUMNS": shard.rows, "FIRST_COLUMN": shard.first_row}
        buffers = {**plain.buffers, "weights": shard}
        return replace(plain, constants=constants, buffers=buffers, work=2.0 * op.in_width * shard.rows)

    def product_sizes(self, product: Launch, shard: Shard, rows: int, threads: int, lanes: int) -> Constants:
        """Returns the constants for `shaders/parts/product.wgsl`. Registers limit FETCHES, the loads at once."""
        fetches = min(-(-shard.runs // lanes), 2 if rows == 1 and "NORM" not in product.constants else 1)
        return {**self.tuning.lane_sum(threads, lanes), "ROWS": rows, "FETCHES": fetches}

    def _plain(self, op: ops.Chain) -> Launch:
        vectors, places = self.vectors.pack(op.norm, op.linear, op.store.rotary if op.store else None)
        buffers: dict[str, Resource | None] = {
            "source": op.source,
            "vectors": vectors,
            "residual": op.residual,
            "cache": op.store.cache if op.store else None,
            "out": op.out,
        }
        constants = {**places, **_prologue(op), **_epilogue(op)}
        return Launch("rowwise", constants, buffers, op.out.rows, work=20.0 * op.in_width)  # estimated operations

    def _product(self, launch: Launch, shard: Shard) -> Alternatives:
        tile = self.tuning.narrow_tile if shard.rows <= _NARROW_COLUMNS else self.tuning.wide_tile
        if launch.rows.dense:
            return (_tiled(launch, shard, tile),)
        return self._for_steps(launch, shard, FEW_LANES if shard.rows >= _MANY_COLUMNS else self.tuning.lanes, tile)

    def _for_steps(self, launch: Launch, shard: Shard, lanes: int, tile: Tile) -> Alternatives:
        def few_rows(rows: int, work: float, from_rows: int) -> Launch:  # a workgroup takes `rows` rows
            constants = {**launch.constants, **self.product_sizes(launch, shard, rows, THREADS, lanes), "TEAMS": rows}
            groups = -(-shard.rows * lanes // (4 * THREADS))  # each set of lanes makes four columns
            return Launch("matvec", constants, launch.buffers, launch.rows, rows, groups, work, from_rows=from_rows)

        enough_tiles = _HEAD_TILES_FROM if shard.rows >= _MANY_COLUMNS else self.tuning.tiles_from
        return (
            few_rows(1, launch.work * MEMORY_BOUND, from_rows=0),
            # Four rows share each read of a weight, so each is reckoned, roughly, at half the work of a lone row.
            few_rows(4, launch.work * MEMORY_BOUND / 2, from_rows=2),
            replace(_tiled(launch, shard, tile), from_rows=enough_tiles),
        )


def _tiled(launch: Launch, shard: Shard, tile: Tile) -> Launch:
    loaders = tile.across * tile.down // tile.depth  # the rows, or columns, that a workgroup loads at once
    sizes = {name.upper(): size for name, size in tile._asdict().items()}
    sizes |= {"INPUT_LOADS": tile.rows // loaders, "WEIGHT_LOADS": tile.columns // loaders, "TEAMS": tile.down}
    groups = -(-shard.rows // tile.columns)
    return Launch("matmul", {**launch.constants, **sizes}, launch.buffers, launch.rows, tile.rows, groups, launch.work)


def _prologue(op: ops.Chain) -> Constants:  # for the stages before the matrix: gather and norm
    constants: dict[str, Constant] = {"QUADS": op.in_width // 4}
    if op.taps:
        constants |= {"GATHER": True, "SOURCE_QUADS": op.source.width // 4}
    if isinstance(op.source, ops.Cache) and op.source.head_size:
        constants |= {"SOURCE_BLOCKS": True, "SLOT_BLOCK": SLOT_BLOCK}  # an attention cache's layout
    if op.norm:
        constants |= {"NORM": True, "CENTRED": op.norm.centred, "EPSILON": op.norm.epsilon}
        constants["NORM_BIAS"] = op.norm.bias is not None
    return constants


def _epilogue(op: ops.Chain) -> Constants:  # for the stages after the matrix
    gate = op.linear.gate if op.linear else None
    results = 2 if gate else 4  # what a thread's four columns give: a gate makes one result of two
    is_ragged = op.out.width % results > 0  # if so, results are stored one by one, and not as vectors
    constants: dict[str, Constant] = {
        "COLUMNS": op.in_width,  # `with_matrix` replaces this and the next
        "FIRST_COLUMN": 0,
        "WIDTH": op.out.width,
        "GATE": gate or "",
        "RESULTS": results,
        "IS_RAGGED": is_ragged,
        "PACK": "f32" if is_ragged else f"vec{results}f",  # the type in which results are stored
        "PARTS": "xyzw"[:results],
        "RESIDUAL": op.residual is not None,
        "CACHE_WIDTH": op.store.cache.width if op.store else 0,
    }
    if op.activation:
        constants |= {"ACTIVATION": op.activation.function, "ACTIVATION_SCALE": float(op.activation.scale)}
    if op.store:
        constants |= {**cache_layout(op.store.cache), "CACHE_BLOCKS": bool(op.store.cache.head_size)}
    return constants


def experts(op: ops.Experts, shard: Shard, chains: Chains) -> Launch:
    """Returns the experts' launch. It takes rows one by one, even in prefill, since few rows share an expert."""
    columns = op.linear.columns // op.scores.width
    vectors, places = chains.vectors.pack(norm=None, linear=op.linear, rotary=None)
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
    groups = -(-columns * FEW_LANES // (4 * THREADS))
    work = 2.0 * MEMORY_BOUND * op.in_width * columns
    return Launch("experts", constants, buffers, op.out.rows, groups=op.chosen * groups, work=op.chosen * work)


def mix(op: ops.Mix) -> Launch:
    constants = {"THREADS": THREADS, "QUADS": op.out.width // 4, "EXPERTS": op.scores.width, "CHOSEN": op.chosen}
    buffers = {"source": op.source, "router": op.scores, "out": op.out}
    groups = -(-op.out.width // (4 * THREADS))
    work = float(op.source.width * op.scores.width)
    return Launch("mix", constants, buffers, op.out.rows, groups=groups, work=work)
