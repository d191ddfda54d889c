"""One HTTP/1.1 connection."""

import contextlib
import os
import socket
import time
from typing import IO, TYPE_CHECKING

import h11

from .._endpoint import Endpoint
from .._request import Request
from .._retries import NotConnectedError
from .._sockets import is_readable
from ..errors import ConnectionFailedError
from . import runtime

if TYPE_CHECKING:
    from ssl import SSLContext

    from .tls import Tls

# Servers and load balancers close idle connections after a minute or more.
MAX_IDLE_SECONDS = 30
UPLOAD_BYTES = 256 << 10


class Connection:
    def __init__(self, endpoint: Endpoint, connected: socket.socket) -> None:
        self._socket = connected
        self._endpoint = endpoint
        self._tls: Tls | None = None
        self._http = h11.Connection(h11.CLIENT)
        self._pid = os.getpid()
        self._owner = runtime.owner()
        self._idle_since = 0.0

    @classmethod
    async def open(cls, endpoint: Endpoint, tls: "SSLContext | None") -> "Connection":
        try:
            connection = cls(endpoint, await runtime.connect(endpoint.address))
            if tls and endpoint.tls_host:
                from .tls import Tls

                connection._tls = Tls(connection._socket, tls, endpoint.tls_host)
                await connection._tls.handshake()
        except OSError as error:
            raise NotConnectedError(f"can't connect to {endpoint.name}: {error}") from error
        return connection

    def can_serve(self, endpoint: Endpoint) -> bool:
        """An idle connection is readable once the server has closed it."""
        return (
            self._endpoint is endpoint
            and self._owner == runtime.owner()
            and time.monotonic() - self._idle_since < MAX_IDLE_SECONDS
            and not is_readable(self._socket)
        )

    def make_idle(self) -> bool:
        """Prepares for another request, if the last one left that possible."""
        if self._http.our_state is not h11.DONE or self._http.their_state is not h11.DONE:
            return False
        self._http.start_next_cycle()
        self._idle_since = time.monotonic()
        return True

    def close(self) -> None:
        # A forked child may hold the socket too. The server must see a disconnect if the parent
        # closes it, and none if the child does.
        if self._pid == os.getpid():
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def __del__(self) -> None:
        self._socket.close()

    async def exchange(self, request: Request) -> h11.Response:
        """Sends a request, and reads the head of its response."""
        head = self._encode_head(request)
        try:
            if request.body is None:
                await self._send(head + self._encode(h11.EndOfMessage()))
            elif isinstance(request.body, bytes):
                body = self._encode(h11.Data(request.body))
                await self._send(head + body + self._encode(h11.EndOfMessage()))
            else:
                await self._send(head)
                await self._send_file(request.body)
        except ConnectionFailedError:
            # A server that refuses a large body answers and closes without reading it.
            self._http.send_failed()
        while not isinstance(event := await self._next_event(), h11.Response):
            if event is h11.PAUSED:
                raise self._broken("it switched to another protocol")
        return event

    async def read(self) -> bytes:
        """The next piece of the response's body, or nothing at its end."""
        event = await self._next_event()
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    def _encode_head(self, request: Request) -> bytes:
        endpoint = self._endpoint
        headers = [("Host", endpoint.authority), *request.headers.items()]
        if not request.is_for_guest:
            headers += endpoint.headers
        if isinstance(request.body, bytes):
            headers.append(("Content-Length", str(len(request.body))))
        elif request.body is not None:
            headers.append(("Transfer-Encoding", "chunked"))
        elif request.method != "GET":
            headers.append(("Content-Length", "0"))
        target = endpoint.prefix + request.target()
        try:
            return self._encode(h11.Request(method=request.method, target=target, headers=headers))
        except h11.LocalProtocolError as error:
            raise ValueError(f"the request is not valid HTTP: {error}") from None

    def _encode(self, event: h11.Event) -> bytes:
        return self._http.send(event) or b""

    async def _send_file(self, file: IO[bytes]) -> None:
        while data := await runtime.call_blocking(file.read, UPLOAD_BYTES):
            if isinstance(data, str):
                raise TypeError("the file must be opened in binary mode")
            await self._send(self._encode(h11.Data(data)))
        await self._send(self._encode(h11.EndOfMessage()))

    async def _send(self, data: bytes) -> None:
        try:
            await (self._tls.send(data) if self._tls else runtime.send(self._socket, data))
        except OSError as error:
            raise self._broken(error) from None

    async def _next_event(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                data = await (self._tls.receive() if self._tls else runtime.receive(self._socket))
                if not data and self._http.their_state is h11.SEND_RESPONSE:
                    raise self._broken("it was closed with no response")
                self._http.receive_data(data)
        except (OSError, h11.RemoteProtocolError) as error:
            raise self._broken(error) from None
        return event

    def _broken(self, cause: Exception | str) -> Exception:
        if isinstance(cause, OSError) and cause.errno is None:
            # A signal's handler raised it, as one that enforces a timeout does.
            return cause
        return ConnectionFailedError(f"the connection to {self._endpoint.name} broke: {cause}")
