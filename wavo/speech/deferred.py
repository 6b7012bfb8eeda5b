"""A model that is loaded only when it is first needed: the speaker model, or the Whisper behind an English model."""

import logging
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from wavo.engine.loaded_model import LoadedModel
from wavo.errors import DeviceError, ModelError, UsageError

M = TypeVar("M", bound=LoadedModel)

_log = logging.getLogger("wavo.choice")


class Deferred(Generic[M]):
    """Any thread may ask for the model."""

    def __init__(self, load: Callable[[], M], without_it: str | None = None) -> None:
        """With `without_it`, which says how work then goes on, a failure is final, so no call waits for it again."""
        self._load = load
        self._without_it = without_it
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
                    if not self._without_it:
                        raise
                    self._failure = str(error)
                    _log.info("%s: %s", self._without_it, error)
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
