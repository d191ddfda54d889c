"""What the blocking and the async client do alike with a socket."""

import select
import socket
import sys

CONNECT_TIMEOUT_SECONDS = 30.0
RECEIVE_BYTES = 64 << 10


def configure_tcp(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # A run may be silent for hours, so only probes can tell that its server is gone.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def is_readable(connection: socket.socket, seconds: float = 0) -> bool:
    if sys.platform == "win32":
        return bool(select.select([connection], [], [], seconds)[0])
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(seconds * 1000))
