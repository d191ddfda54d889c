"""Sandboxes from start to end, through E2B's Python SDK."""

import os
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import pytest
from calls import ok, web_server
from e2b import (
    ALL_TRAFFIC,
    AuthenticationException,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxQuery,
    SandboxState,
)
from e2b.sandbox.signature import get_signature
from e2b_code_interpreter import Sandbox
from harness import Server, eventually

pytestmark = pytest.mark.usefixtures("e2b_variables")

TOKEN_HEADERS = ["X-Access-Token", "E2B-Traffic-Access-Token"]


@pytest.fixture(scope="module")
def sandbox(e2b_variables: None) -> Sandbox:
    return Sandbox.create("base", metadata={"job": "a&b=c %41"}, envs={"SHARED": "yes"})


@pytest.fixture
def site() -> Iterator[int]:
    with web_server() as (port, _):
        yield port


def printed(sandbox: Sandbox, script: str) -> str:
    return "".join(sandbox.run_code(script, language="bash").logs.stdout).strip()


def listed(**query: Any) -> list[str]:
    pages, ids = Sandbox.list(SandboxQuery(**query), limit=1), []
    while pages.has_next:
        ids += [info.sandbox_id for info in pages.next_items()]
    return ids


def test_a_sandbox_is_described_and_its_timeout_moves(sandbox: Sandbox) -> None:
    sandbox.set_timeout(1000)
    info = sandbox.get_info()
    assert (info.template_id, info.cpu_count, info.memory_mb) == ("base", 1, 512)
    assert 900 < (info.end_at - datetime.now(UTC)).total_seconds() <= 1000
    assert Sandbox.connect(sandbox.sandbox_id, timeout=10).get_info().end_at == info.end_at
    assert Sandbox.connect(sandbox.sandbox_id, timeout=2000).get_info().end_at > info.end_at
    [usage] = sandbox.get_metrics()
    assert 0 < usage.mem_used < usage.mem_total <= 512 << 20
    assert usage.disk_used < usage.disk_total == 4 << 30
    assert sandbox.get_metrics(end=info.started_at - timedelta(hours=1)) == []


def test_state_survives_a_pause_a_fork_and_a_snapshot(sandbox: Sandbox) -> None:
    printed(sandbox, "kept=42")
    sandbox.set_paused_retention(7200)
    assert sandbox.pause()
    assert not sandbox.pause()
    assert not sandbox.is_running()
    assert listed(state=[SandboxState.PAUSED]) == [sandbox.sandbox_id]
    lifecycle = sandbox.get_info().lifecycle
    assert lifecycle and lifecycle["paused_retention"] == 7200
    assert printed(sandbox.connect(), "echo $kept") == "42"

    snapshot = sandbox.create_snapshot(name="ready")
    assert Sandbox.list_snapshots(name="ready").next_items() == [snapshot]
    copies = [*sandbox.fork(count=2), Sandbox.create("ready")]
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert not Sandbox.delete_snapshot(snapshot.snapshot_id)
    ids = [sandbox.sandbox_id]
    for copy in copies:
        assert isinstance(copy, Sandbox)
        assert printed(copy, "echo $((++kept)) $SHARED") == "43 yes"
        ids.append(copy.sandbox_id)
    assert listed() == ids[::-1]
    assert listed(metadata={"job": "a&b=c %41"}, template="base") == ids[2::-1]
    assert all(Sandbox.kill(sandbox_id) for sandbox_id in ids[1:])


def test_a_pause_without_memory_keeps_files_and_forgets_contexts() -> None:
    with Sandbox.create("base") as sandbox:
        printed(sandbox, "lost=memory; echo file >note")
        assert sandbox.pause(mode="filesystem")
        # The new guest gives this context the id that the default context had.
        other = sandbox.connect().create_code_context(language="bash")
        sandbox.run_code("lost=other", context=other)
        assert printed(sandbox, "echo $lost $(<note)") == "file"


@pytest.mark.slow
def test_a_disk_that_no_longer_boots_is_resumed_with_its_memory() -> None:
    with Sandbox.create("base") as sandbox:
        sandbox.commands.run("rm /etc/hosts; mkdir /etc/hosts; echo kept >/note", user="root")
        assert sandbox.pause(mode="filesystem")
        assert sandbox.connect().files.read("/note") == "kept\n"


@pytest.mark.slow
def test_a_timeout_a_snapshot_and_a_resume_can_leave_memory_out_too() -> None:
    def boot_id(sandbox: Sandbox) -> str:
        assert sandbox.files.read("note") == "kept"
        return str(sandbox.files.read("/proc/sys/kernel/random/boot_id"))

    on_timeout: Any = {"action": "pause", "mode": "filesystem"}
    with Sandbox.create("base", lifecycle={"on_timeout": on_timeout}) as sandbox:
        sandbox.files.write("note", "kept")
        boots = [boot_id(sandbox)]
        with Sandbox.create(sandbox.create_snapshot(mode="filesystem").snapshot_id) as copy:
            boots.append(boot_id(copy))
        sandbox.set_timeout(0)
        eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED)
        boots.append(boot_id(sandbox.connect()))
        sandbox.pause()
        assert boot_id(sandbox.connect()) == boots[-1]
        sandbox.pause()
        boots.append(boot_id(sandbox.connect(on_resume="reboot")))
    assert len(set(boots)) == 4


def test_a_repeated_creation_makes_nothing_more() -> None:
    with Sandbox.create("base", idempotency_key="once") as first:
        assert Sandbox.create("base", idempotency_key="once").sandbox_id == first.sandbox_id
        with pytest.raises(SandboxException, match="another request"):
            Sandbox.create("base", idempotency_key="once", timeout=5)


def test_a_timeout_pauses_or_kills() -> None:
    sandbox = Sandbox.create("base", lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.files.write("note", "kept")
    sandbox.set_timeout(0)
    eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED)
    assert sandbox.files.read("note") == "kept"
    sandbox.kill()
    brief = Sandbox.create("base", timeout=1)
    eventually(lambda: not brief.is_running())
    with pytest.raises(SandboxNotFoundException):
        brief.get_info()


def test_a_stream_never_ends_as_a_success_when_its_sandbox_is_killed() -> None:
    sandbox = Sandbox.create("base")
    command = sandbox.commands.run("sleep 600", background=True)
    with pytest.raises(SandboxException, match="killed"):
        sandbox.run_code("echo; sleep 600", language="bash", on_stdout=lambda _: sandbox.kill())
    with pytest.raises(SandboxNotRunningException, match="killed or reached its end of life"):
        command.wait()
    assert not sandbox.kill()


def test_network_rules_open_only_what_they_name(sandbox: Sandbox, site: int) -> None:
    def status(host: str) -> str:
        return printed(sandbox, f"curl -so /dev/null -w '%{{http_code}}' http://{host}:{site}/")

    assert status("web.test") == "403"
    secret: Any = {"web.test": [{"transform": {"headers": {"X-Token": "hidden"}}}]}
    sandbox.update_network(
        {"allow_out": [f"web.test:{site}"], "deny_out": [ALL_TRAFFIC], "rules": secret}
    )
    assert (status("web.test"), status("other.test")) == ("200", "403")
    network = sandbox.get_info().network
    assert network and network["allow_out"] == [f"web.test:{site}"]
    assert list(network["rules"]) == ["web.test"] and "hidden" not in repr(network)
    with pytest.raises(SandboxException, match="ceiling"):
        sandbox.update_network({"allow_out": ["example.com"]})
    sandbox.update_network({"allow_out": ["0.0.0.0/0"]})
    assert status("other.test") == "200"
    sandbox.update_network({"allow_internet_access": False})
    assert status("other.test") == "403"


def test_a_port_is_reached_with_the_token(sandbox: Sandbox, server: Server) -> None:
    sandbox.run_code(
        "await new Promise(ready => require('http')"
        ".createServer((request, reply) => reply.end(request.url)).listen(8000, ready))",
        language="js",
    )
    by_host = {"Host": sandbox.get_host(8000)}
    assert by_host["Host"].startswith(f"8000-{sandbox.sandbox_id}.localhost:")
    by_headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"}
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token or ""}
    with server.client("") as client:
        for address in (by_host, by_headers):
            assert client.get("/files", headers=address | token).text == "/files"
            assert client.get("/files", headers=address).status_code == 403


def test_a_port_sees_the_masked_host(server: Server) -> None:
    with Sandbox.create("base", network={"mask_request_host": "app.test:${PORT}"}) as sandbox:
        sandbox.run_code(
            "await new Promise((ready) => require('http').createServer((request, reply) =>"
            "reply.end(request.rawHeaders.join(' '))).listen(8000, ready))",
            language="js",
        )
        host = sandbox.get_host(8000)
        headers = {"Host": host, "E2B-Traffic-Access-Token": sandbox.traffic_access_token or ""}
        with server.client("") as client:
            seen = client.get("/", headers=headers).text
        assert "Host app.test:8000" in seen and f"X-Forwarded-Host {host}" in seen


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"template": "unheard-of"}, "unheard-of"),
        ({"cpu_count": 9}, "limit of 8"),
        ({"timeout": 10**8}, "timeout"),
        ({"mcp": {"a": {}}, "template": "base"}, "Failed to start MCP gateway"),
        ({"volume_mounts": {"/data": "name"}}, 'the volume "name" was not found'),
        ({"network": {"mask_request_host": "example.com/a"}}, "maskRequestHost must be"),
        ({"network": {"allow_public_traffic": True}}, "public_ports"),
    ],
)
def test_what_is_unsupported_is_refused_by_name(options: dict[str, Any], named: str) -> None:
    with pytest.raises(SandboxException, match=named):
        Sandbox.create(**options)


def test_every_route_wants_its_own_key_or_token(sandbox: Sandbox, server: Server) -> None:
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="wrong")
    actions = ["GET ", "DELETE ", "GET /metrics", "PUT /network", "PUT /paused-retention"]
    actions += [
        f"POST /{action}" for action in ["connect", "timeout", "pause", "fork", "snapshots"]
    ]
    with server.client("") as nobody, server.client() as stranger:
        for method, rest in (action.split(" ") for action in actions):
            path = f"/sandboxes/{sandbox.sandbox_id}{rest}"
            assert nobody.request(method, path).status_code == 401
            assert stranger.request(method, path).status_code == 404
        assert sandbox.sandbox_id not in stranger.get("/v2/sandboxes").text
        for path in ["/v2/sandboxes", "/snapshots"]:
            assert nobody.get(path).status_code == 401
        assert nobody.delete("/templates/any").status_code == 401

        processes = "Start Connect List Update SendInput StreamInput SendSignal CloseStdin"
        files = "Stat MakeDir Move ListDir Remove WatchDir"
        files += " CreateWatcher GetWatcherEvents RemoveWatcher"
        calls = ["GET /health", "GET /files", "POST /files", "POST /execute", "GET /contexts"]
        calls += ["POST /contexts", "DELETE /contexts/python", "POST /contexts/python/restart"]
        calls += [f"POST /process.Process/{call}" for call in processes.split()]
        calls += [f"POST /filesystem.Filesystem/{call}" for call in files.split()]
        named = {"E2b-Sandbox-Id": sandbox.sandbox_id}
        with server.client(os.environ["E2B_API_KEY"]) as owner:
            for_ports = ok(owner.get(f"/v1/sandboxes/{sandbox.sandbox_id}"))["token"]
        traffic = sandbox.traffic_access_token or ""
        for method, path in (call.split(" ") for call in calls):
            tokens = ["wrong", for_ports] + ([] if path.startswith("/contexts") else [traffic])
            bad_headers = [{name: token} for name in TOKEN_HEADERS for token in tokens]
            for headers in [{}, *bad_headers]:
                reply = stranger.request(method, path, json={}, headers=named | headers)
                assert reply.status_code == 401, (path, headers)
        for token, status in [(traffic, 401), (for_ports, 401), (sandbox._envd_access_token, 200)]:
            signature = get_signature("/etc/passwd", "read", None, token)["signature"]
            reply = nobody.get("/files", params={"path": "/etc/passwd", "signature": signature})
            assert reply.status_code == status
