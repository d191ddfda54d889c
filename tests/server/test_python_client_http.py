"""The Python client's connections and retries, against a scripted server."""

import io
import json
import os
import socket
import ssl
import sys
import time
import tomllib
from collections.abc import Callable
from email.utils import formatdate
from pathlib import Path

import pytest
import spacelet
from harness import CHECKOUT, make_certificate, output_of, run_async
from python_client import (
    HANG_UP,
    RESULT,
    answer,
    client_environment,
    problem,
    response,
    scripted_server,
)
from spacelet import aio, events
from spacelet._sync import runtime
from spacelet.errors import ERRORS_BY_CODE


@pytest.fixture
def waits(monkeypatch: pytest.MonkeyPatch) -> list[float]:
    """The client's waits, which take no real time."""
    waits: list[float] = []
    monkeypatch.setattr(runtime, "sleep", waits.append)
    monkeypatch.setattr(time, "monotonic", lambda: sum(waits))
    return waits


def test_a_body_past_the_limit_is_not_held(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("spacelet._sync.response.MAX_BODY_BYTES", 100)
    with (
        scripted_server(response(200, b"a" * 101)) as server,
        pytest.raises(spacelet.TooLargeError),
    ):
        spacelet.Client(server.url).volumes.files("volume").read("large")


def test_the_clients_have_the_commands_version() -> None:
    workspace = tomllib.loads((CHECKOUT / "Cargo.toml").read_text())["workspace"]
    python = tomllib.loads((CHECKOUT / "api/clients/python/pyproject.toml").read_text())
    typescript = json.loads((CHECKOUT / "api/clients/typescript/package.json").read_text())
    versions = {spacelet.__version__, python["project"]["version"], typescript["version"]}
    assert versions == {workspace["package"]["version"]}


def test_retry_after_is_honoured_within_a_bound(waits: list[float]) -> None:
    busy = problem(429, "busy", "Retry-After: 4")
    with scripted_server(busy, problem(503, "unavailable"), answer(RESULT), busy) as server:
        client = spacelet.Client(server.url, "key", retry_seconds=11)
        assert client.run("").stdout == "42\n"
        assert len(waits) == 2 and 4 <= waits[0] <= 5
        with pytest.raises(spacelet.BusyError) as raised:
            client.run("")
    assert len(waits) == 4 and raised.value.retry_after == 4


@pytest.mark.parametrize("later", ["3600", formatdate(time.time() + 86400, usegmt=True)], ids=len)
def test_a_wait_past_the_bound_is_not_begun(waits: list[float], later: str) -> None:
    with (
        scripted_server(problem(429, "busy", f"Retry-After: {later}")) as server,
        pytest.raises(spacelet.BusyError),
    ):
        spacelet.Client(server.url).run("")
    assert waits == []


@pytest.mark.parametrize("failure", [HANG_UP, response(502, b"Bad Gateway")], ids=len)
def test_only_what_is_safe_is_repeated(waits: list[float], failure: bytes) -> None:
    with scripted_server(failure) as server, pytest.raises(spacelet.SpaceletError):
        spacelet.Client(server.url).run("")
    assert len(server.requests) == 1

    with scripted_server(failure) as server, pytest.raises(spacelet.SpaceletError):
        spacelet.Client(server.url).snapshots.get("a")
    assert len(server.requests) == 4

    made = answer({"id": "a", "items": []})
    with scripted_server(*[failure, made] * 3) as server:
        box = spacelet.Client(server.url).sandboxes.create()
        box.fork()
        box.snapshot()
    keys = [request.headers["Idempotency-Key"] for request in server.requests]
    assert keys[::2] == keys[1::2] and len(set(keys)) == 3


def test_an_upload_is_repeated_only_from_its_start(waits: list[float]) -> None:
    busy = problem(429, "busy")
    with scripted_server(busy, answer({}), busy) as server:
        files = spacelet.Client(server.url).volumes.files("a")
        file = io.BytesIO(b"skipped content")
        file.seek(8)
        files.write("b", file)
        reader, writer = os.pipe()
        os.write(writer, b"once")
        os.close(writer)
        with open(reader, "rb") as pipe, pytest.raises(spacelet.BusyError):
            files.write("b", pipe)
    assert [request.body for request in server.requests] == [b"content", b"content", b"once"]


def test_the_async_client_retries() -> None:
    with scripted_server(problem(429, "busy"), HANG_UP, answer({"id": "a"})) as server:
        assert run_async(aio.Client(server.url).sandboxes.create()).id == "a"
    assert len({request.headers["Idempotency-Key"] for request in server.requests}) == 1


def test_an_unreachable_server_is_named(waits: list[float]) -> None:
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening.getsockname()[1]}"
        with pytest.raises(spacelet.ConnectionFailedError, match=f"connect to {url}"):
            spacelet.Client(url).run("")
        with pytest.raises(spacelet.ConnectionFailedError, match=f"connect to {url}"):
            run_async(aio.Client(url, retry_seconds=0).run(""))
    assert len(waits) == 3


def test_a_connection_is_kept_until_the_server_closes_it() -> None:
    with scripted_server(answer(RESULT | {"type": "result"})) as server:
        client = spacelet.Client(f"{server.url}/prefix/", "key", retry_seconds=0)
        client.run("")
        list(client.stream(""))
        client.run("")
        server.sockets[0].shutdown(socket.SHUT_RDWR)
        client.run("")
    ports = [request.client_port for request in server.requests]
    assert ports[0] == ports[1] == ports[2] != ports[3]
    first = server.requests[0]
    assert (first.path, first.headers["Authorization"]) == ("/prefix/v1/run", "Bearer key")


def test_tls_checks_the_certificate(tmp_path: Path) -> None:
    make_certificate(tmp_path)
    identity = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    identity.load_cert_chain(tmp_path / "certificate.pem", tmp_path / "key.pem")
    trust = ssl.create_default_context(cafile=tmp_path / "certificate.pem")
    large = "é" * 300_000
    with scripted_server(
        lambda request: answer(RESULT | {"stdout": request.json["stdin"]}), tls=identity
    ) as server:
        client = spacelet.Client(server.url, tls=trust)
        assert [client.run("", stdin=text).stdout for text in (large, "a")] == [large, "a"]
        assert run_async(aio.Client(server.url, tls=trust).run("", stdin=large)).stdout == large
        other_name = server.url.replace("127.0.0.1", "localhost")
        for url, tls in ((server.url, None), (other_name, trust)):
            with pytest.raises(spacelet.ConnectionFailedError, match="certificate verify failed"):
                spacelet.Client(url, tls=tls, retry_seconds=0).run("")
    assert len(server.requests) == 3


def test_each_problem_has_its_exception() -> None:
    kinds = ERRORS_BY_CODE | {"from_the_future": spacelet.ProblemError}
    with scripted_server(*(problem(400, code) for code in kinds)) as server:
        client = spacelet.Client(server.url, retry_seconds=0)
        for code, kind in kinds.items():
            with pytest.raises(spacelet.ProblemError, match=f"^it is {code}$") as raised:
                client.run("")
            assert raised.type is kind is getattr(spacelet, kind.__name__)


def test_unknown_fields_and_events_are_kept() -> None:
    stream = answer({"type": "hologram", "depth": 3}, RESULT | {"type": "result", "mood": "good"})
    with scripted_server(stream) as server:
        unknown, result = spacelet.Client(server.url).stream("")
    assert (type(unknown), unknown.type, unknown.raw["depth"]) == (events.Event, "hologram", 3)
    assert isinstance(result, spacelet.RunResult) and result.raw["mood"] == "good"


def test_a_stream_that_stops_early_raises() -> None:
    output = {"type": "stdout", "text": "a"}
    paused = {"type": "problem", "status": 409, "code": "paused", "detail": "it was paused"}
    with scripted_server(answer(output), answer(output, paused)) as server:
        for error in (spacelet.ConnectionFailedError, spacelet.PausedError):
            stream = spacelet.Client(server.url).stream("")
            assert next(stream).type == "stdout"
            with pytest.raises(error):
                next(stream)


def test_a_cells_output_is_bounded() -> None:
    flood = [{"type": "stdout", "text": "x" * (1 << 20)}] * 17
    last = {"type": "finished", "status": "succeeded", "denied": []}
    with scripted_server(answer({"id": "a"}), answer(*flood, last)) as server:
        result = spacelet.Client(server.url).sandboxes.get("a").contexts.cell(1).wait()
    assert result.truncated and len(result.stdout) == 16 << 20


def test_a_list_follows_its_pages() -> None:
    first = answer({"items": [{"id": "a"}], "next": "a&b"})
    with scripted_server(first, answer({"items": [{"id": "b"}], "next": None})) as server:
        assert [key.id for key in spacelet.Client(server.url).keys.list()] == ["a", "b"]
    assert server.requests[1].path.endswith("&after=a%26b")


MISTAKES: dict[str, Callable[[spacelet.Client], object]] = {
    "no option 'timeout'.*timeout_seconds": lambda client: client.run("", timeout=1),  # type: ignore[call-arg]
    "the file 'a' must be str or bytes": lambda client: client.run("", files={"a": 1}),  # type: ignore[dict-item]
    "one program needs inputs": lambda client: client.map("pass"),
    "a list or an iterator, not a str": lambda client: client.map("pass", "input"),
    "'..' is not a name": lambda client: client.volumes.remove(".."),
    "must be like https": lambda _: spacelet.Client("example.com:8080"),
    "can't have a user": lambda _: spacelet.Client("https://a:b@example.com"),
    "key has a space, a line break": lambda _: spacelet.Client("https://example.com", "key\n"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_and_nothing_is_sent(message: str) -> None:
    with (
        scripted_server(HANG_UP) as server,
        pytest.raises((TypeError, ValueError), match=message),
    ):
        MISTAKES[message](spacelet.Client(server.url))
    assert server.requests == []


def test_the_import_needs_nothing_slow_or_of_linux() -> None:
    code = """
import os, select, socket, sys
del os.register_at_fork, os.fork, select.poll, socket.AF_UNIX
import spacelet
print(sorted({"asyncio", "fcntl", "ssl", "subprocess", "tqdm"}.intersection(sys.modules)))
sys.platform = "win32"
print(spacelet.run("").stdout, end="")
"""
    with scripted_server(answer(RESULT)) as server:
        env = client_environment(SPACELET_URL=server.url)
        assert output_of([sys.executable, "-c", code], env=env) == "[]\n42\n"
