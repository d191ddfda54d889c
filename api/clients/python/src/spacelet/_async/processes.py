"""Processes and terminals that outlive the call that starts them."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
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


async def collect(stream: AsyncGenerator[Event, None]) -> Collector:
    collector = Collector()
    async with aclosing(stream):
        async for event in stream:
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

    def events(self, position: int | None = None) -> AsyncGenerator[Event, None]:
        """Its output from the start or from `position`, and then `Ended`."""
        request = Request(
            "GET /v1/sandboxes/{sandbox}/processes/{process}/events",
            *self._ids,
            query={"position": position},
        )
        return self._session.events(request, Ended)

    async def wait(self) -> ExecResult:
        """If the wait is interrupted, the process goes on."""
        return (await collect(self.events())).exec_result()

    async def poll(self) -> Ending | None:
        """How it ended, or None while it runs."""
        request = Request("GET /v1/sandboxes/{sandbox}/processes/{process}", *self._ids)
        ended = (await self._session.call(request)).get("ended")
        return Ending(ended) if ended else None

    async def write(self, content: Content = b"", *, close: bool = False) -> None:
        """It needs `open_input` or a `terminal`. On a terminal, `close` types Ctrl-D."""
        request = Request(
            "POST /v1/sandboxes/{sandbox}/processes/{process}/input",
            *self._ids,
            query={"close": "true" if close else None},
            content=content,
        )
        await self._session.call(request)

    async def signal(self, signal: int) -> None:
        """Sends a signal, by Linux's number, to its group."""
        request = Request(
            "POST /v1/sandboxes/{sandbox}/processes/{process}/signal",
            *self._ids,
            json={"signal": signal},
        )
        await self._session.call(request)

    async def resize(self, columns: int, rows: int) -> None:
        request = Request(
            "POST /v1/sandboxes/{sandbox}/processes/{process}/resize",
            *self._ids,
            json={"columns": columns, "rows": rows},
        )
        await self._session.call(request)

    async def kill(self) -> None:
        """Kills it and all that it started."""
        request = Request("DELETE /v1/sandboxes/{sandbox}/processes/{process}", *self._ids)
        await self._session.call(request)


class Processes:
    def __init__(self, session: Session, sandbox: str) -> None:
        self._session = session
        self._sandbox = sandbox

    async def start(
        self, command: str | Sequence[str], **options: Unpack[ProcessOptions]
    ) -> Process:
        """A string runs in `sh`."""
        body = _bodies.process(command, options)
        request = Request("POST /v1/sandboxes/{sandbox}/processes", self._sandbox, json=body)
        return await runtime.undo_if_interrupted(lambda: self._process(request), Process.kill)

    async def get(self, id: int) -> Process:
        request = Request("GET /v1/sandboxes/{sandbox}/processes/{process}", self._sandbox, id)
        return await self._process(request)

    def list(self) -> AsyncGenerator[ProcessInfo, None]:
        """Those that are running."""
        request = Request("GET /v1/sandboxes/{sandbox}/processes", self._sandbox)
        return self._session.pages(request, ProcessInfo)

    async def _process(self, request: Request) -> Process:
        process = await self._session.call(request)
        return Process(self._session, self._sandbox, process["id"], process["pid"])
