"""Saved copies of sandboxes."""

from collections.abc import AsyncGenerator

from .._request import Request
from ..models import Snapshot
from .session import Session


class Snapshots:
    """A snapshot is named by its id or its name. `Sandbox.snapshot` takes one."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def list(self) -> AsyncGenerator[Snapshot, None]:
        return self._session.pages(Request("GET /v1/snapshots"), Snapshot)

    async def get(self, snapshot: str) -> Snapshot:
        return Snapshot(await self._session.call(Request("GET /v1/snapshots/{snapshot}", snapshot)))

    async def remove(self, snapshot: str) -> None:
        await self._session.call(Request("DELETE /v1/snapshots/{snapshot}", snapshot))
