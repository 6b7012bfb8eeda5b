"""Retries the requests of a run that failed. Each gets a runner of its own, so a second fault affects no other."""

import traceback
from collections.abc import Callable, Iterable

from wavo.engine.request import RequestState
from wavo.engine.runners import Runner
from wavo.errors import ModelError, NonFiniteError
from wavo.graph.backend import Backend, RunInterrupted


class Quarantine:
    def __init__(self, model_name: str, new_runner: Callable[[Backend], Runner]) -> None:
        self._model_name = model_name
        self._new_runner = new_runner
        self.states: dict[RequestState, Backend] = {}  # each request, and where it is to run
        self.runners: dict[RequestState, Runner] = {}  # of the requests that have begun

    def add(self, states: Iterable[RequestState], backend: Backend) -> None:
        self.states |= dict.fromkeys(states, backend)

    def clear(self) -> None:
        self.states = {}
        self.runners = {}

    def step(self) -> bool:
        """Steps the first request that has work, and returns whether any had. One at a time needs the least memory."""
        for state in list(self.states):
            has_work = state.has_work and not state.is_cancelled
            if has_work:
                self._step_alone(state)
            if state.is_done or state.is_cancelled:
                del self.states[state]
                self.runners.pop(state, None)
            if has_work:
                return True
        return False

    def _step_alone(self, state: RequestState) -> None:
        try:
            if state not in self.runners:
                runner = self._new_runner(self.states[state])
                runner.admit(state)
                self.runners[state] = runner
            # A live request is given a live turn, in which a runner steps only such requests.
            for _, decoded in self.runners[state].step(state.request.is_live):
                state.finish(decoded)
        except RunInterrupted:
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # its frames would keep the runner's caches alive
            state.finish(ModelError(f"{self._model_name}: {error}") if isinstance(error, NonFiniteError) else error)
