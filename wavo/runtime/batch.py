"""The running requests, and one step of the model for them: encode, prefill, decode, report."""

import time
from collections.abc import Sequence, Sized

import numpy as np

from wavo.errors import NonFiniteError
from wavo.graph.backend import Backend
from wavo.graph.ops import NOT_FINITE
from wavo.nn.decoder import DecoderState
from wavo.runtime.beams import Search
from wavo.runtime.encoding import EncoderState, Encoding
from wavo.runtime.lane import token_rows
from wavo.runtime.network import Network
from wavo.runtime.request import Ticket
from wavo.runtime.searching import step_searches
from wavo.runtime.slots import SlotPools

MAX_LANES = 128  # of each priority
_WORTHWHILE_LANES = 12


class Batch:
    """Requests join and leave between steps. A run that is interrupted may simply be made again."""

    def __init__(self, network: Network, backend: Backend, streams: Sized = ()) -> None:
        """`streams` are those that are open, and may send live requests at any moment."""
        self._network, self._backend, self._streams = network, backend, streams
        self._state = DecoderState(network.decoder, backend, network.end_tokens)
        self._encoder = network.encoder and EncoderState(network.encoder, self._state)
        self._pools = SlotPools(self._state)
        self._encoding: Encoding | None = None  # of requests that are not live
        self._next_live_encoding = 0.0  # by the clock; until then, those that are encoded go first
        self.running = self._pools.running
        self.in_run: Sequence[Ticket] = ()  # those that the latest run is for

    def has_room(self, ticket: Ticket) -> bool:
        """Audio is let in one encoder run at a time, so that a newcomer need not wait behind many."""
        is_live, frames = ticket.request.is_live, self._frames(ticket)
        peers = [peer for peer in self.running if peer.request.is_live == is_live and peer.has_work]
        if not peers:
            return True
        queued = sum(self.running[peer].frames for peer in peers if not self._is_encoded(peer))
        fits_encoder = not queued or queued + frames <= self._backend.budget.encoder_frames
        fits_caches = self._pools.has_audio_room(frames, has_backlog=ticket.request.backlog > 0)
        if ticket.request.beams:
            fits_caches &= self._pools.has_token_room(ticket.request.beams * ticket.request.seat_size)
        return len(peers) < MAX_LANES and fits_encoder and fits_caches

    def admit(self, ticket: Ticket) -> None:
        self.in_run = [ticket]
        self._pools.open(ticket, self._frames(ticket))
        self.running[ticket].search = Search(ticket.request, self._network.end_tokens) if ticket.request.beams else None

    def drop_cancelled(self) -> None:
        for ticket in [ticket for ticket in self.running if ticket.is_cancelled]:
            self._pools.close(ticket)
        if self._encoding and not any(ticket in self.running for ticket in self._encoding.lanes):
            self._encoding = None

    def step(self, is_live_turn: bool) -> None:
        """A live turn is for live requests alone. In any other, only the encoder is closed to them."""
        live = [ticket for ticket in self.running if ticket.request.is_live]
        others = [ticket for ticket in self.running if not ticket.request.is_live]
        if is_live_turn:
            self._encode_live(live)
        elif encoding := self._encoding or self._next_encoding(others):
            self._encoding = encoding
            self._encode(encoding)
            self._encoding = None if encoding.is_done else encoding
            if self._encoding or self._may_gather(others):
                return
        served = [ticket for ticket in (live if is_live_turn else live + others) if self._is_encoded(ticket)]
        self._make_room([ticket for ticket in served if ticket.tokens_wanted])
        self._prefill([ticket for ticket in served if self.running[ticket].unread])
        ready = [ticket for ticket in served if not self.running[ticket].unread]
        self._decode([ticket for ticket in ready if ticket.tokens_wanted and not ticket.request.beams])
        self._search([ticket for ticket in ready if ticket.tokens_wanted and ticket.request.beams])
        self._finish([ticket for ticket in ready if ticket.ending])

    def _encode_live(self, tickets: Sequence[Ticket]) -> None:
        """A phrase that is nearly read waits for no newcomer, unless it takes longer than its own encoding did."""
        began = time.perf_counter()
        if began < self._next_live_encoding and any(map(self._is_encoded, tickets)):
            return
        if encoding := self._next_encoding(tickets):
            self._encode(encoding)
            self._next_live_encoding = 2 * time.perf_counter() - began

    @staticmethod
    def _may_gather(tickets: Sequence[Ticket]) -> bool:
        """A step costs little more for many rows, so a few wait for more; but nobody waits for another's backlog."""
        have_backlogs = {ticket.request.backlog > 0 for ticket in tickets}
        return len(tickets) < _WORTHWHILE_LANES and len(have_backlogs) == 1

    def _frames(self, ticket: Ticket) -> int:
        encoder, audio = self._network.encoder, ticket.request.audio
        return encoder.frames(len(audio)) if encoder and audio is not None else 0

    def _is_encoded(self, ticket: Ticket) -> bool:
        return self.running[ticket].encoded is ticket.request.audio

    def _next_encoding(self, tickets: Sequence[Ticket]) -> Encoding | None:
        waiting = [ticket for ticket in tickets if not self._is_encoded(ticket)]
        if not (waiting and self._encoder):
            return None
        self.in_run = [ticket for ticket in waiting if not self.running[ticket].encoder_slots] or waiting[:1]
        lanes = {ticket: self.running[ticket] for ticket in self.in_run}
        # Parts cost a few percent, so they are for when a stream may have to wait, or a piece is very long.
        is_long = sum(lane.frames for lane in lanes.values()) > 2 * self._backend.budget.encoder_frames
        return self._encoder.begin(lanes, in_parts=not waiting[0].request.is_live and (is_long or bool(self._streams)))

    def _encode(self, encoding: Encoding) -> None:
        self.in_run = [ticket for ticket in encoding.lanes if ticket in self.running]
        encoding.run_part(self.running)

    def _make_room(self, tickets: Sequence[Ticket]) -> None:
        for ticket in tickets:
            self.in_run = [ticket]
            self._pools.make_room(ticket)

    def _prefill(self, tickets: Sequence[Ticket]) -> None:
        """Reads prompts, shortest first, as far as one run goes."""
        room, chunks = self._backend.budget.read_rows, {}
        for ticket in sorted(tickets, key=lambda ticket: len(self.running[ticket].unread)):
            if room:
                chunks[ticket] = self.running[ticket].unread[:room]
                room -= len(chunks[ticket])
        if not chunks:
            return
        self.in_run = list(chunks)
        lanes, began = self.running, time.perf_counter()
        self._state.read(token_rows([(lanes[ticket], lanes[ticket].cached, chunks[ticket]) for ticket in chunks]))
        for ticket, tokens in chunks.items():
            lanes[ticket].cached += len(tokens)
            ticket.prefilled += len(tokens)
            ticket.prefill_seconds += time.perf_counter() - began

    def _decode(self, tickets: Sequence[Ticket]) -> None:
        """Each lane has a row for its last token, and at first one for each token of its draft."""
        if not tickets:
            return
        self.in_run = tickets
        began = time.perf_counter()
        spans, choices, histories, drafts = [], [], [], []
        for ticket in tickets:
            lane = self.running[ticket]
            draft = [] if ticket.tokens else list(ticket.request.draft[: len(lane.slots) - len(lane.tokens)])
            spans.append((lane, len(lane.tokens) - 1, [lane.tokens[-1], *draft]))
            choices += [ticket.request.choice] * (1 + len(draft))
            histories += [ticket.tokens, *(draft[: length + 1] for length in range(len(draft)))]
            drafts.append(draft)
        steps = 1 if any(drafts) else self._steps_for(tickets)
        tokens, logprobs = self._state.choose(token_rows(spans), choices, histories, steps)

        row, failed = 0, []
        for ticket, draft in zip(tickets, drafts, strict=True):
            rows = slice(row, row + 1 + _confirmed(draft, tokens[row:, 0].tolist()))
            if not self._accept(ticket, tokens[rows].ravel().tolist(), logprobs[rows].ravel().tolist()):
                failed.append(ticket)
            ticket.decode_seconds += time.perf_counter() - began
            row += 1 + len(draft)
        if failed:
            self.in_run = failed
            raise NonFiniteError

    def _search(self, tickets: Sequence[Ticket]) -> None:
        if not tickets:
            return
        self.in_run = tickets
        if failed := step_searches(self._state, {ticket: self.running[ticket] for ticket in tickets}):
            self.in_run = failed
            raise NonFiniteError

    def _steps_for(self, tickets: Sequence[Ticket]) -> int:
        lanes = [self.running[ticket] for ticket in tickets]
        room = min(
            min(len(lane.slots), ticket.request.context) - len(lane.tokens) + 1
            for ticket, lane in zip(tickets, lanes, strict=True)
        )
        wanted = max(ticket.tokens_wanted for ticket in tickets)
        affordable = max(self._backend.budget.step_rows // len(tickets), 1)
        return min(self._backend.steps_per_run, affordable, room, wanted)

    def _accept(self, ticket: Ticket, tokens: Sequence[int], logprobs: Sequence[float]) -> bool:
        """Takes tokens until the request ends. Returns whether their logits were finite."""
        lane = self.running[ticket]
        for token, logprob in zip(tokens, logprobs, strict=True):
            if token == NOT_FINITE:
                return False
            if token in self._network.end_tokens:
                ticket.ending = "end token"
                break
            lane.cached = len(lane.tokens)
            lane.tokens.append(token)
            ticket.add(token, logprob)
            if ticket.ending:
                break
        if ticket.request.is_streamed:
            ticket.wakeups.put(None)
        return True

    def _finish(self, tickets: Sequence[Ticket]) -> None:
        self._align([ticket for ticket in tickets if ticket.request.report == "attention"])
        for ticket in tickets:
            if ticket.request.report == "logits":
                self.in_run = [ticket]
                lane = self.running[ticket]
                (ticket.report,) = self._state.logits(token_rows([(lane, len(lane.tokens) - 1, lane.tokens[-1:])]))
            if ticket.report is not None or not ticket.request.report:
                self._pools.close(ticket)
                ticket.finish()

    def _align(self, tickets: Sequence[Ticket]) -> None:
        """Reads the chosen tokens once more, all at once, to see where in the audio each one looked."""
        room, sequences = self._backend.budget.read_rows, {}
        for ticket in tickets:
            if room > 0:
                sequences[ticket] = [*ticket.request.prompt, *ticket.tokens]
                room -= len(sequences[ticket])
        if not sequences:
            return
        self.in_run = list(sequences)
        spans = [(self.running[ticket], 0, tokens) for ticket, tokens in sequences.items()]
        attention = self._state.audio_attention(token_rows(spans))
        ends = np.cumsum([len(tokens) for tokens in sequences.values()])
        for ticket, rows in zip(sequences, np.split(attention, ends[:-1]), strict=True):
            ticket.report = rows[:, : self.running[ticket].frames]


def _confirmed(draft: Sequence[int], chosen: Sequence[int]) -> int:
    """How much of a draft the model would have chosen itself."""
    return next((index for index, token in enumerate(draft) if token != chosen[index]), len(draft))
