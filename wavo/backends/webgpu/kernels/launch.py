"""Dispatches, and stages of them, as they are known before there is a device or a number of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from wavo.backends.webgpu import shader
from wavo.backends.webgpu.weights import Shard, Vector
from wavo.graph import ops
from wavo.graph.plan import Use
from wavo.graph.rows import Rows

Resource = ops.Tensor | ops.Cache | Shard | Vector

MEMORY_BOUND = 4  # how much longer than their arithmetic the few-row kernels take
_WRITTEN = ("out", "scores", "embedded", "paths")  # the names of the bindings that kernels write


@dataclass(frozen=True, eq=False)
class Launch:
    """One dispatch of a kernel: `groups` workgroups across, for every `group_rows` rows."""

    kernel: str
    constants: shader.Constants
    buffers: Mapping[str, Resource | None]
    rows: Rows
    group_rows: int = 1
    groups: int = 1
    work: float = 0.0  # about the arithmetic for one row
    key_work: float = 0.0  # and for each key that it sees
    heads: ops.Heads | None = None
    from_rows: int = 0  # the fewest rows that it is for; of a dispatch's alternatives, the last that applies is used

    @cached_property
    def built(self) -> shader.Shader:
        return shader.build(self.kernel, self.constants)

    @property
    def use(self) -> Use:
        tensors = {name: item for name, item in self.buffers.items() if isinstance(item, ops.Tensor)}
        reads = [tensor for name, tensor in tensors.items() if name not in _WRITTEN]
        return Use(reads, [tensors[name] for name in _WRITTEN if name in tensors])


Alternatives = tuple[Launch, ...]


@dataclass(frozen=True, eq=False)
class Stage:
    """Dispatches that compute these ops. Only the tensors that no other of the ops reads come out of it."""

    ops: Sequence[ops.Op]
    dispatches: Sequence[Alternatives]
    is_first_step_only: bool = False

    @property
    def rows(self) -> Rows:
        return self.ops[0].out.rows

    @property
    def label(self) -> str:
        """The description of the op with the most work."""
        return ops.describe(self.ops[-1] if isinstance(self.ops[-1], ops.Attend) else self.ops[0])

    @property
    def thresholds(self) -> list[int]:
        """The numbers of rows from which other variants run."""
        return sorted({launch.from_rows for alternatives in self.dispatches for launch in alternatives})

    def launches(self, count: int) -> list[Launch]:
        return [next(each for each in reversed(choices) if each.from_rows <= count) for choices in self.dispatches]
