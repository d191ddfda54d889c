"""The server that the Python client starts for itself."""

import os
import signal
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

import harness
import pytest
from harness import eventually, output_of
from python_client import client_environment, client_program, line_from


@pytest.fixture(autouse=True)
def no_server(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.delenv("SPACELET_URL", raising=False)
    monkeypatch.delenv("SPACELET_API_KEY", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))


def running_processes() -> Iterator[tuple[int, int]]:
    """The id and the session of each."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, session = path.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        if state != "Z":
            yield int(path.parent.name), int(session)


def test_one_private_server_serves_a_program_and_ends_with_it() -> None:
    code = """
import asyncio, os, signal, sys
from concurrent.futures import ThreadPoolExecutor
from spacelet._private import private_server

def start(_):
    list(spacelet.Client().sandboxes.list())
    return private_server()

(server,) = set(ThreadPoolExecutor(4).map(start, range(4)))
print(spacelet.run("print(6 * 7)").stdout, end="")
signal.signal(signal.SIGINT, lambda *_: None)
os.killpg(0, signal.SIGINT)
print(asyncio.run(spacelet.aio.Client().volumes.create("kept")).name)
if os.fork() == 0:
    print(spacelet.Client().volumes.get("kept").name)
    print(server._process.pid, server.known_endpoint().name)
sys.stdin.read()
"""
    with client_program(code) as program:
        assert [line_from(program) for _ in range(3)] == ["42", "kept", "kept"]
        pid, socket = line_from(program).split(" ", 1)
        folder = Path(socket).parent
        assert (stat.S_IMODE(folder.stat().st_mode), folder.stat().st_uid) == (0o700, os.getuid())
        server = [each for each, session in running_processes() if session == int(pid)]
        assert server and not listens_on_tcp(server)

        # The forked child lives on, until its input is closed.
        program.send_signal(signal.SIGKILL)
        eventually(lambda: all(session != int(pid) for _, session in running_processes()))
        assert not folder.exists()
        assert any(session == program.pid for _, session in running_processes())


def listens_on_tcp(processes: list[int]) -> bool:
    tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
    rows = [row.split() for table in tables for row in table.splitlines()[1:]]
    listeners = {f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}
    files = [file for pid in processes for file in Path(f"/proc/{pid}/fd").glob("*")]
    return any(os.path.basename(os.path.realpath(file)) in listeners for file in files)


def write_program(path: Path, script: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def start_error(**variables: str) -> str:
    code = """
import spacelet
try:
    spacelet.run("")
except spacelet.PrivateServerError as error:
    print(error)
"""
    return output_of([sys.executable, "-c", code], env=client_environment(**variables))


def test_the_program_is_sought_in_order(tmp_path: Path) -> None:
    variables = {"SPACELET_BINARY": "", "PATH": str(tmp_path / "path")}
    assert "SPACELET_URL is not set" in start_error(**variables)

    write_program(tmp_path / "path/spacelet", "echo from the PATH >&2; exit 3")
    assert start_error(**variables).endswith("the status 3:\nfrom the PATH\n")

    write_program(tmp_path / "bin/spacelet", "echo from the wheel >&2")
    distribution = tmp_path / "lib/spacelet-0.1.0.dist-info"
    distribution.mkdir(parents=True)
    (distribution / "METADATA").write_text("Name: spacelet\n")
    (distribution / "RECORD").write_text("spacelet/__init__.py,,\n../bin/spacelet,,\n")
    variables["PYTHONPATH"] = f"{client_environment()['PYTHONPATH']}:{distribution.parent}"
    assert "from the wheel" in start_error(**variables)

    variables["SPACELET_BINARY"] = str(tmp_path / "chosen")
    assert "chosen', which is not a program" in start_error(**variables)
    write_program(tmp_path / "chosen", "echo from the variable >&2")
    assert "from the variable" in start_error(**variables)


def test_a_server_that_cant_start_gives_its_cause(tmp_path: Path) -> None:
    config = tmp_path / "missing.toml"
    wrapper = write_program(tmp_path / "a", f'exec {harness.spacelet()} "$@" --config {config}')
    assert "missing.toml" in start_error(SPACELET_BINARY=str(wrapper))

    announce = f"""echo '{{"socket": "{tmp_path}/socket", "key": "key"}}'"""
    late = write_program(tmp_path / "b", f"{announce}; echo no room >&2; exit 1")
    assert start_error(SPACELET_BINARY=str(late)).endswith("no room\n")
