"""What the runners that encode and then decode share: an order of runs that keeps both host and device busy."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sized
from typing import Generic, TypeVar

from wavo.engine.request import RequestState
from wavo.engine.runners import Finished
from wavo.engine.runners.encoding import AudioSequence, EncoderState, Encoding
from wavo.errors import NonFiniteError
from wavo.graph.backend import Backend, Pending

S = TypeVar("S", bound=AudioSequence)
Run = Pending[list[RequestState]]  # a decoder's; it gives the requests whose logits were not finite

MAX_SEQUENCES = 128  # may run at once: this many live ones, and as many others
_STREAM_RUN_DIVISOR = 4  # while a stream is open, a decoder run is this many times shorter


class OverlappedRunner(ABC, Generic[S]):
    """A step first submits an encoder run. Meanwhile it collects the last step's decoder runs, and submits the next.

    While the device works on those, the next step prepares its encoder run.
    """

    def __init__(
        self, backend: Backend, streams: Sized, encoder: EncoderState | None, running: dict[RequestState, S]
    ) -> None:
        self._backend = backend
        self._streams = streams  # the open streams; only their number matters
        self._encoder = encoder
        self._encoding: Encoding | None = None  # the one under way for requests that are not live, over many steps
        self._next_live_encoding = 0.0  # a clock time; until then, live requests that are encoded already go first
        self._submitted: list[tuple[Collection[RequestState], Run]] = []  # their results are still to be collected
        self.running = running
        self.in_run: Collection[RequestState] = ()  # the requests being worked on, which are the suspects if it fails

    @property
    def _encoder_frames(self) -> int:
        """The frames in one run of the encoder."""
        return self._backend.budget.encoder_frames // (self._encoder.encoder.frame_cost if self._encoder else 1)

    @abstractmethod
    def _has_slots(self, state: RequestState, peers: list[RequestState]) -> bool:
        """Whether the caches have room for a request, beside the running ones of its priority."""

    @abstractmethod
    def _open(self, state: RequestState) -> None:
        """Gives the request a sequence in `running`."""

    @abstractmethod
    def _close(self, state: RequestState) -> None: ...

    @abstractmethod
    def _decode(self, states: list[RequestState]) -> None:
        """Submits the next runs for these requests, which are encoded."""

    def _is_finished(self, state: RequestState) -> bool:
        """Whether a request whose tokens are chosen needs nothing more."""
        return True

    def _may_gather(self, states: list[RequestState]) -> bool:
        """Whether decoding should wait until more requests are encoded."""
        return False

    def has_room(self, state: RequestState) -> bool:
        """Whether a request fits. Audio is admitted one encoder run at a time, so a newcomer waits behind little."""
        peers = [peer for peer in self.running if peer.request.is_live == state.request.is_live and peer.has_work]
        if not peers:
            return True
        queued = sum(self.running[peer].frames for peer in peers if not self._is_encoded(peer))
        if len(peers) >= MAX_SEQUENCES or (queued and queued + self._frames(state) > self._encoder_frames):
            return False
        return self._has_slots(state, peers)

    def admit(self, state: RequestState) -> None:
        self.in_run = [state]  # the suspect, if taking its slots fails
        self._open(state)

    def drop(self, state: RequestState) -> None:
        self._close(state)
        if self._encoding and not any(other in self.running for other in self._encoding.batch):
            self._encoding = None
        if not self.running:
            self._submitted.clear()

    def step(self, is_live_turn: bool) -> list[Finished]:
        """Encodes and decodes for one step. Live requests are encoded only in a live turn, but decoded in any."""
        live = [state for state in self.running if state.request.is_live]
        others = [state for state in self.running if not state.request.is_live]
        is_gathering = False  # whether to put off decoding until more requests are encoded
        if is_live_turn:
            self._encode_live(live)
        elif encoding := self._encoding or self._next_encoding(others):
            self._encoding = encoding  # kept first, so that the next step resumes it if this run is interrupted
            self._encode(encoding)
            self._encoding = None if encoding.is_done else encoding
            is_gathering = not encoding.is_done or self._may_gather(others)
        while self._submitted:
            self._collect(*self._submitted.pop(0))
        if not is_gathering:
            eligible = live if is_live_turn else live + others
            self._decode([state for state in eligible if self._is_encoded(state)])
        return self._take_finished()

    def _affordable_steps(self, rows: int) -> int:  # the decoder steps that one run may take, with this many rows
        step_rows = self._backend.budget.step_rows // (_STREAM_RUN_DIVISOR if self._streams else 1)
        return min(self._backend.steps_per_run, max(step_rows // rows, 1))

    def _submit(self, submit: Callable[[dict[RequestState, S]], Run], states: Collection[RequestState]) -> None:
        if not states:
            return
        batch = self._batch(states)
        with self._serving(batch):
            run = submit(batch)
        if run.is_ready:
            self._collect(batch, run)
        else:
            self._submitted.append((batch, run))

    def _collect(self, batch: Collection[RequestState], run: Run) -> None:
        with self._serving(batch):
            failed = [state for state in run.result() if state in self.running]  # their logits were not finite
        if failed:
            self.in_run = failed  # the scheduler retries each of these alone
            raise NonFiniteError

    @contextlib.contextmanager
    def _serving(self, states: Collection[RequestState]) -> Iterator[None]:
        self.in_run = [state for state in states if state in self.running]
        began = time.perf_counter()
        yield
        share = (time.perf_counter() - began) / len(states)
        for state in states:
            state.busy_seconds += share

    def _take_finished(self) -> list[Finished]:
        finished = [
            Finished(state, sequence.decoded)
            for state, sequence in self.running.items()
            if sequence.decoded and self._is_finished(state)
        ]
        for state, _ in finished:
            self._close(state)
        return finished

    def _encode_live(self, states: list[RequestState]) -> None:
        """Encodes live requests. Encoded phrases are decoded first, for at most as long as their encoding took."""
        began = time.perf_counter()
        if began < self._next_live_encoding and any(map(self._is_encoded, states)):
            return
        if encoding := self._next_encoding(states):
            self._encode(encoding)
            self._next_live_encoding = 2 * time.perf_counter() - began  # now, plus the time just taken

    def _next_encoding(self, states: list[RequestState]) -> Encoding | None:
        waiting = [state for state in states if not self._is_encoded(state)]
        if not (waiting and self._encoder):
            return None
        # A sequence with `encoder_slots` uses the incremental encoder, so it is encoded alone, after any others.
        batch = self._batch([state for state in waiting if not self.running[state].encoder_slots] or waiting[:1])
        # Encoding in parts costs a few percent, so it is for when a stream may have to wait, or a chunk is very long.
        is_long = sum(sequence.frames for sequence in batch.values()) > 2 * self._encoder_frames
        in_parts = not waiting[0].request.is_live and (is_long or bool(self._streams))
        with self._serving(batch):
            return self._encoder.begin(batch, in_parts)

    def _encode(self, encoding: Encoding) -> None:
        with self._serving(encoding.batch):
            encoding.run_part(self.running)

    def _batch(self, states: Iterable[RequestState]) -> dict[RequestState, S]:
        return {state: self.running[state] for state in states}

    def _frames(self, state: RequestState) -> int:
        request = state.request
        if not self._encoder or request.audio is None:
            return 0
        return self._encoder.encoder.frames(len(request.audio) + request.padding)

    def _is_encoded(self, state: RequestState) -> bool:
        return self.running[state].encoded is state.request.audio  # true too if there is no audio
