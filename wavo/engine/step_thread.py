"""A worker thread for one object. Python raises Ctrl-C only on the main thread, so it cannot interrupt the work."""

import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue


class StepThread:
    """Once woken, calls `step` until that finds nothing to do. It ends when the object of `step` is dropped."""

    def __init__(self, name: str, step: Callable[[], bool]) -> None:
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._weak_step = weakref.WeakMethod(step, lambda dropped: self.wake())  # gives `step`, or None once dropped
        self._is_stopped = False
        self._stepping = threading.Lock()  # held while the thread is not idle
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._wakeups.put(None)

    def wait_until_idle(self, timeout: float) -> None:
        if self._stepping.acquire(timeout=timeout):
            self._stepping.release()

    def stop(self) -> None:
        """Stops the thread, and waits for the present step to end."""
        self._is_stopped = True
        self.wake()
        self._thread.join()

    def _serve(self) -> None:
        while not self._is_stopped and self._weak_step():
            self._wakeups.get()
            with self._stepping:
                self._step_until_idle()

    def _step_until_idle(self) -> None:
        step = self._weak_step()
        has_work = True
        while step and has_work and not self._is_stopped:
            while not self._wakeups.empty():  # the coming step answers them all
                self._wakeups.get()
            has_work = step()
