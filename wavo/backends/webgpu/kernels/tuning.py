"""The sizes that kernels may be built with. They change the speed and the order of sums, and nothing else."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from wavo.backends.webgpu.shader import Constants


class Tile(NamedTuple):
    """How a workgroup of `matmul` shares its work."""

    across: int  # threads
    down: int
    thread_rows: int
    depth: int  # quads (groups of four values) of the inner dimension at a time
    thread_quads: int = 1  # of columns
    prefetch: bool = False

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
    wide_tile: Tile = LARGE_TILE
    narrow_tile: Tile = SMALL_TILE  # for matrices that would give too few large tiles to fill a GPU
    lanes: int = 32  # threads that share a sum, in a step's products
    attention_threads: int = 128  # for one row and head
    tiles_from: int = 129  # rows of a step, from which its products use tiles
    thread_queries: int = 1  # for each thread, in attention for many rows; above 1, `attention_block` is the kernel
    workgroup_bytes: int = 16 << 10
    subgroup: int = 1  # threads known to share a subgroup; 1 uses no subgroup operation
    native_f16: bool = False

    def with_size(self, name: str, value: Any) -> "Tuning":
        return replace(self, **{name: value})

    def lane_sum(self, threads: int, lanes: int) -> Constants:
        """Returns the constants for `shaders/parts/lane_sum.wgsl`."""
        shuffled = min(lanes, self.subgroup)
        return {
            "THREADS": threads,
            "LANES": lanes,
            "SHUFFLES": shuffled.bit_length() - 1,
            "SHARES_TERMS": lanes > shuffled,
        }


class Size(NamedTuple):
    """A field of `Tuning` that is worth timing."""

    is_for_dense_rows: bool
    row_counts: tuple[int, ...]  # at which it is timed
    candidates: tuple[Tile | int, ...]


CLIP_FRAMES = 460  # 11 s
_FRAMES, _STEP_ROWS = (CLIP_FRAMES, 5 * CLIP_FRAMES), (4, 64)  # for one clip, and for a batch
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
    # Each candidate is one more than a count to which rows are rounded up; see `rounded_rows` in `program.py`.
    "tiles_from": Size(False, (32, 64, 128, 256), (17, 33, 65, 129, 257)),
}
