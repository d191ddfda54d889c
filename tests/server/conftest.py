"""One server for all the tests."""

import signal
from collections.abc import Iterator

import httpx
import pytest
from harness import Server, scratch_folder


@pytest.fixture(scope="session")
def server() -> Iterator[Server]:
    with scratch_folder() as folder:
        server = Server(folder)
        try:
            server.start()
            yield server
        finally:
            server.stop(signal.SIGKILL)
        assert "panicked" not in server.log(), server.log()


@pytest.fixture
def api(server: Server) -> Iterator[httpx.Client]:
    """A client with a key of its own, whose revocation removes all that the test made."""
    with server.client() as admin:
        key = admin.post("/v1/keys", json={"name": "test"}).raise_for_status().json()
        with server.client(key["secret"]) as client:
            yield client
        admin.delete(f"/v1/keys/{key['id']}").raise_for_status()
