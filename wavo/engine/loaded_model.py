"""What the public speech and text models share."""

import ctypes
import gc
import logging
import sys
from typing import Self

from wavo.arguments import whole_number
from wavo.backends import Device
from wavo.backends.cpu import MAX_THREADS
from wavo.engine.placement import Placement
from wavo.engine.runners import NewRunner
from wavo.engine.scheduler import Scheduler
from wavo.formats.model_file import ModelFile

_log = logging.getLogger("wavo")


def checked_threads(threads: object) -> int | None:
    return None if threads is None else whole_number("threads", threads, 1, MAX_THREADS)


class LoadedModel:
    def __init__(self, file: ModelFile, new_runner: NewRunner, device: Device, threads: int | None) -> None:
        placement = Placement(file, device, threads)
        try:
            self._scheduler = Scheduler(file.name, new_runner, placement)
        except BaseException:
            placement.close()
            raise
        if placement.backend.is_fallback:
            _log.info("running on the CPU, in NumPy, which is slow; `wavo doctor` says why")
        elif placement.may_move:
            _log.info("running on the CPU, until a GPU is worth opening")
        else:
            _log.info("running on %s", "the CPU" if self.device == "cpu" else self.device)

    @property
    def device(self) -> str:
        """Where the model runs now: "cpu", or an adapter's name."""
        return self._scheduler.placement.backend.name

    def close(self) -> None:
        """Stops all work and frees the device's memory. Any later use raises."""
        self._scheduler.close()
        gc.collect()  # reference cycles hold the mapped file, and wgpu's memory, until this runs
        if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)  # otherwise glibc keeps the memory that the model's threads have freed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def scheduler_of(model: LoadedModel) -> Scheduler:
    """The scheduler behind a public model, for wavo's own tools and tests."""
    return model._scheduler
