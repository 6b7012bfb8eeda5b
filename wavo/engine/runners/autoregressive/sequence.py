"""A running request's place in the caches, and how far it has come."""

from __future__ import annotations

from collections import abc
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from wavo.engine.request import Decoded, RequestState
from wavo.graph.rows import Table, table
from wavo.graph.weights import Floats


@dataclass(eq=False)
class Sequence:
    slots: range  # in the token caches
    audio_slots: range = range(0)  # in the audio caches
    encoder_slots: range = range(0)  # in an incremental encoder's caches
    frames: int = 0  # how many of the audio slots it sees
    tokens: list[int] = field(default_factory=list)  # those in view, the prompt's included
    cached: int = 0  # how many of them have their keys and values
    encoded: Floats | None = None  # the samples that the audio slots stand for
    beam_steps: list[NDArray[np.void]] = field(default_factory=list)  # each run's BEAM records, as [beams, steps]
    decoded: Decoded | None = None  # once its tokens are chosen; their frames may be still to come
    step_slots: list[int] = field(default_factory=list)  # then, the slot of each step that led to them

    @property
    def unread(self) -> list[int]:
        """The tokens that prefill must cache. The last one is left to the next decoder step."""
        return self.tokens[self.cached : -1]

    def end_with(self, state: RequestState, ending: int, kept: int) -> None:
        """Its answer is the first so many of the tokens that it has chosen one by one."""
        tokens, logprobs = np.array(state.tokens[:kept], np.int32), np.array(state.logprobs[:kept], np.float32)
        self.decoded = Decoded(tokens, logprobs, ending=ending)
        self.step_slots = list(self.slots[len(state.request.prompt) - 1 :][: state.steps])


def token_rows(spans: abc.Iterable[tuple[Sequence, int, abc.Iterable[int]]]) -> Table:
    """For each (sequence, position, tokens), the rows that put those tokens in it from that position on."""
    facts = [
        (token, position, sequence.slots.start, sequence.audio_slots.start, sequence.frames)
        for sequence, first, tokens in spans
        for position, token in enumerate(tokens, first)
    ]
    token, position, start, audio_start, frames = np.array(facts).T
    return table(
        len(facts),
        token=token,
        position=position,
        slot=start + position,
        start=start,
        end=start + position + 1,
        audio_start=audio_start,
        audio_end=audio_start + frames,
    )


def last_rows(sequences: abc.Iterable[Sequence]) -> Table:
    """A row for each one's last token."""
    return token_rows((sequence, len(sequence.tokens) - 1, sequence.tokens[-1:]) for sequence in sequences)


def shared_length(first: list[int] | Floats, second: list[int] | Floats) -> int:
    """How far they agree, and so how much of what is cached for one holds for the other."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length
