"""The ops that a model may ask of a back end. An activation is a contiguous [rows, width] matrix."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from wavo.graph.rows import Rows, Table
from wavo.graph.search import CANDIDATE
from wavo.graph.weights import Floats, Weight

Function = Literal["tanh", "asinh", "gelu", "gelu_tanh", "gelu_sigmoid", "silu", "relu", "square", "log10"]
LEAST_POWER = 1e-10  # "log10" raises anything less to this
MAX_STEPS = 16  # tokens that one run may pick for each row
ROPE_STEPS = 1 << 10  # in each level of the rotary table
MAX_POSITIONS = ROPE_STEPS**2
UNLIMITED = 1 << 30
NOT_FINITE = -1  # picked in place of a token when a logit is NaN or infinite
NOT_SAMPLED = -2  # in place of the tokens of steps that a run left out

# A state of a bias is a run of edges, in the order of their tokens, and is known by the place of its first.
EDGE = np.dtype(
    [
        ("token", np.int32),
        ("bias", np.float32),  # added to the token's logit
        ("next_state", np.int32),  # once the token is picked
        ("stop", np.int32),  # the place after the state's last edge
        ("refund", np.float32),  # what a beam gives back if it leaves the state by no edge of the state's own
    ]
)
# How a row is sampled. Tokens rank by falling weight, and equal ones by id.
DRAW = np.dtype(
    [
        ("temperature", np.float32),  # 0 takes the best token
        ("top_k", np.float32),  # unless 0, keeps so many tokens
        ("top_p", np.float32),  # if below 1, keeps the fewest that exceed this part of the weight, and draws by rank
        ("uniforms", np.float32, MAX_STEPS),  # for each step: the part of the weight that comes before its token
    ]
)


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
    head_size: int | None = None  # if attention reads it; a back end may then keep each head's slots together
    is_compact: bool = False  # a back end may round it to 16 bits; only attention may then read it


@dataclass(frozen=True, eq=False)
class Norm:
    """LayerNorm if `centred`, else RMSNorm."""

    weight: Floats
    epsilon: float
    centred: bool
    bias: Floats | None = None

    @cached_property
    def weight_and_bias(self) -> Floats:
        """End to end, as kernels read them."""
        return self.weight if self.bias is None else np.concatenate([self.weight, self.bias])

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

    @cached_property
    def table(self) -> Floats:
        return self.turns(ROPE_STEPS, levels=2)

    def turns(self, steps: int, levels: int) -> Floats:
        """Cosines and sines for each position below `steps`, then for so many multiples of it, and so on.

        A kernel multiplies one from each level, as an angle in float32 is too coarse at large positions.
        """
        positions = np.concatenate([np.arange(steps) * steps**level for level in range(levels)])
        turns: NDArray[np.complex64] = np.exp(1j * positions[:, None] * self.frequencies).astype(np.complex64)
        return turns.view(np.float32)


@dataclass(frozen=True)
class Store:
    """Moves a row's last columns to its slot in the cache; what is before them (the queries) goes on.

    With a rotary, the row is [queries | keys | values], and all but the values are turned first.
    """

    cache: Cache
    rotary: Rotary | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return x.through(store=self)


Operands = list[Tensor | Cache]


@dataclass(frozen=True)
class _Op(ABC):
    """Fusion and the buffer plan know of no operand but those that an op declares."""

    out: Tensor

    @property
    @abstractmethod
    def reads(self) -> Operands: ...

    @property
    def writes(self) -> Operands:
        return [self.out]


@dataclass(frozen=True)
class Chain(_Op):
    """Stages that treat each row alone, in the order of these fields. Any may be absent."""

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

    @property
    def reads(self) -> Operands:
        return [self.source, self.residual] if self.residual else [self.source]

    @property
    def writes(self) -> Operands:
        return [self.out, self.store.cache] if self.store else [self.out]


@dataclass(frozen=True)
class Embed(_Op):
    weight: Weight
    scale: float = 1.0
    column: Literal["token", "position"] = "token"  # of the row table: it names the weight's row

    @property
    def reads(self) -> Operands:
        return []


@dataclass(frozen=True)
class GroupNorm(_Op):
    """One group: mean and variance over all channels and rows of a sequence."""

    source: Tensor
    sequences: Rows  # one row for each sequence, with its start and end
    weight: Floats
    bias: Floats
    epsilon: float

    @property
    def reads(self) -> Operands:
        return [self.source]


@dataclass(frozen=True)
class DynamicRange(_Op):
    """Raises what lies more than `depth` below the greatest value of its sequence; then scales and shifts."""

    source: Tensor
    sequences: Rows  # one row for each sequence, with its start and end
    depth: float
    scale: float
    shift: float

    @property
    def reads(self) -> Operands:
        return [self.source]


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

    def new_cache(self) -> Cache:
        """Audio has hundreds of keys, which every step reads anew."""
        return Cache(self.cache_width, self.size, is_compact=self.cross)

    def visible(self, table: Table) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each row, the slots [low, high) whose keys it sees."""
        if self.cross:
            return table["audio_start"].astype(np.int64), table["audio_end"].astype(np.int64)
        slot = table["slot"].astype(np.int64)
        return np.maximum(table["start"], slot - self.behind), np.minimum(table["end"], slot + self.ahead + 1)


@dataclass(frozen=True)
class Attend(_Op):
    source: Tensor
    cache: Cache
    heads: Heads
    sinks: Floats | None = None  # for each head, one more score in its softmax, which has no value
    lineage: Cache | None = None  # for beams: from the table's `fork` on, it names the slots of a row's earlier keys

    @property
    def reads(self) -> Operands:
        return [self.source, self.cache, self.lineage] if self.lineage else [self.source, self.cache]


@dataclass(frozen=True)
class AttentionMap(_Op):
    """Each row's cross-attention weights summed over some heads, from its first visible key on; then zeros."""

    source: Tensor
    cache: Cache
    heads: Heads
    summed: range

    @property
    def reads(self) -> Operands:
        return [self.source, self.cache]


@dataclass(frozen=True)
class Warp(_Op):
    """Each token's [start, end) frames, by dynamic time warping: the monotonic path with most attention.

    The path shares out all the frames, so a token then keeps only those around the peak of its attention.
    """

    source: Tensor  # an attention map
    sequences: Rows  # one row for each sequence, with its start and end, and its number of frames as `audio_end`
    paths: Tensor  # scratch, twice as wide as the map
    smoothing: int  # frames on each side that are added up to find a peak
    before_peak: int
    after_peak: int
    sink: int  # the first token looks at so many opening frames whatever they hold, so they count half

    @property
    def reads(self) -> Operands:
        return [self.source]

    @property
    def writes(self) -> Operands:
        return [self.out, self.paths]


@dataclass(frozen=True)
class Experts(_Op):
    """Each row through the `chosen` experts with its best scores. Their results lie side by side, the best's first.

    Equal scores rank by their order. With a gate, a result is (clamped value + 1) × gate(capped second output).
    """

    source: Tensor  # one input for all of a row's experts, or one for each
    scores: Tensor
    chosen: int
    linear: Linear  # each of its weights has every expert's rows, in turn
    limit: float = 0.0  # of the clamp and the cap

    @property
    def width(self) -> int:
        """Of one expert's result."""
        return self.linear.width // self.scores.width

    @property
    def in_width(self) -> int:
        return self.linear.weights[0].width

    @property
    def reads(self) -> Operands:
        return [self.source, self.scores]


@dataclass(frozen=True)
class Mix(_Op):
    """Sums the results of a row's experts, weighted by the softmax of their scores alone."""

    source: Tensor
    scores: Tensor

    @property
    def chosen(self) -> int:
        return self.source.width // self.out.width

    @property
    def reads(self) -> Operands:
        return [self.source, self.scores]


@dataclass(frozen=True)
class Sample(_Op):
    """Chooses a token by its score: its logit plus any bias. Writes (token, log-probability by the logits alone) as
    pair `step` of the row, then advances the row, so that the tape can run again without the host."""

    source: Tensor
    end_tokens: tuple[int, ...] = ()  # after one, a back end may leave out that row's later steps, or all rows'
    edges: Tensor | None = None  # an input that holds EDGEs end to end; without it there is no bias
    draws: Tensor | None = None  # an input that holds each row's DRAW; without it the best score wins

    @property
    def reads(self) -> Operands:
        return [tensor for tensor in (self.source, self.edges, self.draws) if tensor]


@dataclass(frozen=True)
class Candidates(_Op):
    """Each row's best tokens by their logits plus any bias, as CANDIDATEs. Equal ones rank by id."""

    source: Tensor
    edges: Tensor | None = None

    @property
    def count(self) -> int:
        return 4 * self.out.width // CANDIDATE.itemsize

    @property
    def reads(self) -> Operands:
        return [self.source, self.edges] if self.edges else [self.source]


@dataclass(frozen=True)
class BeamStep(_Op):
    """Continues each search with the best of its beams' candidates. Writes a BEAM as record `step` of each row, then
    advances the rows, so that the tape can run again without the host. Those of a search that is over get the token
    NOT_SAMPLED, and a back end may leave out all rows' later steps.

    Hypotheses of different lengths are compared by their mean score, and a search is over when a finished one is best.
    Candidates take turns by their scores with and without the refund that they may owe, so that false starts on
    favoured phrases cannot crowd out all else.
    """

    source: Tensor  # candidates
    searches: Tensor  # an input that holds each row's SEARCH
    lineage: Cache  # of NODEs
    end_tokens: tuple[int, ...]
    edges: Tensor | None = None

    @property
    def candidates(self) -> int:
        return 4 * self.source.width // CANDIDATE.itemsize

    @property
    def reads(self) -> Operands:
        return [operand for operand in (self.source, self.searches, self.edges) if operand]

    @property
    def writes(self) -> Operands:
        return [self.out, self.lineage]


@dataclass(frozen=True)
class Level(_Op):
    """For each row in turn, a window of samples at an even level. Only the CPU has it.

    The source's rows are consecutive samples. A window is one of them as context, then `hop` samples, and then its end
    mirrored, as long as the context. It is centred, made lopsided, centred again, and divided by the recent peak of its
    root mean square. The mirrored part counts for neither the mean nor the peak.
    """

    source: Tensor
    peak: Cache  # one value: its logarithm, which it leaves there for the next run
    hop: int
    lopsided: float  # the gain below zero
    release: float  # by which the peak's logarithm falls in each row
    least: float  # peak
    target: float  # what the peak is brought to

    @property
    def reads(self) -> Operands:
        return [self.source]

    @property
    def writes(self) -> Operands:
        return [self.out, self.peak]


@dataclass(frozen=True)
class Spectrum(_Op):
    """The magnitudes of a windowed frame's Fourier transform, then zeros. Only the CPU has it.

    The source's rows are consecutive samples, and a frame begins so many hops into them as the table's `source` says.
    """

    source: Tensor
    window: Floats  # as long as a frame: a power of two
    hop: int

    @property
    def reads(self) -> Operands:
        return [self.source]


@dataclass(frozen=True)
class Lstm(_Op):
    """A step for each row in turn, which leaves [hidden | cell]. Only the CPU has it."""

    source: Tensor  # the input's share of the four gates, in PyTorch's order
    initial: Tensor  # one row: the state before the first
    weight: Weight  # the recurrent one: F16, since every step reads all of it

    @property
    def reads(self) -> Operands:
        return [self.source, self.initial]


Op = (
    Chain
    | Embed
    | GroupNorm
    | DynamicRange
    | Attend
    | AttentionMap
    | Warp
    | Experts
    | Mix
    | Sample
    | Candidates
    | BeamStep
    | Level
    | Spectrum
    | Lstm
)


def width_of(layout: np.dtype[np.void], count: int = 1) -> int:
    """Of a tensor or a cache that holds so many records in each row."""
    return count * layout.itemsize // 4


def record(op: Op) -> Tensor:
    op.out.tape.append(op)
    return op.out


def gather(source: Tensor | Cache, taps: int, rows: Rows, tape: list[Op]) -> Tensor:
    return record(Chain(Tensor(rows, source.width * taps, tape), source, taps))


def tensors(operands: Operands) -> list[Tensor]:
    return [operand for operand in operands if isinstance(operand, Tensor)]


def caches(operands: Operands) -> list[Cache]:
    return [operand for operand in operands if isinstance(operand, Cache)]


# What profiles and messages call an op.


def describe(op: Op) -> str:
    rows = "many rows" if op.out.rows.dense else "steps"
    if isinstance(op, Chain):
        return f"linear {op.in_width} → {op.linear.columns}, {rows}" if op.linear else f"row-wise, {rows}"
    if isinstance(op, Experts):
        return f"experts {op.in_width} → {op.linear.columns // op.scores.width}, {rows}"
    if isinstance(op, Attend):
        return f"{'cross' if op.heads.cross else 'self'}-attention, {rows}"
    return " ".join(re.findall("[A-Z][a-z]*", type(op).__name__)).lower()
