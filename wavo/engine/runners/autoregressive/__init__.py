"""Runs a transformer decoder, and any audio encoder before it: encode, prefill, decode, align."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sized
from typing import NamedTuple

from wavo.engine.request import RequestState
from wavo.engine.runners import Finished
from wavo.engine.runners.autoregressive import runs, search
from wavo.engine.runners.autoregressive.encoding import EncoderState, Encoding
from wavo.engine.runners.autoregressive.runs import Batch, Run
from wavo.engine.runners.autoregressive.slots import SlotPools, slots_for_search
from wavo.errors import NonFiniteError
from wavo.graph.backend import Backend, RunInterrupted
from wavo.nn.decoder import Decoder, DecoderState
from wavo.nn.encoder import Encoder

MAX_SEQUENCES = 128  # may run at once: this many live ones, and as many others
_WORTHWHILE_SEQUENCES = 12  # with fewer, decoding waits for more to be encoded
_STREAM_RUN_DIVISOR = 4  # while a stream is open, a decoder run is this many times shorter


class Network(NamedTuple):
    decoder: Decoder
    end_tokens: tuple[int, ...]
    encoder: Encoder | None = None


class AutoregressiveRunner:
    """The runner for Whisper, Moonshine and text models. It keeps the host and the device busy at the same time.

    A step first submits an encoder run. Meanwhile it collects the last step's decoder runs, and submits the next ones.
    While the device works on those, the next step prepares its encoder run.
    """

    def __init__(self, network: Network, backend: Backend, streams: Sized = ()) -> None:
        self._network = network
        self._backend = backend
        self._streams = streams  # the open streams; only their number matters
        self._decoder = DecoderState(network.decoder, backend, network.end_tokens)
        self._encoder = network.encoder and EncoderState(network.encoder, self._decoder)
        self._pools = SlotPools(self._decoder)
        self._encoding: Encoding | None = None  # the one under way for requests that are not live, over many steps
        self._next_live_encoding = 0.0  # a clock time; until then, live requests that are encoded already go first
        self._submitted: list[tuple[Batch, Run]] = []  # decoder runs whose results are still to be collected
        self.running = self._pools.running
        self.in_run: Collection[RequestState] = ()  # the requests being worked on, which are the suspects if it fails

    def has_room(self, state: RequestState) -> bool:
        """Whether a request fits. Audio is admitted one encoder run at a time, so a newcomer waits behind little."""
        request = state.request
        frames = self._frames(state)
        peers = [peer for peer in self.running if peer.request.is_live == request.is_live and peer.has_work]
        if not peers:
            return True
        queued = sum(self.running[peer].frames for peer in peers if not self._is_encoded(peer))
        if len(peers) >= MAX_SEQUENCES or (queued and queued + frames > self._backend.budget.encoder_frames):
            return False
        if request.beams and not self._pools.has_token_room(slots_for_search(request)):
            return False
        return self._pools.has_audio_room(frames, has_backlog=request.backlog > 0)

    def admit(self, state: RequestState) -> None:
        self.in_run = [state]  # the suspect, if taking its slots fails
        self._pools.open(state, self._frames(state))

    def drop(self, state: RequestState) -> None:
        self._pools.close(state)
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

    def _decode(self, states: list[RequestState]) -> None:
        """Submits one run of each kind that any of the requests is ready for."""
        undecoded = [state for state in states if state.has_work and not self.running[state].decoded]
        for state in undecoded:
            self.in_run = [state]  # the suspect, if making room fails
            self._pools.make_room(state)
        self._submit(runs.prefill, [state for state in undecoded if self.running[state].uncached])
        ready = [state for state in undecoded if not self.running[state].uncached]
        for output, submit in (("candidates", runs.candidates), ("logits", runs.logits)):
            self._submit(submit, [state for state in ready if state.request.output == output])
        ready = [state for state in ready if state.request.max_tokens]  # those that ask for tokens
        self._submit(self._sample, [state for state in ready if not state.request.beams])
        self._submit(self._search, [state for state in ready if state.request.beams])
        unaligned = self._batch(filter(self._is_unaligned, states))
        self._submit(self._align, runs.fitting_one_run(self._decoder, unaligned))

    def _sample(self, decoder: DecoderState, batch: Batch) -> Run:
        return runs.sample(decoder, batch, self._affordable_steps(len(batch)))

    def _search(self, decoder: DecoderState, batch: Batch) -> Run:
        try:
            return search.submit(decoder, batch, self._affordable_steps(sum(state.request.beams for state in batch)))
        except RunInterrupted:  # the lineage table may be at any step, so the searches begin again
            for state, sequence in batch.items():
                state.steps = 0
                sequence.beam_steps = []
            raise

    def _align(self, decoder: DecoderState, batch: Batch) -> Run:
        assert self._network.encoder
        return runs.align(decoder, batch, self._network.encoder.frame_samples)

    def _affordable_steps(self, rows: int) -> int:  # the decoder steps that one run may take, with this many rows
        step_rows = self._backend.budget.step_rows // (_STREAM_RUN_DIVISOR if self._streams else 1)
        return min(self._backend.steps_per_run, max(step_rows // rows, 1))

    def _submit(self, submit: Callable[[DecoderState, Batch], Run], states: Collection[RequestState]) -> None:
        if not states:
            return
        batch = self._batch(states)
        with self._serving(batch):
            run = submit(self._decoder, batch)
        if run.is_ready:
            self._collect(batch, run)
        else:
            self._submitted.append((batch, run))

    def _collect(self, batch: Batch, run: Run) -> None:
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
            if sequence.decoded and not self._is_unaligned(state)
        ]
        for state, _ in finished:
            self._pools.close(state)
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
        is_long = sum(sequence.frames for sequence in batch.values()) > 2 * self._backend.budget.encoder_frames
        in_parts = not waiting[0].request.is_live and (is_long or bool(self._streams))
        with self._serving(batch):
            return self._encoder.begin(batch, in_parts)

    def _encode(self, encoding: Encoding) -> None:
        with self._serving(encoding.batch):
            encoding.run_part(self.running)

    @staticmethod
    def _may_gather(states: list[RequestState]) -> bool:
        """Whether decoding should wait for more sequences, since a step costs little more for many rows."""
        # A job's first chunk has no backlog, and may be a whole short clip, so it must not wait for chunks with one.
        are_of_one_kind = len({state.request.backlog > 0 for state in states}) == 1
        return len(states) < _WORTHWHILE_SEQUENCES and are_of_one_kind

    def _batch(self, states: Iterable[RequestState]) -> Batch:
        return {state: self.running[state] for state in states}

    def _frames(self, state: RequestState) -> int:
        encoder = self._network.encoder
        audio = state.request.audio
        return encoder.frames(len(audio) + state.request.padding) if encoder and audio is not None else 0

    def _is_encoded(self, state: RequestState) -> bool:
        return self.running[state].encoded is state.request.audio  # true too if there is no audio

    def _is_unaligned(self, state: RequestState) -> bool:
        decoded = self.running[state].decoded
        wants_frames = state.request.output == "tokens and frames"
        return wants_frames and decoded is not None and len(decoded.start_frames) < len(decoded.tokens)
