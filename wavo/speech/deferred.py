"""A model that is loaded only when it is first needed: the multilingual one behind an English model."""

import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from wavo.engine.loaded_model import LoadedModel
from wavo.errors import DeviceError, ModelError, UsageError

M = TypeVar("M", bound=LoadedModel)

_log = logging.getLogger("wavo.choice")


class Deferred(Generic[M]):
    """Any thread may ask for the model. A failure is final, so that no later call waits for the network again."""

    def __init__(self, load: Callable[[], M]) -> None:
        self._load = load
        self._lock = threading.Lock()
        self._model: M | None = None
        self._failure: str | None = None
        self._is_closed = False

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def get(self) -> M:
        with self._lock:
            if not (self._model or self._failure or self._is_closed):
                try:
                    self._model = self._load()
                except (ModelError, DeviceError) as error:
                    self._failure = str(error)
                    _log.info("only English can be read: %s", error)
        if self._is_closed:
            self.close()  # it may have been closed while it loaded
            raise UsageError("the model is closed")
        if not self._model:
            raise ModelError(self._failure)
        return self._model

    def close(self) -> None:
        self._is_closed = True
        if self._model:
            self._model.close()
