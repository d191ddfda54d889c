"""A server that keeps notes in memory and on disk, and can say whether any has been lost."""

import contextlib
import mmap
import os
import random
import socket
import threading
import time
from pathlib import Path

SIZE = 256 << 10
ID_FILE = Path("/run/spacelet/id")
notes: list[tuple[str, bytes]] = []
counters: list[threading.Thread] = []
iterations = 0


def contents(word: str) -> bytes:
    return random.Random(word).randbytes(4096) * (SIZE // 4096)


def write(word: str) -> str:
    """Also overwrites half of one file, so that layers hide each other."""
    notes.append((word, contents(word)))
    Path(f"note-{len(notes)}").write_bytes(contents(word))
    with open("halves", "r+b", buffering=0) as halves:
        os.pwrite(halves.fileno(), contents(word), len(notes) % 2 * SIZE)
        os.fsync(halves.fileno())
    return "written"


def from_disk(name: str) -> bytes:
    """Past the page cache, which is part of memory."""
    buffer = mmap.mmap(-1, 2 * SIZE)
    descriptor = os.open(name, os.O_RDONLY | os.O_DIRECT)
    length = os.readv(descriptor, [buffer])
    os.close(descriptor)
    return buffer[:length]


def check() -> str:
    for number, (word, kept) in enumerate(notes, 1):
        assert kept == contents(word) == from_disk(f"note-{number}"), word
        if number >= len(notes) - 1:
            assert from_disk("halves")[number % 2 * SIZE :][:SIZE] == kept, word
    return " ".join(word for word, _ in notes)


def own_id() -> str:
    return ID_FILE.read_text() if ID_FILE.exists() else "-"


def run_until_copied(first_id: str) -> None:
    global iterations
    while own_id() == first_id:
        iterations += 1


def answer(command: str, word: str) -> str:
    if command == "write":
        return write(word)
    if command == "check":
        return check()
    if command == "run":
        counters.append(threading.Thread(target=run_until_copied, args=[own_id()]))
        counters[0].start()
        return "running"
    if command == "iterations":
        counters[0].join()
        return str(iterations)
    assert command == "describe"
    return f"{own_id()} {os.urandom(16).hex()} {random.random()} {time.time():.0f}"


Path("halves").write_bytes(bytes(2 * SIZE))
with socket.create_server(("127.0.0.1", 8000)) as listener:
    while True:
        with listener.accept()[0] as stream, stream.makefile() as lines:
            command, _, word = lines.readline().strip().partition(" ")
            try:
                stream.sendall(answer(command, word).encode())
            except (AssertionError, OSError) as error:
                with contextlib.suppress(OSError):
                    stream.sendall(repr(error).encode())
