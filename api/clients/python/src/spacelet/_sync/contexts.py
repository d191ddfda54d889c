# Made by generate_sync.py from _async/contexts.py. Edit that file.
"""Interpreters that keep their state between cells."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from typing import TYPE_CHECKING

from .. import _bodies
from .._request import Request
from ..errors import ConnectionFailedError, ProblemError
from ..events import Event, Finished, Started
from ..models import ContextInfo, Language
from ..options import CellOptions
from ..results import CellResult
from . import runtime
from .processes import collect
from .response import Response
from .session import Session, next_event

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Cell:
    """A cell that goes on whether or not anything follows it."""

    def __init__(self, session: Session, sandbox: str, id: int) -> None:
        self.id = id
        self._session = session
        self._ids = (sandbox, id)

    def events(self, position: int | None = None) -> Generator[Event, None, None]:
        """Its events from the start or from `position`, up to `Finished`."""
        request = Request(
            "GET /v1/sandboxes/{sandbox}/cells/{cell}/events",
            *self._ids,
            query={"position": position},
        )
        return self._session.events(request, Finished)

    def wait(self) -> CellResult:
        collector = collect(self.events())
        collector.add(Started({"id": self.id}))
        return collector.cell_result()

    def interrupt(self) -> None:
        """Interrupts it, or cancels it if it is queued."""
        request = Request("POST /v1/sandboxes/{sandbox}/cells/{cell}/interrupt", *self._ids)
        self._session.call(request)


class Context:
    def __init__(self, session: Session, sandbox: str, id: int) -> None:
        self.id = id
        self._session = session
        self._sandbox = sandbox
        self._ids = (sandbox, id)

    def __repr__(self) -> str:
        return f"Context(id={self.id})"

    def run(self, code: str, **options: Unpack[CellOptions]) -> CellResult:
        """Runs a cell. If the call is interrupted, so is the cell, and the state is kept."""
        # Only a stream gives the cell's id in time to interrupt it.
        return (collect(self.stream(code, **options))).cell_result()

    def stream(self, code: str, **options: Unpack[CellOptions]) -> Generator[Event, None, None]:
        """Yields a cell's events. Closing the iterator before `Finished` interrupts the cell."""
        submitted = self._submit(code, options)
        response, started = submitted
        event: Event | None = started
        try:
            while event and not isinstance(event, Finished):
                yield event
                event = next_event(response, Finished)
        except ProblemError:
            # The cell goes on when a paused sandbox resumes, and a request could resume it.
            response.close()
            raise
        except BaseException:
            runtime.clean_up(lambda: self._abandon(submitted))
            raise
        if event:
            yield event

    def submit(self, code: str, **options: Unpack[CellOptions]) -> Cell:
        """Queues a cell, and doesn't wait for it."""
        response, started = self._submit(code, options)
        response.close()
        return Cell(self._session, self._sandbox, started.id)

    def _submit(self, code: str, options: CellOptions) -> tuple[Response, Started]:
        body = _bodies.cell(code, options)
        request = Request(
            "POST /v1/sandboxes/{sandbox}/contexts/{context}/cells", *self._ids, json=body
        )

        def send() -> tuple[Response, Started]:
            response = self._session.open_stream(request)
            while event := next_event(response, None):
                if isinstance(event, Started):
                    return response, event
            raise ConnectionFailedError("the stream ended before the cell had an id")

        return runtime.undo_if_interrupted(send, self._abandon)

    def _abandon(self, submitted: tuple[Response, Started]) -> None:
        response, started = submitted
        response.close()
        Cell(self._session, self._sandbox, started.id).interrupt()

    def interrupt(self) -> None:
        """Interrupts whichever cell is running."""
        request = Request("POST /v1/sandboxes/{sandbox}/contexts/{context}/interrupt", *self._ids)
        self._session.call(request)

    def restart(self) -> None:
        """Gives it a new interpreter, with none of the state."""
        request = Request("POST /v1/sandboxes/{sandbox}/contexts/{context}/restart", *self._ids)
        self._session.call(request)

    def close(self) -> None:
        """Ends it, and kills all that it started."""
        request = Request("DELETE /v1/sandboxes/{sandbox}/contexts/{context}", *self._ids)
        self._session.call(request)


class Contexts:
    def __init__(self, session: Session, sandbox: str) -> None:
        self._session = session
        self._sandbox = sandbox
        self._lock = runtime.Lock()
        self._defaults: dict[str, Context] = {}
        self._created: set[int] = set()

    def create(
        self,
        language: Language = "python",
        *,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        folder: str | None = None,
    ) -> Context:
        """Starts a context apart from the one that `run_code` uses."""
        with self._lock:
            context = self._create(language, env, user, folder)
            self._created.add(context.id)
        return context

    def get(self, id: int) -> Context:
        return Context(self._session, self._sandbox, id)

    def cell(self, id: int) -> Cell:
        return Cell(self._session, self._sandbox, id)

    def list(self) -> Generator[ContextInfo, None, None]:
        request = Request("GET /v1/sandboxes/{sandbox}/contexts", self._sandbox)
        return self._session.pages(request, ContextInfo)

    def default(self, language: Language = "python") -> Context:
        """The context that `run_code` uses.

        It is the oldest of that language that didn't come from this object's `create`. So the
        state carries over into forks and snapshots, and to whoever connects later.
        """
        with self._lock:
            if language not in self._defaults:
                self._defaults[language] = self._find_or_create(language)
            return self._defaults[language]

    def _forget_defaults(self) -> None:
        self._defaults = {}

    def _find_or_create(self, language: Language) -> Context:
        for info in [info for info in self.list() if info.language == language]:
            if info.id not in self._created:
                context = self.get(info.id)
                if not info.alive:
                    context.restart()
                return context
        context = self._create(language, None, None, None)
        # After a rollback, an id can come again.
        self._created.discard(context.id)
        return context

    def _create(
        self, language: str, env: Mapping[str, str] | None, user: str | None, folder: str | None
    ) -> Context:
        body = {"language": language, "env": env, "user": user, "folder": folder}
        request = Request("POST /v1/sandboxes/{sandbox}/contexts", self._sandbox, json=body)
        return self.get((self._session.call(request))["id"])
