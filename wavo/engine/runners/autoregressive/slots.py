"""Sequences, and the slots that they hold in the decoder's caches."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from wavo.engine.request import Decoded, Request, RequestState
from wavo.engine.runners.encoding import AudioSequence, first_gap, shared_length
from wavo.graph.ops import MAX_STEPS
from wavo.graph.rows import Table, table
from wavo.nn.decoder import DecoderState

_TOKENS_AHEAD = 256  # slots taken at a time for tokens to come
_BACKLOGS_SHARE = 7 / 8  # of the audio slots that long jobs may fill; the rest are for live requests and short clips
_SINK_TOKENS = 16  # a full context keeps its first tokens, since attention leans on them whatever they hold


@dataclass(eq=False)
class Sequence(AudioSequence):
    """A running request's place in the caches, and how far it has come."""

    slots: range  # in the token caches
    tokens: list[int] = field(default_factory=list)  # the tokens in the context, the prompt's included
    cached: int = 0  # how many of them have their keys and values
    beam_steps: list[NDArray[np.void]] = field(default_factory=list)  # each run's BEAM records, as [beams, steps]
    step_slots: list[int] = field(default_factory=list)  # for alignment: the slot of each step that led to `decoded`

    @property
    def uncached(self) -> list[int]:
        """The tokens that prefill must cache. The last one is left to the next decoder step."""
        return self.tokens[self.cached : -1]

    def end_with(self, state: RequestState, ending: int, kept: int) -> None:
        """Ends a sequence that has no beams. `ending` says why, and the answer is the first `kept` of its tokens."""
        tokens, logprobs = np.array(state.tokens[:kept], np.int32), np.array(state.logprobs[:kept], np.float32)
        self.decoded = Decoded(tokens, logprobs, ending=ending)
        # The first step runs on the prompt's last token.
        self.step_slots = list(self.slots[len(state.request.prompt) - 1 :][: state.steps])


def token_rows(spans: Iterable[tuple[Sequence, int, Iterable[int]]]) -> Table:
    """For each (sequence, position, tokens), the rows that put those tokens in it from that position on."""
    rows = [
        (token, position, sequence.slots.start, sequence.audio_slots.start, sequence.frames)
        for sequence, first, tokens in spans
        for position, token in enumerate(tokens, first)
    ]
    token, position, start, audio_start, frames = np.array(rows).T
    return table(
        len(rows),
        token=token,
        position=position,
        slot=start + position,
        start=start,
        end=start + position + 1,
        audio_start=audio_start,
        audio_end=audio_start + frames,
    )


def last_rows(sequences: Iterable[Sequence]) -> Table:
    """A row for each sequence's last token."""
    return token_rows((sequence, len(sequence.tokens) - 1, sequence.tokens[-1:]) for sequence in sequences)


class SlotPools:
    """Gives each sequence its ranges of the caches. A slot is free unless a running or a kept sequence has it."""

    def __init__(self, decoder: DecoderState) -> None:
        self._decoder = decoder
        backend = decoder.backend
        layers = decoder.decoder.layers
        layer_bytes = min(backend.budget.cache_bytes // len(layers), backend.largest_buffer)
        self._most_slots = layer_bytes // (4 * layers[0].self_attention.heads.cache_width)  # per cache, in float32
        self.running: dict[RequestState, Sequence] = {}
        self._kept: weakref.WeakKeyDictionary[object, Sequence] = weakref.WeakKeyDictionary()  # by owner

    def has_audio_room(self, frames: int, has_backlog: bool) -> bool:
        limit = self._most_slots
        if has_backlog:
            limit = min(int(_BACKLOGS_SHARE * limit), self._decoder.backend.budget.batch_frames)
        # Slots that are kept for owners push the gap further out, but are not to count against the limit.
        limit += sum(len(sequence.audio_slots) for sequence in self._kept.values())
        return first_gap((sequence.audio_slots for sequence in self._sequences()), frames).stop <= limit

    def has_token_room(self, count: int) -> bool:
        return first_gap((sequence.slots for sequence in self._sequences()), count).stop <= self._most_slots

    def open(self, state: RequestState, frames: int) -> None:
        """Gives the request a sequence: its owner's last, if there is one. After a fault it may have tokens already."""
        request = state.request
        kept = self._kept.pop(request.owner, None) if request.owner else None
        sequence = self.running[state] = kept or Sequence(range(0))
        tokens = [*request.prompt, *state.tokens]
        # The keys and values of a token depend on the audio too.
        reusable = 0 if frames else min(sequence.cached, len(tokens) - 1)  # the last token must run, to give logits
        sequence.cached = shared_length(sequence.tokens[:reusable], tokens)
        sequence.tokens = tokens
        sequence.frames = frames
        state.reused = sequence.cached
        if frames > len(sequence.audio_slots):
            self._take_audio_slots(sequence, request.growing_to)
        self.make_room(state)
        state.steps = len(state.tokens)
        if request.output in ("tokens", "tokens and frames"):  # the other outputs generate nothing
            ending, length = request.stop_rules.ending(state.tokens, request.max_tokens)
            if ending:  # the tokens that it has already, from before a fault, may be a whole answer
                sequence.end_with(state, ending, length)

    def close(self, state: RequestState) -> None:
        """Frees a request's slots, or keeps a copy of its sequence for its owner."""
        sequence = self.running.pop(state)
        if state.request.owner:
            tokens = sequence.tokens.copy()  # a run that is still on the device may go on to change the original
            self._kept[state.request.owner] = replace(sequence, tokens=tokens, beam_steps=[], decoded=None)

    def make_room(self, state: RequestState) -> None:
        """Sees that the sequence's tokens fit its context, and that its slots last for a run."""
        sequence = self.running[state]
        request = state.request
        if request.beams or request.frame_ranges:  # these take all their slots at once
            # Each range of frames has a row of its own for a prompt of one token, and so needs one slot.
            count = len(request.frame_ranges) or slots_for_search(request)
            if len(sequence.slots) < count:
                self._take_token_slots(sequence, count)
            return
        while len(sequence.tokens) > request.context:
            self._drop_old_tokens(sequence, request.context)
        # All rows of a run take the same number of steps, so even a sequence near its end needs slots for a whole run.
        if len(sequence.slots) < min(len(sequence.tokens) + MAX_STEPS, request.context):
            ahead = min(request.max_tokens - len(state.tokens), _TOKENS_AHEAD) + MAX_STEPS
            self._take_token_slots(sequence, min(len(sequence.tokens) + ahead, request.context))

    def _sequences(self, but: Sequence | None = None) -> list[Sequence]:
        return [sequence for sequence in (*self.running.values(), *self._kept.values()) if sequence is not but]

    def _take_audio_slots(self, sequence: Sequence, growing_to: int) -> None:
        others = self._sequences(but=sequence)
        count = max(sequence.frames, growing_to)
        sequence.encoded = None
        sequence.audio_slots = first_gap((other.audio_slots for other in others), count)
        if growing_to:  # a stream's audio, whose incremental encoder has caches of its own
            sequence.encoder_slots = first_gap((other.encoder_slots for other in others), count)
        self._decoder.reserve(frames=sequence.audio_slots.stop, most=self._most_slots)

    def _take_token_slots(self, sequence: Sequence, count: int) -> None:
        before = sequence.slots
        cached = sequence.cached
        sequence.cached = 0  # so that nothing counts as cached if the move fails
        sequence.slots = first_gap((other.slots for other in self._sequences(but=sequence)), count)
        self._decoder.reserve(tokens=sequence.slots.stop, most=self._most_slots)
        if cached and sequence.slots.start != before.start:
            self._decoder.move(before[:cached], sequence.slots[:cached])
        sequence.cached = cached

    def _drop_old_tokens(self, sequence: Sequence, context: int) -> None:
        """Keeps the first tokens, and drops the older half of the rest."""
        sinks = min(_SINK_TOKENS, context // 4)
        dropped = (context - sinks + 1) // 2
        moved = sequence.slots[sinks + dropped : sequence.cached]
        del sequence.tokens[sinks : sinks + dropped]
        sequence.cached = min(sequence.cached, sinks)
        if moved and not self._decoder.decoder.positions:  # only RoPE can shift keys; learned positions need a prefill
            self._decoder.move(moved, sequence.slots[sinks : sinks + len(moved)], shift=-dropped)
            sequence.cached += len(moved)


def slots_for_search(request: Request) -> int:
    return len(request.prompt) - 1 + request.beams * request.max_tokens  # the shared prompt, then each beam's own
