# Made by generate_sync.py from _async/processes.py. Edit that file.
"""Processes and terminals that outlive the call that starts them."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from .. import _bodies
from .._collecting import Collector
from .._request import Content, Request
from ..events import Ended, Event
from ..models import ProcessInfo
from ..options import ProcessOptions
from ..results import Ending, ExecResult
from . import runtime
from .session import Session

if TYPE_CHECKING:
    from typing_extensions import Unpack


def collect(stream: Generator[Event, None, None]) -> Collector:
    collector = Collector()
    with closing(stream):
        for event in stream:
            collector.add(event)
    return collector


class Process:
    def __init__(self, session: Session, sandbox: str, id: int, pid: int) -> None:
        self.id = id
        self.pid = pid
        """Its number in the guest."""
        self._session = session
        self._ids = (sandbox, id)

    def __repr__(self) -> str:
        return f"Process(id={self.id}, pid={self.pid})"

    def events(self, position: int | None = None) -> Generator[Event, None, None]:
        """Its output from the start or from `position`, and then `Ended`."""
        request = Request(
            "GET /v1/sandboxes/{sandbox}/processes/{process}/events",
            *self._ids,
            query={"position": position},
        )
        return self._session.events(request, Ended)

    def wait(self) -> ExecResult:
        """If the wait is interrupted, the process goes on."""
        return (collect(self.events())).exec_result()

    def poll(self) -> Ending | None:
        """How it ended, or None while it runs."""
        request = Request("GET /v1/sandboxes/{sandbox}/processes/{process}", *self._ids)
        ended = (self._session.call(request)).get("ended")
        return Ending(ended) if ended else None

    def write(self, content: Content = b"", *, close: bool = False) -> None:
        """It needs `open_input` or a `terminal`. On a terminal, `close` types Ctrl-D."""
        request = Request(
            "POST /v1/sandboxes/{sandbox}/processes/{process}/input",
            *self._ids,
            query={"close": "true" if close else None},
            content=content,
        )
        self._session.call(request)

    def signal(self, signal: int) -> None:
        """Sends a signal, by Linux's number, to its group."""
        request = Request(
            "POST /v1/sandboxes/{sandbox}/processes/{process}/signal",
            *self._ids,
            json={"signal": signal},
        )
        self._session.call(request)

    def resize(self, columns: int, rows: int) -> None:
        request = Request(
            "POST /v1/sandboxes/{sandbox}/processes/{process}/resize",
            *self._ids,
            json={"columns": columns, "rows": rows},
        )
        self._session.call(request)

    def kill(self) -> None:
        """Kills it and all that it started."""
        request = Request("DELETE /v1/sandboxes/{sandbox}/processes/{process}", *self._ids)
        self._session.call(request)


class Processes:
    def __init__(self, session: Session, sandbox: str) -> None:
        self._session = session
        self._sandbox = sandbox

    def start(self, command: str | Sequence[str], **options: Unpack[ProcessOptions]) -> Process:
        """A string runs in `sh`."""
        body = _bodies.process(command, options)
        request = Request("POST /v1/sandboxes/{sandbox}/processes", self._sandbox, json=body)
        return runtime.undo_if_interrupted(lambda: self._process(request), Process.kill)

    def get(self, id: int) -> Process:
        request = Request("GET /v1/sandboxes/{sandbox}/processes/{process}", self._sandbox, id)
        return self._process(request)

    def list(self) -> Generator[ProcessInfo, None, None]:
        """Those that are running."""
        request = Request("GET /v1/sandboxes/{sandbox}/processes", self._sandbox)
        return self._session.pages(request, ProcessInfo)

    def _process(self, request: Request) -> Process:
        process = self._session.call(request)
        return Process(self._session, self._sandbox, process["id"], process["pid"])
