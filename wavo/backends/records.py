"""Saves what has been measured of a device, such as which kernels passed their checks. It is only a cache."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from wavo.errors import OutputError
from wavo.fs import write_atomically

T = TypeVar("T")


class Records:
    """A JSON object in a file. Of two processes that write at once, one wins."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries = self._read()
        self.failure: OutputError | None = None  # why the file could not be written

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self._entries.get(key)
        return value if isinstance(value, kind) else None

    def set(self, key: str, value: object) -> None:
        self._entries |= self._read() | {key: value}  # read again, to keep what other processes have saved since
        self._write()

    def passes(self, key: str, check: Callable[[], list[str]]) -> bool:
        """The verdict saved under the key. With none, runs `check`, which lists faults and saves the verdict."""
        verdict = self.get(key, bool)
        return not check() if verdict is None else verdict

    def forget(self, prefix: str) -> None:
        self._entries = {key: value for key, value in self._read().items() if not key.startswith(prefix)}
        self._write()

    def _read(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def _write(self) -> None:
        try:
            write_atomically(self._path, json.dumps(self._entries, indent=1).encode())
        except OutputError as error:  # a read-only home only makes the next run slower
            self.failure = error
