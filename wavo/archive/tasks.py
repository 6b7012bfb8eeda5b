"""What goes to a worker, and what comes back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from wavo.notices import Notice

MOST_DEATHS = 3  # worker deaths before a file is given up: the first in a batch, and the others with the file alone


class Task(NamedTuple):
    """One recording to transcribe, and the outputs to make of it."""

    source: str  # the recording's path
    name: str  # the path of its outputs within the output folder, without the extension that each format adds
    formats: tuple[str, ...]
    size: int = 0  # bytes
    modified: float = 0.0  # the recording's modification time, as `os.stat` gives it
    kept: tuple[str, ...] = ()  # the formats that are done already, and may have been corrected since

    @property
    def is_descriptor(self) -> bool:
        """Whether the source is a file descriptor, as from the shell's `<(...)`, which other processes cannot open."""
        return self.source.startswith(("/dev/fd/", "/proc/self/"))

    def clash_with(self, other: str) -> "Outcome":
        """The failure if `other` has the same outputs. It has no name, so as not to replace `other` in the report."""
        return Outcome(self._replace(name=""), error=f"{self.source}: its outputs would be those of {other}")

    def given_up(self) -> "Outcome":
        return Outcome(self, error=f"{self.source}: its worker died {MOST_DEATHS} times, so it was passed over")


@dataclass(frozen=True)
class Outcome:
    """The result of one task, which becomes its line in the report."""

    task: Task
    outputs: list[str] = field(default_factory=list)  # the paths that were written, or kept
    duration: float | None = None  # seconds of audio
    notices: list[Notice] = field(default_factory=list)
    error: str | None = None
    unsaved: str = ""  # the text of outputs that could not be written
    is_stopped: bool = False  # whether the error is only that the run was stopped


Found = Task | Outcome | str  # what a listing yields: a recording, a failure, or a path that is passed over
