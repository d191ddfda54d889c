"""Commands and terminals, through E2B's Python SDK."""

import json
import struct

import pytest
from e2b import (
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    TimeoutException,
)
from harness import Server, eventually


@pytest.fixture(scope="module")
def sandbox(e2b_variables: None) -> Sandbox:
    return Sandbox.create(envs={"SHARED": "by all", "OWN": "replaced"})


def test_a_command_gets_its_environment_and_reports_its_status(sandbox: Sandbox) -> None:
    script = 'echo "$SHARED, $OWN, $E2B_SANDBOX_ID, $USER, $PWD"; echo é >&2; exit 3'
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.run(script, envs={"OWN": "mine"}, user="root", cwd="/tmp")
    assert raised.value.stdout == f"by all, mine, {sandbox.sandbox_id}, root, /tmp\n"
    assert (raised.value.stderr, raised.value.exit_code) == ("é\n", 3)
    assert raised.value.error == "exit status 3"


def test_long_output_comes_whole(sandbox: Sandbox) -> None:
    pieces: list[str] = []
    result = sandbox.commands.run("yes é | head -c 300000", on_stdout=pieces.append)
    assert result.stdout == "".join(pieces) == "é\n" * 100_000


def test_an_unknown_user_or_folder_is_named(sandbox: Sandbox) -> None:
    with pytest.raises(InvalidArgumentException, match="no such user"):
        sandbox.commands.run("true", user="nobody-here")
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        sandbox.commands.run("true", cwd="/nowhere")


def test_a_command_outlasts_its_client_and_takes_input(sandbox: Sandbox) -> None:
    first = sandbox.commands.run("cat", background=True, stdin=True)
    first.send_stdin("one ")
    first.disconnect()
    [listed] = [process for process in sandbox.commands.list() if process.pid == first.pid]
    assert (listed.args[-1], listed.cwd) == ("cat", "/home/user")
    second = sandbox.commands.connect(first.pid)
    sandbox.commands.stream_input(first.pid, ["two ", b"three"])
    second.close_stdin()
    assert second.wait().stdout == "one two three"
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(first.pid)


def test_connecting_says_where_output_was_dropped(sandbox: Sandbox) -> None:
    script = "read; seq 300000; touch printed; cat"
    first = sandbox.commands.run(script, background=True, stdin=True, timeout=0)
    first.disconnect()
    # The guest learns a little later that nothing follows the command.
    sandbox.commands.run("sleep 1")
    sandbox.commands.send_stdin(first.pid, "\n")
    eventually(lambda: sandbox.files.exists("printed"))
    second = sandbox.commands.connect(first.pid, timeout=0)
    second.close_stdin()
    result = second.wait()
    assert result.stdout.endswith("\n300000\n") and not result.stdout.startswith("1\n2\n")
    assert "output is missing" in result.stderr


def test_a_commands_timeout_outlasts_a_pause(e2b_variables: None) -> None:
    with Sandbox.create() as own:
        slow = own.commands.run("sleep 600", background=True, timeout=15)
        slow.disconnect()
        own.pause()
        own.connect()
        eventually(lambda: not own.commands.list())


def test_a_kill_ends_a_command(sandbox: Sandbox) -> None:
    sleeper = sandbox.commands.run("sleep 600", background=True)
    assert sleeper.kill()
    with pytest.raises(CommandExitException, match="code -1"):
        sleeper.wait()
    assert not sleeper.kill()


def test_a_timeout_ends_a_command_but_not_the_daemon_of_one_that_ended(sandbox: Sandbox) -> None:
    quick = ["/bin/sh", "-c"]
    daemon = sandbox.commands.run("sleep 600 & echo $!", timeout=4, shell=quick).stdout
    slow = sandbox.commands.run("sleep 600", background=True, timeout=4, shell=quick)
    with pytest.raises(TimeoutException):
        slow.wait()
    eventually(lambda: slow.pid not in [process.pid for process in sandbox.commands.list()])
    assert "sleep" in sandbox.files.read(f"/proc/{int(daemon)}/cmdline")


def test_a_terminal_is_resized_and_found_again(sandbox: Sandbox) -> None:
    first = sandbox.pty.create(PtySize(rows=24, cols=80))
    first.disconnect()
    terminal, shown = sandbox.pty.connect(first.pid), bytearray()
    sandbox.pty.resize(first.pid, PtySize(rows=31, cols=97))
    sandbox.pty.send_stdin(first.pid, b"stty size\n")
    sandbox.pty.stream_input(first.pid, [b"exit\n"])
    assert terminal.wait(on_pty=shown.extend).exit_code == 0
    assert b"31 97\r\n" in shown
    assert sandbox.pty.kill(sandbox.pty.create(PtySize(rows=24, cols=80)).pid)


def test_a_tag_names_a_process_and_a_quiet_stream_is_kept_alive(
    sandbox: Sandbox, server: Server
) -> None:
    """The SDKs use neither tags, SIGTERM nor a short interval."""
    start = json.dumps({"process": {"cmd": "sleep", "args": ["600"]}, "tag": "nap"}).encode()
    with server.client("") as client:
        client.headers["Host"] = sandbox.get_host(49983)
        client.headers["X-Access-Token"] = sandbox._envd_access_token or ""
        client.headers["Connect-Timeout-Ms"] = "120000"
        with client.stream(
            "POST",
            "/process.Process/Start",
            content=struct.pack(">BI", 0, len(start)) + start,
            headers={"Content-Type": "application/connect+json", "Keepalive-Ping-Interval": "1"},
        ) as reply:
            chunks, received = reply.iter_bytes(), b""
            while b"keepalive" not in received:
                received += next(chunks)
            signal = {"process": {"tag": "nap"}, "signal": "SIGNAL_SIGTERM"}
            client.post("/process.Process/SendSignal", json=signal).raise_for_status()
            received += b"".join(chunks)
    assert b"signal: terminated" in received
    assert received.endswith(b"\x02\0\0\0\x02{}")


def test_a_message_is_refused_over_the_servers_limit(sandbox: Sandbox, server: Server) -> None:
    with server.client("") as client:
        client.headers["Host"] = sandbox.get_host(49983)
        client.headers["X-Access-Token"] = sandbox._envd_access_token or ""
        client.headers["Content-Type"] = "application/connect+json"
        for call in ["Start", "StreamInput"]:
            prefix = struct.pack(">BI", 0, (8 << 20) + 1)
            reply = client.post(f"/process.Process/{call}", content=prefix)
            assert b"over the limit of 8388608 bytes" in reply.content
