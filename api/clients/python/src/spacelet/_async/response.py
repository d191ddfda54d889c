"""Reads the body of a response."""

import collections
import json
from collections.abc import Callable
from typing import Any

import h11

from .._retries import parse_retry_after
from ..errors import ConnectionFailedError, ProblemError, TooLargeError, error_from
from .connection import Connection

MAX_ERROR_BYTES = 64 << 10
MAX_BODY_BYTES = 256 << 20


def decode(text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text.decode())
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ConnectionFailedError(f"the response is not Spacelet's: {text[:100]!r}")
    return value


class Response:
    """Closing it before its end disconnects, which stops a run, a batch or an `exec`."""

    def __init__(
        self, head: h11.Response, connection: Connection, release: Callable[[Connection], None]
    ) -> None:
        self.status = head.status_code
        self._head = head
        self._connection: Connection | None = connection
        self._release = release
        self._lines: collections.deque[bytes] = collections.deque()
        self._partial_line = bytearray()

    def __enter__(self) -> "Response":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            self._release(connection)

    def headers(self) -> dict[str, str]:
        """By their names in lower case."""
        return {name.decode(): value.decode("latin-1") for name, value in self._head.headers}

    async def read_some(self) -> bytes:
        """Empty at the end."""
        data = await self._connection.read() if self._connection else b""
        if not data:
            self.close()
        return data

    async def read(self) -> bytes:
        """A guest can make a file or a port's response endless, so this has a limit."""
        pieces = []
        size = 0
        while data := await self.read_some():
            size += len(data)
            if size > MAX_BODY_BYTES:
                limit = f"the response is over the client's limit of {MAX_BODY_BYTES >> 20} MiB"
                raise TooLargeError(
                    f"{limit}; read a large file with read_chunks", 413, "too_large"
                )
            pieces.append(data)
        return b"".join(pieces)

    async def read_line(self) -> dict[str, Any] | None:
        """The next object of a stream, or None at its end."""
        while not self._lines:
            data = await self.read_some()
            if not data:
                return None
            self._partial_line += data
            if b"\n" in data:
                *lines, rest = bytes(self._partial_line).split(b"\n")
                self._lines.extend(line for line in lines if line.strip())
                self._partial_line = bytearray(rest)
        return decode(self._lines.popleft())

    async def read_error(self) -> ProblemError:
        body = b""
        while len(body) < MAX_ERROR_BYTES and (data := await self.read_some()):
            body += data
        retry_after = parse_retry_after(self.headers().get("retry-after"))
        try:
            return error_from(json.loads(body), retry_after)
        except (ValueError, KeyError, TypeError):
            text = body[:200].decode(errors="replace").strip()
            detail = f"the server answered with the status {self.status}: {text!r}"
            return ProblemError(detail, self.status, "", retry_after)
