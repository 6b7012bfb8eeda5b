"""Lets asyncio wait for a job."""

import asyncio
import functools
import threading
from collections.abc import Callable
from typing import TypeVar

from wavo.speech.job import Job

T = TypeVar("T")
OnLoop = Callable[..., None]  # calls a function with these arguments on the event loop, while the job is awaited


async def run_job(new_job: Callable[[OnLoop], Job], work: Callable[[Job, OnLoop], T]) -> T:
    """The work has a thread of its own: long recordings would keep the loop's few from all their other users."""
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[T] = loop.create_future()

    def while_awaited(action: Callable[[], object]) -> None:
        if not outcome.done():
            try:
                action()
            except Exception as error:  # from the caller's function
                outcome.set_exception(error)

    def on_loop(action: Callable[..., object], *arguments: object) -> None:
        try:
            loop.call_soon_threadsafe(while_awaited, functools.partial(action, *arguments))
        except RuntimeError:  # the loop is closed
            job.cancel()

    def run() -> None:
        try:
            jobs.append(job := new_job(on_loop))  # here, since a long list of key terms takes a while to prepare
            if not outcome.done():
                on_loop(outcome.set_result, work(job, on_loop))
        except BaseException as error:
            on_loop(outcome.set_exception, error)

    jobs: list[Job] = []
    threading.Thread(target=run, name="wavo-job", daemon=True).start()
    try:
        return await outcome
    finally:
        for job in jobs:
            job.cancel()
