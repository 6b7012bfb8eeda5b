"""What a back end offers a model: compile a tape once, run it many times."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from wavo.graph.ops import Cache, Op, Tensor
from wavo.graph.rows import Rows, Table
from wavo.graph.weights import Bytes, Floats, Weight

T = TypeVar("T")
U = TypeVar("U")


class Memory(NamedTuple):
    """Bytes that a back end holds."""

    weights: int
    caches: int
    arena: int  # the scratch buffers, which hold activations


class Budget(NamedTuple):
    """How much work to give a back end at once. Runs are kept short, as live audio must wait for the current one."""

    cache_bytes: int  # for the cross-attention keys and values of all running requests, counted as float32
    batch_frames: int  # audio frames being decoded at once when more are waiting; a larger batch only delays results
    encoder_frames: int  # audio frames in one run of the encoder
    encoder_layers: int  # layers in one run; a deeper encoder is cut into several runs
    prefill_rows: int  # tokens in one run of prefill, or of alignment
    step_rows: int  # rows times steps, in one run of the decoder
    readers: int  # how many audio files to read at once, to keep the back end supplied


class RunInterrupted(Exception):
    """A run was cut short. It may have written some of its slots in the caches, and has changed nothing else."""


class Interrupt:
    """A flag that any thread may set. Until it is cleared, a back end's runs raise `RunInterrupted`."""

    def __init__(self) -> None:
        self.word = np.zeros(1, np.int64)  # the flag, as a machine word that native code can read

    def set(self) -> None:
        self.word[0] = 1

    def clear(self) -> None:
        self.word[0] = 0

    def check(self) -> None:
        if self.word[0]:
            raise RunInterrupted


@dataclass(frozen=True)
class Pending(Generic[T]):
    """The future result of a run. `result` waits for it."""

    result: Callable[[], T]
    is_ready: bool = False  # whether the run ended before `submit` returned, so that `result` will not wait

    def then(self, convert: Callable[[T], U]) -> Pending[U]:
        return Pending(lambda: convert(self.result()), self.is_ready)


class Program(ABC):
    @abstractmethod
    def submit(
        self, tables: Mapping[Rows, Table], inputs: Mapping[Tensor, Floats] = {}, steps: int = 1
    ) -> Pending[list[Floats]]:
        """Starts `steps` passes of the tape, and returns its pending outputs. Runs take effect in submission order."""

    def run(self, tables: Mapping[Rows, Table], inputs: Mapping[Tensor, Floats] = {}, steps: int = 1) -> list[Floats]:
        return self.submit(tables, inputs, steps).result()


class Backend(Protocol):
    name: str
    is_fallback: bool  # whether it is the slow NumPy back end, which is used only if no kernels can run
    steps_per_run: int  # decoder steps worth running before the host looks at them
    budget: Budget
    interrupt: Interrupt
    largest_buffer: int  # the most bytes that one cache or activation may have
    timings: dict[str, float] | None  # set to a dict to have seconds per kernel added to it

    def compile(self, tape: Sequence[Op], outputs: Sequence[Tensor]) -> Program: ...

    def reserve(self, cache: Cache, slots: int, most: int = 0) -> None:
        """Makes room for this many slots, keeping what is stored. The memory is freed when `cache` is collected.

        `most`, if given, is about how many slots the cache may need later, so that a back end can plan its growth.
        """

    def unload(self, weights: Collection[Weight]) -> None:
        """May free its copies of weights that no program will use again."""
        return

    def tune_if_due(self) -> None:
        """Tunes the kernels, if that is due. It is called between a job's steps, where a pause harms nobody."""
        return  # only a GPU has anything to tune

    def memory(self) -> Memory: ...

    def copied_weights(self) -> list[Bytes]:
        """Returns any copies of weights in the host's memory that the back end reads in place of the file."""
        return []

    def close(self) -> None: ...
