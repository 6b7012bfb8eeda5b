"""What the scheduler needs of an audio encoder. Each speech family has its own."""

from collections.abc import Sequence
from typing import Protocol

from wavo.graph.backend import Backend
from wavo.graph.ops import Tensor
from wavo.graph.rows import Rows, Table
from wavo.graph.weights import Floats


class EncoderTape(Protocol):
    output: Tensor  # a row for each frame
    splits: list[Tensor]  # tensors between layers, at which the tape can be split: no later op reads an earlier one
    stages: dict[str, Tensor]  # named points on the way, to compare with other implementations

    def feed(
        self, chunks: Sequence[Floats], unchanged: int = 0, first_slot: int = 0
    ) -> tuple[dict[Rows, Table], dict[Tensor, Floats]]:
        """The front end: returns a run's tables and inputs for these samples, and makes room in the tape's caches.

        An incremental tape takes one chunk, whose state lies in its caches from `first_slot` on, a slot to a frame.
        The first `unchanged` samples are as in the last run, so frames that are final for them are not computed again.
        """


class Encoder(Protocol):
    frame_samples: int  # samples for each output frame
    frame_cost: int  # as how many each of those counts in a back end's budget
    max_samples: int  # in one chunk
    is_incremental: bool  # whether it can encode a growing chunk without computing its earlier frames again

    def frames(self, samples: int) -> int: ...

    def record(self, backend: Backend, incremental: bool) -> EncoderTape: ...


class EmbedderTape(Protocol):
    output: Tensor  # a row for each window

    def feed(self, windows: Sequence[Floats]) -> tuple[dict[Rows, Table], dict[Tensor, Floats]]: ...


class Embedder(Protocol):
    """An encoder that makes one vector of a whole window of audio."""

    hop: int  # samples in each of the frames by which a request names a window
    window_samples: int

    def record(self) -> EmbedderTape: ...
