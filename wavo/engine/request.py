"""What a caller asks of the scheduler, and what it gets back. A request is data, so any device can take it over."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Literal, NamedTuple

import numpy as np

from wavo.graph.ops import UNLIMITED
from wavo.graph.search import END_TOKEN, StopRules
from wavo.graph.weights import Floats, Ints
from wavo.nn.sampler import GREEDY, SamplingParams

Wakeups = SimpleQueue[None]  # an item wakes a waiting caller; it has no lock in Python for a Ctrl-C to leave stuck

_NO_INTS, _NO_FLOATS = np.zeros(0, np.int32), np.zeros(0, np.float32)


class Bonus(NamedTuple):
    """A score that is added to a beam once, for the first of these tokens that it takes."""

    tokens: tuple[int, ...] = ()
    score: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Request:
    # The scheduler reads only these two, and `size` and `most_unread`.
    is_live: bool = False  # goes before all requests that are not live
    backlog: int = 0  # the total `size` of the caller's earlier requests that still wait; added to its `place`

    audio: Floats | None = None  # at least one encoder frame
    padding: int = 0  # zeros after the audio, which the encoder sees, but on which no token's frames can lie
    prompt: Sequence[int] = ()
    spoken_prompt: int = 0  # how many of the prompt's last tokens are spoken in the audio too
    prompt_samples: int = 0  # at the audio's start, in which they are spoken; a transducer gives no tokens for those
    # "candidates" are the likeliest few next tokens under the logit bias, and "logits" are those of the next token.
    output: Literal["tokens", "tokens and frames", "candidates", "logits", "embeddings"] = "tokens"
    # For "candidates", after a prompt of one token: a row of them is given for each range of frames, seeing only those.
    # For "embeddings" likewise; a range that is shorter than the embedder's window is repeated to fill it.
    frame_ranges: Sequence[range] = ()

    sampling: SamplingParams = GREEDY
    draft: Sequence[int] = ()  # a guess at the answer, which is checked in one pass and changes no token
    beams: int = 0  # if not 0, the width of a beam search, which has no draft and gives all its tokens at its end
    bonus: Bonus = Bonus()  # noqa: RUF009 (it is a tuple)
    min_tokens: int = 0  # before an end token is allowed; only for a beam search, or as 1 for a transducer

    max_tokens: int = 0
    stop_rules: StopRules = StopRules()  # noqa: RUF009
    context: int = UNLIMITED  # the most tokens that attention sees
    most_unread: int = UNLIMITED  # decoding waits while the caller is this many tokens behind

    owner: object = None  # any object; while it lives, the caches are kept for the next request with the same owner
    growing_to: int = 0  # if not 0, the audio is a stream's, may grow to this many frames, and is encoded incrementally

    @property
    def size(self) -> int:
        """The request's length: in samples if it has audio, or else in prompt tokens."""
        return len(self.prompt if self.audio is None else self.audio)

    @property
    def is_streamed(self) -> bool:
        return self.most_unread < UNLIMITED


class Decoded(NamedTuple):
    """The answer of any kind of model. What was not asked for is empty."""

    tokens: Ints = _NO_INTS  # without the end token
    logprobs: Floats = _NO_FLOATS
    start_frames: Ints = _NO_INTS
    end_frames: Ints = _NO_INTS
    ending: int = END_TOKEN  # why it ended; see `graph/search.py`
    logits: Floats = _NO_FLOATS
    embeddings: Floats = _NO_FLOATS


@dataclass(eq=False)
class RequestState:
    """A submitted request, and its answer as it grows. The scheduler's thread writes the answer."""

    request: Request
    wakeups: Wakeups  # gets an item when the request is encoded or done, and after each run if it is streamed
    place: int = 0  # in the waiting queue; the lowest goes first
    tokens_read: int = 0  # by the caller
    is_cancelled: bool = False

    encoded_share: float = 0.0  # how much of its encoding is done, from 0 to 1
    steps: int = 0  # that the decoder has taken for it
    tokens: list[int] = field(default_factory=list)  # the tokens that are final already, which outlast a fault
    logprobs: list[float] = field(default_factory=list)
    decoded: Decoded | None = None
    error: BaseException | None = None
    is_done: bool = False

    reused: int = 0  # tokens of the prompt that were cached already
    prefilled: int = 0  # tokens of the prompt that have been computed
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    busy_seconds: float = 0.0  # its share of the scheduler's time

    @property
    def decoded_share(self) -> float:
        """The share of its token budget that has been used."""
        return min(self.steps / max(self.request.max_tokens, 1), 1.0)

    @property
    def has_work(self) -> bool:
        return not self.is_done and len(self.tokens) - self.tokens_read < self.request.most_unread

    def finish(self, outcome: Decoded | BaseException) -> None:
        if isinstance(outcome, Decoded):
            self.decoded = outcome
        else:
            self.error = outcome
        self.is_done = True
        self.wakeups.put(None)
