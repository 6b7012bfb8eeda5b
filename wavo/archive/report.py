"""report.jsonl, which has a line for each recording."""

import contextlib
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from wavo.archive.backlog import scratch_table
from wavo.archive.outputs import Outputs
from wavo.archive.tasks import Outcome, Task
from wavo.errors import OutputError, WavoError, warn
from wavo.fs import replacing, writing
from wavo.output.reader import read_transcript
from wavo.output.transcript import notice_fields

_NAME, _SECOND_NAME = "report.jsonl", "wavo-report.jsonl"  # the second is for where the user has a file of that name
_LOCK_NAME = ".report.lock"
_LINE_START = b'{"source": "'  # how every line that wavo writes begins
_FIELDS = {"source", "name", "bytes", "modified", "outputs", "duration", "notices", "error"}
_LONGEST_LINE = 1 << 24  # bytes; a longer first line is not wavo's
_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # escaped, as some readers split there


class Reported(NamedTuple):
    """The recording from which an earlier run made the outputs of this name."""

    name: str
    source: str
    size: int
    modified: float


class Report:
    """The report file. Any number of threads and runs may append to it; `settle` keeps each recording's last line."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        self.path = _path_in(outputs.folder)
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

    def recordings(self) -> Iterator[Reported]:
        with self.path.open("rb") as file:
            for fields in filter(None, map(_own_fields, file)):
                with contextlib.suppress(ValueError, TypeError, OverflowError):
                    if fields["outputs"]:
                        name, source = str(fields["name"]), str(fields["source"])
                        yield Reported(name, source, int(fields["bytes"]), float(fields["modified"]))

    def settle(self, skipped: Iterable[Task]) -> None:
        """Rewrites the report with one line for each recording, including those that were skipped as done."""
        columns = "key TEXT UNIQUE, is_done INT, line BLOB"  # of the table `t`; REPLACE keeps the last row for each key
        with writing(self.path), self._locked(), contextlib.closing(scratch_table(columns)) as table:
            with self.path.open("rb") as file:
                table.executemany("REPLACE INTO t VALUES (?, ?, ?)", filter(None, map(_row, file)))
            unreadable = 0
            for task in skipped:  # a kill may have come between writing a transcript and writing its line
                name = as_text(task.name)
                if not table.execute("SELECT 1 FROM t WHERE key = ? AND is_done", [name]).fetchone():
                    outcome = self._outcome_from_outputs(task)
                    table.execute("REPLACE INTO t VALUES (?, 1, ?)", (name, _line(outcome)))
                    unreadable += bool(outcome.error)
            self._replace(line for (line,) in table.execute("SELECT line FROM t ORDER BY rowid"))
        if unreadable:
            warn(f"{unreadable:,} of those skipped have JSON that is no transcript; {self.path} names it; move it away")

    def _replace(self, lines: Iterable[bytes]) -> None:
        try:
            with replacing(self.path) as scratch, scratch.open("wb") as settled:
                settled.writelines(lines)
        except OutputError as error:  # Windows replaces no file that another program has open
            if not isinstance(error.__cause__, PermissionError):
                raise
            warn(f"{self.path} is in use, so it keeps its older lines; of several with one name, the last holds")

    def _outcome_from_outputs(self, task: Task) -> Outcome:
        paths = [self._outputs.kept_path(task, each) for each in task.formats]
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
        "source": as_text(outcome.task.source),
        "name": as_text(outcome.task.name),
        "bytes": outcome.task.size,
        "modified": outcome.task.modified,
        "outputs": list(map(as_text, outcome.outputs)),
        "duration": outcome.duration,
        "notices": [notice_fields(notice) | {"message": as_text(notice.message)} for notice in outcome.notices],
        "error": outcome.error and as_text(outcome.error),
    }
    return f"{json.dumps(fields, ensure_ascii=False).translate(_LINE_ENDS)}\n".encode()


def as_text(name: str) -> str:
    """The name as valid Unicode. A byte that is not UTF-8 is spelt out, as in caf\\xe9."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _path_in(folder: Path) -> Path:
    with contextlib.suppress(OSError), (folder / _NAME).open("rb") as file:
        first = file.readline(_LONGEST_LINE)
        if first and not (_own_fields(first) or _is_torn(first)):
            return folder / _SECOND_NAME
    return folder / _NAME


def _own_fields(line: bytes) -> dict[str, Any] | None:
    """A line's fields, if wavo wrote it."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(line), dict) and fields.keys() == _FIELDS:
            return fields
    return None


def _is_torn(line: bytes) -> bool:
    """Whether a crash cut the line short: it begins as wavo's do, but is no JSON."""
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return line.startswith(_LINE_START)
    return False


def _row(line: bytes) -> tuple[str | None, bool, bytes] | None:
    """A line's (key, is_done, line), or None if it is torn. A foreign line has no key, so it is kept."""
    if fields := _own_fields(line):  # the key is its output name; a failure without one is keyed by its source
        return str(fields["name"] or f"/{fields['source']}"), not fields["error"], line
    return None if _is_torn(line) else (None, False, line)


def is_current(folder: Path, begun_ns: int) -> bool:
    """Whether this machine sees the report of the run begun at `begun_ns`, and not another folder of that name."""
    try:
        with _path_in(folder).open("rb") as file:  # NFS looks afresh only at a file that is opened
            return os.fstat(file.fileno()).st_mtime_ns >= begun_ns
    except OSError:
        return False
