"""Processes, files and contexts."""

import hashlib
import io
import random
import tarfile
from collections.abc import Iterator

import httpx
import pytest
from calls import STREAM, create, lines, ok, problem_of, sh, stdout
from harness import eventually


@pytest.fixture
def sandbox(api: httpx.Client) -> str:
    return create(api, env={"SHARED": "yes"})


def test_processes(api: httpx.Client, sandbox: str) -> None:
    request = {"command": ["sh", "-c", "echo $SHARED $OWN $PWD $USER"], "env": {"OWN": "1"}}
    result = ok(api.post(f"{sandbox}/exec", json=request | {"user": "root", "folder": "/tmp"}))
    assert result["stdout"] == "yes 1 /tmp root\n"
    assert problem_of(api.post(f"{sandbox}/exec", json={"command": ["nothing"]}))[0] == 404

    started = api.post(f"{sandbox}/processes", json={"command": ["cat"], "open_input": True})
    cat = f"{sandbox}/processes/{ok(started)['id']}"
    assert [process["command"] for process in ok(api.get(f"{sandbox}/processes"))["items"]] == [
        ["cat"]
    ]
    ok(api.post(f"{cat}/input", content="one"))
    with api.stream("GET", f"{cat}/events") as reply:
        first = next(lines(reply))
    assert first["text"] == "one" and ok(api.get(cat))["ended"] is None
    ok(api.post(f"{cat}/input", params={"close": True}, content="two"))
    rest = list(lines(api.get(f"{cat}/events", params={"position": first["position"]})))
    assert stdout(rest) == "two" and rest[-1]["type"] == "ended"
    assert ok(api.get(cat))["ended"] == {"status": "exited", "exit_code": 0}

    for end, exit_code in [("signal", 143), ("kill", 137)]:
        started = api.post(f"{sandbox}/processes", json={"command": ["sleep", "600"]})
        sleep = f"{sandbox}/processes/{ok(started)['id']}"
        ok(api.delete(sleep) if end == "kill" else api.post(f"{sleep}/signal", json={"signal": 15}))
        assert list(lines(api.get(f"{sleep}/events")))[-1]["exit_code"] == exit_code


def test_a_terminal(api: httpx.Client, sandbox: str) -> None:
    request = {"command": ["sh", "-c", "read _; stty size"], "terminal": {"columns": 9, "rows": 9}}
    with api.stream("POST", f"{sandbox}/exec", json=request, headers=STREAM) as reply:
        events = lines(reply)
        process = f"{sandbox}/processes/{next(events)['id']}"
        ok(api.post(f"{process}/resize", json={"columns": 100, "rows": 30}))
        ok(api.post(f"{process}/input", content="\n"))
        assert stdout(list(events)) == "\r\n30 100\r\n"


def test_files(api: httpx.Client, sandbox: str) -> None:
    files, folders = f"{sandbox}/files", f"{sandbox}/folders"
    ok(api.put(folders, params={"path": "in"}))
    watch = f"{sandbox}/watches/{ok(api.post(f'{sandbox}/watches', json={'path': 'in'}))['id']}"
    data = random.Random(1).randbytes(1_200_000)
    info = ok(api.put(files, params={"path": "in/a é&b"}, content=data))
    assert (info["path"], info["size"], info["owner"]) == ("/home/user/in/a é&b", len(data), "user")
    ok(api.post(f"{files}/move", json={"from": "in/a é&b", "to": "in/c"}))
    assert sh(api, sandbox, "sha256sum in/c").split()[0] == hashlib.sha256(data).hexdigest()
    assert api.get(files, params={"path": "in/c"}).content == data

    sh(api, sandbox, "ln -s c in/link")
    first = ok(api.get(folders, params={"path": "in", "limit": 1}))
    second = ok(api.get(folders, params={"path": "in", "limit": 1, "after": first["next"]}))
    assert [entry["kind"] for entry in first["items"] + second["items"]] == ["file", "link"]
    assert second["next"] is None
    assert ok(api.get(f"{files}/info", params={"path": "in/link"}))["target"] == "c"

    with api.stream("GET", f"{watch}/events") as reply:
        assert ("created", "link") in ((line["change"], line["path"]) for line in lines(reply))
    ok(api.delete(watch))
    ok(api.delete(files, params={"path": "in"}))
    assert problem_of(api.get(files, params={"path": "in/c"})) == (404, "not_found")
    assert problem_of(api.put(files, params={"path": "/etc/a"})) == (403, "forbidden")
    ok(api.put(files, params={"path": "/etc/a", "user": "root"}))


def test_a_folder_goes_in_and_out_as_an_archive(api: httpx.Client, sandbox: str) -> None:
    archive, data = f"{sandbox}/folders/archive", random.Random(1).randbytes(1_200_000)
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        member = tarfile.TarInfo("bin/é")
        member.size, member.mode = len(data), 0o775
        tar.addfile(member, io.BytesIO(data))
    ok(api.put(archive, params={"path": "new/site"}, content=packed.getvalue()))
    reply = api.get(archive, params={"path": "new"}).raise_for_status()
    with tarfile.open(fileobj=io.BytesIO(reply.content)) as tar:
        assert tar.getnames() == [".", "./site", "./site/bin", "./site/bin/é"]
        member = tar.getmember("./site/bin/é")
        file = tar.extractfile(member)
        assert file and (file.read(), member.mode, member.uname) == (data, 0o775, "user")

    cut_short = packed.getvalue()[:9999]
    for bad, cause in [(b"no tar" * 200, "as a tar archive"), (cut_short, "ends within")]:
        reply = api.put(archive, params={"path": "new/site"}, content=bad)
        assert problem_of(reply) == (400, "invalid") and cause in reply.text
    assert sh(api, sandbox, "cd new/site/bin; wc -c $(ls -A)") == f"{len(data)} é\n"
    assert problem_of(api.get(archive, params={"path": "nowhere"})) == (404, "not_found")
    assert problem_of(api.put(archive, params={"path": "/etc/new"})) == (403, "forbidden")
    sh(api, sandbox, "chmod 0 new/site/bin")
    with pytest.raises(httpx.RemoteProtocolError):
        api.get(archive, params={"path": "new/site"})


def test_an_archive_unpacks_to_the_tree_that_was_packed(api: httpx.Client, sandbox: str) -> None:
    make = """mkdir -p tree/a/empty tree/shut; cd tree; long=$(printf %0200d 0)
        seq 50000 >a/file; ln a/file hard; ln -s a/file soft; ln -s $long $long-link; mkfifo pipe
        truncate -s 1M sparse; echo end >>sparse; touch $long shut/b 'a b'; chmod 4711 'a b'
        chmod 555 shut; find . -exec touch -h -d 2020-02-02 {} +
        tar --format=gnu --sparse -cf ../gnu.tar .; tar --format=pax -cf ../pax.tar ."""
    sh(api, sandbox, make)
    look = """find . -printf '%p %y %m %n %l\\n' | sort; find . -type f -exec md5sum {} + | sort
        find . '(' -type f -o -type d ')' -newermt 2021-01-01"""
    expected = sh(api, sandbox, f"cd tree; {look}")
    for name in ["gnu", "pax"]:
        packed = api.get(f"{sandbox}/files", params={"path": f"{name}.tar"}).content
        # The second time, every file exists already.
        for _ in range(2):
            ok(api.put(f"{sandbox}/folders/archive", params={"path": name}, content=packed))
        assert sh(api, sandbox, f"cd {name}; {look}") == expected


def test_a_folder_is_listed_once_for_all_its_pages(api: httpx.Client, sandbox: str) -> None:
    def page(after: str | None = None) -> tuple[list[str], str | None]:
        params = {"path": "many", "limit": "2"} | ({"after": after} if after else {})
        answer = ok(api.get(f"{sandbox}/folders", params=params))
        return [item["path"][-1] for item in answer["items"]], answer["next"]

    sh(api, sandbox, "mkdir many; cd many; touch e d c b a")
    first, after_first = page()
    sh(api, sandbox, "rm many/c")
    second, after_second = page(after_first)
    assert (first, second, page(after_second)) == (["a", "b"], ["c", "d"], (["e"], None))
    # A cursor that is used again lists the folder anew.
    assert page(after_first) == (["d", "e"], None)


def test_an_upload_that_breaks_off_leaves_no_file(api: httpx.Client, sandbox: str) -> None:
    def broken() -> Iterator[bytes]:
        yield b"x" * 100_000
        eventually(lambda: sh(api, sandbox, "ls -A up || true"))
        raise ConnectionAbortedError

    with pytest.raises((ConnectionAbortedError, httpx.TransportError)):
        api.put(f"{sandbox}/files", params={"path": "up/a"}, content=broken())
    eventually(lambda: sh(api, sandbox, "ls -A up") == "")


def test_contexts(api: httpx.Client, sandbox: str) -> None:
    made = ok(api.post(f"{sandbox}/contexts"))
    assert ok(api.get(f"{sandbox}/contexts"))["items"] == [made]
    context = f"{sandbox}/contexts/{made['id']}"
    code = "import os; x = os.environ['SHARED']; display({'image/png': b'\\0'}, raw=True); x"
    result = ok(api.post(f"{context}/cells", json={"code": code}))
    assert result["value"] == {"text/plain": "'yes'"}
    assert result["displays"] == [{"image/png": "AA=="}]

    for interrupt in ["{context}/interrupt", "{sandbox}/cells/{id}/interrupt"]:
        endless = {"code": "print(x, flush=True)\nwhile 1: pass"}
        with api.stream("POST", f"{context}/cells", json=endless, headers=STREAM) as reply:
            events = lines(reply)
            cell = next(events)["id"]
            assert "stdout" in (event["type"] for event in events)
        ok(api.post(interrupt.format(context=context, sandbox=sandbox, id=cell)))
        again = list(lines(api.get(f"{sandbox}/cells/{cell}/events")))
        assert stdout(again) == "yes\n" and again[-1]["status"] == "interrupted"

    ok(api.post(f"{context}/restart"))
    assert ok(api.post(f"{context}/cells", json={"code": "x"}))["error"]["name"] == "NameError"
    ok(api.delete(context))
    assert problem_of(api.post(f"{context}/cells", json={"code": "1"})) == (404, "not_found")
