"""The threads that run a program's stages. The caller is one of them."""

import ctypes
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from wavo.backends.native import compiler, memory
from wavo.backends.native.kernels.driver import INTERRUPTED, LINE, TICKS, Driver
from wavo.backends.native.targets import Target
from wavo.graph.backend import Interrupt, RunInterrupted

_DRIVER = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 9)  # the parameters of `Driver.write`, each a 64-bit word
# The address of a system function that gives up the core for a moment, and the argument to pass.
if sys.platform == "win32":  # Windows' shortest sleep is far too long, so the thread only yields
    _SLEEP_CALL = ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value, 0
else:
    _SLEEP_CALL = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value, 20  # microseconds


@dataclass(frozen=True)
class _Job:
    """One run. It keeps alive all that a thread touches, since a thread may start when the run is long over."""

    drive: Callable[..., None]  # the machine code of `Driver`, the loop that takes tasks
    stages: NDArray[np.int64]
    progress: NDArray[np.int64]  # the counters by which the threads share out the tasks
    scratch: list[NDArray[np.uint8]]  # one buffer for each thread
    interrupt: Interrupt

    def work(self, thread: int) -> None:
        shared = self.stages.ctypes.data, len(self.stages), self.progress.ctypes.data, self.interrupt.word.ctypes.data
        self.drive(*shared, len(self.scratch), *_SLEEP_CALL, thread, self.scratch[thread].ctypes.data)


class _Helper:
    def __init__(self, thread: int) -> None:
        self.jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self.is_working = threading.Lock()
        threading.Thread(target=self._serve, args=(thread,), name="wavo-cpu", daemon=True).start()

    def _serve(self, thread: int) -> None:
        while job := self.jobs.get():
            with self.is_working:
                job.work(thread)


class Pool:
    def __init__(self, target: Target, threads: int, interrupt: Interrupt) -> None:
        self.threads = threads
        self._interrupt = interrupt
        self._drive = _DRIVER(compiler.address_of(Driver(), target))
        self._scratch = [memory.allocate(0)] * threads
        self._helpers = [_Helper(thread) for thread in range(1, threads)]
        self.close = weakref.finalize(self, _stop_threads, self._helpers)  # also runs if the pool is collected

    def reserve_scratch(self, size: int) -> None:
        if size > len(self._scratch[0]):
            self._scratch = [memory.allocate(size) for _ in range(self.threads)]

    def run(self, stages: NDArray[np.int64], steps: int) -> NDArray[np.int64]:
        """Runs the stages (rows of STAGE_FIELDS) `steps` times. Returns the clock ticks of each, [steps, stages]."""
        progress = np.zeros((1 + steps * len(stages) * (self.threads + 1)) * LINE, np.int64)
        progress[0] = steps * len(stages)  # then come counters, LINE words apart, which `Driver.write` describes
        # The stages are copied because the next run may change their numbers of tasks while a late thread reads them.
        job = _Job(self._drive, stages.copy(), progress, self._scratch, self._interrupt)
        try:
            for helper in self._helpers:
                helper.jobs.put(job)
            job.work(0)
            if progress[0] == INTERRUPTED:
                raise RunInterrupted
        except BaseException:  # this includes a Ctrl-C, if the caller is the main thread
            progress[0] = INTERRUPTED  # the helpers read this, and take no more tasks
            self._wait_for_helpers()
            raise
        return progress[LINE:].reshape(steps, len(stages), self.threads + 1, LINE)[..., 0, TICKS]

    def _wait_for_helpers(self) -> None:
        """Lets each thread finish its current task, so that none is still writing when the buffers are reused."""
        for helper in self._helpers:
            try:
                with helper.is_working:
                    pass
            except KeyboardInterrupt:  # a second Ctrl-C; the caller is about to raise the first
                return self._wait_for_helpers()
        return None


def _stop_threads(helpers: list[_Helper]) -> None:
    for helper in helpers:
        helper.jobs.put(None)
