"""What the client needs from threads. `_async/runtime.py` has the same names for asyncio."""

import abc
import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import Generic, ParamSpec, TypeVar

from .._sockets import CONNECT_TIMEOUT_SECONDS, RECEIVE_BYTES, configure_tcp, is_readable

T = TypeVar("T")
P = ParamSpec("P")
Source = Iterable

CLEANUP_WAIT_SECONDS = 5.0

Lock = threading.Lock
sleep = time.sleep


def call_blocking(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    return function(*args, **kwargs)


def owner() -> object:
    """A connection is used again only by the same owner."""
    return os.getpid()


def connect(address: str | tuple[str, int]) -> socket.socket:
    if isinstance(address, str):
        connection = socket.socket(socket.AF_UNIX)
    else:
        connection = socket.create_connection(address, CONNECT_TIMEOUT_SECONDS)
    try:
        connection.settimeout(None)
        if isinstance(address, str):
            connection.connect(address)
        else:
            configure_tcp(connection)
    except BaseException:
        connection.close()
        raise
    return connection


def send(connection: socket.socket, data: bytes) -> None:
    connection.sendall(data)


def receive(connection: socket.socket) -> bytes:
    # On Windows, Ctrl-C takes effect only between calls.
    while sys.platform == "win32" and not is_readable(connection, 0.2):
        pass
    return connection.recv(RECEIVE_BYTES)


def iterate(source: Source[T]) -> Generator[T, None, None]:
    # Not `yield from`, which would close the caller's generator or file along with this one.
    return (item for item in source)


class Background(Generic[T]):
    """Work on a thread of its own, which Ctrl-C doesn't reach."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._error: BaseException | None = None
        self.done = threading.Event()

    def start(self) -> None:
        try:
            threading.Thread(target=self._run, name="spacelet-request", daemon=True).start()
        except RuntimeError:
            # No thread can start while the interpreter exits.
            self._run()

    def _run(self) -> None:
        try:
            self._value = self._work()
        except BaseException as error:
            self._error = error
        self.done.set()

    def result(self) -> T:
        while not self.done.wait(0.2):
            pass
        if self._error:
            raise self._error
        return self._value


def clean_up(work: Callable[[], object]) -> None:
    """Does `work` even if Ctrl-C comes again. It waits briefly, and ignores failure."""
    if sys.is_finalizing():
        with contextlib.suppress(Exception):
            work()
        return
    background = Background(work)
    background.start()
    background.done.wait(CLEANUP_WAIT_SECONDS)


def undo_if_interrupted(work: Callable[[], T], undo: Callable[[T], object]) -> T:
    """For a request that goes on without its client, and whose response is needed to undo it."""
    background = Background(work)
    try:
        background.start()
        return background.result()
    except BaseException:
        clean_up(lambda: undo(background.result()))
        raise


class Startable(abc.ABC):
    """Starts in its constructor."""

    @abc.abstractmethod
    def _start(self) -> None: ...

    def _start_if_blocking(self) -> None:
        self._start()
