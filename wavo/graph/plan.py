"""One plan of scratch buffers for every back end: tensors whose lives do not overlap share a buffer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wavo.graph.ops import Op, Tensor, tensors
from wavo.graph.rows import Rows


class Use(NamedTuple):  # the tensors of one kernel
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]

    @classmethod
    def of(cls, op: Op) -> "Use":
        return cls(tensors(op.reads), tensors(op.writes))


class BufferPlan:
    """Gives each tensor a buffer, whose number is in `places`. No kernel writes a buffer that it reads."""

    def __init__(self, uses: Sequence[Use], outputs: Sequence[Tensor]) -> None:
        touched = [list(dict.fromkeys([*use.reads, *use.writes])) for use in uses]
        last_use = {tensor: index for index, operands in enumerate(touched) for tensor in operands}
        written = {tensor for use in uses for tensor in use.writes}
        self.inputs = [tensor for tensor in last_use if tensor not in written]
        # Inputs are written before the first kernel, and outputs accumulate over the steps of a run.
        lasting = dict.fromkeys([*self.inputs, *outputs])
        self.places = {tensor: place for place, tensor in enumerate(lasting)}
        free: list[int] = []  # buffers whose tensors have had their last use
        count = len(self.places)  # buffers so far
        for index, operands in enumerate(touched):
            for tensor in operands:
                if tensor not in self.places:
                    if not free:
                        free.append(count)
                        count += 1
                    self.places[tensor] = free.pop()
            free += [self.places[tensor] for tensor in operands if last_use[tensor] == index and tensor not in lasting]
        self._widest: dict[tuple[int, Rows], int] = {}  # by buffer and set of rows: the greatest width of a tensor
        for tensor, place in self.places.items():
            self._widest[place, tensor.rows] = max(self._widest.get((place, tensor.rows), 0), tensor.width)

    def sizes(self, counts: Mapping[Rows, int]) -> dict[int, int]:
        """The bytes of each buffer, given how many rows each set has."""
        sizes: dict[int, int] = {}
        for (place, rows), width in self._widest.items():
            sizes[place] = max(sizes.get(place, 0), 4 * counts[rows] * width)  # values are float32
        return sizes
