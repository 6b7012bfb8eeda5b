"""The slot pools: which stretch of the caches each request has."""

import weakref
from collections.abc import Iterable

from wavo.graph.ops import MAX_STEPS
from wavo.nn.decoder import DecoderState
from wavo.runtime.lane import Lane
from wavo.runtime.prefixes import shared_length
from wavo.runtime.request import Ticket

_TOKENS_AHEAD = 256  # slots taken at a time for tokens to come
_BACKLOGS_SHARE = 7 / 8  # of the audio slots; the rest wait for live requests and short recordings
_ANCHOR_TOKENS = 16  # attention leans on the first positions whatever they hold, so they are never dropped


class SlotPools:
    """A slot is free unless a running or a kept lane has it, so nothing need be given back."""

    def __init__(self, state: DecoderState) -> None:
        self._state = state
        backend, layers = state.backend, state.decoder.layers
        layer_bytes = min(backend.budget.cache_bytes // len(layers), backend.largest_buffer)
        self._most = layer_bytes // (4 * layers[0].self_attention.heads.cache_width)  # slots of each cache
        self.running: dict[Ticket, Lane] = {}
        self._kept: weakref.WeakKeyDictionary[object, Lane] = weakref.WeakKeyDictionary()  # by owner

    def has_audio_room(self, frames: int, has_backlog: bool) -> bool:
        limit = self._most
        if has_backlog:
            limit = min(int(_BACKLOGS_SHARE * limit), self._state.backend.budget.batch_frames)
        limit += sum(len(lane.audio_slots) for lane in self._kept.values())
        return _first_gap((lane.audio_slots for lane in self._lanes()), frames).stop <= limit

    def has_token_room(self, count: int) -> bool:
        return _first_gap((lane.slots for lane in self._lanes()), count).stop <= self._most

    def open(self, ticket: Ticket, frames: int) -> None:
        """Gives the request a lane: its owner's last, if there is one. After a fault it may have tokens already."""
        request = ticket.request
        lane = self._kept.pop(request.owner, None) if request.owner else None
        lane = self.running[ticket] = lane or Lane(range(0))
        tokens = [*request.prompt, *ticket.tokens]
        # The keys and values of a token depend on the audio too.
        reusable = 0 if frames else min(lane.cached, len(tokens) - 1)
        lane.tokens, lane.cached = tokens, shared_length(lane.tokens[:reusable], tokens)
        lane.frames, ticket.reused = frames, lane.cached
        if frames > len(lane.audio_slots):
            self._take_audio_slots(lane, request.growing_to)
        self.make_room(ticket)

    def close(self, ticket: Ticket) -> None:
        lane = self.running.pop(ticket)
        if ticket.request.owner:
            lane.search = None  # it holds the request, and so would keep the owner alive
            self._kept[ticket.request.owner] = lane

    def make_room(self, ticket: Ticket) -> None:
        """Sees that the lane's tokens fit its context, and that its slots last for a run."""
        lane, request = self.running[ticket], ticket.request
        if request.beams:
            if len(lane.slots) < request.beams * request.seat_size:
                self._take_token_slots(lane, request.beams * request.seat_size)
            return
        while len(lane.tokens) > request.context:
            self._drop_old_tokens(lane, request.context)
        # Spare slots let a lane run past its end, so that it never shortens the others' runs.
        if len(lane.slots) < min(len(lane.tokens) + MAX_STEPS, request.context):
            ahead = min(request.max_tokens - len(ticket.tokens), _TOKENS_AHEAD) + MAX_STEPS
            self._take_token_slots(lane, min(len(lane.tokens) + ahead, request.context))

    def _lanes(self, but: Lane | None = None) -> list[Lane]:
        return [lane for lane in (*self.running.values(), *self._kept.values()) if lane is not but]

    def _take_audio_slots(self, lane: Lane, growing_to: int) -> None:
        others = self._lanes(but=lane)
        count = max(lane.frames, growing_to)
        lane.encoded = None
        lane.audio_slots = _first_gap((other.audio_slots for other in others), count)
        if growing_to:
            lane.encoder_slots = _first_gap((other.encoder_slots for other in others), count)
        self._state.reserve(frames=_cache_size(lane.audio_slots.stop, self._most, growth=4))

    def _take_token_slots(self, lane: Lane, count: int) -> None:
        before, cached = lane.slots, lane.cached
        lane.cached = 0  # should the move fail
        lane.slots = _first_gap((other.slots for other in self._lanes(but=lane)), count)
        self._state.reserve(tokens=_cache_size(lane.slots.stop, self._most, growth=2))
        if cached and lane.slots.start != before.start:
            self._state.move(before[:cached], lane.slots[:cached])
        lane.cached = cached

    def _drop_old_tokens(self, lane: Lane, context: int) -> None:
        """Keeps the first tokens, and drops the older half of the rest."""
        anchors = min(_ANCHOR_TOKENS, context // 4)
        dropped = (context - anchors + 1) // 2
        moved = lane.slots[anchors + dropped : lane.cached]
        del lane.tokens[anchors : anchors + dropped]
        lane.cached = min(lane.cached, anchors)
        if moved and not self._state.decoder.positions:  # learned ones cannot be turned back, and are read afresh
            self._state.move(moved, lane.slots[anchors : anchors + len(moved)], turn=-dropped)
            lane.cached += len(moved)


def _first_gap(taken: Iterable[range], count: int) -> range:
    start = 0
    for slots in sorted(filter(None, taken), key=lambda slots: slots.start):
        if slots.start - start >= count:
            break
        start = slots.stop
    return range(start, start + count)


def _cache_size(needed: int, most: int, growth: int) -> int:
    """Caches grow towards their budget in a few large steps: many small ones would strand much memory."""
    size = most
    while size // growth >= needed:
        size //= growth
    return max(size, needed)
