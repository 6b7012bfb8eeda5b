"""Runs an encoder and a transducer. All sequences take their greedy steps together, and each token has its frames."""

import math
import weakref
from collections.abc import Sized
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from wavo.engine.request import Decoded, Request, RequestState
from wavo.engine.runners.encoding import AudioSequence, EncoderState, first_gap
from wavo.engine.runners.overlapped import OverlappedRunner, Run
from wavo.graph.backend import Backend, RunInterrupted
from wavo.graph.ops import NOT_FINITE, NOT_SAMPLED
from wavo.graph.rows import Table, table
from wavo.nn.encoder import Encoder
from wavo.nn.sampler import Edges, LogitBias, SamplingParams
from wavo.nn.transducer import Transducer, TransducerState

_RUNS_IN_HAND = 3  # encoder runs' worth of a long job that is decoded together; more would only delay its text


@dataclass
class _Path:
    """How far a greedy decoding has come."""

    frame: int = 0
    forced_over: float | None = None  # if its first step may not be a blank: the log-probability that the blank has
    symbols: int = 0  # tokens so far at the frame
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # each token's frames
    ends: list[int] = field(default_factory=list)
    weakest_blank: tuple[float, int] = (0.0, 0)  # its log-probability, and its frame

    def follow(self, emissions: NDArray[np.void], blank: int) -> None:
        for token, logprob, duration in emissions[emissions["token"] != NOT_SAMPLED].tolist():
            if token == blank:
                self.weakest_blank = min(self.weakest_blank, (logprob, self.frame))
            else:
                self.tokens.append(int(token))
                self.logprobs.append(logprob)
                self.starts.append(self.frame)
                self.ends.append(self.frame + max(int(duration), 1))
            self.frame += int(duration)
            self.symbols = 0 if duration else self.symbols + 1

    def forced(self) -> "_Path":
        """In place of a path of only blanks: one that begins with a token, where a token came nearest to winning."""
        logprob, frame = self.weakest_blank
        return _Path(frame, forced_over=logprob)

    def decoded(self, frames: range) -> Decoded:
        """The tokens that begin in these frames."""
        tokens, starts, ends = np.array([self.tokens, self.starts, self.ends], np.int32)
        logprobs = np.array(self.logprobs, np.float32)
        if self.forced_over:  # the first token's share of what the blank leaves
            logprobs[0] = min(logprobs[0] - math.log(-math.expm1(self.forced_over)), 0.0)
        kept = starts >= frames.start
        return Decoded(tokens[kept], logprobs[kept], starts[kept], ends[kept].clip(max=frames.stop))


@dataclass(eq=False, kw_only=True)
class _Sequence(AudioSequence):
    lstm_slots: range = range(0)  # the two that its predictor's state takes in turn
    path: _Path = field(default_factory=_Path)


class TransducerRunner(OverlappedRunner[_Sequence]):
    """The runner for Parakeet. Of a request's ways to choose tokens, it knows only the logit bias and `min_tokens`."""

    def __init__(self, encoder: Encoder, transducer: Transducer, backend: Backend, streams: Sized = ()) -> None:
        self._blank = transducer.blank
        self._frame_samples = encoder.frame_samples
        no_first_blank = Edges.of({(1, transducer.blank): (-math.inf, 0)})  # any token leads from state 1 to state 0
        self._forcing = SamplingParams(bias=LogitBias(no_first_blank, start=1))
        self._decoder = TransducerState(transducer, backend)
        self._kept: weakref.WeakKeyDictionary[object, _Sequence] = weakref.WeakKeyDictionary()  # by owner
        super().__init__(backend, streams, EncoderState(encoder, backend, self._decoder.store_audio), running={})

    def _has_slots(self, state: RequestState, peers: list[RequestState]) -> bool:
        frames = self._frames(state) + sum(self.running[peer].frames for peer in peers)
        return not state.request.backlog or frames <= _RUNS_IN_HAND * self._encoder_frames

    def _open(self, state: RequestState) -> None:
        owner = state.request.owner
        kept = self._kept.pop(owner, None) if owner else None
        others = [*self.running.values(), *self._kept.values()]
        lstm_slots = first_gap((other.lstm_slots for other in others), 2)
        sequence = self.running[state] = _Sequence(frames=self._frames(state), lstm_slots=lstm_slots)
        if kept and kept.encoded is state.request.audio:
            sequence.audio_slots = kept.audio_slots
            sequence.encoded = kept.encoded
        else:
            sequence.audio_slots = first_gap((other.audio_slots for other in others), sequence.frames)
        self._decoder.reserve(sequence.audio_slots.stop, lstm_slots.stop)

    def _close(self, state: RequestState) -> None:
        sequence = self.running.pop(state)
        if state.request.owner:
            self._kept[state.request.owner] = _Sequence(audio_slots=sequence.audio_slots, encoded=sequence.encoded)

    def _decode(self, states: list[RequestState]) -> None:
        self._submit(self._transduce, [state for state in states if not self.running[state].decoded])

    def _transduce(self, batch: dict[RequestState, _Sequence]) -> Run:
        def accept(emissions: NDArray[np.void]) -> list[RequestState]:
            failed = []
            for (state, sequence), own in zip(batch.items(), emissions, strict=True):
                sequence.path.follow(own, self._blank)
                state.steps = len(sequence.path.tokens)
                if NOT_FINITE in own["token"]:
                    failed.append(state)
                elif sequence.path.frame >= sequence.frames:
                    self._end_path(state.request, sequence)
            return failed

        rows = self._rows(list(batch.values()))
        samplings = [
            state.request.sampling if sequence.path.forced_over is None else self._forcing
            for state, sequence in batch.items()
        ]
        histories = [sequence.path.tokens for sequence in batch.values()]
        try:
            return self._decoder.transduce(rows, samplings, histories, self._affordable_steps(len(batch))).then(accept)
        except RunInterrupted:  # the predictors may be at any step, so the paths begin again
            for sequence in batch.values():
                sequence.path = _Path()
            raise

    def _end_path(self, request: Request, sequence: _Sequence) -> None:
        if request.min_tokens and not sequence.path.tokens:
            sequence.path = sequence.path.forced()
        else:
            first = request.prompt_samples // self._frame_samples
            sequence.decoded = sequence.path.decoded(range(first, sequence.frames))

    def _rows(self, sequences: list[_Sequence]) -> Table:
        paths = [sequence.path for sequence in sequences]
        return table(
            len(sequences),
            token=[path.tokens[-1] if path.tokens else self._blank for path in paths],
            position=[len(path.tokens) for path in paths],
            symbols=[path.symbols for path in paths],
            slot=[sequence.lstm_slots[len(sequence.path.tokens) % 2] for sequence in sequences],
            source=[sequence.audio_slots[sequence.path.frame] for sequence in sequences],
            source_end=[sequence.audio_slots.stop for sequence in sequences],
        )
