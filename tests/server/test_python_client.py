"""The Python client against a real server."""

import asyncio
import io
import signal
import tarfile
from pathlib import Path

import pytest
import spacelet
from harness import Server, eventually, run_async, tool
from spacelet import aio, events


def test_a_run_takes_and_gives_bytes(client: spacelet.Client) -> None:
    code = """
import os, sys
sys.stdout.buffer.write(sys.stdin.buffer.read())
print(sys.argv[1], os.environ["NAME"], open("a.txt").read(), end="", file=sys.stderr)
open("out.bin", "wb").write(open("b.bin", "rb").read() * 2)
sys.exit(3)
"""
    result = spacelet.run(
        code,
        args=["one"],
        env={"NAME": "two"},
        stdin=b"\xff\x00",
        files={"a.txt": "thrée", "b.bin": b"\xfe"},
        outputs=["*.bin"],
    )
    assert (result.stdout_bytes, result.stderr) == (b"\xff\x00", "one two thrée")
    assert result.files == {"out.bin": b"\xfe\xfe"}
    assert not result.ok and result.text.endswith("thrée\n[exited, exit code 3]")
    assert result.usage.cpu_seconds is not None


def test_a_run_streams(client: spacelet.Client) -> None:
    *output, last = client.stream("echo out; echo err >&2", language="bash")
    assert {(type(event), event.raw["text"]) for event in output} == {
        (events.Stdout, "out\n"),
        (events.Stderr, "err\n"),
    }
    assert isinstance(last, events.Result) and last.ok


def test_one_failure_in_a_batch_spoils_no_other(client: spacelet.Client) -> None:
    inputs: list[str | bytes | spacelet.Run] = [
        "2",
        b"x",
        {"template": "missing"},
        {"timeout_seconds": -1},
        {"stdin": b"4", "files": {"factor": b"5"}},
        {"stdin": "0" * (9 << 20)},
    ]
    code = "print(int(input()) * int(open('factor').read()))"
    batch = spacelet.map(code, inputs, stdin="1", files={"factor": "3"})
    items = sorted(batch, key=lambda item: item.index)
    assert [item.ok for item in items] == [True, False, False, False, True, False]
    assert [items[0].result.stdout, items[4].result.stdout] == ["6\n", "20\n"]
    assert "ValueError" in items[1].result.stderr
    assert "missing" in str(items[2].problem)
    assert isinstance(items[3].problem, spacelet.InvalidError)
    with pytest.raises(spacelet.TooLargeError):
        _ = items[5].result
    with pytest.raises(spacelet.InvalidError, match="concurrency"):
        next(spacelet.map(["pass", "pass"], concurrency=0))


def test_refusals_are_exceptions(server: Server, client: spacelet.Client) -> None:
    with pytest.raises(spacelet.UnauthorizedError):
        spacelet.Client(server.url, "wrong").run("pass")
    with pytest.raises(spacelet.NotFoundError):
        spacelet.Sandbox.connect("no/such")
    # The server answers before it has read these bodies.
    with pytest.raises(spacelet.TooLargeError):
        client.run("pass", stdin="x" * (20 << 20))
    with pytest.raises(spacelet.TooLargeError):
        run_async(aio.run("pass", stdin="x" * (20 << 20)))


def test_files_processes_and_ports(client: spacelet.Client, tmp_path: Path) -> None:
    with spacelet.Sandbox(env={"NAME": "Ada"}, metadata={"a": "b"}) as box:
        assert [each.info.metadata for each in client.sandboxes.list("running")] == [{"a": "b"}]
        check_files(box, tmp_path)
        check_processes(box)
        check_ports(box)
        assert box.usage().cpu_seconds > 0
        assert box.update(timeout_seconds=600).expires_at
        assert box.set_policy(allow=["web.test:1"]).policy.allow == ["web.test:1"]
        refused = box.exec(["bash", "-c", "cat </dev/tcp/other.test/22"])
        assert "other.test" in refused.denied[0].destination
        assert next(box.audit()).event == "deny"
    with pytest.raises(spacelet.NotFoundError):
        box.files.exists("a")


def check_files(box: spacelet.Sandbox, folder: Path) -> None:
    files = box.files
    content = bytes(range(256)) * 1500
    (folder / "large").write_bytes(content)
    with (folder / "large").open("rb") as file:
        assert files.write("a b/é&?.bin", file).size == len(content)
    assert b"".join(files.read_chunks("a b/é&?.bin")) == content
    with files.watch("a b") as watch:
        files.make_folder("a b/new")
        change = next(watch.events())
    assert isinstance(change, events.Changed) and (change.change, change.path) == ("created", "new")
    files.remove("a b/é&?.bin")
    files.write("note", "é")
    files.move("note", "a b/note")
    assert not files.exists("note") and files.info("a b/note").owner == "user"
    archive = b"".join(files.read_archive("a b"))
    assert "./note" in tarfile.TarFile(fileobj=io.BytesIO(archive)).getnames()
    files.write_archive("copy", archive)
    assert [info.kind for info in files.list("copy")] == ["folder", "file"]
    assert files.read_text("copy/note") == "é"
    with pytest.raises(spacelet.ForbiddenError):
        files.write("/etc/note", "")
    assert files.write("/etc/note", b"", user="root").owner == "root"


def check_processes(box: spacelet.Sandbox) -> None:
    assert box.exec('echo "$NAME" | tr a-z A-Z').stdout == "ADA\n"
    assert [event.type for event in box.stream_exec("echo")] == ["started", "stdout", "ended"]

    cat = box.processes.start(["cat"], open_input=True, label="cat")
    assert [info.label for info in box.processes.list()] == ["cat"] and cat.poll() is None
    cat.write("first")
    position = next(cat.events()).position
    cat.write(b"\xff", close=True)
    assert box.processes.get(cat.id).wait().stdout_bytes == b"first\xff"
    assert [event.raw.get("base64") for event in cat.events(position)] == ["/w==", None]

    terminal = box.processes.start("read _; stty size", terminal={"columns": 80, "rows": 24})
    terminal.resize(100, 30)
    terminal.write("\n")
    assert "30 100" in terminal.wait().stdout

    sleeper = box.processes.start(["sleep", "600"])
    sleeper.signal(signal.SIGTERM)
    assert eventually(sleeper.poll).exit_code == 128 + signal.SIGTERM


def check_ports(box: spacelet.Sandbox) -> None:
    with pytest.raises(spacelet.PortClosedError):
        box.ports.request(8000)
    code = r"""
import socket
listener = socket.create_server(("", 8000))
print(flush=True)
while True:
    with listener.accept()[0] as peer:
        peer.sendall(b"HTTP/1.0 404 No\r\n\r\n" + peer.recv(9999))
"""
    web = box.processes.start(["python3", "-Sc", code])
    next(web.events())
    reply = box.ports.request(8000, "/a?b", headers={"Authorization": "mine"})
    assert reply.status == 404 and reply.body.startswith(b"GET /a?b ") and b"mine" in reply.body
    assert box.ports.url(8000, "/a?b").endswith(f"/8000/a?b&spacelet_token={box.info.token}")
    assert box.info.token not in repr(box.info)
    web.kill()


def test_cells_keep_their_state_in_copies(client: spacelet.Client) -> None:
    with client.sandboxes.create() as box:
        other = box.contexts.create("bash", env={"X": "other"})
        cell = box.run_code("x = 21; print('hi'); display('shown'); [x]")
        assert cell.ok and cell.value and cell.value.json == [21]
        assert cell.text == "hi\n'shown'\n[21]"
        failed = box.run_code("1 / 0")
        assert failed.error and failed.error.name == "ZeroDivisionError"
        assert box.run_code("X=default", language="bash").ok
        assert other.submit("echo $X").wait().stdout == "other\n"
        assert box.run_code("exit", language="bash").status == "interpreter_died"
        assert box.run_code("echo new$X", language="bash").stdout == "new\n"
        other.close()
        assert [info.language for info in box.contexts.list()] == ["python", "bash"]

        (fork,) = box.fork()
        assert fork.run_code("x += 1; x").text == "22"
        assert spacelet.Sandbox.connect(box.id).run_code("x").text == "21"


@pytest.mark.slow
def test_saving_and_rolling_back(client: spacelet.Client) -> None:
    with spacelet.Sandbox() as box:
        snapshot = box.snapshot("before")
        assert box.run_code("X=1", language="bash").ok
        box.rollback()
        assert box.run_code("echo x$X", language="bash").stdout == "x\n"
        assert box.pause().state == "paused"
        with pytest.raises(spacelet.PausedError):
            box.exec("true")
        assert box.resume().state == box.refresh().state == "running"
    assert list(client.snapshots.list()) == [client.snapshots.get("before")] == [snapshot]
    client.snapshots.remove(snapshot.id)
    assert list(client.snapshots.list()) == []


def test_volumes(client: spacelet.Client) -> None:
    volume = client.volumes.create("inputs")
    files = client.volumes.files("inputs")
    files.make_folder("empty")
    files.write("a/note", "text")
    assert (files.read_text("a/note"), files.info("a/note").size) == ("text", 4)
    assert list(files.read_chunks("a/note")) == [b"text"]
    files.remove("a")
    assert [info.kind for info in files.list()] == ["folder"]
    assert [info.id for info in client.volumes.list()] == [client.volumes.get("inputs").id]
    with pytest.raises(spacelet.ConflictError):
        client.volumes.create(volume.name)
    client.volumes.remove("inputs")
    assert list(client.volumes.list()) == []


def test_keys(server: Server) -> None:
    keys = spacelet.Client(server.url, server.key).keys
    key = keys.create("guest", profile="tight")
    assert key.secret not in repr(key)
    keys.revoke(key.id)
    assert [each.profile for each in keys.list() if each.id == key.id and each.revoked_at] == [
        "tight"
    ]
    templates = spacelet.Client(server.url, keys.rotate(key.id).secret).templates
    assert "base" in [template.name for template in templates.list()]
    keys.purge(key.id)
    with pytest.raises(spacelet.UnauthorizedError):
        next(templates.list())


@pytest.mark.slow
def test_builds(server: Server, client: spacelet.Client) -> None:
    start = "FROM scratch\nCOPY busybox /bin/\n"
    files = {"busybox": tool("busybox").read_bytes()}
    templates = spacelet.Client(server.url, server.key).templates
    assert templates.build("tool", dockerfile=start, files=files, executable=["busybox"]).log
    assert templates.share("tool", ["*"]).shared_with == ["*"]
    with client.sandboxes.create(template="tool", memory_bytes=128 << 20) as box:
        assert box.exec(["busybox", "echo", "built"]).stdout == "built\n"
    templates.remove("tool")

    endless = start + 'RUN ["/bin/busybox", "sleep", "9999"]'
    build = client.builds.start("endless", dockerfile=endless, files=files, executable=["busybox"])
    stream = client.builds.events(build.id)
    assert isinstance(next(stream), events.Log)
    assert client.builds.cancel(build.id).state == "cancelled"
    with pytest.raises(spacelet.ProblemError):
        list(stream)
    assert client.builds.get(build.id) in client.builds.list()


def test_the_async_client(client: spacelet.Client) -> None:
    async def use() -> None:
        async with aio.Sandbox() as box:
            # Both must find the same default context.
            await asyncio.gather(*(box.run_code("X=x$X", language="bash") for _ in range(2)))
            assert (await box.run_code("echo $X", language="bash")).stdout == "xx\n"
            await box.files.write("a", io.BytesIO(b"x" * 300_000))
            assert [event.type async for event in box.stream_exec("wc a")][-1] == "ended"

    async def start_and_remove() -> None:
        box = aio.Sandbox()
        with pytest.raises(spacelet.SpaceletError, match="not awaited"):
            _ = box.id
        assert (await box).info.state == "running"
        await box.remove()

    # The second loop must not use the connections of the first.
    run_async(use())
    run_async(start_and_remove())
    assert list(client.sandboxes.list()) == []
