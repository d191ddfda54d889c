"""For a Python context: runs `!COMMAND` with its output on a terminal, as Jupyter does.

Jupyter's way would wait for ever at a prompt, keep all the output in memory, and end background
jobs with the command. Here the terminal is write-only, and is not the command's controlling one.
"""

import codecs
import contextlib
import fcntl
import os
import select
import struct
import subprocess
import sys
import termios
import threading
from collections.abc import Callable

WINDOW_SIZE = struct.pack("4H", 24, 80, 0, 0)
# The most that a terminal holds unread.
BUFFER_BYTES = 1 << 17
EXIT_POLL_SECONDS = 0.05


def open_terminal() -> "tuple[int, int]":
    """Returns its two ends: one for reading, and one for the command."""
    reader, both_ways = os.openpty()
    try:
        fcntl.ioctl(reader, termios.TIOCSWINSZ, WINDOW_SIZE)
        return reader, os.open(os.ttyname(both_ways), os.O_WRONLY | os.O_NOCTTY)
    finally:
        os.close(both_ways)


def read(terminal: int) -> bytes:
    """Returns no bytes once every writer has closed the terminal."""
    try:
        return os.read(terminal, BUFFER_BYTES)
    except OSError:
        return b""


def copy_until_exit(
    terminal: int, process: "subprocess.Popen[bytes]", write: "Callable[[bytes], None]"
) -> bool:
    """Returns whether a background job still has the terminal."""
    bytes_after_exit = 0
    while bytes_after_exit < BUFFER_BYTES:
        has_exited = process.poll() is not None
        if select.select([terminal], [], [], 0 if has_exited else EXIT_POLL_SECONDS)[0]:
            if not (output := read(terminal)):
                return False
            write(output)
            bytes_after_exit += len(output) * has_exited
        elif has_exited:
            break
    return True


def copy_in_background(terminal: int) -> None:
    while output := read(terminal):
        with contextlib.suppress(OSError):
            os.write(1, output)
    os.close(terminal)


def run(command: str) -> int:
    """Returns the exit status, or the negated number of a signal."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(output: bytes) -> None:
        print(decoder.decode(output, final=not output), end="", flush=True)

    sys.stdout.flush()
    terminal, writer = open_terminal()
    is_in_use = True
    try:
        with open(writer, "wb") as output:
            process = subprocess.Popen(
                [os.environ.get("SHELL") or "sh", "-c", command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            is_in_use = copy_until_exit(terminal, process, write)
            write(b"")
            return process.wait()
        finally:
            process.kill()
            process.wait()
    finally:
        if is_in_use:
            threading.Thread(target=copy_in_background, args=[terminal], daemon=True).start()
        else:
            os.close(terminal)
