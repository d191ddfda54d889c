"""How runs, processes and cells ended."""

import functools
import json
from binascii import a2b_base64
from typing import Any, Literal

from ._record import Record
from .errors import ProblemError

CellStatus = Literal["succeeded", "failed", "interrupted", "timed_out", "interpreter_died"]


def exact_bytes(text: str, base64: str | None) -> bytes:
    """The server adds base64 to output that is not UTF-8."""
    return text.encode() if base64 is None else a2b_base64(base64)


def join_lines(parts: list[str]) -> str:
    return "\n".join(part.removesuffix("\n") for part in parts if part)


class Denial(Record):
    """Connections that the sandbox could not make."""

    destination: str
    reason: str
    count: int
    unreachable: bool
    """Set if the policy allowed them, and they failed."""
    flag: str | None


def denial_notes(denied: list[Denial]) -> list[str]:
    return [f"[no connection to {denial.destination}: {denial.reason}]" for denial in denied]


class Ending(Record):
    status: Literal["exited", "signaled", "timed_out", "cpu_timed_out", "out_of_memory", "failed"]
    exit_code: int
    """As a shell gives it: 128 plus a signal's number, 124 for a timeout, 125 for `failed`."""

    @property
    def ok(self) -> bool:
        """Whether the program exited with 0."""
        return self.status == "exited" and self.exit_code == 0


class ExecResult(Ending):
    stdout: str
    stderr: str
    truncated: bool
    denied: list[Denial]

    @property
    def stdout_bytes(self) -> bytes:
        return exact_bytes(self.stdout, self.raw.get("stdout_base64"))

    @property
    def stderr_bytes(self) -> bytes:
        return exact_bytes(self.stderr, self.raw.get("stderr_base64"))

    @property
    def text(self) -> str:
        """The output and whatever went wrong, as one text for a person or a model."""
        notes = denial_notes(self.denied)
        if self.truncated:
            notes.append("[output was dropped]")
        if not self.ok:
            notes.append(f"[{self.status}, exit code {self.exit_code}]")
        return join_lines([self.stdout, self.stderr, *notes])

    def _repr_html_(self) -> str:
        from . import _notebook

        return _notebook.text(self.text)


class Timings(Record):
    clock: str
    restore_ms: float | None
    first_reply_ms: float | None
    first_result_ms: float | None


class RunUsage(Record):
    cpu_seconds: float | None
    peak_memory_bytes: int | None


class RunResult(ExecResult):
    usage: RunUsage
    timings: Timings
    skipped_files: list[str]
    """Those that match `outputs`, but are past the limit or are not plain readable files."""
    memory_ran_out: bool
    disk_full: bool
    error: str | None
    """The cause, if the status is `failed`."""
    console: str | None

    @functools.cached_property
    def files(self) -> dict[str, bytes]:
        """The new and changed files that match `outputs`. The guest chose their paths."""
        files = self.raw.get("files", ())
        return {file["path"]: a2b_base64(file["content_base64"]) for file in files}

    def _repr_html_(self) -> str:
        from . import _notebook

        pictures = [_notebook.picture_file(*file) for file in self.files.items()]
        return _notebook.text(self.text) + "".join(pictures)


class BatchItem:
    """What became of one run of a batch."""

    def __init__(self, index: int, outcome: RunResult | ProblemError) -> None:
        self.index = index
        """The run's place in the input, from 0."""
        self._outcome = outcome

    @property
    def problem(self) -> ProblemError | None:
        """Why the run could not be carried out. A program that fails has a result instead."""
        return self._outcome if isinstance(self._outcome, ProblemError) else None

    @property
    def result(self) -> RunResult:
        """Raises `problem` if there is one."""
        if isinstance(self._outcome, ProblemError):
            raise self._outcome
        return self._outcome

    @property
    def ok(self) -> bool:
        """Whether the program ran, and exited with 0."""
        return isinstance(self._outcome, RunResult) and self._outcome.ok

    def __repr__(self) -> str:
        return f"BatchItem({self.index}, {self._outcome!r})"


class Forms(dict[str, str]):
    """One value by media type. Text, JSON, XML and JavaScript are text, and all others base64."""

    @property
    def text(self) -> str | None:
        return self.get("text/plain")

    @property
    def html(self) -> str | None:
        """As the guest wrote it, with any scripts."""
        return self.get("text/html")

    @property
    def png(self) -> bytes | None:
        return a2b_base64(self["image/png"]) if "image/png" in self else None

    @property
    def json(self) -> Any:
        """The decoded value of a list or a dict, or None."""
        return json.loads(self.get("application/json", "null"))

    def _repr_html_(self) -> str:
        from . import _notebook

        return _notebook.forms(self)


class CellError(Record):
    """What a cell raised."""

    name: str
    value: str
    traceback: str


class CellResult(Record):
    id: int
    status: CellStatus
    number: int | None
    stdout: str
    stderr: str
    displays: list[Forms]
    """What it displayed, such as charts."""
    value: Forms | None
    """That of its last expression."""
    error: CellError | None
    truncated: bool
    denied: list[Denial]

    @property
    def ok(self) -> bool:
        return self.status == "succeeded"

    @property
    def text(self) -> str:
        """The output, the values and whatever went wrong, as one text for a person or a model."""
        values = [forms.text or "" for forms in self._values()]
        return join_lines([self.stdout, self.stderr, *values, *self._notes()])

    def _values(self) -> list[Forms]:
        return [*self.displays, self.value] if self.value else self.displays

    def _notes(self) -> list[str]:
        notes = denial_notes(self.denied)
        if self.error:
            notes.insert(0, self.error.traceback or f"{self.error.name}: {self.error.value}")
        if self.truncated:
            notes.append("[output was dropped]")
        if self.status not in ("succeeded", "failed"):
            notes.append(f"[{self.status}]")
        return notes

    def _repr_html_(self) -> str:
        from . import _notebook

        output = _notebook.text(join_lines([self.stdout, self.stderr]))
        values = [_notebook.forms(forms) for forms in self._values()]
        return "".join([output, *values, _notebook.text(join_lines(self._notes()))])
