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
from calls import ok, refusal
from harness import KEY, Server, refused_start


def test_probes_metrics_and_the_log(api: httpx.Client, server: Server) -> None:
    with server.client("") as anyone:
        assert [anyone.get(path).status_code for path in ["/healthz", "/readyz"]] == [200, 200]
        assert refusal(anyone.get("/nothing")) == (404, "not_found")
        assert refusal(anyone.put("/v1/run")) == (405, "method_not_allowed")
    clocks = [f"spacelet_{it}_seconds_count" for it in ["restore", "first_reply", "first_result"]]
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
    assert cause in refused_start(tmp_path, config, env)


def test_a_data_folder_and_a_port_serve_one_server(tmp_path: Path, server: Server) -> None:
    assert "another server" in refused_start(tmp_path, "", {"SPACELET_DATA": str(server.data)})
    address = server.url.removeprefix("http://")
    assert "cannot listen" in refused_start(tmp_path, "", {"SPACELET_LISTEN": address})
