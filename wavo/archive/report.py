"""report.jsonl, which has a line for each recording; and finding which outputs an earlier run has finished."""

import contextlib
import json
import os
import sqlite3
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock

from wavo.archive.backlog import scratch_table
from wavo.archive.outputs import Outputs
from wavo.archive.tasks import Found, Outcome, Task
from wavo.errors import OutputError, WavoError, warn
from wavo.fs import replacing, writing
from wavo.output import markers
from wavo.output.reader import read_transcript
from wavo.output.transcript import notice_fields

_NAME = "report.jsonl"
_LOCK_NAME = ".report.lock"
_LINE_START = b'{"source": '  # how every line that wavo writes begins
_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # escaped, as some readers split there


class Report:
    """The report file. Any number of threads and runs may append to it; `settle` keeps each recording's last line."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        self.path = outputs.folder / _NAME
        if os.path.isfile(outputs.folder):
            raise OutputError(f"{outputs.folder}: cannot write there: it is a file, not a folder")
        with writing(self.path):
            outputs.folder.mkdir(parents=True, exist_ok=True)
            with self._locked(), self.path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                if file.read(1) not in (b"", b"\n"):  # a crash tore the last line
                    file.write(b"\n")
            self.path.touch()  # `is_current` checks this time on other machines
            self.begun_ns = self.path.stat().st_mtime_ns  # when this run began, by the file system's own clock

    def add(self, outcome: Outcome) -> None:
        with writing(self.path), self._locked(), self.path.open("ab") as file:
            file.write(_line(outcome))

    def origins(self) -> Iterator[tuple[str, str, int, float]]:
        """Yields the name of each output so far, with its recording's path, size and modification time."""
        with self.path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
                    entry = json.loads(line)
                    if entry["outputs"]:
                        yield str(entry["name"]), str(entry["source"]), int(entry["bytes"]), float(entry["modified"])

    def settle(self, skipped: Iterable[Task]) -> None:
        """Rewrites the report with one line for each recording, including those that were skipped as done."""
        columns = "key TEXT UNIQUE, is_done INT, line BLOB"  # of the table `t`; REPLACE keeps the last row for each key
        with writing(self.path), self._locked(), contextlib.closing(scratch_table(columns)) as table:
            with self.path.open("rb") as file:
                table.executemany("REPLACE INTO t VALUES (?, ?, ?)", filter(None, map(_row, file)))
            unreadable = 0
            for task in skipped:  # a kill may have come between writing a transcript and writing its line
                name = _as_text(task.name)
                if not table.execute("SELECT 1 FROM t WHERE key = ? AND is_done", [name]).fetchone():
                    outcome = self._outcome_from_outputs(task)
                    table.execute("REPLACE INTO t VALUES (?, 1, ?)", (name, _line(outcome)))
                    unreadable += bool(outcome.error)
            with replacing(self.path) as scratch, scratch.open("wb") as settled:
                settled.writelines(line for (line,) in table.execute("SELECT line FROM t ORDER BY rowid"))
        if unreadable:
            warn(f"{unreadable:,} of those skipped have JSON that is no transcript; {self.path} names it; move it away")

    def _outcome_from_outputs(self, task: Task) -> Outcome:
        paths = self._outputs.paths(task)
        if "json" not in task.formats:
            return Outcome(task, paths)
        try:
            with warnings.catch_warnings(action="ignore"):
                saved = read_transcript(paths[task.formats.index("json")])
        except WavoError as error:
            return Outcome(task, error=str(error))
        return Outcome(task, paths, saved.duration, saved.notices)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # some shared file systems have no locks
                stack.enter_context(FileLock(self.path.with_name(_LOCK_NAME)))
            yield


def _line(outcome: Outcome) -> bytes:
    fields = {
        "source": _as_text(outcome.task.source),
        "name": _as_text(outcome.task.name),
        "bytes": outcome.task.size,
        "modified": outcome.task.modified,
        "outputs": list(map(_as_text, outcome.outputs)),
        "duration": outcome.duration,
        "notices": [notice_fields(notice) | {"message": _as_text(notice.message)} for notice in outcome.notices],
        "error": outcome.error and _as_text(outcome.error),
    }
    return f"{json.dumps(fields, ensure_ascii=False).translate(_LINE_ENDS)}\n".encode()


def _as_text(name: str) -> str:
    """The name as valid Unicode. A byte that is not UTF-8 is spelt out, as in caf\\xe9."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _row(line: bytes) -> tuple[str | None, bool, bytes] | None:
    """A line's (key, is_done, line), or None if a crash cut it short. A foreign line has no key, so it is kept."""
    try:
        fields = json.loads(line)  # the key is its output name; a failure without one is keyed by its source
        return str(fields["name"] or f"/{fields['source']}"), not fields["error"], line
    except (KeyError, TypeError, RecursionError):
        return None, False, line
    except ValueError:
        is_torn = _LINE_START.startswith(line.rstrip(b"\n")[: len(_LINE_START)])  # it begins as ours do, but is no JSON
        return None if is_torn else (None, False, line)


def is_current(folder: Path, begun_ns: int) -> bool:
    """Whether this machine sees the report of the run begun at `begun_ns`, and not another folder of that name."""
    try:
        with (folder / _NAME).open("rb") as file:  # NFS looks afresh only at a file that is opened
            return os.fstat(file.fileno()).st_mtime_ns >= begun_ns
    except OSError:
        return False


def with_done_marked(found: Iterable[Found], outputs: Outputs, report: Report) -> Iterator[Found]:
    """Puts each task's finished formats in `kept`. The files decide; the report only says what they were made from."""
    with contextlib.closing(scratch_table("name TEXT UNIQUE, source TEXT, size INT, modified REAL")) as origins:
        origins.executemany("REPLACE INTO t VALUES (?, ?, ?, ?)", report.origins())
        for item in found:
            yield _with_kept_formats(item, outputs, origins) if isinstance(item, Task) else item


def _with_kept_formats(task: Task, outputs: Outputs, origins: sqlite3.Connection) -> Task | Outcome:
    """The task with its finished formats in `kept`, or a failure if its outputs belong to another recording."""
    paths = outputs.paths(task)
    done_since = task.modified  # an output that is older than this is out of date
    query = "SELECT source, size, modified FROM t WHERE name = ?"
    for source, size, modified in origins.execute(query, [_as_text(task.name)]).fetchall():
        if (size, modified) == (task.size, task.modified):  # the outputs were made from this very recording
            done_since = done_since if done_since < time.time() else 0  # a date in the future is a wrong clock's
        elif _is_another_file(source, task.source) and any(map(os.path.exists, paths)):
            return task.clash_with(f"{source}, in an earlier run")
        elif size != task.size:  # the recording has changed, so no output is kept
            return task
    kept = (each for each, path in zip(task.formats, paths, strict=True) if _is_finished(path, done_since))
    return task._replace(kept=tuple(kept))


def _is_another_file(earlier: str, source: str) -> bool:
    """Whether the paths are two different files. If `earlier` is gone, the recording has only been moved."""
    try:
        return not os.path.samefile(earlier, source)
    except (OSError, ValueError):
        return False


def _is_finished(path: str, since: float) -> bool:
    try:
        return os.stat(path).st_mtime >= since and not markers.is_marked(path)  # a marker file means unfinished
    except OSError:
        return False
