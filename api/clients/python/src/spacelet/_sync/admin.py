# Made by generate_sync.py from _async/admin.py. Edit that file.
"""Every key's sandboxes, for the first key and admin keys."""

from collections.abc import Generator

from .._request import Request
from ..models import SandboxSummary, State
from .session import Session


class AllSandboxes:
    def __init__(self, session: Session) -> None:
        self._session = session

    def list(
        self, *, key: str | None = None, state: State | None = None
    ) -> Generator[SandboxSummary, None, None]:
        request = Request("GET /v1/admin/sandboxes", query={"key": key, "state": state})
        return self._session.pages(request, SandboxSummary)

    def get(self, id: str) -> SandboxSummary:
        return SandboxSummary(self._session.call(Request("GET /v1/admin/sandboxes/{sandbox}", id)))

    def pause(self, id: str) -> SandboxSummary:
        request = Request("POST /v1/admin/sandboxes/{sandbox}/pause", id)
        return SandboxSummary(self._session.call(request))

    def remove(self, id: str) -> None:
        self._session.call(Request("DELETE /v1/admin/sandboxes/{sandbox}", id))
