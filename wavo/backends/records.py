"""What has been found out about an adapter, kept between runs. All of it can be found out again."""

import contextlib
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import wavo
from wavo.backends.webgpu import shader
from wavo.backends.webgpu.adapters import Adapter
from wavo.errors import OutputError
from wavo.fs import cache_folder, write_atomically

T = TypeVar("T")


class Records:
    """A new driver, wgpu, wavo or shader starts a new file. Of two processes that write at once, one wins."""

    def __init__(self, adapter: Adapter) -> None:
        identity = f"{adapter} {adapter.driver} {adapter.wgpu_version} {wavo.__version__} {shader.version()}"
        self._path = cache_folder() / "gpus" / f"{zlib.crc32(identity.encode()):08x}.json"
        self._entries = self._read()
        self.failure: OutputError | None = None  # why they could not be kept

    def get(self, key: str, kind: type[T]) -> T | None:
        return value if isinstance(value := self._entries.get(key), kind) else None

    def set(self, key: str, value: object) -> None:
        self._entries |= self._read() | {key: value}
        self._write()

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


# Remembers whether kernels passed their known-answer checks on this machine, so that those run only once.

PASSED, FAILED = b"passed", b"failed"


def recall_or_check(record: Path, check: Callable[[], list[str]]) -> bool:
    """Whether they pass. `check` returns what went wrong."""
    with contextlib.suppress(OSError):
        if (verdict := record.read_bytes()) in (PASSED, FAILED):
            return verdict == PASSED
    return not check()


def remember(record: Path, has_passed: bool) -> None:
    with contextlib.suppress(OutputError):
        write_atomically(record, PASSED if has_passed else FAILED)
