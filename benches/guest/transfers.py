"""Serves the throughput benchmark on vsock port 6, in Spacelet's guest and in Firecracker's.

A request is a line: the kind of transfer, its size, the size of its blocks, and whether to
checksum the data. The answer is a line: the bytes moved, and their CRC-32 or else 0.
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
BUFFER = memoryview(mmap.mmap(-1, MIB, mmap.MAP_PRIVATE))


def repeat(step: Callable[[int], int], buffer: memoryview, size: int, with_checksum: bool) -> str:
    """Calls `step` with each offset, until it has moved `size` bytes through `buffer`."""
    done = crc = 0
    while done < size and (count := step(done)):
        done += count
        if with_checksum:
            crc = zlib.crc32(buffer[:count], crc)
    return f"{done} {crc}\n"


def transfer(
    connection: socket.socket, kind: str, size: int, block: int, with_checksum: bool
) -> str:
    pattern, received = PATTERN[:block], BUFFER[:block]

    def send(_offset: int) -> int:
        connection.sendall(pattern)
        return block

    if kind == "send":
        return repeat(send, pattern, size, with_checksum)
    if kind == "receive":
        return repeat(lambda _: connection.recv_into(received), received, size, with_checksum)
    path, flags = (ROOT_DISK, os.O_RDONLY) if kind == "read" else (FILE, os.O_RDWR | os.O_CREAT)
    file = os.open(path, flags | os.O_DIRECT)
    try:
        if kind == "write":
            answer = repeat(lambda offset: os.pwrite(file, pattern, offset), pattern, size, False)
            if not with_checksum:
                return answer
        return repeat(
            lambda offset: os.preadv(file, [received], offset), received, size, with_checksum
        )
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
        kind, size, block, with_checksum = line.decode().split()
        answer = transfer(connection, kind, int(size), int(block), with_checksum == "true")
        connection.sendall(answer.encode())


serve()
