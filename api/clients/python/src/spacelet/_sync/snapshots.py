# Made by generate_sync.py from _async/snapshots.py. Edit that file.
"""Saved copies of sandboxes."""

from collections.abc import Generator

from .._request import Request
from ..models import Snapshot
from .session import Session


class Snapshots:
    """A snapshot is named by its id or its name. `Sandbox.snapshot` takes one."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def list(self) -> Generator[Snapshot, None, None]:
        return self._session.pages(Request("GET /v1/snapshots"), Snapshot)

    def get(self, snapshot: str) -> Snapshot:
        return Snapshot(self._session.call(Request("GET /v1/snapshots/{snapshot}", snapshot)))

    def remove(self, snapshot: str) -> None:
        self._session.call(Request("DELETE /v1/snapshots/{snapshot}", snapshot))
