"""What goes to a worker, and what comes back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from wavo.notices import Notice

MOST_DEATHS = 3  # of a file's workers: the first in a batch, and the others alone


class Task(NamedTuple):
    source: str
    name: str  # of its outputs, under the output folder and without a format's extension
    formats: tuple[str, ...]
    size: int = 0  # bytes
    modified: float = 0.0
    kept: tuple[str, ...] = ()  # the formats that are done already, and may have been corrected since

    @property
    def is_descriptor(self) -> bool:
        """As the shell's `<(...)` gives. In another process, its path means another file or none."""
        return self.source.startswith(("/dev/fd/", "/proc/self/"))

    def clash_with(self, other: str) -> "Outcome":
        """It has no name, so that its line in the report does not take the place of the other's."""
        return Outcome(self._replace(name=""), error=f"{self.source}: its outputs would be those of {other}")

    def given_up(self) -> "Outcome":
        return Outcome(self, error=f"{self.source}: its worker died {MOST_DEATHS} times, so it was passed over")


@dataclass(frozen=True)
class Outcome:
    task: Task
    outputs: list[str] = field(default_factory=list)
    duration: float | None = None
    notices: list[Notice] = field(default_factory=list)
    error: str | None = None
    unsaved: str = ""  # the text of outputs that could not be written


Found = Task | Outcome | str  # by a listing: a recording, a fault, or the path of something that is passed over
