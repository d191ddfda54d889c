"""A server whose terminal closes."""

import os
import pty
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator

import pytest
from calls import create, ok, sh, web_server
from harness import HERE, TIMEOUT, Server, configured_server, eventually

CONFIG = f"""
templates.base = {{}}
profiles.default.ceiling = "{HERE / "ceiling.toml"}"
"""


@pytest.fixture
def own_server() -> Iterator[Server]:
    with configured_server(CONFIG) as server:
        yield server


def start_on_terminal(server: Server) -> int:
    """Starts the server as a session leader. Returns the terminal's master, once it is ready."""
    master, slave = pty.openpty()
    command = ["env", "--default-signal", "setsid", "--ctty", *server.command()]
    server.process = subprocess.Popen(
        command, env=os.environ | server.env, stdin=slave, stdout=slave, stderr=slave
    )
    os.close(slave)
    log = ""
    while '"message":"ready"' not in log:
        log += os.read(master, 4096).decode(errors="replace")
    server.url = re.findall(r"listening on (\S+)", log)[0]
    return master


def test_a_closing_terminal_pauses_the_sandboxes_and_nohup_keeps_the_server(
    own_server: Server,
) -> None:
    terminal = start_on_terminal(own_server)
    process = own_server.process
    assert process
    with own_server.client() as api:
        sandbox = create(api, timeout_seconds=3600, policy={"allow": ["web.test:*"]})
        sh(api, sandbox, "echo kept >/dev/shm/a")
    # No disk limit is configured, so the limit comes from the free space.
    assert (
        0
        < own_server.metric("spacelet_disk_limit_bytes")
        <= shutil.disk_usage(own_server.data).total
    )
    os.close(terminal)

    def has_ended() -> bool:
        os.killpg(process.pid, signal.SIGHUP)
        return process.poll() is not None

    eventually(has_ended, TIMEOUT)
    assert own_server.stop() == 0

    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        own_server.start()
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert own_server.process
    own_server.process.send_signal(signal.SIGHUP)
    with own_server.client() as api, web_server() as (port, _):
        assert sh(api, sandbox, "cat /dev/shm/a") == "kept\n"
        assert sh(api, sandbox, f"curl -sS http://web.test:{port}/") == "hello"
        assert ok(api.get(sandbox))["state"] == "running"
    assert "stopping" not in own_server.log()
