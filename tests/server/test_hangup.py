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
from harness import HERE, PATIENCE, Server, eventually, scratch_folder

CONFIG = f"""
templates.base = {{}}
profiles.default.ceiling = "{HERE / "ceiling.toml"}"
"""


@pytest.fixture
def own() -> Iterator[Server]:
    with scratch_folder() as folder:
        (folder / "server.toml").write_text(CONFIG)
        server = Server(folder, folder / "server.toml")
        try:
            yield server
        finally:
            server.stop(signal.SIGKILL)


def start_on_terminal(server: Server) -> int:
    """Starts it as the leader of a session. Returns the terminal's other end, once it is ready."""
    ours, theirs = pty.openpty()
    command = ["env", "--default-signal", "setsid", "--ctty", *server.command()]
    server.process = subprocess.Popen(
        command, env=os.environ | server.env, stdin=theirs, stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    log = ""
    while '"message":"ready"' not in log:
        log += os.read(ours, 4096).decode(errors="replace")
    server.url = re.findall(r"listening on (\S+)", log)[0]
    return ours


def test_a_closing_terminal_pauses_the_sandboxes_and_nohup_keeps_the_server(own: Server) -> None:
    terminal = start_on_terminal(own)
    process = own.process
    assert process
    with own.client() as api:
        sandbox = create(api, timeout_seconds=3600, policy={"allow": ["web.test:*"]})
        sh(api, sandbox, "echo kept >/dev/shm/a")
    # No limit on the disk is configured, so it is what the disk holds.
    assert 0 < own.metric("spacelet_disk_limit_bytes") <= shutil.disk_usage(own.data).total
    os.close(terminal)

    def has_ended() -> bool:
        os.killpg(process.pid, signal.SIGHUP)
        return process.poll() is not None

    eventually(has_ended, PATIENCE)
    assert own.stop() == 0

    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        own.start()
    finally:
        signal.signal(signal.SIGHUP, earlier)
    assert own.process
    own.process.send_signal(signal.SIGHUP)
    with own.client() as api, web_server() as (port, _):
        assert sh(api, sandbox, "cat /dev/shm/a") == "kept\n"
        assert sh(api, sandbox, f"curl -sS http://web.test:{port}/") == "hello"
        assert ok(api.get(sandbox))["state"] == "running"
    assert "stopping" not in own.log()
