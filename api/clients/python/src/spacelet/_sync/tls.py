# Made by generate_sync.py from _async/tls.py. Edit that file.
"""TLS over a socket."""

import socket
import ssl
from collections.abc import Callable
from typing import TypeVar

from .._sockets import RECEIVE_BYTES
from . import runtime

T = TypeVar("T")


class Tls:
    def __init__(self, connection: socket.socket, context: ssl.SSLContext, host: str) -> None:
        self._socket = connection
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._state = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)

    def handshake(self) -> None:
        self._complete(self._state.do_handshake)

    def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._send_some(rest[:RECEIVE_BYTES]) :]

    def _send_some(self, data: memoryview) -> int:
        return self._complete(lambda: self._state.write(data))

    def receive(self) -> bytes:
        try:
            return self._complete(lambda: self._state.read(RECEIVE_BYTES))
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
            return b""

    def _complete(self, operation: Callable[[], T]) -> T:
        while True:
            try:
                result = operation()
            except ssl.SSLWantReadError:
                self._flush()
                if data := runtime.receive(self._socket):
                    self._incoming.write(data)
                else:
                    self._incoming.write_eof()
            else:
                self._flush()
                return result

    def _flush(self) -> None:
        if data := self._outgoing.read():
            runtime.send(self._socket, data)
