"""What a back end offers a model: compile a tape once, run it many times."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from wavo.graph.ops import Cache, Op, Tensor
from wavo.graph.rows import Rows, Table
from wavo.graph.weights import Bytes, Floats

T = TypeVar("T")
U = TypeVar("U")


class Memory(NamedTuple):
    """Bytes that a back end holds."""

    weights: int
    caches: int
    arena: int


class Budget(NamedTuple):
    """How much work is worth giving a back end at once. Live audio waits for one run of another's work."""

    cache_bytes: int  # for the audio keys and values of all running requests, counted as floats
    batch_frames: int  # audio frames in progress when callers have more waiting; more would only delay segments
    encoder_frames: int  # in one run
    encoder_layers: int  # in one run
    prefill_rows: int  # of prompts or alignments, in one run
    step_rows: int  # rows times steps, in one run of the decoder
    readers: int  # recordings whose audio is worth decoding at once, to keep the back end supplied


class RunInterrupted(Exception):
    """A run was cut short. It may have written some of its slots in the caches, and has changed nothing else."""


class Interrupt:
    """A flag that any thread may set. Until it is cleared, a back end's runs raise `RunInterrupted`."""

    def __init__(self) -> None:
        self.word = np.zeros(1, np.int64)  # native code reads it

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
    is_ready: bool = False  # whether the run had ended already when it was submitted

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
    is_fallback: bool  # whether it runs only because no kernels can
    steps_per_run: int  # decoder steps worth running before the host looks at them
    budget: Budget
    interrupt: Interrupt
    largest_buffer: int  # bytes in any one cache or activation
    timings: dict[str, float] | None  # set to a dict to have seconds per kernel added to it

    def compile(self, tape: Sequence[Op], outputs: Sequence[Tensor]) -> Program: ...

    def reserve(self, cache: Cache, slots: int, most: int = 0) -> None:
        """Makes room for this many slots, keeping what is stored. The memory goes when `cache` does.

        A cache that will grow, to about `most` slots, is given room in the way that makes growing cheapest.
        """

    def tune_if_due(self) -> None:
        """Tunes the kernels, if that is due. It is called between a job's steps, where a pause harms nobody."""
        return  # only a GPU has anything to tune

    def memory(self) -> Memory: ...

    def copied_weights(self) -> list[Bytes]:
        """Returns any copies of weights in the host's memory that the back end reads in place of the file."""
        return []

    def close(self) -> None: ...
