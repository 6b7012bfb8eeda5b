"""Lets asyncio wait for a job, and runs the caller's callbacks on the event loop."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from wavo.speech.job import Job

T = TypeVar("T")
OnLoop = Callable[..., None]  # on_loop(callback, *arguments) makes the call in the awaiting task


async def run_job(new_job: Callable[[OnLoop], Job], work: Callable[[Job, OnLoop], T]) -> T:
    """Returns the result of `work`, once all its callbacks have run in order. Async callbacks are awaited.

    The work has a thread of its own, since long recordings would tie up the few threads of the loop's executor.
    """
    loop = asyncio.get_running_loop()
    calls: asyncio.Queue[tuple[Callable[..., object], tuple[object, ...]] | None] = asyncio.Queue()  # None: the end
    started: Future[Job] = Future()
    outcome: Future[T] = Future()

    def on_loop(callback: Callable[..., object] | None, *arguments: object) -> None:
        try:
            loop.call_soon_threadsafe(calls.put_nowait, callback and (callback, arguments))
        except RuntimeError:  # the loop is closed
            cancel()

    def cancel() -> None:
        started.add_done_callback(lambda _: started.result().cancel())  # as soon as the job exists

    def run() -> None:
        try:
            started.set_result(new_job(on_loop))  # on this thread, since many key terms are slow to prepare
            outcome.set_result(work(started.result(), on_loop))
        except BaseException as error:
            outcome.set_exception(error)
        on_loop(None)  # ends the loop below

    threading.Thread(target=run, name="wavo-job", daemon=True).start()
    try:
        while call := await calls.get():
            callback, arguments = call
            if inspect.iscoroutine(result := callback(*arguments)):
                await result
        return outcome.result()
    finally:
        cancel()
