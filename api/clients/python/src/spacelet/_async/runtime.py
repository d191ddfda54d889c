"""What the client needs from asyncio. `_sync/runtime.py` has the same names for threads."""

import abc
import asyncio
import contextlib
import os
import socket
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
)
from typing import Any, TypeVar

from .._sockets import CONNECT_TIMEOUT_SECONDS, RECEIVE_BYTES, configure_tcp

T = TypeVar("T")
StartableT = TypeVar("StartableT", bound="Startable")
Source = Iterable[T] | AsyncIterable[T]

CLEANUP_WAIT_SECONDS = 5.0

Lock = asyncio.Lock
sleep = asyncio.sleep
call_blocking = asyncio.to_thread

# The loop holds its tasks only weakly.
_cleanups: set[asyncio.Task[None]] = set()


def owner() -> object:
    """A connection is used again only by the same owner."""
    return os.getpid(), asyncio.get_running_loop()


async def connect(address: str | tuple[str, int]) -> socket.socket:
    if isinstance(address, str):
        return await _connect_to(socket.AF_UNIX, address)
    found = await asyncio.get_running_loop().getaddrinfo(*address, type=socket.SOCK_STREAM)
    for family, _, _, _, target in found[:-1]:
        with contextlib.suppress(OSError):
            return await _connect_to(family, target)
    return await _connect_to(found[-1][0], found[-1][4])


async def _connect_to(family: int, target: Any) -> socket.socket:
    connection = socket.socket(family)
    try:
        connection.setblocking(False)
        if isinstance(target, str):
            await _connect_unix(connection, target)
        else:
            configure_tcp(connection)
            connecting = asyncio.get_running_loop().sock_connect(connection, target)
            await asyncio.wait_for(connecting, CONNECT_TIMEOUT_SECONDS)
    except asyncio.TimeoutError:
        connection.close()
        raise TimeoutError("timed out") from None
    except BaseException:
        connection.close()
        raise
    return connection


async def _connect_unix(connection: socket.socket, path: str) -> None:
    # When the listener's queue is full, asyncio would take the refusal for a connection.
    while True:
        try:
            return connection.connect(path)
        except BlockingIOError:
            await sleep(0.05)


async def send(connection: socket.socket, data: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(connection, data)


async def receive(connection: socket.socket) -> bytes:
    # sock_recv doesn't yield while there is data, so a fast stream would starve other tasks.
    await sleep(0)
    return await asyncio.get_running_loop().sock_recv(connection, RECEIVE_BYTES)


async def iterate(source: Source[T]) -> AsyncGenerator[T, None]:
    if isinstance(source, AsyncIterable):
        async for item in source:
            yield item
    else:
        for item in source:
            yield item


async def clean_up(work: Callable[[], Awaitable[object]]) -> None:
    """Does `work` even if the task is cancelled again. It waits briefly, and ignores failure."""

    async def attempt() -> None:
        with contextlib.suppress(Exception):
            await work()

    task = asyncio.create_task(attempt())
    _cleanups.add(task)
    task.add_done_callback(_cleanups.discard)
    await asyncio.wait([task], timeout=CLEANUP_WAIT_SECONDS)


async def undo_if_interrupted(
    work: Callable[[], Coroutine[Any, Any, T]], undo: Callable[[T], Awaitable[object]]
) -> T:
    """For a request that goes on without its client, and whose response is needed to undo it."""
    task = asyncio.create_task(work())

    async def finish_and_undo() -> None:
        await undo(await task)

    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await clean_up(finish_and_undo)
        raise


class Startable(abc.ABC):
    """Starts when it is awaited, since a constructor can't wait."""

    @abc.abstractmethod
    async def _start(self) -> None: ...

    def _start_if_blocking(self) -> None:
        return

    def __await__(self: StartableT) -> Generator[Any, None, StartableT]:
        yield from self._start().__await__()
        return self
