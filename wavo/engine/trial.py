"""Finds out whether a GPU is worth moving to, while the CPU goes on with the work.

Opening a GPU and compiling its shaders can take longer than a short job does, so nothing is opened until the CPU has
been busy for a while. A thread then replays on the GPU requests that the CPU has answered. The first pass compiles and
checks the very shaders that the job needs; the second is timed against the CPU.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from wavo.engine.placement import Placement
from wavo.engine.request import Request, RequestState
from wavo.engine.runners import Runner, run_to_end
from wavo.errors import WavoError
from wavo.graph.backend import Backend, RunInterrupted
from wavo.graph.ops import UNLIMITED

WORTHWHILE_SECONDS = 2.0  # of the CPU's work; about what opening a GPU takes

_log = logging.getLogger("wavo")


class Trial:
    def __init__(self, placement: Placement, new_runner: Callable[[Backend], Runner]) -> None:
        self._placement = placement
        self._new_runner = new_runner
        self._busy_seconds = 0.0
        self._answered: list[tuple[Request, float]] = []  # each with the seconds that the CPU took
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._gpu: Backend | None = None  # set while the trial's thread is at work on it
        self._passed: tuple[Backend, Runner] | None = None  # the GPU and its runner, once they have proved faster
        self._is_cancelled = False

    def observe(self, seconds: float, finished: Iterable[RequestState], running: Iterable[RequestState]) -> None:
        """Takes note of one of the CPU's steps, and starts the trial once the CPU has been busy for long enough."""
        if self._thread:
            return
        self._busy_seconds += seconds
        self._answered += [_as_far_as_done(state) for state in finished]
        if self._busy_seconds < WORTHWHILE_SECONDS:
            return
        if replays := self._answered + [_as_far_as_done(state) for state in running if state.tokens]:
            self._answered = []
            self._thread = threading.Thread(target=self._run, args=(replays,), name="wavo-trial", daemon=True)
            self._thread.start()

    def take(self) -> tuple[Backend, Runner] | None:
        """The GPU and its runner, if they are ready and faster."""
        with self._lock:
            passed = self._passed
            self._passed = None
            return passed

    def cancel(self) -> None:
        """Ends the trial without waiting. A driver that is still opening is closed when it answers."""
        with self._lock:
            self._is_cancelled = True
            if self._gpu:
                self._gpu.interrupt.set()
        if passed := self.take():
            passed[0].close()

    def _run(self, replays: list[tuple[Request, float]]) -> None:
        gpu, runner = None, None
        try:
            gpu = self._placement.open_gpu()
            with self._lock:
                self._gpu = gpu
            if gpu and not self._is_cancelled:
                runner = self._runner_if_faster(gpu, replays)
        except RunInterrupted:
            pass
        except WavoError as error:
            self._placement.queue_warning(f"{error}; using the CPU")
        finally:
            with self._lock:
                self._gpu = None
                if gpu and runner and not self._is_cancelled:
                    self._passed = (gpu, runner)
                    gpu = None  # handed over, so not closed below
            if gpu:
                gpu.close()

    def _runner_if_faster(self, gpu: Backend, replays: list[tuple[Request, float]]) -> Runner | None:
        runner = self._new_runner(gpu)
        for _ in range(2):  # the first pass also compiles, so a slow one gets a second
            began = time.perf_counter()
            run_to_end(runner, (_with_new_owner(request) for request, _ in replays))
            ratio = (time.perf_counter() - began) / sum(seconds for _, seconds in replays)
            if ratio < 1:
                return runner
        _log.info("staying on the CPU: %s took %.1f times as long", gpu.name, ratio)
        return None


class _Owner:
    """Owns a replayed request. An owner's encoded audio is kept, and a trial must not reuse or replace a stream's."""


def _as_far_as_done(state: RequestState) -> tuple[Request, float]:
    """A request that repeats the work done so far for `state`, and the seconds that the work took."""
    request = state.request
    # Sampling may still be under way, so its replay stops at the same step. A beam search has no `state.tokens`, so it
    # is replayed only once it has finished, and keeps its own limit.
    max_tokens = min(request.max_tokens, state.steps) if request.is_streamed or state.tokens else request.max_tokens
    prompt = request.prompt[state.reused :]  # the reused tokens cost the CPU nothing
    trimmed = replace(request, prompt=prompt, max_tokens=max_tokens, most_unread=UNLIMITED, is_live=False, owner=None)
    return trimmed, state.busy_seconds


def _with_new_owner(request: Request) -> Request:
    return replace(request, owner=_Owner()) if request.growing_to else request  # only a stream's audio grows
