"""Decides which outputs `--skip-existing` leaves alone."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from wavo.archive.backlog import scratch_table
from wavo.archive.origins import Origin, Recording, Standing
from wavo.archive.outputs import Outputs
from wavo.archive.report import Report, Reported, as_text
from wavo.archive.tasks import Found, Task
from wavo.fs import is_same_content
from wavo.output import markers

_SLACK_SECONDS = 2  # by which a copy's date may be rounded down


class Edited(NamedTuple):
    """An output that stays, since somebody has changed it."""

    path: str
    shortfall: str | None  # why it would have been made again


def with_done_marked(
    found: Iterable[Found], outputs: Outputs, report: Report, on_edited: Callable[[Edited], None]
) -> Iterator[Found]:
    """Puts each task's finished formats in `kept`."""
    with contextlib.closing(scratch_table("name TEXT UNIQUE, source TEXT, size INT, modified REAL")) as table:
        table.executemany("REPLACE INTO t VALUES (?, ?, ?, ?)", report.recordings())

        def reported(task: Task) -> Reported | None:
            row = table.execute("SELECT * FROM t WHERE name = ?", [as_text(task.name)]).fetchone()
            return Reported(*row) if row else None

        def is_done(task: Task, recording: Recording, output_format: str) -> bool:
            settings = outputs.settings_for(output_format)
            for origin in map(Origin, outputs.candidates(task, output_format)):
                standing = origin.standing(recording, settings)
                if standing == Standing.EDITED:
                    origin.drop_false_marker()
                    on_edited(Edited(origin.path, origin.shortfall(settings)))
                if standing in (Standing.CURRENT, Standing.EDITED):
                    return True
                if standing == Standing.UNRECORDED and not markers.is_marked(origin.path):
                    if outputs.sidecar or _seems_done(origin.path, task, reported(task)):
                        return True
                    for each in (origin, *outputs.other_formats(task)):
                        if not _seems_done(each.path, task, reported(task)):
                            each.disown()
            return False

        for item in found:
            if isinstance(item, Task):
                recording = Recording(item.source)
                item = item._replace(kept=tuple(each for each in item.formats if is_done(item, recording, each)))
            yield item


def _seems_done(path: str, task: Task, reported: Reported | None) -> bool:
    """For an output with no record, of which only its date and the report can tell."""
    done_since = task.modified
    if reported:
        if reported.size != task.size:
            return False
        if _is_another_file(reported.source, task.source):
            return is_same_content(Path(reported.source), Path(task.source))
        if task.modified < reported.modified - _SLACK_SECONDS:  # a copy is never older than its original
            return False
        if reported.modified == task.modified > time.time():  # a date in the future is a wrong clock's
            done_since = 0
    try:
        return os.stat(path).st_mtime >= done_since
    except OSError:
        return False


def _is_another_file(earlier: str, source: str) -> bool:
    """Whether the paths are two different files. If `earlier` is gone, the recording has only been moved."""
    try:
        return earlier != source and not os.path.samefile(earlier, source)
    except (OSError, ValueError):
        return False
