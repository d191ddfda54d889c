"""`spacelet sandbox`."""

import fcntl
import json
import os
import pty
import select
import signal
import struct
import subprocess
import termios
import time

import httpx
import pytest
from calls import create, ok
from harness import TIMEOUT, spacelet


@pytest.fixture
def sandbox(api: httpx.Client, monkeypatch: pytest.MonkeyPatch) -> str:
    monkeypatch.setenv("SPACELET_URL", str(api.base_url))
    monkeypatch.setenv("SPACELET_API_KEY", api.headers["Authorization"].split()[1])
    return create(api).rsplit("/", 1)[1]


def run(*words: str, stdin: bytes = b"", status: int = 0) -> subprocess.CompletedProcess[bytes]:
    ended = subprocess.run(
        [spacelet(), "sandbox", *words], input=stdin, capture_output=True, timeout=TIMEOUT
    )
    assert ended.returncode == status, ended.stderr
    return ended


def test_exec_passes_exact_streams_and_the_status(sandbox: str) -> None:
    data = bytes(range(256)) * 400
    script = "cat; echo $A >&2; exit 7"
    ended = run("exec", "--env", "A=é", sandbox, "sh", "-c", script, stdin=data, status=7)
    assert (ended.stdout, ended.stderr) == (data, "é\n".encode())
    assert run("exec", sandbox, "true", stdin=data).stderr == b""
    assert b"was not found" in run("exec", "a/b", "true", status=2).stderr


@pytest.mark.slow
def test_exec_passes_long_output_whole(sandbox: str) -> None:
    ended = run("exec", sandbox, "sh", "-c", "yes | head -c 17M; yes | head -c 17M >&2")
    is_whole = ended.stdout == ended.stderr == b"y\n" * (17 << 19)
    assert is_whole, (len(ended.stdout), len(ended.stderr))


def test_list_fork_pause_resume_and_rm(sandbox: str, api: httpx.Client) -> None:
    (child,) = run("fork", sandbox).stdout.decode().split()
    run("pause", child)
    rows = [row.split()[:2] for row in run("list").stdout.decode().splitlines()]
    assert rows == [["ID", "STATE"], [sandbox, "running"], [child, "paused"]]
    run("resume", child)
    assert json.loads(run("list", "--json").stdout) == ok(api.get("/v1/sandboxes"))["items"]
    run("rm", sandbox, "none", child, status=2)
    assert run("list", "--json").stdout == b"[]\n"


def test_a_shell_follows_the_terminal_and_restores_it(
    sandbox: str, request: pytest.FixtureRequest
) -> None:
    master, slave = pty.openpty()
    settings = termios.tcgetattr(slave)
    shell = subprocess.Popen([spacelet(), "sandbox", "shell", sandbox], stdin=slave, stdout=slave)
    request.addfinalizer(shell.kill)
    deadline = time.monotonic() + TIMEOUT

    def read_until(text: bytes) -> None:
        seen = b""
        while text not in seen:
            assert select.select([master], [], [], max(0, deadline - time.monotonic()))[0], seen
            seen += os.read(master, 1000)

    read_until(b"$ ")
    fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", 31, 101, 0, 0))
    shell.send_signal(signal.SIGWINCH)
    os.write(master, b"until [[ $(stty size) = '31 101' ]]; do :; done; echo $((6 * 7))x; exit 5\r")
    read_until(b"42x")
    assert shell.wait(TIMEOUT) == 5
    assert termios.tcgetattr(slave) == settings
    os.close(master)
    os.close(slave)
