"""Where a recording's transcripts go, and writing them."""

import errno
import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from wavo.archive.origins import Origin, Recording
from wavo.archive.tasks import Outcome, Task
from wavo.errors import OutputError, warn
from wavo.fs import set_aside, with_suffix_added, writing
from wavo.languages import AUTO, ENGLISH, NAMES, language_code
from wavo.output.transcript import Transcript
from wavo.output.writers import DOCUMENT_FORMATS, OUTPUT_FORMATS
from wavo.saving import Style

_FATAL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # a disk that is full, over its quota or read-only
# As in ep1.en.sdh.srt. Forced subtitles are left out, since they have only some of the words.
_TAGGED = re.compile(r"(.*?)\.([\w-]+)(?:\.(?:sdh|cc|hi|default))?\.(\w+)")


@dataclass(frozen=True, kw_only=True)
class Outputs:
    folder: Path
    style: Style
    settings: Mapping[str, Any]  # the model, and the options that change a transcript
    skips_existing: bool = False  # which also replaces an unedited partial output without a backup
    overwrite: bool = False  # whether any unedited file is replaced without a backup
    sidecar: Literal["plain", "language"] | None = None  # names that media players look for: ep1.srt, or ep1.en.srt

    def path(self, task: Task, output_format: str, language: str | None = None) -> str:
        folder, _, name = task.name.rpartition("/")
        tag = f".{language}" if self.sidecar == "language" and language in NAMES else ""
        return os.path.join(self.folder, folder, with_suffix_added(name, f"{tag}.{output_format}"))

    def candidates(self, task: Task, output_format: str) -> list[str]:
        """The paths at which an earlier run, or for a sidecar anybody, may have put this output."""
        path = self.path(task, output_format)
        if not self.sidecar:
            return [path]
        folder = os.path.dirname(path)
        wanted = [ENGLISH] if self.settings["task"] == "translate" else self.settings["language"].split(",")
        tagged = _tagged_files(folder).get(os.path.basename(path), [])
        return [os.path.join(folder, name) for code, name in tagged if code in wanted or AUTO in wanted] + [path]

    def kept_path(self, task: Task, output_format: str) -> str:
        *tagged, plain = self.candidates(task, output_format)
        return tagged[0] if tagged and not os.path.exists(plain) else plain

    def settings_for(self, output_format: str) -> dict[str, Any]:
        return {**self.settings, **self.style.settings_for(output_format)}

    def save(self, task: Task, recording: Recording, transcript: Transcript, error: str | None = None) -> Outcome:
        """Writes each format that is not done already. Raises only for an error that every other file would meet."""
        transcript = self.style.named(transcript, task.source)
        saved = []
        unsaved = ""  # the text of the outputs that could not be written
        for output_format in task.formats:
            try:
                if output_format in task.kept:
                    path = self.kept_path(task, output_format)
                else:
                    path = self.path(task, output_format, transcript.language)
                    self.write(recording, transcript, Path(path), output_format, self.overwrite)
                    if self.sidecar and not transcript.partial:
                        self._retire_sidecars(task, recording, output_format, path)
                saved.append(path)
            except OutputError as fault:
                if getattr(fault.__cause__, "errno", None) in _FATAL_ERRNOS:
                    raise
                error = str(fault)
                unsaved += self.style.text(transcript, output_format)
        self.warn_of_strays(task, recording)
        return Outcome(task, saved, round(transcript.duration, 3), transcript.notices, error, unsaved)

    def write(
        self, recording: Recording, transcript: Transcript, path: Path, output_format: str, overwrite: bool
    ) -> None:
        settings = self.settings_for(output_format)
        if any(notice.remedy == {"language": AUTO} for notice in transcript.notices):
            # A second model that was named has failed to load, so the output is not done until that has read it.
            settings["model"] = settings["model"].partition(", ")[0]
        Origin(str(path)).write(
            self.style.encoded(transcript, output_format),
            recording,
            settings,
            is_partial=transcript.partial,
            overwrite=overwrite,
            is_resuming=self.skips_existing,
        )

    def _retire_sidecars(self, task: Task, recording: Recording, output_format: str, successor: str) -> None:
        """A player would still offer wavo's earlier subtitles, if the new ones are named for another language."""
        plain = self.path(task, output_format)
        folder, name = os.path.split(plain)
        tagged = {os.path.join(folder, each) for _, each in _tagged_files(folder).get(name, [])}
        for path in map(Path, {plain, *tagged} - {successor}):
            with writing(path):
                if Origin(str(path)).is_superseded_by(recording, self.settings) and (backup := set_aside(path)):
                    warn(f"{path} gives way to {os.path.basename(successor)}, and is kept as {backup}")

    def other_formats(self, task: Task) -> list[Origin]:
        paths = (self.path(task, each) for each in OUTPUT_FORMATS + DOCUMENT_FORMATS if each not in task.formats)
        return [Origin(path) for path in paths if os.path.isfile(path)]

    def warn_of_strays(self, task: Task, recording: Recording) -> None:
        for origin in self.other_formats(task):
            if origin.is_of_another(recording):
                warn(f"{origin.path} is of another recording than {task.source}; add its format to -f to make it again")


@functools.lru_cache(maxsize=1)  # a listing goes folder by folder
def _tagged_files(folder: str) -> dict[str, list[tuple[str, str]]]:
    """The language and name of each file such as ep1.en.srt, by its name without the language."""
    found: dict[str, list[tuple[str, str]]] = {}
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        if (parts := _TAGGED.fullmatch(name)) and (code := language_code(parts[2])) in NAMES:
            found.setdefault(f"{parts[1]}.{parts[3]}", []).append((code, name))
    return found
