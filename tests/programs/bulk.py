"""Receives, then sends, as many megabytes as its argument says, and prints both checksums.

Each reader starts only when its sender says, on the control stream, that it is stuck or done.
"""

import hashlib
import os
import select
import socket
import sys

CHUNK = 50_000


def receive(control: socket.socket, data: socket.socket) -> str:
    checksum = hashlib.sha256()
    control.sendall(b"ready\n")
    control.recv(100)
    while chunk := data.recv(CHUNK):
        checksum.update(chunk)
    return checksum.hexdigest()


def send(control: socket.socket, data: socket.socket, length: int) -> str:
    checksum = hashlib.sha256()
    noise = os.urandom(CHUNK - 8)
    host_reads = False
    data.setblocking(False)
    for number in range(length // CHUNK):
        rest = number.to_bytes(8) + noise
        checksum.update(rest)
        while rest:
            if select.select([], [data], [], 1)[1]:
                rest = rest[data.send(rest) :]
            elif not host_reads:
                control.sendall(b"read\n")
                host_reads = True
    if not host_reads:
        control.sendall(b"read\n")
    data.shutdown(socket.SHUT_WR)
    return checksum.hexdigest()


def main() -> None:
    control = socket.create_connection(("site.test", 7000))
    data = socket.create_connection(("site.test", 7001))
    print(receive(control, data))
    print(send(control, data, int(sys.argv[1]) * 1_000_000))


main()
