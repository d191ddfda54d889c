"""One server for all the tests."""

import http.server
import queue
import signal
import threading
from collections.abc import Iterator

import httpx
import pytest
import spacelet
from calls import Deliveries
from clusters import Cluster, balancer
from harness import HERE, Server, scratch_folder


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--cluster", action="store_true", help="put two servers behind one address")


@pytest.fixture(scope="session")
def server(request: pytest.FixtureRequest) -> Iterator[Server]:
    if request.config.getoption("cluster"):
        with Cluster.running(HERE / "server.toml") as cluster, balancer(cluster.servers) as both:
            yield both
        return
    with scratch_folder() as folder:
        server = Server(folder)
        try:
            server.start()
            yield server
        finally:
            server.stop(signal.SIGKILL)
        assert [line for line in server.log().splitlines() if "panicked at" in line] == []


@pytest.fixture(scope="module")
def e2b_variables(server: Server) -> Iterator[None]:
    """Points E2B's SDKs at the server, with a key whose purge removes all that they made."""
    with server.client() as admin, pytest.MonkeyPatch.context() as patch:
        key = admin.post("/v1/keys", json={"name": "e2b"}).raise_for_status().json()
        patch.setenv("E2B_API_KEY", key["secret"])
        patch.setenv("E2B_API_URL", server.url)
        patch.setenv("E2B_SANDBOX_URL", server.url)
        patch.setenv("E2B_VOLUME_API_URL", server.url)
        patch.setenv("E2B_DOMAIN", "localhost")
        patch.delenv("E2B_DEBUG", raising=False)
        patch.setenv("no_proxy", "*")
        patch.setenv("NO_PROXY", "*")
        yield
        admin.post(f"/v1/keys/{key['id']}/purge").raise_for_status()


@pytest.fixture
def api(server: Server) -> Iterator[httpx.Client]:
    """A client with a key of its own, whose purge removes all that the test made."""
    with server.client() as admin:
        key = admin.post("/v1/keys", json={"name": "test"}).raise_for_status().json()
        with server.client(key["secret"]) as client:
            yield client
        admin.post(f"/v1/keys/{key['id']}/purge").raise_for_status()


@pytest.fixture
def client(
    server: Server, api: httpx.Client, monkeypatch: pytest.MonkeyPatch
) -> Iterator[spacelet.Client]:
    """Our Python client with the key of `api`. The environment names the same server and key."""
    monkeypatch.setenv("SPACELET_URL", server.url)
    monkeypatch.setenv("SPACELET_API_KEY", api.headers["Authorization"].split()[1])
    with spacelet.Client() as client:
        yield client


@pytest.fixture
def receiver() -> Iterator[tuple[int, Deliveries]]:
    """A port that refuses its first request with a redirect, and the requests that it gets."""
    deliveries: Deliveries = queue.Queue()
    statuses = [307]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            deliveries.put((dict(self.headers) | {"path": self.path}, body))
            self.send_response(statuses.pop() if statuses else 204)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port, deliveries
        server.shutdown()
