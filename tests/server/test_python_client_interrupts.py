"""Ctrl-C and cancellation stop what the Python client had started on the server."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Awaitable, Callable, Iterator

import pytest
import spacelet
from harness import run_async
from python_client import Received, answer, client_program, line_from, scripted_server
from spacelet import aio

ALLOW = ["web.test:*"]


class Witness:
    """Its `script` holds a connection to this test for as long as the script runs."""

    def __init__(self, listener: socket.socket) -> None:
        listener.settimeout(120)
        self._listener = listener
        port = listener.getsockname()[1]
        self.script = f"(exec 3>/dev/tcp/web.test/{port}; echo >&3; exec sleep 3000)"

    def wait_for_start(self) -> None:
        self._connection = self._listener.accept()[0]
        self._connection.settimeout(120)
        assert self._connection.recv(1) == b"\n"

    def wait_for_end(self) -> None:
        with self._connection, contextlib.suppress(ConnectionResetError):
            assert self._connection.recv(1) == b""


@pytest.fixture
def witness() -> Iterator[Witness]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield Witness(listener)


def press_ctrl_c(program: "subprocess.Popen[str]") -> None:
    os.killpg(program.pid, signal.SIGINT)


def test_ctrl_c_stops_the_remote_work(client: spacelet.Client, witness: Witness) -> None:
    # The program keeps each exception, as a notebook does, and outlives the work.
    code = f"""
script = {witness.script!r}
options = dict(language="bash", allow={ALLOW}, timeout_seconds=3000)
box = spacelet.Sandbox(allow={ALLOW}, timeout_seconds=3000)
box.run_code("X=kept", language="bash")
errors = []
for work in (
    lambda: spacelet.run(script, **options),
    lambda: list(spacelet.map([script], **options)),
    lambda: box.exec(["bash", "-c", script]),
    lambda: box.run_code(script, language="bash"),
):
    try:
        work()
    except KeyboardInterrupt as error:
        errors.append(error)
print(len(errors), box.run_code("echo $X", language="bash").stdout)
input()
"""
    with client_program(code) as program:
        for _ in range(4):
            witness.wait_for_start()
            press_ctrl_c(program)
            witness.wait_for_end()
        assert line_from(program) == "4 kept"


def test_cancelling_stops_the_remote_work(client: spacelet.Client, witness: Witness) -> None:
    async def cancel(work: Callable[[], Awaitable[object]]) -> None:
        task = asyncio.ensure_future(work())
        await asyncio.to_thread(witness.wait_for_start)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.to_thread(witness.wait_for_end)

    async def cancel_each() -> None:
        script = witness.script
        await cancel(lambda: aio.run(script, language="bash", allow=ALLOW, timeout_seconds=3000))
        batch = aio.map([script], language="bash", allow=ALLOW, timeout_seconds=3000)
        await cancel(lambda: anext(batch))
        async with aio.Sandbox(allow=ALLOW, timeout_seconds=3000) as box:
            await cancel(lambda: box.exec(["bash", "-c", script]))
            await cancel(lambda: box.run_code(script, language="bash"))

    run_async(cancel_each())


@pytest.mark.parametrize("call", ["spacelet.Sandbox()", "asyncio.run(create())"])
def test_a_sandbox_that_starts_after_ctrl_c_is_removed(call: str) -> None:
    asked = threading.Event()
    interrupted = threading.Event()

    def create_slowly(_: Received) -> bytes:
        asked.set()
        interrupted.wait(120)
        return answer({"id": "late"})

    code = f"""
import asyncio
async def create():
    await spacelet.aio.Sandbox()
try:
    {call}
except KeyboardInterrupt:
    print("interrupted")
"""
    with (
        scripted_server(create_slowly, answer()) as server,
        client_program(code, SPACELET_URL=server.url) as program,
    ):
        assert asked.wait(120)
        press_ctrl_c(program)
        interrupted.set()
        assert line_from(program) == "interrupted"
    assert [(request.method, request.path) for request in server.requests[1:]] == [
        ("DELETE", "/v1/sandboxes/late")
    ]
