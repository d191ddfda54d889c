"""What an operator sees: probes, logs, limits, and mistakes in the settings."""

import http.client
import json
import socket
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from calls import ok, problem_of
from harness import KEY, Server, startup_error


def test_probes_metrics_and_the_log(api: httpx.Client, server: Server) -> None:
    with server.client("") as anyone:
        assert [anyone.get(path).status_code for path in ["/healthz", "/readyz"]] == [200, 200]
        assert problem_of(anyone.get("/v1/nothing")) == (404, "not_found")
        assert problem_of(anyone.put("/v1/run")) == (405, "method_not_allowed")
    clocks = [
        f"spacelet_{clock}_seconds_count" for clock in ["restore", "first_reply", "first_result"]
    ]
    before = [server.metric(name) for name in clocks]
    reply = api.post("/v1/run", json={"code": ""}, headers={"X-Request-Id": "job-17"})
    assert ok(reply) and reply.headers["X-Request-Id"] == "job-17"
    assert [server.metric(name) - 1 for name in clocks] == before
    line = json.loads(server.await_log(r'(.*"id":"job-17".*)\n'))
    assert (line["method"], line["path"], line["status"]) == ("POST", "/v1/run", 200)


@pytest.mark.parametrize("path", ["/v1/run", "/v2/sandboxes"])
def test_a_body_over_the_limit_is_refused_before_it_is_sent(server: Server, path: str) -> None:
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port or 0), timeout=60) as client:
        head = f"POST {path} HTTP/1.1\r\nHost: a\r\nX-API-Key: {KEY}\r\nContent-Length: 9000000"
        client.sendall(f"{head}\r\n\r\n".encode())
        assert client.makefile().readline().startswith("HTTP/1.1 413")


@pytest.mark.parametrize(
    ("path", "key", "status"),
    [("/v1/run", KEY, 413), ("/v2/sandboxes", KEY, 413), ("/mcp", KEY, 413), ("/v1/run", "", 401)],
)
def test_a_client_that_sends_a_large_body_whole_gets_the_refusal(
    server: Server, path: str, key: str, status: int
) -> None:
    url = httpx.URL(server.url)
    with closing(http.client.HTTPConnection(url.host, url.port, timeout=120)) as client:
        client.request("POST", path, bytes(20 << 20), {"X-API-Key": key})
        assert client.getresponse().status == status


def test_answers_and_the_log_repeat_only_a_little_of_a_request(
    api: httpx.Client, server: Server
) -> None:
    long, longish = "x" * 1_000_000, "x" * 30_000
    mcp = {"Accept": "application/json, text/event-stream"}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
    unknown_argument = {"name": "run_code", "arguments": {long: 1}}
    replies = [
        api.post("/v1/run", json={long: 1}),
        api.post("/v1/run", json={"code": "", "template": long}),
        api.post("/v2/sandboxes", json={long: 1}),
        api.get(f"/v1/sandboxes/{longish}"),
        api.get(f"/sandboxes/{longish}"),
        api.post("/mcp", headers=mcp, json=call | {"method": long}),
        api.post("/mcp", headers=mcp, json=call | {"params": {"name": long}}),
        api.post("/mcp", headers=mcp, json=call | {"params": unknown_argument}),
        api.post("/mcp", headers=mcp, json=call | {"params": long}),
        api.post("/mcp", headers=mcp | {"MCP-Protocol-Version": longish}, json=call),
    ]
    assert max(len(reply.content) for reply in replies) < 3000
    assert "unknown field `xxx" in replies[0].text and "`code`" in replies[0].text
    assert "x" * 3000 not in server.log()


def test_unknown_routes_outside_our_own_have_e2bs_error_shape(api: httpx.Client) -> None:
    for reply, status in [(api.get("/v2/unknown/a"), 404), (api.put("/sandboxes"), 405)]:
        assert reply.status_code == reply.json()["code"] == status and reply.json()["message"]


def test_a_refusal_leaves_the_connection_open_for_the_next_request(server: Server) -> None:
    def late() -> Iterator[bytes]:
        time.sleep(0.5)
        yield b"{}"

    url = httpx.URL(server.url)
    with closing(http.client.HTTPConnection(url.host, url.port, timeout=60)) as client:
        for _ in range(2):
            client.request("POST", "/v1/run", late(), {"Content-Length": "2"})
            assert json.load(client.getresponse())["code"] == "unauthorized"


@pytest.mark.parametrize(
    ("config", "env", "cause"),
    [
        ("\n[limits]\nqueu = 1", {}, "line 3: unknown field `queu`"),
        ("limits.memory = '12'", {}, "give a number and a unit"),
        ("templates.a = {}", {}, 'the template "a"'),
        ("profiles.a.allow = ['a b']", {}, 'the profile "a"'),
        ("profiles.a.ceiling = 'none.toml'", {}, "none.toml"),
        ("tls = { certificate = 'none.pem', key = 'none.pem' }", {}, "none.pem"),
        ("", {"SPACELET_LIMITS_RUNNING": "0"}, "SPACELET_LIMITS_RUNNING"),
        ("", {"SPACELET_LIMITS_QUEU": "1"}, "unknown field `queu`"),
        ("", {"SPACELET_API_KEY": "short"}, "16 or more"),
        # The bad key would end the server even if it did get as far as its port.
        (
            "",
            {"SPACELET_LISTEN": "0.0.0.0:0", "SPACELET_EMULATE": "always", "SPACELET_API_KEY": "a"},
            "--expose-emulated-host",
        ),
    ],
)
def test_a_bad_setting_is_one_line(
    tmp_path: Path, config: str, env: dict[str, str], cause: str
) -> None:
    assert cause in startup_error(tmp_path, config, env)


def test_a_data_folder_and_a_port_serve_one_server(tmp_path: Path, server: Server) -> None:
    assert "another server" in startup_error(tmp_path, "", {"SPACELET_DATA": str(server.data)})
    address = server.url.removeprefix("http://")
    assert "cannot listen" in startup_error(tmp_path, "", {"SPACELET_LISTEN": address})
