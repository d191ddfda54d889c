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
from pathlib import Path
from typing import Any

import httpx
import pytest
from calls import create, ok, sh
from harness import TIMEOUT, eventually, folder_servers, kill_folder_servers, spacelet


@pytest.fixture(autouse=True)
def variables(api: httpx.Client, monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setenv("SPACELET_URL", str(api.base_url))
    monkeypatch.setenv("SPACELET_API_KEY", api.headers["Authorization"].split()[1])
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sandbox(api: httpx.Client) -> str:
    return create(api).rsplit("/", 1)[1]


def run(*words: str, stdin: bytes = b"", status: int = 0) -> subprocess.CompletedProcess[bytes]:
    ended = subprocess.run(
        [spacelet(), "sandbox", *words], input=stdin, capture_output=True, timeout=TIMEOUT
    )
    assert ended.returncode == status, ended.stderr
    return ended


def run_json(*words: str, stdin: bytes = b"", status: int = 0) -> Any:
    return json.loads(run("--json", *words, stdin=stdin, status=status).stdout)


def shell_output(sandbox: str, script: str, status: int = 0) -> str:
    ended = run("exec", sandbox, "sh", "-c", script, status=status)
    return (ended.stdout + ended.stderr).decode()


def test_exec_passes_exact_streams_and_the_status(sandbox: str) -> None:
    data = bytes(range(256)) * 400
    script = "cat; echo $A >&2; exit 7"
    ended = run("exec", "--env", "A=é", sandbox, "sh", "-c", script, stdin=data, status=7)
    assert (ended.stdout, ended.stderr) == (data, "é\n".encode())
    assert run("exec", sandbox, "true", stdin=data).stderr == b""
    assert b"was not found" in run("exec", "a/b", "true", status=2).stderr

    flags = ["--json", "--workdir", "/etc", "--env", "A=1", "--timeout", "5m"]
    script = "pwd; echo $A; cat >&2; exit 3"
    ended = run("exec", *flags, sandbox, "sh", "-c", script, stdin=b"\xff", status=3)
    assert json.loads(ended.stdout) == {
        "status": "exited",
        "exit_code": 3,
        "stdout": "/etc\n1\n",
        "stderr": "\ufffd",
        "stderr_base64": "/w==",
        "truncated": False,
        "denied": [],
    }
    assert run("exec", sandbox, "echo", "--json").stdout == b"--json\n"
    assert b"--timeout" in run("exec", "--timeout=1s", sandbox, "sleep", "600", status=124).stderr
    assert "/none" in run_json("exec", "--workdir=/none", sandbox, "true", status=2)["error"]
    assert run_json("exec", "--timeout=soon", sandbox, "true", status=2)["status"] == "failed"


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
    removed = run_json("rm", sandbox, "none", child, status=2)
    assert [(result["id"], "error" in result) for result in removed] == [
        (sandbox, False),
        ("none", True),
        (child, False),
    ]
    assert run("list", "--json").stdout == b"[]\n"


def test_cp_copies_files_and_folders_both_ways(sandbox: str) -> None:
    data = bytes(range(256)) * 2000
    Path("app/.git").mkdir(parents=True)
    Path("app/empty").mkdir()
    Path("app/.git/HEAD").write_text("head")
    Path("app/é &#.bin").write_bytes(data)
    Path("app/tool").write_text("echo ran")
    Path("app/tool").chmod(0o755)
    Path("app/link").symlink_to("tool")
    os.mkfifo("app/pipe")

    copied = run_json("cp", "app", f"{sandbox}:")
    assert (copied["destination"], copied["files"], copied["skipped_count"]) == ("app", 3, 1)
    run("cp", "app/tool", f"{sandbox}:bin/")
    run("cp", "app/tool", f"{sandbox}:renamed")
    run("cp", "app/.git/.", f"{sandbox}:bin")
    assert b"onto the file" in run("cp", "app", f"{sandbox}:renamed", status=2).stderr
    assert b"Permission denied" in run("cp", "app", f"{sandbox}:/etc", status=2).stderr
    run("cp", "--user", "root", "app/tool", f"{sandbox}:/etc")
    script = "app/link; bin/tool; ./renamed; /etc/tool; cat bin/HEAD; ln -s /etc app/out"
    assert shell_output(sandbox, script) == "ran\n" * 4 + "head"

    notes = run("cp", f"{sandbox}:app", "back").stderr.decode()
    assert '".git"' in notes and '"out"' in notes
    assert sorted(os.listdir("back")) == ["empty", "link", "tool", "é &#.bin"]
    assert Path("back/é &#.bin").read_bytes() == data
    assert os.readlink("back/link") == "tool" and os.access("back/tool", os.X_OK)
    run("cp", "--with-git", f"{sandbox}:app", "back")
    assert Path("back/app/.git/HEAD").read_text() == "head"
    assert run_json("cp", f"{sandbox}:app/link", ".")["destination"] == "./link"
    assert Path("link").read_text() == "echo ran" and os.access("link", os.X_OK)
    assert b"No such file" in run("cp", f"{sandbox}:none", "link", status=2).stderr
    assert b"sandbox" in run("cp", "none:app", "link", status=2).stderr
    for destination in ["back", "back/link"]:
        assert b"is a link" in run("cp", f"{sandbox}:app/link", destination, status=2).stderr
    assert b"ID:PATH" in run("cp", "app", "./a:b", status=2).stderr
    assert Path("link").read_text() == "echo ran"


def test_a_folder_and_a_volume_stay_mounted_through_the_loop(
    api: httpx.Client, tmp_path: Path
) -> None:
    project = tmp_path / "project"
    project.mkdir()
    (project / "file").write_text("first\n")
    run("volumes", "create", "cache")
    assert b'"./project"' in run("create", "--mount", "project", status=2).stderr
    assert b"No such file" in run("create", "--mount", "./none", status=2).stderr
    with kill_folder_servers(project):
        run("create", "--mount", "./project", "--template", "none", status=2)
        eventually(lambda: not folder_servers(project))

        mounts = ["--mount=./project:/rw:rw", "--mount=project/:/ro", "--mount=cache:/cache:rw"]
        created = run_json("create", *mounts, "--env", "A=1", "--timeout", "1h")
        sandbox = created["id"]
        assert [mount["writable"] for mount in created["mounts"]] == [True, False, True]
        assert str(tmp_path) not in json.dumps(created)
        assert "Read-only" in shell_output(sandbox, "echo $A >own; touch /ro/new", status=1)
        snapshot = run_json("snapshot", "--name", "good", sandbox)
        shell_output(sandbox, "rm own; echo parent | tee /cache/log >>/rw/file")
        (child,) = run_json("fork", sandbox)
        shell_output(child["id"], "echo child | tee -a /cache/log >>/rw/file")
        assert run_json("rollback", sandbox, "good")["token"] == created["token"]
        assert shell_output(sandbox, "cat own /ro/file") == "1\nfirst\nparent\nchild\n"
        assert (project / "file").read_text() == "first\nparent\nchild\n"

        run("rm", sandbox, child["id"])
        assert snapshot["id"] in run("snapshots", "list").stdout.decode()
        assert b"mounted by the snapshot" in run("volumes", "rm", "cache", status=2).stderr
        request = {"template": "good", "language": "bash", "code": "cat /cache/log; ls /rw"}
        assert ok(api.post("/v1/run", json=request))["stdout"] == "parent\nchild\nfile\n"
        run("snapshots", "rm", "good")
        eventually(lambda: not folder_servers(project))
    run("volumes", "rm", "cache")
    assert run("volumes", "list").stdout.split() == [b"NAME", b"SIZE", b"CREATED"]


def test_a_sandbox_resumes_without_the_process_that_served_its_folder(
    api: httpx.Client, tmp_path: Path
) -> None:
    (tmp_path / "file").write_text("served")
    with kill_folder_servers(tmp_path):
        sandbox = run("create", "--keep", "--mount", str(tmp_path)).stdout.decode().strip()
        path = f"/v1/sandboxes/{sandbox}"
        assert sh(api, path, "cp /workspace/file own; cat own") == "served"
    run("pause", sandbox)
    assert sh(api, path, "! cat /workspace/file && cat own") == "served"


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
