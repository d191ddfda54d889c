"""What streams yield. An event of a type that this version doesn't know is a plain `Event`."""

from typing import Any, Literal

from ._record import Record
from .errors import error_from
from .results import CellError, CellStatus, Denial, Ending, Forms, RunResult, exact_bytes


class Event(Record):
    type: str
    position: int | None
    """Pass it to `events` to get just the events after this one."""


class Started(Event):
    id: int
    """That of the process or the cell."""


class Output(Event):
    text: str

    @property
    def data(self) -> bytes:
        return exact_bytes(self.text, self.raw.get("base64"))


class Stdout(Output):
    pass


class Stderr(Output):
    pass


class Missed(Event):
    """Events were dropped here, because too many came while nothing read them."""


class Ended(Event, Ending):
    """The last event of a process."""

    denied: list[Denial]


class Result(Event, RunResult):
    """The last event of a run. Its output came in the events before."""


class Began(Event):
    number: int


class Display(Event):
    forms: Forms


class Value(Event):
    forms: Forms


class Error(Event, CellError):
    """What the cell raised."""


class Finished(Event):
    """The last event of a cell."""

    status: CellStatus
    denied: list[Denial]


class Changed(Event):
    change: Literal["created", "written", "removed", "moved_away", "attributes_changed"]
    path: str
    """Relative to the watched directory."""


class Log(Event):
    """One line of a build's log."""

    text: str


class Built(Event):
    """The last event of a build that succeeded."""


EVENTS_BY_TYPE: dict[str, type[Event]] = {
    "began": Began,
    "built": Built,
    "changed": Changed,
    "display": Display,
    "ended": Ended,
    "error": Error,
    "finished": Finished,
    "log": Log,
    "missed": Missed,
    "result": Result,
    "started": Started,
    "stderr": Stderr,
    "stdout": Stdout,
    "value": Value,
}


def event_from(line: dict[str, Any]) -> Event:
    """Raises if the line is a problem."""
    if line["type"] == "problem":
        raise error_from(line)
    return EVENTS_BY_TYPE.get(line["type"], Event)(line)
