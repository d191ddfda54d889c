# Made by generate_sync.py from _async/sandbox.py. Edit that file.
"""A sandbox that lasts over many calls."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from .. import _bodies
from .._request import Request
from ..errors import NotFoundError, ProblemError, SpaceletError
from ..events import Ended, Event, Finished
from ..models import AuditEvent, Language, SandboxInfo, Snapshot, State, Usage
from ..options import CellOptions, PolicyOptions, ProcessOptions, SandboxOptions
from ..results import CellResult, ExecResult
from . import runtime
from .contexts import Contexts
from .files import Files
from .ports import Ports
from .processes import Processes, collect
from .session import Session, default_session

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Sandbox(runtime.Startable):
    """Starts a sandbox. As a context manager, it is removed at the end.

    Otherwise it lasts until `remove` or its timeout. By default that is 5 minutes, or 24 hours
    on a private server.
    """

    def __init__(self, **options: Unpack[SandboxOptions]) -> None:
        self._session = default_session()
        self._creation = creation_request(options)
        self._info: SandboxInfo | None = None
        self._start_if_blocking()

    @staticmethod
    def connect(id: str) -> Sandbox:
        """A sandbox that exists already."""
        return Sandboxes(default_session()).get(id)

    @classmethod
    def _described(cls, session: Session, description: dict[str, Any]) -> Sandbox:
        sandbox = cls.__new__(cls)
        sandbox._session = session
        sandbox._adopt(SandboxInfo(description))
        return sandbox

    def _start(self) -> None:
        if self._info is None:
            self._adopt((create(self._session, self._creation)).info)

    def _adopt(self, info: SandboxInfo) -> None:
        self._info = info
        self._contexts = Contexts(self._session, info.id)

    def __enter__(self) -> Sandbox:
        self._start()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is None:
            self.remove()
        else:
            runtime.clean_up(self.remove)

    def __repr__(self) -> str:
        return f"Sandbox(id={self.id!r})" if self._info else "Sandbox(not started)"

    @property
    def info(self) -> SandboxInfo:
        """Its description as last seen. `refresh` fetches a new one."""
        if self._info is None:
            raise SpaceletError("the sandbox has not started, since it was not awaited or entered")
        return self._info

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def files(self) -> Files:
        return Files(self._session, self.id)

    @property
    def processes(self) -> Processes:
        return Processes(self._session, self.id)

    @property
    def contexts(self) -> Contexts:
        _ = self.info
        return self._contexts

    @property
    def ports(self) -> Ports:
        return Ports(self._session, self.info)

    def exec(self, command: str | Sequence[str], **options: Unpack[ProcessOptions]) -> ExecResult:
        """Runs a process to its end. A string runs in `sh`. An interrupted call kills it."""
        return ExecResult(self._session.call(self._exec_request(command, options)))

    def stream_exec(
        self, command: str | Sequence[str], **options: Unpack[ProcessOptions]
    ) -> Generator[Event, None, None]:
        """Like `exec`, but yields the output as it comes, and then `Ended`."""
        return self._session.events(self._exec_request(command, options), Ended)

    def _exec_request(self, command: str | Sequence[str], options: ProcessOptions) -> Request:
        body = _bodies.process(command, options)
        return Request("POST /v1/sandboxes/{sandbox}/exec", self.id, json=body)

    def run_code(
        self, code: str, *, language: Language = "python", **options: Unpack[CellOptions]
    ) -> CellResult:
        """Runs a cell, as in a notebook. Its variables stay for the next."""
        return (collect(self.stream_code(code, language=language, **options))).cell_result()

    def stream_code(
        self, code: str, *, language: Language = "python", **options: Unpack[CellOptions]
    ) -> Generator[Event, None, None]:
        """Like `run_code`, but yields the events as they come, up to `Finished`."""
        context = self.contexts.default(language)
        try:
            with closing(context.stream(code, **options)) as stream:
                for event in stream:
                    if isinstance(event, Finished) and event.status == "interpreter_died":
                        self.contexts._forget_defaults()
                    yield event
        except ProblemError:
            # The context may have been closed, or lost with its guest.
            self.contexts._forget_defaults()
            raise

    def fork(self, count: int = 1, *, timeout_seconds: float | None = None) -> list[Sandbox]:
        """Starts copies with its memory, processes and files. They don't end when it does."""
        body = {"count": count, "timeout_seconds": timeout_seconds}
        request = Request("POST /v1/sandboxes/{sandbox}/fork", self.id, json=body, idempotent=True)

        def send() -> list[Sandbox]:
            described = (self._session.call(request))["items"]
            return [Sandbox._described(self._session, item) for item in described]

        def remove_all(forks: list[Sandbox]) -> None:
            for fork in forks:
                fork.remove()

        forks = runtime.undo_if_interrupted(send, remove_all)
        for fork in forks:
            fork.contexts._created.update(self.contexts._created)
        return forks

    def snapshot(self, name: str | None = None) -> Snapshot:
        """Saves a copy. Pass its id or name as a `template`, or to `rollback`."""
        request = Request(
            "POST /v1/sandboxes/{sandbox}/snapshots", self.id, json={"name": name}, idempotent=True
        )
        return Snapshot(self._session.call(request))

    def rollback(self, snapshot: str | None = None) -> SandboxInfo:
        """Goes back to one of its snapshots, by default the latest."""
        body = {"snapshot": snapshot}
        self.contexts._forget_defaults()
        return self._update(Request("POST /v1/sandboxes/{sandbox}/rollback", self.id, json=body))

    def pause(self) -> SandboxInfo:
        return self._update(Request("POST /v1/sandboxes/{sandbox}/pause", self.id))

    def resume(
        self, *, timeout_seconds: float | None = None, recover: bool = False, rollback: bool = False
    ) -> SandboxInfo:
        """A lost sandbox needs `recover`, to boot on its disk, or `rollback`, for its last save."""
        body = {"timeout_seconds": timeout_seconds, "recover": recover, "rollback": rollback}
        self.contexts._forget_defaults()
        return self._update(Request("POST /v1/sandboxes/{sandbox}/resume", self.id, json=body))

    def refresh(self) -> SandboxInfo:
        return self._update(Request("GET /v1/sandboxes/{sandbox}", self.id))

    def update(
        self, *, timeout_seconds: float | None = None, retention_seconds: float | None = None
    ) -> SandboxInfo:
        """A new timeout counts from now."""
        body = {"timeout_seconds": timeout_seconds, "retention_seconds": retention_seconds}
        return self._update(Request("PATCH /v1/sandboxes/{sandbox}", self.id, json=body))

    def set_policy(self, **policy: Unpack[PolicyOptions]) -> SandboxInfo:
        """Replaces the whole network policy."""
        body = _bodies.policy(policy)
        return self._update(Request("PUT /v1/sandboxes/{sandbox}/policy", self.id, json=body))

    def _update(self, request: Request) -> SandboxInfo:
        self._info = SandboxInfo(self._session.call(request))
        return self._info

    def usage(self) -> Usage:
        request = Request("GET /v1/sandboxes/{sandbox}/usage", self.id)
        return Usage(self._session.call(request))

    def audit(self) -> Generator[AuditEvent, None, None]:
        """Its latest 1,000 network events, oldest first."""
        request = Request("GET /v1/sandboxes/{sandbox}/audit", self.id)
        return self._session.pages(request, AuditEvent)

    def remove(self) -> None:
        """Ends it, and deletes all but its snapshots. It may be gone already."""
        request = Request("DELETE /v1/sandboxes/{sandbox}", self.id)
        request.is_repeatable = True
        with contextlib.suppress(NotFoundError):
            self._session.call(request)


def creation_request(options: SandboxOptions) -> Request:
    return Request("POST /v1/sandboxes", json=_bodies.sandbox(options), idempotent=True)


def create(session: Session, request: Request) -> Sandbox:
    def send() -> Sandbox:
        return Sandbox._described(session, session.call(request))

    return runtime.undo_if_interrupted(send, Sandbox.remove)


class Sandboxes:
    def __init__(self, session: Session) -> None:
        self._session = session

    def create(self, **options: Unpack[SandboxOptions]) -> Sandbox:
        return create(self._session, creation_request(options))

    def get(self, id: str) -> Sandbox:
        request = Request("GET /v1/sandboxes/{sandbox}", id)
        return Sandbox._described(self._session, self._session.call(request))

    def list(self, state: State | None = None) -> Generator[Sandbox, None, None]:
        request = Request("GET /v1/sandboxes", query={"state": state})
        return self._session.pages(request, lambda item: Sandbox._described(self._session, item))
