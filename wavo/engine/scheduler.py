"""One scheduler for each loaded model. Files, streams and completions submit requests, and share its steps."""

from __future__ import annotations

import atexit
import bisect
import collections
import contextlib
import logging
import os
import queue
import time
import traceback
import weakref

from wavo.engine.placement import Placement
from wavo.engine.recovery import Quarantine
from wavo.engine.request import Request, RequestState, Wakeups
from wavo.engine.runners import NewRunner, Runner
from wavo.engine.step_thread import StepThread
from wavo.engine.trial import Trial
from wavo.errors import DeviceError, UsageError, reason, warn
from wavo.graph.backend import Backend, Budget, RunInterrupted

_OTHERS_SHARE = 0.25  # for each second of live work, this much time is owed to other requests that were waiting
_LONGEST_DEBT = 0.4  # seconds owed before the others get a turn; a short burst of live phrases stays below it
_WAIT_SECONDS = 0.2  # every wait has a timeout, since on Windows Ctrl-C cannot end one that has none
_EXIT_SECONDS = 5.0  # the longest wait at exit for a step to end

_log = logging.getLogger("wavo")
_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()


class Scheduler:
    """Queues requests, and steps a runner. `step` runs on its own thread; any thread may call the other methods."""

    def __init__(self, name: str, new_runner: NewRunner, placement: Placement) -> None:
        self.name = name
        self.placement = placement
        self._arrivals: collections.deque[RequestState] = collections.deque()
        self._waiting: list[RequestState] = []  # sorted by `place`, a position in the queue that `submit` gives
        self._place_reached = 0  # the highest `place` admitted so far: the virtual time of fair queueing
        self.streams: weakref.WeakSet[object] = weakref.WeakSet()  # those open; with any, other runs are kept short
        self._runner_of_model: NewRunner | None = new_runner  # it holds the weights, until `close`
        self._runner: Runner | None = self._first_runner()
        self._quarantine = Quarantine(name, self._new_runner)
        self._trial = Trial(placement, self._new_runner) if placement.may_move else None  # tests a GPU to move to
        self._debt = 0.0  # seconds that live requests owe to the others
        self._process = os.getpid()  # to notice a fork
        self._is_closed = False
        self._thread = StepThread("wavo-scheduler", self.step)
        _schedulers.add(self)

    @property
    def budget(self) -> Budget:
        return self.placement.backend.budget

    @property
    def has_live_work(self) -> bool:
        return any(state.request.is_live for state in self._submitted())

    def submit(self, request: Request, wakeups: Wakeups) -> RequestState:
        """Queues a request. Callers take turns by the size of their requests, so a short clip overtakes long files."""
        self.require_open()
        state = RequestState(request, wakeups, place=self._place_reached + request.backlog + request.size)
        self._arrivals.append(state)
        self._thread.wake()
        return state

    def cancel(self, state: RequestState) -> None:
        """Withdraws a request, whose state then never finishes. A run in progress stops, unless another needs it."""
        if state.is_done or state.is_cancelled:
            return
        state.is_cancelled = True
        for runner in (self._runner, self._quarantine.runners.get(state)):
            if runner and state in runner.in_run and all(other.is_cancelled for other in runner.in_run):
                self._interrupt()
        self._thread.wake()

    def mark_read(self, state: RequestState, tokens: int) -> None:
        """Records how many tokens the caller has read, so that a request that waits for its reader can go on."""
        state.tokens_read = tokens
        self._thread.wake()

    def wait(self, wakeups: Wakeups) -> bool:
        """Waits briefly, and returns whether any of the caller's requests has advanced. Also issues queued warnings."""
        has_news = False
        with contextlib.suppress(queue.Empty):
            wakeups.get(timeout=_WAIT_SECONDS)
            has_news = True
            while True:  # the caller is about to look at all its states
                wakeups.get_nowait()
        self.require_open()
        self.issue_warnings()
        return has_news

    def issue_warnings(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                warn(self.placement.warnings.popleft())

    def require_open(self) -> None:
        if self._process != os.getpid():
            raise UsageError("a model cannot be used after a fork; load it in the child, or use 'spawn'")
        if self._is_closed:
            raise UsageError("the model is closed")

    def close(self) -> None:
        if self._process != os.getpid():  # after a fork, the thread and the device are the parent's
            return
        self._is_closed = True
        self._interrupt()
        self._thread.stop()
        if self._trial:
            self._trial.cancel()
        if self._runner:
            sizes = self.placement.backend.memory()._asdict().items()
            _log.debug("%s", ", ".join(f"{name} {size / 1e6:.1f} MB" for name, size in sizes))
        self._forget_requests()
        self._runner_of_model = None
        self.placement.close()

    def cancel_all(self) -> None:
        """Cancels all requests, and waits for the thread to leave the device."""
        if self._process == os.getpid():
            for state in self._submitted():
                self.cancel(state)
            self._thread.wait_until_idle(_EXIT_SECONDS)

    def step(self) -> bool:
        """Admits what fits, and takes every running request a bounded way further. Returns whether any had work."""
        for backend in self.placement.backends:
            backend.interrupt.clear()
        if self._is_closed:
            return False
        while self._arrivals:
            bisect.insort(self._waiting, self._arrivals.popleft(), key=lambda state: state.place)
        self._waiting = [state for state in self._waiting if not state.is_cancelled]
        try:
            self._move_if_due()
            has_worked = self._step_runner()
            return self._quarantine.step() or has_worked
        except RunInterrupted:
            return True
        except BaseException as error:  # even recovery has failed; no caller may be left waiting
            for state in self._accepted():
                state.finish(error)
            self._forget_requests()
            return False

    def _step_runner(self) -> bool:
        if not (self._waiting or (self._runner and self._runner.running)):
            return False
        try:
            runner = self._runner = self._runner or self._new_runner(self.placement.backend)
            for state in [state for state in runner.running if state.is_cancelled]:
                runner.drop(state)
            self._admit(runner, is_live=True)
            self._admit(runner, is_live=False)
            if runner.running and not self.streams:  # tuning holds up all work, which a stream cannot wait for
                self.placement.backend.tune_if_due()
            return self._take_turn(runner)
        except RunInterrupted:
            raise
        except Exception as error:
            self._recover(error)
            return True

    def _admit(self, runner: Runner, is_live: bool) -> None:
        """Admits waiting requests of one priority in strict order, lest small ones keep a large one out for ever."""
        for state in [state for state in self._waiting if state.request.is_live == is_live]:
            if not runner.has_room(state):
                break
            self._waiting.remove(state)
            if not is_live:  # live requests go out of turn, so their places do not show how far the queue has come
                self._place_reached = max(self._place_reached, state.place)
            runner.admit(state)

    def _take_turn(self, runner: Runner) -> bool:
        """Steps the runner, and returns whether it had work. Live requests go first, but cannot starve the others."""
        priorities = {state.request.is_live for state in runner.running if state.has_work}
        if not priorities:
            return False
        is_contested = len(priorities) > 1  # both live and other requests have work
        is_live_turn = self._debt < _LONGEST_DEBT if is_contested else priorities.pop()
        began = time.perf_counter()
        finished = runner.step(is_live_turn)
        seconds = time.perf_counter() - began
        if self._trial:
            self._trial.observe(seconds, [state for state, _ in finished], runner.running)
        for state, decoded in finished:
            state.finish(decoded)
        if not is_contested:
            self._debt = 0.0
        elif is_live_turn:
            self._debt += _OTHERS_SHARE * seconds
        else:
            self._debt -= seconds
        return True

    def _recover(self, error: Exception) -> None:
        """Drops the runner, whose caches may be spoilt. Requests resume from their tokens, the suspects each alone."""
        _log.debug("a step of %s failed: %s", self.name, reason(error))
        traceback.clear_frames(error.__traceback__)  # its frames would keep the runner's caches alive
        runner = self._runner
        running = self._replace_runner(None)
        if not self.placement.adapt(error, len(running)):  # neither a smaller batch nor the CPU is the answer
            suspects = [state for state in runner.in_run if state in running] if runner else []
            self._quarantine.add(suspects or self._waiting, self.placement.for_second_try(error))  # no suspects: all
            self._waiting = [state for state in self._waiting if state not in self._quarantine.states]

    def _move_if_due(self) -> None:
        """Moves to a GPU that has passed its trial. As after a fault, requests resume from their tokens."""
        if self._trial and not self._quarantine.states and (passed := self._trial.take()):
            gpu, runner = passed
            self._trial = None
            self._replace_runner(runner)
            self.placement.move_to(gpu)

    def _replace_runner(self, runner: Runner | None) -> list[RequestState]:
        """Swaps the runner, and returns the requests that were running, which now wait again."""
        running = list(self._runner.running) if self._runner else []
        self._waiting = sorted([*running, *self._waiting], key=lambda state: state.place)
        self._runner = runner
        return running

    def _new_runner(self, backend: Backend) -> Runner:
        if not self._runner_of_model:
            raise UsageError("the model is closed")
        return self._runner_of_model(backend, streams=self.streams)

    def _first_runner(self) -> Runner:
        """Makes a runner at once, so that a model too large for its device fails as it loads."""
        try:
            return self._new_runner(self.placement.backend)
        except DeviceError as error:
            if not self.placement.adapt(error, requests=0):
                raise
        self.issue_warnings()
        return self._new_runner(self.placement.backend)

    def _interrupt(self) -> None:
        for backend in self.placement.backends:
            backend.interrupt.set()

    def _submitted(self) -> list[RequestState]:
        return [*self._arrivals.copy(), *self._accepted()]  # a copy, since other threads change the deque

    def _accepted(self) -> list[RequestState]:
        return [*self._waiting, *(self._runner.running if self._runner else ()), *self._quarantine.states]

    def _forget_requests(self) -> None:
        self._waiting = []
        self._runner = None
        self._quarantine.clear()


@atexit.register
def _before_exit() -> None:
    """Stops all work, since kernels must not be running while the interpreter frees their code and their buffers."""
    for scheduler in list(_schedulers):
        scheduler.cancel_all()
