"""Which of a recording's outputs are done already. The files decide; the report only tells whose they are."""

import contextlib
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator

from wavo.archive.outputs import Outputs
from wavo.archive.report import Report, as_text
from wavo.archive.scratch import scratch_table
from wavo.archive.tasks import Found, Outcome, Task
from wavo.output import markers


def with_done_marked(found: Iterable[Found], outputs: Outputs, report: Report) -> Iterator[Found]:
    with contextlib.closing(scratch_table("name TEXT UNIQUE, source TEXT, size INT, modified REAL")) as origins:
        origins.executemany("REPLACE INTO t VALUES (?, ?, ?, ?)", report.origins())
        for item in found:
            yield _marked(item, outputs, origins) if isinstance(item, Task) else item


def _marked(task: Task, outputs: Outputs, origins: sqlite3.Connection) -> Task | Outcome:
    """A recorder's clock may be wrong either way, so its dates count only where the report knows no better."""
    paths, done_since = outputs.paths(task), task.modified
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
