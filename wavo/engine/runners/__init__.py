"""What the scheduler needs of a model. Each kind of model has a runner here, which alone knows its layers."""

from collections.abc import Collection, Iterable, Sized
from typing import NamedTuple, Protocol

from wavo.engine.request import Decoded, Request, RequestState, Wakeups
from wavo.graph.backend import Backend


class Finished(NamedTuple):
    state: RequestState
    decoded: Decoded


class Runner(Protocol):
    """One model's caches and programs on one back end. Requests join and leave between steps."""

    @property
    def running(self) -> Collection[RequestState]: ...

    @property
    def in_run(self) -> Collection[RequestState]:
        """The requests that the device is working on. If a step raises, they are the suspects."""

    def has_room(self, state: RequestState) -> bool: ...

    def admit(self, state: RequestState) -> None: ...

    def drop(self, state: RequestState) -> None: ...

    def step(self, is_live_turn: bool) -> list[Finished]:
        """Takes the running requests a bounded way further; in a live turn, only those that are live.

        It may leave runs on the device, for the next step to collect. When the scheduler cancels a run, the back end
        raises `RunInterrupted`, which passes through here; `step` can then be called again.
        """


class NewRunner(Protocol):
    def __call__(self, backend: Backend, streams: Sized) -> Runner:
        """Makes a runner. Only the count of open `streams` matters: with any, it keeps runs short for live requests."""


def run_to_end(runner: Runner, requests: Iterable[Request]) -> list[Decoded]:
    """Steps a runner without a scheduler. The requests must be all live, or all not live."""
    states = [RequestState(request, Wakeups()) for request in requests]
    answers: dict[RequestState, Decoded] = {}
    for state in states:
        while not runner.has_room(state):
            answers.update(runner.step(state.request.is_live))
        runner.admit(state)
    while runner.running:
        answers.update(runner.step(states[0].request.is_live))
    return [answers[state] for state in states]
