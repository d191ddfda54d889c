"""Sends requests to one server, on connections that it keeps."""

import collections
import contextlib
import functools
import os
from collections.abc import AsyncGenerator, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from .._endpoint import Endpoint
from .._private import private_server
from .._request import Request
from .._retries import DEFAULT_RETRY_SECONDS, Retries
from ..errors import ConnectionFailedError, ProblemError
from ..events import Event, event_from
from . import runtime
from .connection import Connection
from .response import Response, decode

if TYPE_CHECKING:
    from ssl import SSLContext

T = TypeVar("T")

MAX_IDLE_CONNECTIONS = 64
PAGE_SIZE = 1000


class Session:
    """Without a URL, it uses the program's private server."""

    def __init__(
        self,
        url: str | None,
        key: str | None,
        retry_seconds: float = DEFAULT_RETRY_SECONDS,
        tls: "SSLContext | None" = None,
    ) -> None:
        self.remote = Endpoint.from_url(url, key) if url else None
        self._retry_seconds = retry_seconds
        self._tls = tls
        # A deque needs no lock, which a fork could leave held.
        self._idle: collections.deque[Connection] = collections.deque(maxlen=MAX_IDLE_CONNECTIONS)

    def close(self) -> None:
        while connection := self._take_idle():
            connection.close()

    async def call(self, request: Request) -> dict[str, Any]:
        """The response's JSON, or an empty dict if it has no body."""
        body = await self.read(request)
        return decode(body) if body else {}

    async def read(self, request: Request) -> bytes:
        return (await self._with_retries(request, reads_body=True))[1]

    async def open(self, request: Request) -> Response:
        """A response whose body is still to be read. No retry happens after this returns."""
        return (await self._with_retries(request, reads_body=False))[0]

    async def open_stream(self, request: Request) -> Response:
        request.headers["Accept"] = "application/x-ndjson"
        return await self.open(request)

    async def chunks(self, request: Request) -> AsyncGenerator[bytes, None]:
        with await self.open(request) as response:
            while data := await response.read_some():
                yield data

    async def pages(
        self, request: Request, make: Callable[[dict[str, Any]], T]
    ) -> AsyncGenerator[T, None]:
        request.query["limit"] = PAGE_SIZE
        while True:
            page = await self.call(request)
            for item in page["items"]:
                yield make(item)
            if page.get("next") is None:
                return
            request.query["after"] = page["next"]

    async def events(
        self, request: Request, last: type[Event] | None
    ) -> AsyncGenerator[Event, None]:
        """A stream that must end with an event of the class `last`, if one is given."""
        with await self.open_stream(request) as response:
            while event := await next_event(response, last):
                yield event
                if last and isinstance(event, last):
                    return

    async def _with_retries(self, request: Request, reads_body: bool) -> tuple[Response, bytes]:
        retries = Retries(request, self._retry_seconds)
        while True:
            try:
                response = await self.send_once(request)
                if not 200 <= response.status < 300:
                    with response:
                        raise await response.read_error()
                if not reads_body:
                    return response, b""
                with response:
                    return response, await response.read()
            except (ProblemError, ConnectionFailedError) as error:
                delay = retries.delay_after(error)
                if delay is None:
                    raise
            await runtime.sleep(delay)

    async def send_once(self, request: Request) -> Response:
        """The response, whatever its status."""
        if self.remote:
            return await self._send_to(self.remote, request)
        server = private_server()
        endpoint = server.known_endpoint() or await runtime.call_blocking(server.wait_for_endpoint)
        try:
            return await self._send_to(endpoint, request)
        except ConnectionFailedError:
            await runtime.call_blocking(server.raise_if_ended)
            raise

    async def _send_to(self, endpoint: Endpoint, request: Request) -> Response:
        while (connection := self._take_idle()) and not connection.can_serve(endpoint):
            connection.close()
        if connection is None:
            if endpoint.tls_host and self._tls is None:
                import ssl

                self._tls = ssl.create_default_context()
            connection = await Connection.open(endpoint, self._tls)
        try:
            return Response(await connection.exchange(request), connection, self._release)
        except BaseException:
            connection.close()
            raise

    def _take_idle(self) -> Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _release(self, connection: Connection) -> None:
        if connection.make_idle():
            self._idle.append(connection)
        else:
            connection.close()


async def next_event(response: Response, last: type[Event] | None) -> Event | None:
    line = await response.read_line()
    if line is None:
        if last:
            raise ConnectionFailedError("the stream ended before its last event")
        return None
    event = event_from(line)
    if last and isinstance(event, last):
        # Reaching the end lets the connection serve another request.
        with contextlib.suppress(ConnectionFailedError):
            await response.read()
    return event


def default_session() -> Session:
    """For the server that the environment names now."""
    return shared_session(os.environ.get("SPACELET_URL"), os.environ.get("SPACELET_API_KEY"))


@functools.lru_cache(maxsize=4)
def shared_session(url: str | None, key: str | None) -> Session:
    return Session(url, key)
