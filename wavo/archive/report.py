"""report.jsonl: a line for each recording. Lines are added as the work goes, and at the end the latest are kept."""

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

NAME = "report.jsonl"
LOCK = ".report.lock"
_OPENING = b'{"source": '
_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # to some readers, though not to JSON


class Report:
    """Any number of threads, and of runs, may add to one."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        self.path = outputs.folder / NAME
        if os.path.isfile(outputs.folder):
            raise OutputError(f"{outputs.folder}: cannot write there: it is a file, not a folder")
        with writing(self.path):
            outputs.folder.mkdir(parents=True, exist_ok=True)
            with self._locked(), self.path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                if file.read(1) not in (b"", b"\n"):  # a crash tore the last line
                    file.write(b"\n")
            self.path.touch()
            self.begun_ns = self.path.stat().st_mtime_ns  # by the file system's own clock

    def add(self, outcome: Outcome) -> None:
        with writing(self.path), self._locked(), self.path.open("ab") as file:
            file.write(_line(outcome))

    def origins(self) -> Iterator[tuple[str, str, int, float]]:
        """The name of each output so far, with its recording's path, size and date."""
        with self.path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
                    if (fields := json.loads(line))["outputs"]:
                        yield (
                            str(fields["name"]),
                            str(fields["source"]),
                            int(fields["bytes"]),
                            float(fields["modified"]),
                        )

    def settle(self, skipped: Iterable[Task]) -> None:
        """A kill may have come between a transcript and its line, so those that were skipped are looked for too."""
        columns = "key TEXT UNIQUE, is_done INT, line BLOB"
        with writing(self.path), self._locked(), contextlib.closing(scratch_table(columns)) as table:
            with self.path.open("rb") as file:
                table.executemany("REPLACE INTO t VALUES (?, ?, ?)", filter(None, map(_row, file)))
            strangers = 0
            for task in skipped:
                name = as_text(task.name)
                if not table.execute("SELECT 1 FROM t WHERE key = ? AND is_done", [name]).fetchone():
                    table.execute("REPLACE INTO t VALUES (?, 1, ?)", (name, _line(outcome := self._recalled(task))))
                    strangers += bool(outcome.error)
            with replacing(self.path) as scratch, scratch.open("wb") as settled:
                settled.writelines(line for (line,) in table.execute("SELECT line FROM t ORDER BY rowid"))
        if strangers:
            warn(f"{strangers:,} of those skipped have JSON that is no transcript; {self.path} names it; move it away")

    def _recalled(self, task: Task) -> Outcome:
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
                stack.enter_context(FileLock(self.path.with_name(LOCK)))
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
    """A byte that is not UTF-8 is spelt out, as in caf\\xe9."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _row(line: bytes) -> tuple[str | None, bool, bytes] | None:
    """A line that is not wavo's has no key, and so stays. One that was torn goes."""
    try:
        fields = json.loads(line)
        return str(fields["name"] or f"/{fields['source']}"), not fields["error"], line
    except (KeyError, TypeError, RecursionError):
        return None, False, line
    except ValueError:
        return None if _OPENING.startswith(line.rstrip(b"\n")[: len(_OPENING)]) else (None, False, line)


def is_current(folder: Path, begun_ns: int) -> bool:
    """Whether this machine sees the report of the run that began then, and not some other folder of that name."""
    try:
        with (folder / NAME).open("rb") as file:  # NFS looks afresh only at a file that is opened
            return os.fstat(file.fileno()).st_mtime_ns >= begun_ns
    except OSError:
        return False


# Which of a recording's outputs are done already. The files decide; the report only tells whose they are.


def with_done_marked(found: Iterable[Found], outputs: Outputs, report: Report) -> Iterator[Found]:
    with contextlib.closing(scratch_table("name TEXT UNIQUE, source TEXT, size INT, modified REAL")) as origins:
        origins.executemany("REPLACE INTO t VALUES (?, ?, ?, ?)", report.origins())
        for item in found:
            yield _marked(item, outputs, origins) if isinstance(item, Task) else item


def _marked(task: Task, outputs: Outputs, origins: sqlite3.Connection) -> Task | Outcome:
    """A recorder's clock may be wrong either way, so its dates count only where the report knows no better."""
    paths = outputs.paths(task)
    done_since = task.modified
    query = "SELECT source, size, modified FROM t WHERE name = ?"
    for source, size, modified in origins.execute(query, [as_text(task.name)]).fetchall():
        if (size, modified) == (task.size, task.modified):
            done_since = done_since if done_since < time.time() else 0
        elif _is_another(source, task.source) and any(map(os.path.exists, paths)):
            return task.clash_with(f"{source}, in an earlier run")
        elif size != task.size:
            return task
    kept = (each for each, path in zip(task.formats, paths, strict=True) if _is_whole(path, done_since))
    return task._replace(kept=tuple(kept))


def _is_another(earlier: str, source: str) -> bool:
    """One that is gone has only been moved."""
    try:
        return not os.path.samefile(earlier, source)
    except (OSError, ValueError):
        return False


def _is_whole(path: str, since: float) -> bool:
    try:
        return os.stat(path).st_mtime >= since and not markers.is_marked(path)
    except OSError:
        return False
