"""Where a recording's transcripts go, and writing them."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path

from wavo.archive.tasks import Outcome, Task
from wavo.errors import OutputError
from wavo.fs import with_suffix_added
from wavo.output import markers
from wavo.output.transcript import Transcript
from wavo.saving import Style

_FATAL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # a disk that is full, over its quota or read-only


@dataclass(frozen=True, kw_only=True)
class Outputs:
    folder: Path
    skips_existing: bool  # --skip-existing, which also replaces an unedited partial output without a backup
    overwrite: bool  # whether any file is replaced without a backup
    style: Style

    def paths(self, task: Task) -> list[str]:
        folder, _, name = task.name.rpartition("/")
        return [os.path.join(self.folder, folder, with_suffix_added(name, f".{each}")) for each in task.formats]

    def save(self, task: Task, transcript: Transcript, error: str | None = None) -> Outcome:
        """Writes each format that is not done already. Raises only for an error that every other file would meet."""
        transcript = self.style.named(transcript, task.source)
        saved = []
        unsaved = ""  # the text of the outputs that could not be written
        for output_format, path in zip(task.formats, self.paths(task), strict=True):
            try:
                if output_format not in task.kept:
                    overwrite = self.overwrite or (self.skips_existing and markers.is_as_marked(Path(path)))
                    self.style.write(transcript, Path(path), output_format, overwrite)
                saved.append(path)
            except OutputError as fault:
                if getattr(fault.__cause__, "errno", None) in _FATAL_ERRNOS:
                    raise
                error = str(fault)
                unsaved += self.style.text(transcript, output_format)
        return Outcome(task, saved, round(transcript.duration, 3), transcript.notices, error, unsaved)
