"""The attention shapes that the kernels take, and the four matrices that every family has."""

from collections.abc import Sequence

import numpy as np

from wavo.files.model_file import ModelFile
from wavo.graph.ops import Heads
from wavo.graph.weights import Weight

MAX_HEAD_SIZE = 256


def supported(file: ModelFile, heads: Heads) -> Heads:
    if heads.size % 4 or heads.count % heads.kv_count:
        file.refuse(f"{heads.count} heads of size {heads.size} on {heads.kv_count} key heads are not supported")
    return heads


def projections(file: ModelFile, names: Sequence[str], heads: Heads, width: int) -> tuple[Weight, ...]:
    """Queries, keys, values and output, in that order."""
    inner, kv_inner = heads.count * heads.size, heads.kv_count * heads.size
    shapes = (inner, width), (kv_inner, width), (kv_inner, width), (width, inner)
    return tuple(file.matrix(f"{name}.weight", *shape) for name, shape in zip(names, shapes, strict=True))


def halves_paired(weight: Weight, head_size: int) -> Weight:
    """Some turn dimension i with i + size / 2. Made neighbours in queries and keys alike, they score the same."""
    paired = weight[np.arange(weight.rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).reshape(-1)]
    weight.release_pages()
    return paired
