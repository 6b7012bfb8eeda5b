"""The register tile, a part of a matrix product that is summed in registers, and the transposes that feed it.

A line is one column of a matrix of `Target.panel` rows, stored so that its numbers lie side by side in two vectors.
"""

from collections.abc import Callable, Sequence

from wavo.backends.native.language.arrays import Floats
from wavo.backends.native.language.control import loop
from wavo.backends.native.language.values import Index, Type, Value, Variable, intrinsic, minimum, multiply_add, zeros
from wavo.backends.native.language.writer import target

Tile = list[list[Variable]]  # [rows][2 vectors]
_MultiplyAdd = Callable[[Value, Value, Value], Value]
_SIDE = 4  # columns transposed at a time; every width is a multiple of this


def new_tile(rows: int, element: str = "float") -> Tile:
    return [[Variable(zeros(element)) for _ in range(2)] for _ in range(rows)]


def add_outer_product(
    tile: Tile, scalar_of: Callable[[int], Value], vectors: Sequence[Value], product: _MultiplyAdd = multiply_add
) -> None:
    """tile[row] += scalar_of(row) × vectors"""
    for row, sums in enumerate(tile):
        scalar = scalar_of(row).spread(target().lanes)
        for total, vector in zip(sums, vectors, strict=True):
            total.set(product(scalar, vector, total))


def multiply_add_pairs(left: Value, right: Value, total: Value) -> Value:
    """Adds two products to each lane of `total`. Each 32-bit lane of `left` and `right` is two 16-bit integers."""
    lanes = target().lanes
    result = Type("i32", lanes)
    pairs = (left.bits_as("i16"), right.bits_as("i16"))
    if target().has_vnni:  # VNNI's instruction multiplies and adds at once
        return intrinsic(f"x86.avx512.vpdpwssd.{32 * lanes}", result, total, *pairs)
    return total + intrinsic("x86.avx512.pmaddw.d.512" if lanes == 16 else "x86.avx2.pmadd.wd", result, *pairs)


def rows_to_lines(
    row_at: Callable[[Value], Floats], count: Value, width: int, line_at: Callable[[Value], Floats]
) -> None:
    """Transposes `count` rows into `width` lines. Lanes past `count` repeat the last row."""
    lanes = target().lanes
    for first in loop(0, target().panel, lanes):
        rows = [row_at(minimum(first + lane, count - 1)) for lane in range(lanes)]
        for column in loop(0, width, _SIDE):
            block = joined([row.vector(column, _SIDE) for row in rows])
            for step in range(_SIDE):
                line_at(column + step)[first] = block.shuffled(range(step, _SIDE * lanes, _SIDE))


def lines_to_rows(lines: Floats, count: Value, width: int, out: Floats, stride: Index) -> None:
    """Transposes lines into `count` rows. Lanes past `count` go to the last row, which its own lane then overwrites."""
    lanes = target().lanes
    for first in loop(0, count, lanes):
        rows = [out + minimum(first + lane, count - 1) * stride for lane in range(lanes)]
        for column in loop(0, width, _SIDE):
            block = joined([lines.vector((column + step) * target().panel + first) for step in range(_SIDE)])
            block = block.shuffled(step * lanes + lane for lane in range(lanes) for step in range(_SIDE))
            for lane, row in reversed(list(enumerate(rows))):
                row[column] = block.shuffled(range(_SIDE * lane, _SIDE * (lane + 1)))


def joined(vectors: list[Value]) -> Value:  # concatenates them; their number is a power of two
    while len(vectors) > 1:
        both = range(2 * vectors[0].type.lanes)
        vectors = [left.shuffled(both, right) for left, right in zip(vectors[::2], vectors[1::2], strict=True)]
    return vectors[0]
