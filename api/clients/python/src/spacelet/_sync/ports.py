# Made by generate_sync.py from _async/ports.py. Edit that file.
"""HTTP servers in a guest."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from .._request import Content, Request
from ..errors import ERRORS_BY_CODE, SpaceletError, error_from
from ..models import SandboxInfo
from .session import Session


class PortResponse(NamedTuple):
    status: int
    headers: dict[str, str]
    """By their names in lower case."""
    body: bytes


class Ports:
    def __init__(self, session: Session, info: SandboxInfo) -> None:
        self._session = session
        self._info = info

    def _path(self, port: int, path: str) -> str:
        return f"/v1/sandboxes/{self._info.id}/ports/{port:d}/{path.removeprefix('/')}"

    def url(self, port: int, path: str = "/") -> str:
        """A URL with the sandbox's token. Whoever has it can reach all the sandbox's ports."""
        if self._session.remote is None:
            raise SpaceletError("a private server has no URL; use ports.request instead")
        token = f"{'&' if '?' in path else '?'}spacelet_token={self._info.token}"
        return self._session.remote.name + self._path(port, path) + token

    def request(
        self,
        port: int,
        path: str = "/",
        *,
        method: str = "GET",
        headers: Mapping[str, str] | None = None,
        content: Content | None = None,
    ) -> PortResponse:
        """Sends one request, and returns the guest's response whatever its status."""
        request = Request(f"{method} {self._path(port, path)}", content=content)
        request.headers = {**(headers or {}), "Spacelet-Token": self._info.token}
        request.is_for_guest = True
        with self._session.send_once(request) as response:
            reply = PortResponse(response.status, response.headers(), response.read())
        if reply.headers.get("content-type") == "application/problem+json":
            raise_if_from_server(reply.body)
        return reply


def raise_if_from_server(document: bytes) -> None:
    """A guest's own program may answer with problem documents too."""
    try:
        error = error_from(json.loads(document))
    except (ValueError, KeyError, TypeError):
        return
    if error.code in ERRORS_BY_CODE:
        raise error
