"""Runs an encoder into the sequences' audio slots: at once, or in parts between which live work can come."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from wavo.engine.request import Decoded, Request, RequestState
from wavo.graph.backend import Backend, Program
from wavo.graph.ops import Tensor, gather
from wavo.graph.rows import Rows, Table, table
from wavo.graph.weights import Floats
from wavo.nn.encoder import Encoder, EncoderTape


@dataclass(eq=False, kw_only=True)
class AudioSequence:
    """What any runner keeps of a running request: where its encoded audio lies, if it has any, and its answer."""

    audio_slots: range = range(0)  # in the audio caches
    encoder_slots: range = range(0)  # in an incremental encoder's caches
    frames: int = 0  # how many of the audio slots it sees
    encoded: Floats | None = None  # the samples that the audio slots stand for
    decoded: Decoded | None = None  # once its tokens are chosen; their frames may be still to come


def first_gap(taken: Iterable[range], count: int) -> range:
    """The first `count` free slots in a row."""
    start = 0
    for slots in sorted(filter(None, taken), key=lambda slots: slots.start):
        if slots.start - start >= count:
            break
        start = slots.stop
    return range(start, start + count)


def shared_length(first: list[int] | Floats, second: list[int] | Floats) -> int:
    """The length of the common prefix, for which what is cached for one also holds for the other."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length


class _Parts(NamedTuple):
    """An encoder's tape as a series of programs, each of which passes one tensor on. The last stores the frames."""

    tape: EncoderTape
    placed: Rows  # the tape's frames, at their slots in the audio caches
    boundaries: list[Tensor]  # what each program but the last passes on
    programs: list[Program]


class EncoderState:
    """An encoder's programs on a back end."""

    def __init__(self, encoder: Encoder, backend: Backend, store_audio: Callable[[Tensor], None]) -> None:
        """`store_audio` records the ops that put encoded frames in the audio caches."""
        self.encoder = encoder
        self._backend = backend
        self._store_audio = store_audio
        self._at_once = self._compile(*self._record(incremental=False), boundaries=[])

    def begin(self, batch: Mapping[RequestState, AudioSequence], in_parts: bool) -> Encoding:
        """Starts to encode a batch. A sequence that uses the incremental encoder must be alone in its batch."""
        if next(iter(batch.values())).encoder_slots:
            return Encoding(self._incremental, batch)
        return Encoding(self._in_parts if in_parts else self._at_once, batch)

    @cached_property
    def _in_parts(self) -> _Parts:
        tape = self._at_once.tape
        layers = self._backend.budget.encoder_layers  # in each part
        boundaries = tape.splits[layers - 1 :: layers]
        return self._compile(tape, self._at_once.placed, boundaries) if boundaries else self._at_once

    @cached_property
    def _incremental(self) -> _Parts:
        return self._compile(*self._record(incremental=True), boundaries=[])

    def _record(self, incremental: bool) -> tuple[EncoderTape, Rows]:
        tape = self.encoder.record(self._backend, incremental)
        placed = Rows(dense=tape.output.rows.dense)
        self._store_audio(gather(tape.output, taps=1, rows=placed, tape=tape.output.tape))
        return tape, placed

    def _compile(self, tape: EncoderTape, placed: Rows, boundaries: list[Tensor]) -> _Parts:
        ops = tape.output.tape
        outputs = [op.out for op in ops]
        edges = [0, *(outputs.index(tensor) + 1 for tensor in boundaries), len(ops)]
        programs = [
            self._backend.compile(ops[first:stop], outputs=boundaries[index : index + 1])
            for index, (first, stop) in enumerate(itertools.pairwise(edges))
        ]
        return _Parts(tape, placed, boundaries, programs)


class Encoding:
    """Some requests' audio on its way through the encoder."""

    def __init__(self, parts: _Parts, batch: Mapping[RequestState, AudioSequence]) -> None:
        self.batch = batch
        self._parts = parts
        self._parts_done = 0
        chunks = [_padded(state.request) for state in batch]
        sequence = next(iter(batch.values()))  # one that builds on earlier samples is alone in its batch
        unchanged = 0 if sequence.encoded is None else shared_length(sequence.encoded, chunks[0])
        sequence.encoded = None  # a run that fails leaves nothing to build on
        self._tables, self._inputs = parts.tape.feed(chunks, unchanged, sequence.encoder_slots.start)

    @property
    def is_done(self) -> bool:
        return self._parts_done == len(self._parts.programs)

    def run_part(self, running: Container[RequestState]) -> None:
        parts = self._parts
        index = self._parts_done
        is_last = index == len(parts.programs) - 1
        tables = self._tables | {parts.placed: self._placed_rows(running)} if is_last else self._tables
        run = parts.programs[index].submit(tables, self._inputs)
        if not is_last:
            self._inputs = {parts.boundaries[index]: run.result()[0]}
        self._parts_done += 1
        for state, sequence in self.batch.items():
            state.encoded_share = self._parts_done / len(parts.programs)
            if is_last and state in running:
                sequence.encoded = state.request.audio
                state.wakeups.put(None)

    def _placed_rows(self, running: Container[RequestState]) -> Table:
        """The rows that store frames in the audio caches. A cancelled request gets none: its slots may be reused."""
        frames = [sequence.frames for sequence in self.batch.values()]
        positions = self._tables[self._parts.tape.output.rows]["position"]
        computed = slice(sum(frames) - len(positions), None)  # an incremental encoder computes only the last frames
        starts = np.repeat([sequence.audio_slots.start for sequence in self.batch.values()], frames)[computed]
        wanted = np.flatnonzero(np.repeat([state in running for state in self.batch], frames)[computed])
        return table(len(wanted), source=wanted, slot=(starts + positions)[wanted])


def _padded(request: Request) -> Floats:
    assert request.audio is not None
    return np.pad(request.audio, (0, request.padding)) if request.padding else request.audio
