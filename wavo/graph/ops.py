"""The ops that a model may ask of a back end. A model records them in a list, its tape, which a back end compiles.

An activation is a contiguous [rows, width] matrix. "The table" is the row table, which `rows.py` describes.
"""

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

Function = Literal[
    "tanh", "sigmoid", "asinh", "gelu", "gelu_tanh", "gelu_sigmoid", "silu", "relu", "half", "square", "log10"
]
LEAST_POWER = 1e-10  # the function "log10" first raises any smaller value to this
MAX_STEPS = 16  # tokens that one run may sample for each row
ROPE_STEPS = 1 << 10  # entries in each of the RoPE table's two levels; see `Rotary.rotations`
MAX_POSITIONS = ROPE_STEPS**2
UNLIMITED = 1 << 30  # a count that is never reached
NOT_FINITE = -1  # written in place of a token when a logit is NaN or infinite
NOT_SAMPLED = -2  # written in place of the token of a step that a run left out

# A logit bias is a state machine, stored as edges. A state's edges lie together, sorted by token, and the index of
# the first is the state's number. A token with no edge there uses those of the row's `fallback_state`.
EDGE = np.dtype(
    [
        ("token", np.int32),
        ("bias", np.float32),  # added to the token's logit
        ("next_state", np.int32),  # the state that follows if the token is chosen
        ("stop", np.int32),  # the index after the state's last edge
        ("refund", np.float32),  # the bias earned so far, which a beam loses if it takes a token with no edge here
    ]
)
# A row's sampling parameters. Tokens rank by falling probability, and equal ones by id.
DRAW = np.dtype(
    [
        ("temperature", np.float32),  # 0 takes the best token
        ("top_k", np.float32),  # the number of tokens to keep; 0 keeps all
        ("top_p", np.float32),  # if below 1, keeps the fewest tokens that exceed this probability, and draws by rank
        ("uniforms", np.float32, MAX_STEPS),  # for each step, the cumulative probability at which a token is drawn
    ]
)
# What one step of a transducer gives. All are floats, so that NOT_SAMPLED can fill the steps that a run left out.
EMISSION = np.dtype([("token", np.float32), ("logprob", np.float32), ("duration", np.float32)])


@dataclass(frozen=True, eq=False)
class Tensor:
    """An activation, which lives for one run of its tape."""

    rows: Rows
    width: int
    tape: list[Op] = field(default_factory=list, repr=False)  # the tape to which ops on this tensor are added

    def __add__(self, branch: Tensor) -> Tensor:
        return branch.through(residual=self)  # on the branch, so that fusion can join it to the branch's last chain

    def like(self, width: int) -> Tensor:  # a new tensor with the same rows and tape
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
        width = linear.width if linear else self.width
        out = self.like(width - store.cache.width if store else width)
        return record(Chain(out, self, None, norm, linear, activation, residual, store))  # None: no `taps`


@dataclass(frozen=True, eq=False)
class Cache:
    """State that outlives a run: [slots, width]. For attention a slot is [keys | values]."""

    width: int
    head_size: int | None = None  # set if attention reads the cache; a back end may then group slots by head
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
        """The weight followed by any bias, as kernels read them."""
        return self.weight if self.bias is None else np.concatenate([self.weight, self.bias])

    def __call__(self, x: Tensor) -> Tensor:
        return x.through(norm=self)


@dataclass(frozen=True, eq=False)
class Linear:
    """A product with each weight, the results side by side. With a `gate`, it is first result × gate(second)."""

    weights: tuple[Weight, ...]
    bias: Floats | None = None
    gate: Function | None = None

    @property
    def columns(self) -> int:  # the outputs of all the weights, before any gate halves their number
        return sum(weight.rows for weight in self.weights)

    @property
    def width(self) -> int:
        return self.columns // 2 if self.gate else self.columns

    def __call__(self, x: Tensor) -> Tensor:
        return x.through(linear=self)


@dataclass(frozen=True, eq=False)
class Filters:
    """A convolution over time and frequency, then any activation. A row is a moment: [bands, channels].

    Windows are centred, and read zeros beyond the bands and the sequence. The row table has the stride in time.
    """

    kernel: Floats  # [taps in time, taps in frequency, input channels, channels]; both numbers of taps are odd
    bias: Floats
    activation: Function | None = None
    band_stride: int = 1
    dilation: int = 1  # rows from one tap in time to the next
    is_depthwise: bool = False  # each channel reads only itself, so the kernel has one input channel

    @property
    def channels(self) -> int:
        return len(self.bias)

    @property
    def in_channels(self) -> int:
        return self.channels if self.is_depthwise else int(self.kernel.shape[2])

    def __call__(self, x: Tensor, rows: Rows | None = None) -> Tensor:
        """With no `rows`, the output has those of `x`, and the stride in time is 1."""
        bands = -(-x.width // self.in_channels // self.band_stride)
        return record(Convolve(Tensor(rows or x.rows, bands * self.channels, x.tape), x, self))


@dataclass(frozen=True)
class Activation:
    """scale × function(x / scale), which makes tanh a soft cap."""

    function: Function
    scale: float = 1.0

    def __call__(self, x: Tensor) -> Tensor:
        return x.through(activation=self)


@dataclass(frozen=True, eq=False)
class Rotary:
    """RoPE: rotates adjacent pairs at the front of each head by position × frequency."""

    head_size: int
    frequencies: NDArray[np.float64]

    @cached_property
    def table(self) -> Floats:
        return self.rotations(ROPE_STEPS, levels=2)

    def rotations(self, steps: int, levels: int) -> Floats:
        """Returns cosines and sines in levels of `steps` positions each: 0, 1, 2 …, then 0, steps, 2 × steps …, etc.

        A kernel multiplies one entry from each level, as an angle in float32 is too coarse at large positions.
        """
        positions = np.concatenate([np.arange(steps) * steps**level for level in range(levels)])
        phasors: NDArray[np.complex64] = np.exp(1j * positions[:, None] * self.frequencies).astype(np.complex64)
        return phasors.view(np.float32)


@dataclass(frozen=True)
class Store:
    """Moves a row's last columns to its slot in the cache. The columns before them (the queries) are the output.

    With RoPE, the row is [queries | keys | values], and the queries and keys are rotated first.
    """

    cache: Cache
    rotary: Rotary | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return x.through(store=self)


Operands = list[Tensor | Cache]


@dataclass(frozen=True)
class _Op(ABC):
    """The base of all ops. Fusion and the buffer plan see only the operands in `reads` and `writes`."""

    out: Tensor

    @property
    @abstractmethod
    def reads(self) -> Operands: ...

    @property
    def writes(self) -> Operands:
        return [self.out]


@dataclass(frozen=True)
class _Unary(_Op):
    source: Tensor

    @property
    def reads(self) -> Operands:
        return [self.source]


@dataclass(frozen=True)
class Chain(_Op):
    """Row-wise stages, applied in the order of these fields. Any may be absent."""

    source: Tensor | Cache
    taps: int | None = None  # for a convolution: puts this many rows side by side, from the table's `source` on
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
    column: Literal["token", "position"] = "token"  # the table's column that says which row of `weight` to take

    @property
    def reads(self) -> Operands:
        return []


@dataclass(frozen=True)
class Convolve(_Unary):
    filters: Filters

    @property
    def in_bands(self) -> int:
        return self.source.width // self.filters.in_channels

    @property
    def bands(self) -> int:
        return self.out.width // self.filters.channels

    @property
    def window_columns(self) -> tuple[str, str, str]:
        """The table's columns that have a window's middle row in the source, and its sequence's [start, end) there."""
        is_strided = self.source.rows is not self.out.rows
        return ("source", "source_start", "source_end") if is_strided else ("slot", "start", "end")


@dataclass(frozen=True)
class InstanceNorm(_Unary):
    """For each column of each sequence: (x - mean) / (deviation + epsilon), where the variance is over n - 1 rows."""

    sequences: Rows  # one row for each sequence, with its start and end
    epsilon: float | None  # None only subtracts the mean


@dataclass(frozen=True)
class Pool(_Unary):
    """A row for each sequence: each column's mean and, if the output is twice as wide, its deviation over n - 1."""

    @property
    def sequences(self) -> Rows:
        return self.out.rows

    @property
    def has_deviation(self) -> bool:
        return self.out.width > self.source.width


@dataclass(frozen=True)
class Append(_Op):
    """The source's first `kept` columns; then `new`, times its sequence's row of `gates`; then zeros."""

    source: Tensor
    kept: int
    new: Tensor
    gates: Tensor

    @property
    def reads(self) -> Operands:
        return [self.source, self.new, self.gates]


@dataclass(frozen=True)
class GroupNorm(_Unary):
    """GroupNorm with one group: the mean and variance are over all channels and rows of a sequence."""

    sequences: Rows  # one row for each sequence, with its start and end
    weight: Floats
    bias: Floats
    epsilon: float


@dataclass(frozen=True)
class DynamicRange(_Unary):
    """Raises each value to at least its sequence's maximum less `depth`, then scales and shifts: Whisper's log-mel."""

    sequences: Rows  # one row for each sequence, with its start and end
    depth: float
    scale: float
    shift: float


@dataclass(frozen=True)
class Heads:
    """The shape and the mask of an attention layer."""

    count: int  # query heads
    kv_count: int
    size: int  # the width of one head
    scale: float  # the factor of each product of a query and a key
    cross: bool = False  # whether a row sees [audio_start, audio_end) in place of [start, end)
    behind: int = UNLIMITED  # keys visible before the row's own slot
    ahead: int = UNLIMITED  # keys visible after that slot
    soft_cap: float = 0.0  # unless it is 0, scores become soft_cap × tanh(score / soft_cap)

    @property
    def cache_width(self) -> int:
        return 2 * self.kv_count * self.size

    def new_cache(self) -> Cache:
        """Returns a KV cache. Cross-attention's is compact, since every step reads all its hundreds of keys."""
        return Cache(self.cache_width, self.size, is_compact=self.cross)

    def visible(self, table: Table) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each row, the slots [low, high) whose keys it sees."""
        if self.cross:
            return table["audio_start"].astype(np.int64), table["audio_end"].astype(np.int64)
        slot = table["slot"].astype(np.int64)
        return np.maximum(table["start"], slot - self.behind), np.minimum(table["end"], slot + self.ahead + 1)


@dataclass(frozen=True, eq=False)
class RelativePositions:
    """Transformer-XL's term of a score: (query + bias) · embedding of the distance. It is scaled as the key's is."""

    embeddings: Cache  # compact; slot `reach` + d has all heads' for a key that lies d slots after the query
    reach: int  # the greatest distance either way
    bias: Floats

    @property
    def slots(self) -> int:
        return 2 * self.reach + 1


@dataclass(frozen=True)
class Attend(_Op):
    source: Tensor
    cache: Cache
    heads: Heads
    sinks: Floats | None = None  # attention sinks: for each head, an extra score that only joins the softmax's sum
    lineage: Cache | None = None  # for beams: says which slots hold a row's earlier keys; see `search.py`
    is_roundable: bool = False  # a back end may round its inputs to 16 bits, as the model's weights are rounded
    relative: RelativePositions | None = None  # only for dense rows, whose slots follow one another in each sequence

    @property
    def reads(self) -> Operands:
        embeddings = self.relative.embeddings if self.relative else None
        return [operand for operand in (self.source, self.cache, self.lineage, embeddings) if operand]


@dataclass(frozen=True)
class AttentionMap(_Op):
    """Each row's cross-attention weights, summed over heads: a column for each key that it sees, and then zeros."""

    source: Tensor
    cache: Cache
    heads: Heads
    summed: range  # the heads that are added up

    @property
    def reads(self) -> Operands:
        return [self.source, self.cache]


@dataclass(frozen=True)
class Warp(_Unary):
    """Each token's [start, end) frames, by dynamic time warping: the monotonic path with most attention.

    The source is an attention map. The path shares out all the frames, so each token then keeps only those near the
    peak of its attention.
    """

    sequences: Rows  # one row for each sequence, with its start and end, and its number of frames as `audio_end`
    paths: Tensor  # scratch, twice as wide as the map
    smoothing: int  # frames on each side that are added up to find a peak
    before_peak: int  # the most frames that a token keeps before its peak
    after_peak: int  # the most that it keeps from its peak on
    sink: int  # opening frames, which draw the first token's attention even if silent, so they count half for its peak

    @property
    def writes(self) -> Operands:
        return [self.out, self.paths]


@dataclass(frozen=True)
class Experts(_Op):
    """Passes each row through the `chosen` experts with the best scores. The results lie side by side, best first.

    Equal scores rank by index. With a gate, a result is (first output + 1) × gate(second output).
    """

    source: Tensor  # one input for all of a row's experts, or one for each
    scores: Tensor  # the router's logits: a column for each expert
    chosen: int
    linear: Linear  # each of its weights holds all the experts' rows, one expert after another
    # With a gate, the first output is clamped to ±limit, and the second to at most limit. 0 does not turn that off.
    limit: float = 0.0  # unused without a gate

    @property
    def width(self) -> int:
        """The width of one expert's result."""
        return self.linear.width // self.scores.width

    @property
    def in_width(self) -> int:
        return self.linear.weights[0].width

    @property
    def reads(self) -> Operands:
        return [self.source, self.scores]


@dataclass(frozen=True)
class Mix(_Op):
    """Sums the results of a row's experts, weighted by a softmax over the scores of the chosen experts only."""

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
    """Samples a token by its score, which is its logit plus any logit bias.

    An output row has a pair for each step: (token, log-probability without the bias). The op writes the pair that the
    table's `step` names, then advances the row in the table, so that the tape can run again without the host.
    """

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
        return 4 * self.out.width // CANDIDATE.itemsize  # a column is 4 bytes

    @property
    def reads(self) -> Operands:
        return [self.source, self.edges] if self.edges else [self.source]


@dataclass(frozen=True)
class BeamStep(_Op):
    """Continues each beam search with the best of its beams' candidates.

    An output row has a BEAM for each step. The op writes one, and advances the rows so that the tape can run again
    without the host. The rows of a finished search get the token NOT_SAMPLED, and a back end may skip later steps.

    Hypotheses of different lengths are compared by their mean score, and a search is over when a finished one is best.
    Candidates are taken alternately from two rankings, by score and by score less any refund (see EDGE), so that beams
    that have only begun a boosted phrase cannot crowd out all others.
    """

    source: Tensor  # the output of `Candidates`
    searches: Tensor  # an input that holds each row's SEARCH
    lineage: Cache  # a NODE in each slot; `search.py` has these records
    end_tokens: tuple[int, ...]
    edges: Tensor | None = None

    @property
    def candidates(self) -> int:
        return 4 * self.source.width // CANDIDATE.itemsize  # for each beam; a column is 4 bytes

    @property
    def reads(self) -> Operands:
        return [operand for operand in (self.source, self.searches, self.edges) if operand]

    @property
    def writes(self) -> Operands:
        return [self.out, self.lineage]


@dataclass(frozen=True)
class LstmStep(_Op):
    """One LSTM step for each row, which is a sequence of its own. The output is the hidden state.

    A sequence has two slots: the step reads its state from `slot ^ 1`, and writes the next to `slot`. So it takes
    effect only if the row then changes slots. At position 0 the state is zero.
    """

    source: Tensor  # the input's share of the gates i, f, g, o
    recurrent: Cache  # the hidden state's share of those, which a later op must store
    cells: Cache

    @property
    def reads(self) -> Operands:
        return [self.source, self.recurrent]

    @property
    def writes(self) -> Operands:
        return [self.out, self.cells]


@dataclass(frozen=True)
class Transduce(_Op):
    """A greedy step of a token-and-duration transducer (TDT): a token or the blank, and how many frames to go on by.

    An output row has an EMISSION for each step. The op writes one, and advances the row so that the tape can run again
    without the host: `source`, its frame, by the duration; and after a token its `token`, `position`, `state` and
    `slot`. A row has ended at `source_end`, and a back end may then leave out its later steps, or all rows'.

    The logits alone decide on the blank, unless a logit bias is against it. The bias then chooses among the tokens.
    """

    source: Tensor  # the logits of the tokens, and last the blank's
    durations: Tensor  # the logits of the durations 0, 1, 2 and so on
    max_symbols: int  # tokens at one frame; after the last of them, as after a blank, the duration is at least 1
    edges: Tensor | None = None

    @property
    def blank(self) -> int:
        return self.source.width - 1

    @property
    def reads(self) -> Operands:
        return [tensor for tensor in (self.source, self.durations, self.edges) if tensor]


@dataclass(frozen=True)
class Level(_Unary):
    """Automatic gain control for the VAD: each row is a window of samples at an even level. Only the CPU has it.

    The source, read flat, is audio. A window is `source.width` samples of context, `hop` new ones, and `source.width`
    of reflected padding. It is centred on zero, scaled by `lopsided` where negative, centred again, and divided by
    the peak: the highest recent root mean square. The padding counts for neither the mean nor the peak.
    """

    peak: Cache  # one value: the peak's logarithm, kept for the next run
    hop: int
    lopsided: float  # the factor of negative samples; the distortion restores a telephone's lost fundamental
    release: float  # how far the peak's logarithm decays from one row to the next
    least: float  # the floor of the peak
    target: float  # the root mean square of the output for a window at the peak

    @property
    def writes(self) -> Operands:
        return [self.out, self.peak]


@dataclass(frozen=True)
class Spectrum(_Unary):
    """The magnitudes of a windowed frame's Fourier transform, then zeros. Only the CPU has it.

    The source, read flat, is audio, and a frame begins at sample `hop` × the table's `source`.
    """

    window: Floats  # its length is a frame's, and is a power of two
    hop: int


@dataclass(frozen=True)
class Lstm(_Op):
    """One LSTM step for each row, in order. An output row is [hidden | cell]. Only the CPU has it."""

    source: Tensor  # the input's share of the gates i, f, g, o
    initial: Tensor  # one row: [hidden | cell] before the first step
    weight: Weight  # the recurrent weight: F16, since every step reads all of it

    @property
    def reads(self) -> Operands:
        return [self.source, self.initial]


TokenOp = Sample | Candidates | BeamStep | Transduce  # those that choose tokens
SequenceOp = InstanceNorm | Pool | GroupNorm | DynamicRange | Warp  # those that take a whole sequence at once
VadOp = Level | Spectrum | Lstm  # only the CPU has these
Op = Chain | Embed | Convolve | Append | Attend | AttentionMap | Experts | Mix | LstmStep | SequenceOp | TokenOp | VadOp


def width_of(layout: np.dtype[np.void], count: int = 1) -> int:
    """The width of a tensor or a cache that holds `count` records in each row."""
    return count * layout.itemsize // 4  # records are stored as raw bytes in float32 columns


def record(op: Op) -> Tensor:
    op.out.tape.append(op)
    return op.out


def gather(source: Tensor | Cache, taps: int, rows: Rows, tape: list[Op]) -> Tensor:
    return record(Chain(Tensor(rows, source.width * taps, tape), source, taps))


def tensors(operands: Operands) -> list[Tensor]:
    return [operand for operand in operands if isinstance(operand, Tensor)]


def caches(operands: Operands) -> list[Cache]:
    return [operand for operand in operands if isinstance(operand, Cache)]


def describe(op: Op) -> str:
    """Returns the name that profiles and messages give the op."""
    rows = "many rows" if op.out.rows.dense else "steps"
    if isinstance(op, Chain):
        return f"linear {op.in_width} → {op.linear.columns}, {rows}" if op.linear else f"row-wise, {rows}"
    if isinstance(op, Experts):
        return f"experts {op.in_width} → {op.linear.columns // op.scores.width}, {rows}"
    if isinstance(op, Convolve):
        taps, band_taps = op.filters.kernel.shape[:2]
        return f"{'depthwise ' * op.filters.is_depthwise}convolution {taps}×{band_taps}"
    if isinstance(op, Attend):
        return f"{'cross' if op.heads.cross else 'self'}-attention, {rows}"
    return " ".join(re.findall("[A-Z][a-z]*", type(op).__name__)).lower()
