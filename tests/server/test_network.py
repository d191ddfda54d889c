"""Network policies, and access to a guest's ports."""

import httpx
from calls import create, ok, problem_of, web_server
from harness import HERE, Server, eventually
from websockets.sync.client import connect


def fetch(api: httpx.Client, sandbox: str, host: str, port: int) -> list[str]:
    """Asks for /HOST, and returns the destinations that were denied."""
    request = rf"GET /{host} HTTP/1.0\r\nHost: {host}:{port}\r\n\r\n"
    script = f"exec 3<>/dev/tcp/{host}/{port}; printf '{request}' >&3; cat <&3"
    result = ok(api.post(f"{sandbox}/exec", json={"command": ["bash", "-c", script]}))
    return [denial["destination"] for denial in result["denied"]]


def test_a_policy_starts_as_the_default_and_stays_under_the_ceiling(server: Server) -> None:
    with web_server() as (port, paths), server.client(server.add_key("tight")) as api:
        sandbox = create(api)
        assert ok(api.get(sandbox))["policy"]["allow"] == ["web.test:*"]
        assert fetch(api, sandbox, "web.test", port) == []
        assert fetch(api, sandbox, "other.test", port) == [f"other.test:{port}"]

        beyond = api.put(f"{sandbox}/policy", json={"allow": [f"127.0.0.1:{port}"]})
        assert problem_of(beyond) == (403, "forbidden")
        assert problem_of(api.put(f"{sandbox}/policy", json={"deny": ["a" * 70_000]}))[0] == 400
        secret = {"host": "other.test", "header": "X-Token", "value": "hidden"}
        policy = {"allow": ["*:*"], "deny": ["web.test"], "secrets": [secret]}
        assert "hidden" not in str(ok(api.put(f"{sandbox}/policy", json=policy)))
        assert fetch(api, sandbox, "other.test", port) == []
        assert fetch(api, sandbox, "web.test", port) == [f"web.test:{port}"]
        assert fetch(api, sandbox, "far.test", port) == [f"far.test:{port}"]
        assert paths == ["/web.test", "/other.test"]

        events = ok(api.get(f"{sandbox}/audit"))["items"]
        assert [event["event"] for event in events if event["connection"] == 2] == ["deny"]
        later = ok(api.get(f"{sandbox}/audit", params={"after": events[0]["number"]}))["items"]
        assert later[0] == events[1]
        ok(api.delete(sandbox))


def test_a_guests_port_takes_http_and_websocket(api: httpx.Client, server: Server) -> None:
    sandbox = create(api)
    info = ok(api.get(sandbox))
    token, port = {"Spacelet-Token": info["token"]}, f"{sandbox}/ports/8000"
    with server.client("") as anyone:
        assert problem_of(anyone.get(f"{port}/", headers=token)) == (502, "port_closed")
        context = ok(api.post(f"{sandbox}/contexts"))["id"]
        code = (HERE / "guest_echo.py").read_text()
        cell = ok(api.post(f"{sandbox}/contexts/{context}/cells", json={"code": code}))
        assert cell["status"] == "succeeded", cell

        for headers in [{}, {"Spacelet-Token": "wrong"}]:
            assert problem_of(anyone.get(f"{port}/", headers=headers)) == (401, "unauthorized")
        by_path = anyone.get(f"{port}/a/b", params={"x": 1, "spacelet_token": info["token"]})
        assert by_path.text.startswith("GET /a/b?x=1 HTTP/1.1\r\n")
        by_host = anyone.get("/v1/keys", headers=token | {"Host": f"8000-{info['id']}.box.test"})
        assert by_host.text.startswith("GET /v1/keys HTTP/1.1\r\n")
        assert by_path.headers["Content-Security-Policy"].startswith("sandbox ")
        assert "Content-Security-Policy" not in by_host.headers
        referred = anyone.get(f"{port}/", headers=token | {"Referer": str(by_path.url)})
        assert referred.text.startswith("GET / ") and info["token"] not in referred.text
        with_key = api.get(f"{port}/", headers=token | {"X-Other": "Bearer kept"}).text.lower()
        assert "authorization" not in with_key and "x-other: bearer kept" in with_key
        assert info["token"] not in by_path.text + by_host.text + server.log()

        cookie = token | {"Cookie": "from=another"}
        e2b_form = {"E2b-Sandbox-Id": info["id"], "E2b-Sandbox-Port": "8000"}
        for shared in [
            anyone.get(f"{port}/", headers=cookie),
            anyone.get("/", headers=cookie | e2b_form),
        ]:
            assert shared.text.startswith("GET / ") and "from=another" not in shared.text
            assert not {"set-cookie", "www-authenticate", "nel"} & set(shared.headers)
        own = anyone.get("/", headers=cookie | {"Host": f"8000-{info['id']}.box.test"})
        assert "from=another" in own.text and own.headers["Set-Cookie"] == "a=1; Path=/"

    url = f"ws{server.url.removeprefix('http')}{port}/?spacelet_token={info['token']}"
    with connect(url, proxy=None, open_timeout=60, close_timeout=0) as socket:
        for message in ["one", "two"]:
            socket.send(message)
            assert socket.recv(60) == message
        with_socket = server.metric("spacelet_connections")
    eventually(lambda: server.metric("spacelet_connections") < with_socket)
