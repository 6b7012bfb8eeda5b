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

MEMORY_BOUND = 4  # multiplies the `work` of kernels for few rows, which mostly wait for memory
_WRITTEN = ("out", "scores", "embedded", "paths")  # the names of the bindings that kernels write


@dataclass(frozen=True, eq=False)
class Launch:
    """One dispatch of a kernel: `groups` workgroups across, for every `group_rows` rows."""

    kernel: str  # the name of its file in shaders/
    constants: shader.Constants
    buffers: Mapping[str, Resource | None]  # by their names in the shader
    rows: Rows
    group_rows: int = 1
    groups: int = 1
    work: float = 0.0  # an estimate of the operations for one row, by which submissions are sized
    key_work: float = 0.0  # in attention, the further operations for each key that a row sees
    heads: ops.Heads | None = None  # in attention, says how many keys a row sees
    from_rows: int = 0  # the fewest rows that it is used for

    @cached_property
    def built(self) -> shader.Shader:
        return shader.build(self.kernel, self.constants)

    @property
    def use(self) -> Use:
        tensors = {name: item for name, item in self.buffers.items() if isinstance(item, ops.Tensor)}
        reads = [tensor for name, tensor in tensors.items() if name not in _WRITTEN]
        return Use(reads, [tensors[name] for name in _WRITTEN if name in tensors])


Alternatives = tuple[Launch, ...]  # ways to do one dispatch, by rising `from_rows`; the last that applies is used


@dataclass(frozen=True, eq=False)
class Stage:
    """Dispatches that compute these ops. A tensor that only passes between the ops may never be stored."""

    ops: Sequence[ops.Op]
    dispatches: Sequence[Alternatives]
    is_first_step_only: bool = False  # whether a run's later steps skip it, as the step before has made its output

    @property
    def rows(self) -> Rows:
        return self.ops[0].out.rows

    @property
    def label(self) -> str:
        """The description of the op with the most work."""
        return ops.describe(self.ops[-1] if isinstance(self.ops[-1], ops.Attend) else self.ops[0])

    @property
    def thresholds(self) -> list[int]:
        """The numbers of rows at which the stage changes to other launches, starting with 0."""
        return sorted({launch.from_rows for alternatives in self.dispatches for launch in alternatives})

    def launches(self, count: int) -> list[Launch]:
        return [next(each for each in reversed(choices) if each.from_rows <= count) for choices in self.dispatches]
