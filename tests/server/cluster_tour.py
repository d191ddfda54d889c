"""Two servers act as one. `scripts/test-cluster` runs this under `scripts/cluster`.

The last test stops the first server.
"""

import os
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import pytest
from calls import LIFECYCLE_LINE, STREAM, create, lines, ok, problem_of, sh, stdout
from e2b import Sandbox
from harness import HERE, TIMEOUT, eventually
from websockets.sync.client import connect

Pair = tuple[httpx.Client, httpx.Client]
VOLUME = "/v1/volumes/data"
MOUNT = {"volume": "data", "path": "/data", "writable": True}


def clients(secret: str) -> Pair:
    headers = {"Authorization": f"Bearer {secret}"}
    first, second = (
        httpx.Client(base_url=url, headers=headers, timeout=TIMEOUT, trust_env=False)
        for url in os.environ["SPACELET_URLS"].split()
    )
    return first, second


@pytest.fixture(scope="module")
def admins() -> Pair:
    return clients(os.environ["SPACELET_API_KEY"])


@pytest.fixture
def key(admins: Pair, request: pytest.FixtureRequest) -> Iterator[Any]:
    """Made through one server, and purged through the other."""
    new = {"name": "test", "profile": getattr(request, "param", "default")}
    key = ok(admins[0].post("/v1/keys", json=new))
    yield key
    ok(admins[1].post(f"/v1/keys/{key['id']}/purge"))
    assert ok(admins[1].get("/v1/admin/sandboxes"))["items"] == []


def running(admin: httpx.Client) -> int:
    metrics = admin.get("/metrics").text.splitlines()
    return next(int(line.split()[1]) for line in metrics if line.startswith("spacelet_running "))


def test_every_protocol_reaches_a_sandbox_through_the_other_server(
    key: Any, monkeypatch: pytest.MonkeyPatch
) -> None:
    first, second = clients(key["secret"])
    sandbox = create(first, metadata={"team": "a\0"})
    info = ok(second.get(sandbox))
    assert ok(second.get("/v1/sandboxes"))["items"] == [info]
    request = {"command": ["echo", "streamed"]}
    with second.stream("POST", f"{sandbox}/exec", json=request, headers=STREAM) as reply:
        assert stdout(list(lines(reply))) == "streamed\n"
    data = os.urandom(1 << 20)
    ok(second.put(f"{sandbox}/files", params={"path": "data"}, content=iter([data])))
    assert second.get(f"{sandbox}/files", params={"path": "data"}).content == data

    params = {
        "name": "write_file",
        "arguments": {"sandbox": info["id"], "path": "a", "content": "b"},
    }
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    ok(second.post("/mcp", json=call, headers={"Accept": "application/json, text/event-stream"}))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("E2B_API_KEY", key["secret"].replace("spl_", "e2b_"))
    for name in ["E2B_API_URL", "E2B_SANDBOX_URL"]:
        monkeypatch.setenv(name, str(second.base_url))
    assert Sandbox.connect(info["id"]).commands.run("cat a").stdout == "b"
    for value, count in [("a%00", 1), ("a", 0)]:
        assert len(ok(second.get("/v2/sandboxes", params={"metadata": f"team={value}"}))) == count

    context = ok(second.post(f"{sandbox}/contexts"))["id"]
    code = (HERE / "guest_echo.py").read_text()
    ok(second.post(f"{sandbox}/contexts/{context}/cells", json={"code": code}))
    token = {"Spacelet-Token": info["token"]}
    echoed = second.get("/page", headers=token | {"Host": f"8000-{info['id']}.box.test"}).text
    assert echoed.startswith("GET /page ") and "spacelet-" not in echoed.lower(), echoed
    url = f"ws://{second.base_url.netloc.decode()}{sandbox}/ports/8000/"
    with connect(url, additional_headers=token, proxy=None, open_timeout=TIMEOUT) as socket:
        socket.send("ping")
        assert socket.recv(TIMEOUT) == "ping"

    # The routes that servers use among themselves are out of a client's reach.
    path = f"/cluster/sandboxes/{info['id']}/Remove"
    claims = {"Spacelet-Own-Request": "1", "Spacelet-Hops": "1"}
    assert second.post(path, headers=claims).status_code == 404
    passed_on = second.post(path, headers=claims | token | {"Host": f"8000-{info['id']}.box.test"})
    assert passed_on.text.startswith(f"POST {path} ")


@pytest.mark.parametrize("key", ["tight"], indirect=True)
def test_quotas_and_idempotency_keys_hold_across_servers(key: Any) -> None:
    both = clients(key["secret"])

    def on_both(path: str, **options: Any) -> list[httpx.Response]:
        with ThreadPoolExecutor() as pool:
            return list(pool.map(lambda api: api.post(path, **options), both))

    header = {"Idempotency-Key": "one"}
    [sandbox] = {ok(reply)["id"] for reply in on_both("/v1/sandboxes", headers=header)}
    for reply in on_both("/v1/sandboxes", headers=header, json={"env": {"A": "b"}}):
        assert problem_of(reply) == (409, "conflict")
    for reply in on_both("/v1/sandboxes"):
        assert problem_of(reply) == (429, "busy")
    ok(both[0].delete(f"/v1/sandboxes/{sandbox}"))
    assert sorted(reply.status_code for reply in on_both("/v1/sandboxes")) == [201, 429]
    # A run doesn't ask the database, so the other server learns of the sandbox a moment later.
    eventually(lambda: {r.status_code for r in on_both("/v1/run", json={"code": ""})} == {429})
    replies = on_both("/v1/volumes", json={"name": "data"})
    assert sorted(reply.status_code for reply in replies) == [201, 409]


def test_a_full_server_passes_a_start_on_and_events_come_from_both(key: Any, admins: Pair) -> None:
    first, second = clients(key["secret"])
    with second.stream("GET", "/v1/events") as reply:
        events = lines(reply, LIFECYCLE_LINE)
        assert next(events)["type"] == "started"
        sandboxes = [create(first).split("/")[-1] for _ in range(4)]
        assert {next(events)["sandbox"] for _ in sandboxes} == set(sandboxes)
    assert [running(admin) for admin in admins] == [3, 1]
    assert ok(first.post("/v1/run", json={"code": "print(1)"}))["stdout"] == "1\n"
    page = ok(second.get("/v1/sandboxes?limit=3"))
    rest = ok(first.get("/v1/sandboxes", params={"after": page["next"]}))
    assert [item["id"] for item in page["items"] + rest["items"]] == sandboxes

    paths = [f"/v1/sandboxes/{sandbox}" for sandbox in sandboxes]
    tokens = {ok(first.get(path))["token"] for path in paths}
    secret = ok(admins[0].post(f"/v1/keys/{key['id']}/rotate"))["secret"]
    assert problem_of(second.post("/v1/run", json={"code": ""})) == (401, "unauthorized")
    _, second = clients(secret)
    assert not tokens & {ok(second.get(path))["token"] for path in paths}
    eventually(lambda: ok(second.get("/v1/key"))["usage"]["sandboxes"] == 4)


def test_what_the_first_server_held_goes_on_after_it_has_stopped(key: Any, admins: Pair) -> None:
    first, second = clients(key["secret"])
    volume = ok(second.post("/v1/volumes", json={"name": "data"}))["id"]
    sandbox = create(first, env={"NAME": "value"}, mounts=[MOUNT])
    neighbour = create(second, mounts=[MOUNT])
    assert [running(admin) for admin in admins] == [1, 1]
    upgrade = {"Connection": "upgrade", "Upgrade": "spacelet", "Spacelet-Own-Request": "1"}
    assert second.post(f"/cluster/volumes/{volume}/mount/true", headers=upgrade).status_code == 404
    assert problem_of(second.delete(VOLUME)) == (409, "conflict")
    context = f"{sandbox}/contexts/{ok(second.post(f'{sandbox}/contexts'))['id']}"
    ok(second.post(f"{context}/cells", json={"code": "x = 21"}))
    sh(second, sandbox, "echo disk >file; echo memory >/dev/shm/file")
    ok(second.post(f"{sandbox}/snapshots", json={"name": "prepared"}))
    sh(first, neighbour, "cd /data; mkdir -m 750 a; echo volume >a/b; ln a/b c; ln -s a/b d")
    ok(second.put(f"{VOLUME}/files?path=e", content=b"uploaded\n"))
    describe = "cd /data; stat -c '%n %a %h %Y' a a/b c e; readlink d; cat d e"
    described = sh(second, sandbox, describe)
    before = ok(second.get(sandbox))

    pid = int(os.environ["SPACELET_PIDS"].split()[0])
    os.kill(pid, signal.SIGTERM)
    eventually(lambda: not Path(f"/proc/{pid}").exists(), TIMEOUT)
    after = ok(second.get(sandbox))
    assert (after["state"], after["token"]) == ("running", before["token"])
    assert sh(second, sandbox, "echo $NAME; cat file /dev/shm/file") == "value\ndisk\nmemory\n"
    cell = ok(second.post(f"{context}/cells", json={"code": "x * 2"}))
    assert cell["value"] == {"text/plain": "42"}
    assert sh(second, sandbox, describe) == described
    assert sh(second, neighbour, "cat /data/c") == "volume\n"
    assert sh(second, create(second, template="prepared"), "cat /dev/shm/file") == "memory\n"
