"""The sizes that kernels may be built with. They change the speed and the order of sums, and nothing else."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from wavo.backends.webgpu.shader import Constants


class Tile(NamedTuple):
    """How a workgroup of `matmul` shares out a tile of the output. A quad is four values."""

    across: int  # threads along the tile's columns
    down: int  # threads along its rows
    thread_rows: int  # rows that each thread computes
    depth: int  # quads of the inner dimension that are loaded at a time
    thread_quads: int = 1  # quads of columns that each thread computes
    prefetch: bool = False  # whether the next part is loaded before this one is multiplied

    def __str__(self) -> str:
        each = f"{self.thread_rows}×{4 * self.thread_quads}{'+' * self.prefetch}"
        return f"{self.rows}×{self.columns}×{4 * self.depth}/{each}"

    @property
    def rows(self) -> int:
        return self.down * self.thread_rows

    @property
    def columns(self) -> int:
        return 4 * self.across * self.thread_quads


LARGE_TILE, SMALL_TILE = Tile(16, 16, 4, 4), Tile(8, 8, 4, 4)


@dataclass(frozen=True)
class Tuning:
    wide_tile: Tile = LARGE_TILE  # for matrices with many columns
    narrow_tile: Tile = SMALL_TILE  # for matrices that would give too few large tiles to fill a GPU
    lanes: int = 32  # threads that share one dot product, in a decoder step's matrix products
    attention_threads: int = 128  # threads that share one row and head, in a decoder step's attention
    tiles_from: int = 129  # a decoder step with this many rows or more uses `matmul` in place of `matvec`
    thread_queries: int = 1  # queries per thread, in attention for dense rows; above 1, `attention_block` is used
    workgroup_bytes: int = 16 << 10  # the shared memory that a workgroup may have
    subgroup: int = 1  # the fewest threads in a subgroup (a warp); 1 uses no subgroup operation
    native_f16: bool = False  # whether shaders may use the type f16

    def with_size(self, name: str, value: Any) -> "Tuning":
        return replace(self, **{name: value})

    def lane_sum(self, threads: int, lanes: int) -> Constants:
        """Returns the constants with which `shaders/parts/lane_sum.wgsl` sums over each `lanes` of `threads`."""
        shuffled = min(lanes, self.subgroup)
        return {
            "THREADS": threads,
            "LANES": lanes,
            "SHUFFLES": shuffled.bit_length() - 1,  # halvings that subgroup shuffles can do
            "SHARES_TERMS": lanes > shuffled,  # whether the rest goes through workgroup memory
        }


class Size(NamedTuple):
    """A field of `Tuning` that is worth timing."""

    is_for_dense_rows: bool  # true if it matters to the encoder and prefill; false if to decoder steps
    row_counts: tuple[int, ...]  # the numbers of rows at which it is timed
    candidates: tuple[Tile | int, ...]


CLIP_FRAMES = 460  # the encoder's frames for a typical clip, of 11 s
_FRAMES, _STEP_ROWS = (CLIP_FRAMES, 5 * CLIP_FRAMES), (4, 64)  # pairs of row counts: for one clip, and for a batch
# Tiles that need few registers suit small GPUs. Those with two quads for each thread should suit large ones.
_TILES = (
    SMALL_TILE,
    Tile(8, 8, 4, 8),
    LARGE_TILE,
    Tile(8, 16, 2, 8, prefetch=True),
    Tile(8, 8, 8, 4, thread_quads=2, prefetch=True),
    Tile(8, 16, 8, 4, thread_quads=2, prefetch=True),
)
_WIDE_TILES = (*_TILES, Tile(16, 16, 8, 4), Tile(16, 16, 8, 2, thread_quads=2, prefetch=True))
SIZES = {
    "wide_tile": Size(True, _FRAMES, _WIDE_TILES),
    "narrow_tile": Size(True, _FRAMES, _TILES),
    "thread_queries": Size(True, _FRAMES, (1, 2, 4)),
    "lanes": Size(False, _STEP_ROWS, (8, 16, 32)),
    "attention_threads": Size(False, _STEP_ROWS, (64, 128, 256)),
    # Rows are rounded up to counts such as 16 and 32 (`rounded_rows` in `program.py`), hence 17 and 33.
    "tiles_from": Size(False, (32, 64, 128, 256), (17, 33, 65, 129, 257)),
}
