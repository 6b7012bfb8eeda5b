"""Runs an embedder, which needs one forward pass for each window of audio and keeps nothing between them."""

import itertools
import time
from collections.abc import Collection, Sized

import numpy as np

from wavo.engine.request import Decoded, RequestState
from wavo.engine.runners import Finished
from wavo.errors import NonFiniteError
from wavo.graph.backend import Backend, Pending
from wavo.graph.weights import Floats
from wavo.nn.encoder import Embedder

_FRAMES_FOR_WINDOW = 100  # of a back end's budget for an encoder run, for which one window counts


class ForwardRunner:
    """A step submits the next windows of any requests, and then collects those that the last step submitted."""

    def __init__(self, embedder: Embedder, backend: Backend, streams: Sized = ()) -> None:
        self._embedder = embedder
        self._tape = embedder.record()
        self._program = backend.compile(self._tape.output.tape, [self._tape.output])
        self._run_size = max(backend.budget.encoder_frames // _FRAMES_FOR_WINDOW, 1)  # windows
        self._unsubmitted: list[tuple[RequestState, range]] = []  # each window's request, and its frames
        self._submitted: list[tuple[list[RequestState], Pending[list[Floats]]]] = []  # with each window's request
        self.running: dict[RequestState, list[Floats]] = {}  # with its embeddings so far
        self.in_run: Collection[RequestState] = ()

    def has_room(self, state: RequestState) -> bool:
        return len(self._unsubmitted) < self._run_size

    def admit(self, state: RequestState) -> None:
        self.running[state] = []
        self._unsubmitted += [(state, frames) for frames in state.request.frame_ranges]

    def drop(self, state: RequestState) -> None:
        del self.running[state]
        self._unsubmitted = [window for window in self._unsubmitted if window[0] is not state]

    def step(self, is_live_turn: bool) -> list[Finished]:
        began = time.perf_counter()
        is_submitting = bool(self._unsubmitted)
        if is_submitting:
            self._submit(self._unsubmitted[: self._run_size])
        while self._submitted and (self._submitted[0][1].is_ready or len(self._submitted) > is_submitting):
            self._collect(*self._submitted.pop(0))
        for state in self.in_run:
            state.busy_seconds += (time.perf_counter() - began) / len(self.in_run)
        done = [state for state, rows in self.running.items() if len(rows) == len(state.request.frame_ranges)]
        return [Finished(state, Decoded(embeddings=np.array(self.running.pop(state), np.float32))) for state in done]

    def _submit(self, windows: list[tuple[RequestState, range]]) -> None:
        states = [state for state, _ in windows]
        self.in_run = set(states)
        run = self._program.submit(*self._tape.feed(list(itertools.starmap(self._samples_of, windows))))
        del self._unsubmitted[: len(windows)]  # only now, as an interrupted run is submitted again
        self._submitted.append((states, run))

    def _collect(self, states: list[RequestState], run: Pending[list[Floats]]) -> None:
        self.in_run = self.running.keys() & states
        for state, embedding in zip(states, run.result()[0], strict=True):
            if state in self.running:
                if not np.isfinite(embedding).all():
                    self.in_run = [state]
                    raise NonFiniteError
                self.running[state].append(embedding)

    def _samples_of(self, state: RequestState, frames: range) -> Floats:
        assert state.request.audio is not None
        hop = self._embedder.hop
        return np.resize(state.request.audio[frames.start * hop : frames.stop * hop], self._embedder.window_samples)
