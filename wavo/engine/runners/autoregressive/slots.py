"""The slot pools: which stretch of the caches each request has."""

import weakref
from collections.abc import Iterable
from dataclasses import replace

from wavo.engine.request import RequestState
from wavo.engine.runners.autoregressive.search import slots_for
from wavo.engine.runners.autoregressive.sequence import Sequence, shared_length
from wavo.graph.ops import MAX_STEPS
from wavo.nn.decoder import DecoderState

_TOKENS_AHEAD = 256  # slots taken at a time for tokens to come
_BACKLOGS_SHARE = 7 / 8  # of the audio slots; the rest wait for live requests and short recordings
_ANCHOR_TOKENS = 16  # attention leans on the first positions whatever they hold, so they are never dropped


class SlotPools:
    """A slot is free unless a running or a kept sequence has it, so nothing need be given back."""

    def __init__(self, decoder: DecoderState) -> None:
        self._decoder = decoder
        backend, layers = decoder.backend, decoder.decoder.layers
        layer_bytes = min(backend.budget.cache_bytes // len(layers), backend.largest_buffer)
        self._most = layer_bytes // (4 * layers[0].self_attention.heads.cache_width)  # slots of each cache
        self.running: dict[RequestState, Sequence] = {}
        self._kept: weakref.WeakKeyDictionary[object, Sequence] = weakref.WeakKeyDictionary()  # by owner

    def has_audio_room(self, frames: int, has_backlog: bool) -> bool:
        limit = self._most
        if has_backlog:
            limit = min(int(_BACKLOGS_SHARE * limit), self._decoder.backend.budget.batch_frames)
        limit += sum(len(sequence.audio_slots) for sequence in self._kept.values())
        return _first_gap((sequence.audio_slots for sequence in self._sequences()), frames).stop <= limit

    def has_token_room(self, count: int) -> bool:
        return _first_gap((sequence.slots for sequence in self._sequences()), count).stop <= self._most

    def open(self, state: RequestState, frames: int) -> None:
        """Gives the request a sequence: its owner's last, if there is one. After a fault it may have tokens already."""
        request = state.request
        kept = self._kept.pop(request.owner, None) if request.owner else None
        sequence = self.running[state] = kept or Sequence(range(0))
        tokens = [*request.prompt, *state.tokens]
        # The keys and values of a token depend on the audio too.
        reusable = 0 if frames else min(sequence.cached, len(tokens) - 1)
        sequence.tokens, sequence.cached = tokens, shared_length(sequence.tokens[:reusable], tokens)
        sequence.frames, state.reused = frames, sequence.cached
        if frames > len(sequence.audio_slots):
            self._take_audio_slots(sequence, request.growing_to)
        self.make_room(state)
        state.steps = len(state.tokens)
        if request.output in ("tokens", "tokens and frames"):
            ending, length = request.stop_rules.ending(state.tokens, request.max_tokens)
            if ending:
                sequence.end_with(state, ending, length)

    def close(self, state: RequestState) -> None:
        """What is kept is a copy, since a run that is still on the device may go on to change the sequence."""
        sequence = self.running.pop(state)
        if state.request.owner:
            tokens = sequence.tokens.copy()
            self._kept[state.request.owner] = replace(sequence, tokens=tokens, beam_steps=[], decoded=None)

    def make_room(self, state: RequestState) -> None:
        """Sees that the sequence's tokens fit its context, and that its slots last for a run."""
        sequence, request = self.running[state], state.request
        if request.beams:
            if len(sequence.slots) < slots_for(request):
                self._take_token_slots(sequence, slots_for(request))
            return
        while len(sequence.tokens) > request.context:
            self._drop_old_tokens(sequence, request.context)
        # Spare slots let a sequence run past its end, so that it never shortens the others' runs.
        if len(sequence.slots) < min(len(sequence.tokens) + MAX_STEPS, request.context):
            ahead = min(request.max_tokens - len(state.tokens), _TOKENS_AHEAD) + MAX_STEPS
            self._take_token_slots(sequence, min(len(sequence.tokens) + ahead, request.context))

    def _sequences(self, but: Sequence | None = None) -> list[Sequence]:
        return [sequence for sequence in (*self.running.values(), *self._kept.values()) if sequence is not but]

    def _take_audio_slots(self, sequence: Sequence, growing_to: int) -> None:
        others = self._sequences(but=sequence)
        count = max(sequence.frames, growing_to)
        sequence.encoded = None
        sequence.audio_slots = _first_gap((other.audio_slots for other in others), count)
        if growing_to:
            sequence.encoder_slots = _first_gap((other.encoder_slots for other in others), count)
        self._decoder.reserve(frames=sequence.audio_slots.stop, most=self._most)

    def _take_token_slots(self, sequence: Sequence, count: int) -> None:
        before, cached = sequence.slots, sequence.cached
        sequence.cached = 0  # should the move fail
        sequence.slots = _first_gap((other.slots for other in self._sequences(but=sequence)), count)
        self._decoder.reserve(tokens=sequence.slots.stop, most=self._most)
        if cached and sequence.slots.start != before.start:
            self._decoder.move(before[:cached], sequence.slots[:cached])
        sequence.cached = cached

    def _drop_old_tokens(self, sequence: Sequence, context: int) -> None:
        """Keeps the first tokens, and drops the older half of the rest."""
        anchors = min(_ANCHOR_TOKENS, context // 4)
        dropped = (context - anchors + 1) // 2
        moved = sequence.slots[anchors + dropped : sequence.cached]
        del sequence.tokens[anchors : anchors + dropped]
        sequence.cached = min(sequence.cached, anchors)
        if moved and not self._decoder.decoder.positions:  # learned ones cannot be turned back, and are read afresh
            self._decoder.move(moved, sequence.slots[anchors : anchors + len(moved)], turn=-dropped)
            sequence.cached += len(moved)


def _first_gap(taken: Iterable[range], count: int) -> range:
    start = 0
    for slots in sorted(filter(None, taken), key=lambda slots: slots.start):
        if slots.start - start >= count:
            break
        start = slots.stop
    return range(start, start + count)
