"""Helpers for the calls to the /v1 API that many tests make."""

import contextlib
import http.server
import json
import queue
import threading
from collections.abc import Iterator
from typing import Any

import httpx
from harness import CHECKOUT
from jsonschema import Draft202012Validator

OPENAPI = json.loads((CHECKOUT / "docs/openapi.json").read_text())
LINE = Draft202012Validator(OPENAPI | {"$ref": "#/components/schemas/StreamLine"})
BATCH_LINE = Draft202012Validator(OPENAPI | {"$ref": "#/components/schemas/BatchLine"})
LIFECYCLE_LINE = Draft202012Validator(OPENAPI | {"$ref": "#/components/schemas/LifecycleLine"})
STREAM = {"Accept": "application/x-ndjson"}
# The headers and the body of each request that a server has got.
Deliveries = queue.Queue[tuple[dict[str, str], bytes]]


def ok(reply: httpx.Response) -> Any:
    """The body of an answer that must be a success."""
    assert reply.is_success, f"{reply.status_code}: {reply.text}"
    return reply.json() if reply.content else None


def problem_of(reply: httpx.Response) -> tuple[int, str]:
    """The status and the code of an answer that must be a problem document."""
    assert reply.headers.get("content-type") == "application/problem+json", reply.text
    problem = reply.json()
    assert problem["status"] == reply.status_code and problem["detail"]
    return reply.status_code, problem["code"]


def create(api: httpx.Client, **request: Any) -> str:
    """Starts a sandbox, and returns its path."""
    return f"/v1/sandboxes/{ok(api.post('/v1/sandboxes', json=request))['id']}"


def sh(api: httpx.Client, sandbox: str, script: str) -> str:
    """The output of a script that must succeed."""
    result = ok(api.post(f"{sandbox}/exec", json={"command": ["sh", "-c", script]}))
    assert result["exit_code"] == 0, result
    return str(result["stdout"])


def crash(api: httpx.Client, sandbox: str) -> None:
    """Makes the guest's kernel panic."""
    request = {"command": ["sh", "-c", "echo c >/proc/sysrq-trigger; sleep 60"], "user": "root"}
    assert problem_of(api.post(f"{sandbox}/exec", json=request)) == (410, "lost")


def lines(reply: httpx.Response, schema: Draft202012Validator = LINE) -> Iterator[Any]:
    """A stream's lines, each checked against its schema, which schemathesis can't do."""
    assert reply.status_code == 200, reply.read()
    assert reply.headers["content-type"] == STREAM["Accept"]
    for line in map(json.loads, reply.iter_lines()):
        schema.validate(line)
        yield line


def stdout(events: list[Any]) -> str:
    return "".join(event["text"] for event in events if event["type"] == "stdout")


@contextlib.contextmanager
def web_server() -> Iterator[tuple[int, list[str]]]:
    """A port on loopback, and the paths that were asked of it."""
    paths: list[str] = []

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = 60

        def do_GET(self) -> None:
            paths.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", "5")
            self.end_headers()
            self.wfile.write(b"hello")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port, paths
        finally:
            server.shutdown()
