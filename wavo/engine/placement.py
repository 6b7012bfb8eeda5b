"""The device that a model runs on: where `device="auto"` begins, and what it does when a GPU fails."""

import collections
import logging

from wavo import backends
from wavo.backends import Auto, Device
from wavo.backends.cpu import CONVOLUTIONS, open_cpu, usable_processors
from wavo.errors import DeviceError, DeviceMemoryError, reason, warn
from wavo.formats.model_file import ModelFile
from wavo.graph.backend import Backend

LARGE_MODEL_BYTES = 2 << 30  # a larger model never begins on the CPU: loading it there is slow, and it may not fit
_LEAST_CACHE_BYTES = 16 << 20  # when memory runs out, a budget for caches is not reduced if it is this small

_log = logging.getLogger("wavo")


class Placement:
    def __init__(self, file: ModelFile, device: Device, threads: int | None) -> None:
        self._device = backends.checked_device(device)
        self._threads = threads
        self._cores = threads or usable_processors()
        self._needs = {tensor.type.name for tensor in file.tensors.values() if len(tensor.shape) > 1}
        self._needs |= {CONVOLUTIONS for tensor in file.tensors.values() if len(tensor.shape) == 4}
        self._is_automatic = isinstance(self._device, Auto)
        self._model_key = file.shapes_key  # the same for all models that use the same kernels
        self._cpu: Backend | None = None
        self._warned: list[str] = []  # every warning so far
        self.warnings: collections.deque[str] = collections.deque()  # for a caller's thread to issue
        may_begin_on_cpu = isinstance(self._device, Auto) and not self._device.at_once
        self.may_move = may_begin_on_cpu and file.tensor_bytes < LARGE_MODEL_BYTES and backends.may_have_gpu()
        self.backend = self._open_cpu() if self.may_move else self._first_backend()  # it may move to a GPU later

    @property
    def backends(self) -> set[Backend]:
        return {self.backend, self._cpu or self.backend}

    @property
    def readers(self) -> int:
        """The number of recordings that are worth reading at once."""
        return min(self.backend.budget.readers, self._cores)

    def open_gpu(self) -> Backend | None:
        return backends.open_gpu(self._device, self._model_key)

    def move_to(self, gpu: Backend) -> None:
        cpu = self.backend
        self._cpu = None  # it is closed below, so a later fault must open a new one
        self.backend = gpu
        cpu.close()
        _log.info("running on %s from here on", gpu.name)

    def adapt(self, error: BaseException, requests: int) -> bool:
        """Under "auto", answers a device fault with a smaller batch or the CPU. Returns whether to simply retry."""
        if not (self._is_automatic and isinstance(error, DeviceError)):
            return False
        # Out of memory, several requests get a smaller batch, and a lone one is left to `for_second_try`. With none,
        # the model itself does not fit, so it moves to the CPU below.
        if isinstance(error, DeviceMemoryError) and requests:  # `requests` is how many were running
            return requests > 1 and self._shrink(error)
        if self.backend is self._cpu:
            return False
        failed = self.backend
        self.backend = self._open_cpu()
        failed.close()
        self.queue_warning(f"{error}; carrying on with the CPU")
        return True

    def for_second_try(self, error: BaseException) -> Backend:
        """The back end for retrying a failed request. Under "auto" it is the CPU: a GPU may be too small, or faulty."""
        if not self._is_automatic or self.backend is self._cpu:
            return self.backend
        self.queue_warning(f"{reason(error)}; trying that part of the work on the CPU")
        return self._open_cpu()

    def close(self) -> None:
        for backend in self.backends:
            backend.close()

    def _first_backend(self) -> Backend:
        try:
            return self.open_gpu() or self._open_cpu()
        except DeviceError as error:
            if not self._is_automatic:
                raise
            warn(f"{error}; using the CPU")
        return self._open_cpu()

    def _open_cpu(self) -> Backend:
        self._cpu = self._cpu or open_cpu(self._threads, self._needs)  # it checks its kernels for those
        return self._cpu

    def _shrink(self, error: DeviceMemoryError) -> bool:
        budget = self.backend.budget
        if budget.cache_bytes <= _LEAST_CACHE_BYTES:
            return False
        self.backend.budget = budget._replace(
            cache_bytes=budget.cache_bytes // 4, encoder_frames=budget.encoder_frames // 4
        )
        self.queue_warning(f"{error}; trying a smaller batch")
        return True

    def queue_warning(self, message: str) -> None:
        if message not in self._warned:  # each chunk of a recording may meet the same fault
            self._warned.append(message)
            self.warnings.append(message)
