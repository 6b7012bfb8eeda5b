"""What goes to a worker, and what comes back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from wavo.notices import Notice


class Task(NamedTuple):
    source: str
    name: str  # of its outputs, under the output folder and without a format's extension
    formats: tuple[str, ...]
    size: int = 0  # bytes
    modified: float = 0.0
    kept: tuple[str, ...] = ()  # the formats that are done already, and may have been corrected since

    def clash_with(self, other: str) -> "Outcome":
        """It has no name, so that its line in the report does not take the place of the other's."""
        return Outcome(self._replace(name=""), error=f"{self.source}: its outputs would be those of {other}")


@dataclass(frozen=True)
class Outcome:
    task: Task
    outputs: list[str] = field(default_factory=list)
    duration: float | None = None
    notices: list[Notice] = field(default_factory=list)
    error: str | None = None
    unsaved: str = ""  # the text of outputs that could not be written


Found = Task | Outcome | str  # by a listing: a recording, a fault, or the path of something that is passed over
