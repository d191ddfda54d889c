# Made by generate_sync.py from _async/files.py. Edit that file.
"""A sandbox's files."""

from __future__ import annotations

import contextlib
from collections.abc import Generator

from .._request import Content, Request
from ..errors import LostError, NotFoundError, PausedError
from ..events import Event
from ..models import FileInfo
from .session import Session


class Watch:
    """The changes in a directory since it began. As a context manager, it stops at the end."""

    def __init__(self, session: Session, sandbox: str, id: int) -> None:
        self.id = id
        self._session = session
        self._ids = (sandbox, id)

    def events(self, position: int | None = None) -> Generator[Event, None, None]:
        request = Request(
            "GET /v1/sandboxes/{sandbox}/watches/{watch}/events",
            *self._ids,
            query={"position": position},
        )
        return self._session.events(request, None)

    def stop(self) -> None:
        request = Request("DELETE /v1/sandboxes/{sandbox}/watches/{watch}", *self._ids)
        self._session.call(request)

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(NotFoundError, PausedError, LostError):
            self.stop()


class Files:
    """A relative path starts at the home of `user`, whose rights apply."""

    def __init__(self, session: Session, sandbox: str) -> None:
        self._session = session
        self._sandbox = sandbox

    def _read_request(self, path: str, user: str | None) -> Request:
        query = {"path": path, "user": user}
        return Request("GET /v1/sandboxes/{sandbox}/files", self._sandbox, query=query)

    def read(self, path: str, *, user: str | None = None) -> bytes:
        return self._session.read(self._read_request(path, user))

    def read_text(self, path: str, *, user: str | None = None) -> str:
        return (self.read(path, user=user)).decode()

    def read_chunks(self, path: str, *, user: str | None = None) -> Generator[bytes, None, None]:
        """For a file that need not fit in memory."""
        return self._session.chunks(self._read_request(path, user))

    def write(self, path: str, content: Content, *, user: str | None = None) -> FileInfo:
        """Writes text, bytes or an open binary file, whole or not at all. It makes the parents."""
        query = {"path": path, "user": user}
        request = Request(
            "PUT /v1/sandboxes/{sandbox}/files", self._sandbox, query=query, content=content
        )
        return FileInfo(self._session.call(request))

    def info(self, path: str, *, user: str | None = None) -> FileInfo:
        """It doesn't follow a link at the path."""
        query = {"path": path, "user": user}
        request = Request("GET /v1/sandboxes/{sandbox}/files/info", self._sandbox, query=query)
        return FileInfo(self._session.call(request))

    def exists(self, path: str, *, user: str | None = None) -> bool:
        try:
            self.info(path, user=user)
        except NotFoundError:
            # A missing sandbox gives the same problem, and that one is raised.
            self._session.call(Request("GET /v1/sandboxes/{sandbox}", self._sandbox))
            return False
        return True

    def list(self, path: str = ".", *, user: str | None = None) -> Generator[FileInfo, None, None]:
        query = {"path": path, "user": user}
        request = Request("GET /v1/sandboxes/{sandbox}/folders", self._sandbox, query=query)
        return self._session.pages(request, FileInfo)

    def make_folder(self, path: str, *, user: str | None = None) -> None:
        """It makes the parents too."""
        query = {"path": path, "user": user}
        request = Request("PUT /v1/sandboxes/{sandbox}/folders", self._sandbox, query=query)
        self._session.call(request)

    def move(self, source: str, target: str, *, user: str | None = None) -> None:
        body = {"from": source, "to": target, "user": user}
        request = Request("POST /v1/sandboxes/{sandbox}/files/move", self._sandbox, json=body)
        self._session.call(request)

    def remove(self, path: str, *, user: str | None = None) -> None:
        """Removes a file, a link, or a directory with all that it holds."""
        query = {"path": path, "user": user}
        request = Request("DELETE /v1/sandboxes/{sandbox}/files", self._sandbox, query=query)
        self._session.call(request)

    def read_archive(self, path: str, *, user: str | None = None) -> Generator[bytes, None, None]:
        """A directory as a tar archive. The guest makes it, so unpack it as an untrusted one."""
        query = {"path": path, "user": user}
        request = Request("GET /v1/sandboxes/{sandbox}/folders/archive", self._sandbox, query=query)
        return self._session.chunks(request)

    def write_archive(self, path: str, archive: Content, *, user: str | None = None) -> None:
        """Unpacks an uncompressed tar archive into a directory."""
        query = {"path": path, "user": user}
        request = Request(
            "PUT /v1/sandboxes/{sandbox}/folders/archive",
            self._sandbox,
            query=query,
            content=archive,
        )
        self._session.call(request)

    def watch(self, path: str, *, recursive: bool = False, user: str | None = None) -> Watch:
        body = {"path": path, "recursive": recursive, "user": user}
        request = Request("POST /v1/sandboxes/{sandbox}/watches", self._sandbox, json=body)
        return Watch(self._session, self._sandbox, (self._session.call(request))["id"])
