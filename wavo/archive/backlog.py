"""The recordings that are still to do. A thread lists them into a temporary database, while others take from it."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from wavo.archive.tasks import Found, Outcome, Task
from wavo.errors import OutputError, reason
from wavo.output.transcript import valid_unicode

_WAIT_SECONDS = 0.2  # on Windows, Ctrl-C does not end a wait that has no timeout
_BATCH_FILES = 128  # the most in a batch
_BATCH_BYTES = 128 << 20  # a batch ends with the recording that takes it past this size
_COLUMNS = "source, name, formats, size, modified, kept"


@dataclass
class Counts:
    due: int = 0  # recordings to transcribe
    due_bytes: int = 0  # their total size
    largest_bytes: int = 0  # the size of the largest of them
    skipped: int = 0  # done in an earlier run
    passed_over: int = 0  # hidden, or not audio
    is_whole: bool = False  # whether the listing has ended


class Backlog:
    def __init__(self, found: Iterable[Found], on_failure: Callable[[Outcome], None]) -> None:
        """Starts listing `found` on a thread, which also calls `on_failure`."""
        self._on_failure = on_failure
        self._table = scratch_table("source, name UNIQUE, formats, size, modified, kept, is_due")
        self._changed = threading.Condition()
        self._taken_to = 0  # the last rowid that was taken or skipped
        self._taken_bytes = 0  # the total size of the recordings that have been taken
        self._is_stopped = False
        self.counts = Counts()
        self.fault: Exception | None = None  # the error that ended the listing early, if any
        threading.Thread(target=self._list, args=(found,), name="wavo-listing", daemon=True).start()

    def __iter__(self) -> Iterator[Task]:
        while self.wait():
            yield from self._take(most=1, enough_bytes=0)

    def wait(self) -> bool:
        """Waits until there is a task, or there will be no more. Returns whether there is one."""
        with self._changed:
            while not self._next(1):
                if self.counts.is_whole or self._is_stopped:
                    return False
                self._changed.wait(_WAIT_SECONDS)
            return not self._is_stopped

    def wait_until_whole(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.counts.is_whole, seconds)

    def take_batch(self, parts: int) -> list[Task]:
        """Takes about 1/`parts` of the bytes left, so that batches shrink and the workers finish together."""
        return self._take(_BATCH_FILES, min((self.counts.due_bytes - self._taken_bytes) / parts, _BATCH_BYTES))

    def _take(self, most: int, enough_bytes: float) -> list[Task]:
        """Takes up to `most` waiting tasks, and stops once their size passes `enough_bytes`."""
        tasks: list[Task] = []
        with self._changed:
            stop_at_bytes = self._taken_bytes + enough_bytes
            for rowid, *row in self._next(most):
                self._taken_to = rowid
                tasks.append(_task(*row))
                self._taken_bytes += tasks[-1].size
                if self._taken_bytes > stop_at_bytes:
                    break
        return tasks

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True

    def skipped(self) -> Iterator[Task]:
        """The tasks that an earlier run has done. Call this only after `stop`."""
        return (_task(*row) for row in self._table.execute(f"SELECT {_COLUMNS} FROM t WHERE NOT is_due"))

    def output_folders(self) -> Iterator[str]:
        """The folders of all the outputs, relative to the output folder. Call this only after `stop`."""
        self._table.create_function("folder", 1, lambda name: name.rpartition(b"/")[0])
        rows = self._table.execute("SELECT DISTINCT folder(name) FROM t")
        return (os.fsdecode(folder) for (folder,) in rows)

    def close(self) -> None:
        self.stop()
        self._table.close()

    def _next(self, most: int) -> list[Any]:
        query = f"SELECT rowid, {_COLUMNS} FROM t WHERE rowid > ? AND is_due ORDER BY rowid LIMIT ?"
        rows = [] if self._is_stopped else self._table.execute(query, (self._taken_to, most)).fetchall()
        if not (rows or self._is_stopped):  # so that the next query does not scan the skipped rows again
            self._taken_to = self._table.execute("SELECT max(rowid) FROM t").fetchone()[0] or 0
        return rows

    def _list(self, found: Iterable[Found]) -> None:
        try:
            for item in found:
                if self._is_stopped:
                    return
                if isinstance(item, str):  # the path of something that is not a recording
                    self.counts.passed_over += 1
                elif isinstance(item, Outcome):
                    self._on_failure(item)
                elif clash := self._add(item):
                    self._on_failure(clash)
        except sqlite3.Error as error:
            self.fault = OutputError(f"cannot keep the list of recordings in the temporary folder: {error}")
        except Exception as error:
            self.fault = error
        with self._changed:
            self.counts.is_whole = True
            self._changed.notify_all()

    def _add(self, task: Task) -> Outcome | None:
        """Adds a task. Returns a failure instead if another recording has the same output name."""
        source = os.fsencode(task.source)
        name = os.fsencode(task.name)
        is_due = task.kept != task.formats  # `kept` has the formats that are done already
        row = source, name, " ".join(task.formats), task.size, task.modified, " ".join(task.kept), is_due
        with self._changed:
            if self._is_stopped:
                return None
            if self._table.execute("INSERT OR IGNORE INTO t VALUES (?, ?, ?, ?, ?, ?, ?)", row).rowcount:
                self.counts.skipped += not is_due
                if is_due:
                    self.counts.due += 1
                    self.counts.due_bytes += task.size
                    self.counts.largest_bytes = max(self.counts.largest_bytes, task.size)
                    self._changed.notify_all()
                return None
            (earlier,) = self._table.execute("SELECT source FROM t WHERE name = ?", [name]).fetchone()
        with contextlib.suppress(OSError):
            if os.path.samefile(earlier, source):  # it was only named twice
                return None
        return task.clash_with(os.fsdecode(earlier))


def with_size_and_date(item: Found) -> Found:
    if not isinstance(item, Task):
        return item
    try:
        status = os.stat(item.source)
    except (OSError, ValueError) as error:  # the latter for a NUL, which a listed URL can hold
        hint = "; if it is from a list, save that as UTF-8" if item.source != valid_unicode(item.source) else ""
        return Outcome(item, error=f"{item.source}: {reason(error)}{hint}")
    return item._replace(size=status.st_size, modified=status.st_mtime)


def _task(source: bytes, name: bytes, formats: str, size: int, modified: float, kept: str) -> Task:
    return Task(os.fsdecode(source), os.fsdecode(name), tuple(formats.split()), size, modified, tuple(kept.split()))


def scratch_table(columns: str) -> sqlite3.Connection:
    """A database with one table, `t`, for millions of rows. Beyond 2 MB it spills to a nameless temporary file."""
    connection = sqlite3.connect("", check_same_thread=False)
    connection.executescript(f"PRAGMA journal_mode = OFF; CREATE TABLE t ({columns})")
    return connection
