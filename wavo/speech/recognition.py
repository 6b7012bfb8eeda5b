"""Carries out a plan for a piece, a round of attempts at a time, without waiting for any."""

from collections.abc import Generator, Sequence

from wavo.engine.request import RequestState
from wavo.speech.hypothesis import Hypothesis
from wavo.speech.pieces import Piece
from wavo.speech.recognizer import Asked, Attempt, Recognizer

# It yields attempts, and is sent what came of each. It returns the piece's hypothesis, or those of its parts.
Plan = Generator[Sequence[Attempt], list[Hypothesis], list[Hypothesis]]

_ENCODERS_SHARE = 0.6  # of the time that a piece takes


class Recognition:
    def __init__(self, recognizer: Recognizer, piece: Piece, plan: Plan, backlog: int = 0) -> None:
        self.piece = piece
        self._recognizer, self._plan = recognizer, plan
        self._asked: list[Asked] = []
        self._states: list[RequestState] = []  # of those that have a request
        self._is_first_round = True
        self._result: list[Hypothesis] | None = None
        self._ask(next(plan), backlog)

    @property
    def is_waiting(self) -> bool:
        """Whether the encoder has yet to begin on it."""
        if not (self._is_first_round and self._states):
            return False
        return not (self._states[-1].encoded_share or self._states[-1].is_done)

    @property
    def share_done(self) -> float:
        running = [state for state in self._states if self._is_first_round and not state.is_done]
        if not running:
            return 1.0
        return _ENCODERS_SHARE * running[0].encoded_share + (1 - _ENCODERS_SHARE) * running[0].decoded_share

    def advance(self) -> None:
        """Looks at what has come back. A fault is left for `poll` to raise, when the piece's turn comes."""
        if self._states and not self._states[-1].is_done:  # as for most of a batch, and quick to see
            return
        while self._result is None and all(state.decoded for state in self._states):
            hypotheses = [self._recognizer.answer(asked) for asked in self._asked]
            self._asked, self._states, self._is_first_round = [], [], False
            try:
                self._ask(self._plan.send(hypotheses), backlog=0)
            except StopIteration as finished:
                self._result = finished.value

    def poll(self) -> list[Hypothesis] | None:
        """None until the plan has ended."""
        self.advance()
        for state in self._states:
            if state.error:
                raise state.error
        return self._result

    def wait(self) -> list[Hypothesis]:
        try:
            while (hypotheses := self.poll()) is None:
                self._recognizer.wait()
            return hypotheses
        finally:
            self.cancel()

    def cancel(self) -> None:
        for state in self._states:
            self._recognizer.scheduler.cancel(state)

    def _ask(self, attempts: Sequence[Attempt], backlog: int) -> None:
        for attempt in attempts:
            self._asked.append(asked := self._recognizer.ask(attempt, backlog))
            self._states += [asked.state] if asked.state else []
