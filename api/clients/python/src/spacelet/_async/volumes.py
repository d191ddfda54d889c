"""Named directories on the server, which sandboxes and runs can mount."""

from collections.abc import AsyncGenerator

from .._request import Content, Request
from ..models import VolumeFileInfo, VolumeInfo
from .session import Session


class VolumeFiles:
    """A path starts at the top of the volume."""

    def __init__(self, session: Session, volume: str) -> None:
        self._session = session
        self._volume = volume

    def _read_request(self, path: str) -> Request:
        return Request("GET /v1/volumes/{volume}/files", self._volume, query={"path": path})

    async def read(self, path: str) -> bytes:
        return await self._session.read(self._read_request(path))

    async def read_text(self, path: str) -> str:
        return (await self.read(path)).decode()

    def read_chunks(self, path: str) -> AsyncGenerator[bytes, None]:
        """For a file that need not fit in memory."""
        return self._session.chunks(self._read_request(path))

    async def write(self, path: str, content: Content) -> VolumeFileInfo:
        """Writes text, bytes or an open binary file, whole or not at all. It makes the parents."""
        request = Request(
            "PUT /v1/volumes/{volume}/files", self._volume, query={"path": path}, content=content
        )
        return VolumeFileInfo(await self._session.call(request))

    async def info(self, path: str) -> VolumeFileInfo:
        request = Request("GET /v1/volumes/{volume}/files/info", self._volume, query={"path": path})
        return VolumeFileInfo(await self._session.call(request))

    def list(self, path: str = "/") -> AsyncGenerator[VolumeFileInfo, None]:
        request = Request("GET /v1/volumes/{volume}/folders", self._volume, query={"path": path})
        return self._session.pages(request, VolumeFileInfo)

    async def make_folder(self, path: str) -> None:
        request = Request("PUT /v1/volumes/{volume}/folders", self._volume, query={"path": path})
        await self._session.call(request)

    async def remove(self, path: str) -> None:
        """Removes a file, a link, or a directory with all that it holds."""
        request = Request("DELETE /v1/volumes/{volume}/files", self._volume, query={"path": path})
        await self._session.call(request)


class Volumes:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def create(self, name: str) -> VolumeInfo:
        request = Request("POST /v1/volumes", json={"name": name})
        return VolumeInfo(await self._session.call(request))

    def list(self) -> AsyncGenerator[VolumeInfo, None]:
        return self._session.pages(Request("GET /v1/volumes"), VolumeInfo)

    async def get(self, name: str) -> VolumeInfo:
        return VolumeInfo(await self._session.call(Request("GET /v1/volumes/{volume}", name)))

    def files(self, name: str) -> VolumeFiles:
        return VolumeFiles(self._session, name)

    async def remove(self, name: str) -> None:
        """Deletes it with its files. It is refused while anything has the volume mounted."""
        await self._session.call(Request("DELETE /v1/volumes/{volume}", name))
