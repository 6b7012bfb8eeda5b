"""The ops that a model may ask of a back end. An activation is a contiguous [rows, width] matrix."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from wavo.nn.rows import Rows
from wavo.nn.weights import Floats, Weight

Function = Literal["tanh", "asinh", "gelu", "gelu_tanh", "silu"]
MAX_STEPS = 16  # tokens that one run may pick for each row
MAX_POSITIONS = 1 << 20
UNLIMITED = 1 << 30
NOT_FINITE = -1  # picked in place of a token when a logit is NaN or infinite


@dataclass(frozen=True, eq=False)
class Tensor:
    """Scratch that lives for one run of its tape."""

    rows: Rows
    width: int
    tape: list[Op] = field(default_factory=list, repr=False)

    def __add__(self, branch: Tensor) -> Tensor:
        return branch.through(residual=self)

    def like(self, width: int) -> Tensor:
        return Tensor(self.rows, width, self.tape)

    def through(
        self,
        *,
        norm: Norm | None = None,
        linear: Linear | None = None,
        activation: Activation | None = None,
        residual: Tensor | None = None,
        store: Store | None = None,
    ) -> Tensor:
        """Records a chain of the given stages."""
        width = linear.width if linear else self.width
        out = self.like(width - store.cache.width if store else width)
        return record(Chain(out, self, None, norm, linear, activation, residual, store))


@dataclass(frozen=True, eq=False)
class Cache:
    """State that outlives a run: [slots, width]. For attention a slot is [keys | values]."""

    width: int
    brief: bool = False  # a hint: its sequences are a few dozen slots each, not hundreds


@dataclass(frozen=True, eq=False)
class Norm:
    """LayerNorm without a bias if `centred`, else RMSNorm."""

    weight: Floats
    epsilon: float
    centred: bool

    def __call__(self, x: Tensor) -> Tensor:
        return x.through(norm=self)


@dataclass(frozen=True, eq=False)
class Linear:
    """The weights' outputs side by side; or, with a `gate`, first output × gate(second output)."""

    weights: tuple[Weight, ...]
    bias: Floats | None = None
    gate: Function | None = None

    @property
    def columns(self) -> int:
        return sum(weight.rows for weight in self.weights)

    @property
    def width(self) -> int:
        return self.columns // 2 if self.gate else self.columns

    def __call__(self, x: Tensor) -> Tensor:
        return x.through(linear=self)


@dataclass(frozen=True)
class Activation:
    """scale × function(x / scale), which makes tanh a soft cap."""

    function: Function
    scale: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        return x.through(activation=self)


@dataclass(frozen=True, eq=False)
class Rotary:
    """Turns adjacent pairs at the front of each head by position × frequency."""

    head_size: int
    frequencies: NDArray[np.float64]


@dataclass(frozen=True)
class Store:
    """Moves a row's last columns to its slot in the cache; what is before them (the queries) goes on.

    With a rotary, the row is [queries | keys | values], and all but the values are turned first.
    """

    cache: Cache
    rotary: Rotary | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return x.through(store=self)


@dataclass(frozen=True)
class Chain:
    """Stages that treat each row alone, in the order of these fields. Any may be absent."""

    out: Tensor
    source: Tensor | Cache
    taps: int | None = None  # gather this many rows side by side, from the table's `source` on
    norm: Norm | None = None
    linear: Linear | None = None
    activation: Activation | None = None
    residual: Tensor | None = None
    store: Store | None = None

    @property
    def in_width(self) -> int:
        return self.source.width * (self.taps or 1)


@dataclass(frozen=True)
class Embed:
    out: Tensor
    weight: Weight
    scale: float = 1.0


@dataclass(frozen=True)
class GroupNorm:
    """One group: mean and variance over all channels and rows of a sequence."""

    out: Tensor
    source: Tensor
    sequences: Rows  # one row for each sequence, with its start and end
    weight: Floats
    bias: Floats
    epsilon: float


@dataclass(frozen=True)
class Heads:
    """How queries meet keys."""

    count: int
    kv_count: int
    size: int
    scale: float
    cross: bool = False  # see [audio_start, audio_end) in place of [start, end)
    behind: int = UNLIMITED  # keys visible before the row's own slot
    ahead: int = UNLIMITED  # and after it
    soft_cap: float = 0.0

    @property
    def cache_width(self) -> int:
        return 2 * self.kv_count * self.size


@dataclass(frozen=True)
class Attend:
    out: Tensor
    source: Tensor
    cache: Cache
    heads: Heads


@dataclass(frozen=True)
class AttentionMap:
    """Each row's attention weights summed over heads, from its first visible key on; then zeros."""

    out: Tensor
    source: Tensor
    cache: Cache
    heads: Heads


@dataclass(frozen=True)
class Pick:
    """Greedy choice. Writes (token, log-probability) as pair `step` of the row, then advances the
    row's token, position, slot, end and step, so that the tape can run again without the host."""

    out: Tensor
    source: Tensor


Op = Chain | Embed | GroupNorm | Attend | AttentionMap | Pick


def record(op: Op) -> Tensor:
    op.out.tape.append(op)
    return op.out


def gather(source: Tensor | Cache, taps: int, rows: Rows, tape: list[Op]) -> Tensor:
    return record(Chain(Tensor(rows, source.width * taps, tape), source, taps))


def reads(op: Op) -> list[Tensor]:
    operands = (getattr(op, "source", None), getattr(op, "residual", None))
    return [operand for operand in operands if isinstance(operand, Tensor)]


def caches(op: Op) -> list[Cache]:
    operands = (
        getattr(op, "source", None),
        getattr(op, "cache", None),
        getattr(getattr(op, "store", None), "cache", None),
    )
    return [operand for operand in operands if isinstance(operand, Cache)]


def describe(op: Op) -> str:
    """A label for profiles."""
    rows = "many rows" if op.out.rows.dense else "steps"
    if isinstance(op, Chain):
        return f"linear {op.in_width} → {op.linear.columns}, {rows}" if op.linear else f"row-wise, {rows}"
    if isinstance(op, Attend):
        return f"{'cross' if op.heads.cross else 'self'}-attention, {rows}"
    return {Embed: "embed", GroupNorm: "group norm", AttentionMap: "attention map", Pick: "pick"}[type(op)]
