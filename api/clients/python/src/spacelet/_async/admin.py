"""Every key's sandboxes, for the first key and admin keys."""

from collections.abc import AsyncGenerator

from .._request import Request
from ..models import SandboxSummary, State
from .session import Session


class AllSandboxes:
    def __init__(self, session: Session) -> None:
        self._session = session

    def list(
        self, *, key: str | None = None, state: State | None = None
    ) -> AsyncGenerator[SandboxSummary, None]:
        request = Request("GET /v1/admin/sandboxes", query={"key": key, "state": state})
        return self._session.pages(request, SandboxSummary)

    async def get(self, id: str) -> SandboxSummary:
        return SandboxSummary(
            await self._session.call(Request("GET /v1/admin/sandboxes/{sandbox}", id))
        )

    async def pause(self, id: str) -> SandboxSummary:
        request = Request("POST /v1/admin/sandboxes/{sandbox}/pause", id)
        return SandboxSummary(await self._session.call(request))

    async def remove(self, id: str) -> None:
        await self._session.call(Request("DELETE /v1/admin/sandboxes/{sandbox}", id))
