"""Serves the throughput benchmark on vsock port 6, in Spacelet's guest and in the peer's.

A request is a line: the kind of transfer, its size, the size of its blocks, and whether to sum the
data. The answer is a line: the bytes moved, and their CRC-32 or else 0.
"""

import mmap
import os
import socket
import zlib
from collections.abc import Callable

MIB = 1 << 20
ROOT_DISK = "/dev/vda"
FILE = "/mnt/transfer"
# Aligned, as direct I/O needs.
PATTERN = memoryview(mmap.mmap(-1, MIB, mmap.MAP_PRIVATE))
PATTERN[:] = (bytes(range(251)) * (MIB // 251 + 1))[:MIB]
SPACE = memoryview(mmap.mmap(-1, MIB, mmap.MAP_PRIVATE))


def repeat(step: Callable[[int], int], buffer: memoryview, size: int, summed: bool) -> str:
    """Calls `step` with each offset, until it has moved `size` bytes through `buffer`."""
    done = crc = 0
    while done < size and (count := step(done)):
        done += count
        if summed:
            crc = zlib.crc32(buffer[:count], crc)
    return f"{done} {crc}\n"


def transfer(connection: socket.socket, kind: str, size: int, block: int, summed: bool) -> str:
    pattern, space = PATTERN[:block], SPACE[:block]

    def send(_offset: int) -> int:
        connection.sendall(pattern)
        return block

    if kind == "send":
        return repeat(send, pattern, size, summed)
    if kind == "receive":
        return repeat(lambda _: connection.recv_into(space), space, size, summed)
    path, flags = (ROOT_DISK, os.O_RDONLY) if kind == "read" else (FILE, os.O_RDWR | os.O_CREAT)
    file = os.open(path, flags | os.O_DIRECT)
    try:
        if kind == "write":
            answer = repeat(lambda offset: os.pwrite(file, pattern, offset), pattern, size, False)
            if not summed:
                return answer
        return repeat(lambda offset: os.preadv(file, [space], offset), space, size, summed)
    finally:
        os.close(file)


def serve() -> None:
    listener = socket.socket(socket.AF_VSOCK)
    listener.bind((socket.VMADDR_CID_ANY, 6))
    listener.listen()
    connection, _ = listener.accept()
    connection.sendall(b"ready\n")
    requests = connection.makefile("rb", buffering=0)
    while line := requests.readline():
        kind, size, block, summed = line.decode().split()
        answer = transfer(connection, kind, int(size), int(block), summed == "true")
        connection.sendall(answer.encode())


serve()
