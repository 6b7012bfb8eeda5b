"""Runs a transformer decoder, and any audio encoder before it: encode, prefill, decode, align."""

from collections.abc import Sized
from functools import partial
from typing import NamedTuple

from wavo.engine.request import RequestState
from wavo.engine.runners.autoregressive import runs, search
from wavo.engine.runners.autoregressive.runs import Batch
from wavo.engine.runners.autoregressive.slots import Sequence, SlotPools, slots_for_search
from wavo.engine.runners.encoding import EncoderState
from wavo.engine.runners.overlapped import OverlappedRunner, Run
from wavo.graph.backend import Backend, RunInterrupted
from wavo.nn.decoder import Decoder, DecoderState
from wavo.nn.encoder import Encoder

_WORTHWHILE_SEQUENCES = 12  # with fewer, decoding waits for more to be encoded


class Network(NamedTuple):
    decoder: Decoder
    end_tokens: tuple[int, ...]
    encoder: Encoder | None = None


class AutoregressiveRunner(OverlappedRunner[Sequence]):
    """The runner for Whisper, Moonshine and text models."""

    def __init__(self, network: Network, backend: Backend, streams: Sized = ()) -> None:
        self._network = network
        self._decoder = DecoderState(network.decoder, backend, network.end_tokens)
        encoder = EncoderState(network.encoder, backend, self._decoder.store_audio) if network.encoder else None
        self._pools = SlotPools(self._decoder)
        super().__init__(backend, streams, encoder, self._pools.running)

    def _has_slots(self, state: RequestState, peers: list[RequestState]) -> bool:
        request = state.request
        if request.beams and not self._pools.has_token_room(slots_for_search(request)):
            return False
        return self._pools.has_audio_room(self._frames(state), has_backlog=request.backlog > 0)

    def _open(self, state: RequestState) -> None:
        self._pools.open(state, self._frames(state))

    def _close(self, state: RequestState) -> None:
        self._pools.close(state)

    def _decode(self, states: list[RequestState]) -> None:
        """Submits one run of each kind that any of the requests is ready for."""
        decoder = self._decoder
        undecoded = [state for state in states if state.has_work and not self.running[state].decoded]
        for state in undecoded:
            self.in_run = [state]  # the suspect, if making room fails
            self._pools.make_room(state)
        self._submit(partial(runs.prefill, decoder), [state for state in undecoded if self.running[state].uncached])
        ready = [state for state in undecoded if not self.running[state].uncached]
        for output, submit in (("candidates", runs.candidates), ("logits", runs.logits)):
            self._submit(partial(submit, decoder), [state for state in ready if state.request.output == output])
        ready = [state for state in ready if state.request.max_tokens]  # those that ask for tokens
        self._submit(self._sample, [state for state in ready if not state.request.beams])
        self._submit(self._search, [state for state in ready if state.request.beams])
        unaligned = self._batch(filter(self._is_unaligned, states))
        self._submit(self._align, runs.fitting_one_run(decoder, unaligned))

    def _sample(self, batch: Batch) -> Run:
        return runs.sample(self._decoder, batch, self._affordable_steps(len(batch)))

    def _search(self, batch: Batch) -> Run:
        steps = self._affordable_steps(sum(state.request.beams for state in batch))
        try:
            return search.submit(self._decoder, batch, steps)
        except RunInterrupted:  # the lineage table may be at any step, so the searches begin again
            for state, sequence in batch.items():
                state.steps = 0
                sequence.beam_steps = []
            raise

    def _align(self, batch: Batch) -> Run:
        assert self._network.encoder
        return runs.align(self._decoder, batch, self._network.encoder.frame_samples)

    def _may_gather(self, states: list[RequestState]) -> bool:
        """Decoding waits for more sequences, since a step costs little more for many rows."""
        # A job's first chunk has no backlog, and may be a whole short clip, so it must not wait for chunks with one.
        are_of_one_kind = len({state.request.backlog > 0 for state in states}) == 1
        return len(states) < _WORTHWHILE_SEQUENCES and are_of_one_kind

    def _is_finished(self, state: RequestState) -> bool:
        return not self._is_unaligned(state)

    def _is_unaligned(self, state: RequestState) -> bool:
        decoded = self.running[state].decoded
        wants_frames = state.request.output == "tokens and frames"
        return wants_frames and decoded is not None and len(decoded.start_frames) < len(decoded.tokens)
