"""A sandbox's files."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator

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

    def events(self, position: int | None = None) -> AsyncGenerator[Event, None]:
        request = Request(
            "GET /v1/sandboxes/{sandbox}/watches/{watch}/events",
            *self._ids,
            query={"position": position},
        )
        return self._session.events(request, None)

    async def stop(self) -> None:
        request = Request("DELETE /v1/sandboxes/{sandbox}/watches/{watch}", *self._ids)
        await self._session.call(request)

    async def __aenter__(self) -> Watch:
        return self

    async def __aexit__(self, *_: object) -> None:
        with contextlib.suppress(NotFoundError, PausedError, LostError):
            await self.stop()


class Files:
    """A relative path starts at the home of `user`, whose rights apply."""

    def __init__(self, session: Session, sandbox: str) -> None:
        self._session = session
        self._sandbox = sandbox

    def _read_request(self, path: str, user: str | None) -> Request:
        query = {"path": path, "user": user}
        return Request("GET /v1/sandboxes/{sandbox}/files", self._sandbox, query=query)

    async def read(self, path: str, *, user: str | None = None) -> bytes:
        return await self._session.read(self._read_request(path, user))

    async def read_text(self, path: str, *, user: str | None = None) -> str:
        return (await self.read(path, user=user)).decode()

    def read_chunks(self, path: str, *, user: str | None = None) -> AsyncGenerator[bytes, None]:
        """For a file that need not fit in memory."""
        return self._session.chunks(self._read_request(path, user))

    async def write(self, path: str, content: Content, *, user: str | None = None) -> FileInfo:
        """Writes text, bytes or an open binary file, whole or not at all. It makes the parents."""
        query = {"path": path, "user": user}
        request = Request(
            "PUT /v1/sandboxes/{sandbox}/files", self._sandbox, query=query, content=content
        )
        return FileInfo(await self._session.call(request))

    async def info(self, path: str, *, user: str | None = None) -> FileInfo:
        """It doesn't follow a link at the path."""
        query = {"path": path, "user": user}
        request = Request("GET /v1/sandboxes/{sandbox}/files/info", self._sandbox, query=query)
        return FileInfo(await self._session.call(request))

    async def exists(self, path: str, *, user: str | None = None) -> bool:
        try:
            await self.info(path, user=user)
        except NotFoundError:
            # A missing sandbox gives the same problem, and that one is raised.
            await self._session.call(Request("GET /v1/sandboxes/{sandbox}", self._sandbox))
            return False
        return True

    def list(self, path: str = ".", *, user: str | None = None) -> AsyncGenerator[FileInfo, None]:
        query = {"path": path, "user": user}
        request = Request("GET /v1/sandboxes/{sandbox}/folders", self._sandbox, query=query)
        return self._session.pages(request, FileInfo)

    async def make_folder(self, path: str, *, user: str | None = None) -> None:
        """It makes the parents too."""
        query = {"path": path, "user": user}
        request = Request("PUT /v1/sandboxes/{sandbox}/folders", self._sandbox, query=query)
        await self._session.call(request)

    async def move(self, source: str, target: str, *, user: str | None = None) -> None:
        body = {"from": source, "to": target, "user": user}
        request = Request("POST /v1/sandboxes/{sandbox}/files/move", self._sandbox, json=body)
        await self._session.call(request)

    async def remove(self, path: str, *, user: str | None = None) -> None:
        """Removes a file, a link, or a directory with all that it holds."""
        query = {"path": path, "user": user}
        request = Request("DELETE /v1/sandboxes/{sandbox}/files", self._sandbox, query=query)
        await self._session.call(request)

    def read_archive(self, path: str, *, user: str | None = None) -> AsyncGenerator[bytes, None]:
        """A directory as a tar archive. The guest makes it, so unpack it as an untrusted one."""
        query = {"path": path, "user": user}
        request = Request("GET /v1/sandboxes/{sandbox}/folders/archive", self._sandbox, query=query)
        return self._session.chunks(request)

    async def write_archive(self, path: str, archive: Content, *, user: str | None = None) -> None:
        """Unpacks an uncompressed tar archive into a directory."""
        query = {"path": path, "user": user}
        request = Request(
            "PUT /v1/sandboxes/{sandbox}/folders/archive",
            self._sandbox,
            query=query,
            content=archive,
        )
        await self._session.call(request)

    async def watch(self, path: str, *, recursive: bool = False, user: str | None = None) -> Watch:
        body = {"path": path, "recursive": recursive, "user": user}
        request = Request("POST /v1/sandboxes/{sandbox}/watches", self._sandbox, json=body)
        return Watch(self._session, self._sandbox, (await self._session.call(request))["id"])
