"""What the tests of the Python client share."""

import contextlib
import json
import os
import socket
import ssl
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from harness import CHECKOUT

SOURCE = CHECKOUT / "api/clients/python/src"
RESULT: dict[str, Any] = {
    "status": "exited",
    "exit_code": 0,
    "stdout": "42\n",
    "stderr": "",
    "truncated": False,
    "denied": [],
}


def client_environment(**variables: str) -> dict[str, str]:
    return os.environ | {"PYTHONPATH": str(SOURCE)} | variables


@contextlib.contextmanager
def client_program(code: str, **variables: str) -> Iterator["subprocess.Popen[str]"]:
    """A program with `spacelet` imported, in a session of its own. It is killed at the end."""
    # A shell's background jobs inherit an ignored SIGINT.
    command = ["env", "--default-signal", sys.executable, "-uc", f"import spacelet\n{code}"]
    with subprocess.Popen(
        command,
        env=client_environment(**variables),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as program:
        try:
            yield program
        finally:
            program.kill()


def line_from(program: "subprocess.Popen[str]") -> str:
    assert program.stdout
    return program.stdout.readline().rstrip("\n")


@dataclass
class Received:
    method: str
    path: str
    headers: Message
    body: bytes
    client_port: int

    @property
    def json(self) -> Any:
        return json.loads(self.body)


def response(status: int, body: bytes, *headers: str) -> bytes:
    head = [f"HTTP/1.1 {status} Status", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(head).encode() + body


def answer(*objects: dict[str, Any]) -> bytes:
    """One object, or the lines of a stream."""
    return response(200, "".join(json.dumps(item) + "\n" for item in objects).encode())


def problem(status: int, code: str, *headers: str) -> bytes:
    document = {"title": "Title", "status": status, "detail": f"it is {code}", "code": code}
    return response(status, json.dumps(document).encode(), *headers)


HANG_UP = b""
Reply = bytes | Callable[[Received], bytes]


class ScriptedServer(ThreadingHTTPServer):
    """Gives its replies in order, and then the last again and again."""

    def __init__(self, replies: tuple[Reply, ...]) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.replies = replies
        self.requests: list[Received] = []
        self.sockets: list[socket.socket] = []
        self.url = f"http://127.0.0.1:{self.server_port}"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: ScriptedServer

    def read_body(self) -> bytes:
        if "Content-Length" in self.headers or "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def reply(self) -> None:
        server = self.server
        port = self.client_address[1]
        request = Received(self.command, self.path, self.headers, self.read_body(), port)
        reply = server.replies[min(len(server.requests), len(server.replies) - 1)]
        server.requests.append(request)
        server.sockets.append(self.connection)
        data = reply(request) if callable(reply) else reply
        with contextlib.suppress(OSError):
            self.wfile.write(data)
        self.close_connection = data == HANG_UP

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = reply


@contextlib.contextmanager
def scripted_server(*replies: Reply, tls: ssl.SSLContext | None = None) -> Iterator[ScriptedServer]:
    with ScriptedServer(replies) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.url = server.url.replace("http", "https")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
