"""Helpers for the tests that break parts of a cluster."""

import contextlib
import itertools
import os
import signal
import socketserver
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import httpx
from calls import ok
from harness import HERE, Server

LEASE_SECONDS = 15
CONFIG = f"""
allow_builds = true
templates.base = {{}}
limits = {{ disk = "1T", ready = 0 }}
cluster.lease = "{LEASE_SECONDS}s"

[profiles.default]
timeout = "2h"
allow = ["web.test:*"]
ceiling = "{HERE / "ceiling.toml"}"
"""
REPORT = """
ticket=0
while sleep 0.5; do
  { echo "$1 $ticket" >&3 && read -r -t 5 next <&3 && ticket=$next; } 3<>"/dev/tcp/web.test/$2"
done
"""


@dataclass
class Branch:
    """A run of reports, each with the ticket that the one before it got."""

    length: int = 0
    # The ticket with which it became certain that a guest follows this branch.
    established_by: int | None = None


@dataclass
class Witness:
    """Guests report here with their last ticket, and get a new one.

    A guest that goes back to a save starts a new branch. If the old branch goes on after that,
    the sandbox runs twice.
    """

    port: int = 0
    twins: set[str] = field(default_factory=set)
    last_report: dict[str, float] = field(default_factory=dict)
    _branches: dict[str, list[Branch]] = field(default_factory=lambda: defaultdict(list))
    _unused: dict[int, Branch] = field(default_factory=dict)
    _tickets: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def report(self, name: str, ticket: int) -> int:
        with self._lock:
            self.last_report[name] = time.monotonic()
            branches = self._branches[name]
            if (branch := self._unused.pop(ticket, None)) is None:
                branches.append(branch := Branch())
            newer = itertools.takewhile(lambda other: other is not branch, reversed(branches))
            if any((other.established_by or ticket) < ticket for other in newer):
                self.twins.add(name)
            new = next(self._tickets)
            self._unused[new] = branch
            branch.length += 1
            if branch.length == 2:
                branch.established_by = new
            return new

    def start_reports(self, api: httpx.Client, sandbox: str) -> None:
        command = ["bash", "-c", REPORT, "-", sandbox, str(self.port)]
        ok(api.post(f"{sandbox}/processes", json={"command": command}))

    def silence(self, sandbox: str) -> float:
        """The seconds since its last report."""
        return time.monotonic() - self.last_report.get(sandbox, 0)


@contextlib.contextmanager
def witness() -> Iterator[Witness]:
    witness = Witness()

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            with contextlib.suppress(OSError, ValueError):
                name, ticket = self.rfile.readline().decode().split()
                self.wfile.write(b"%d\n" % witness.report(name, int(ticket)))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        witness.port = server.server_address[1]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield witness
        finally:
            server.shutdown()


def descendants(pid: int) -> list[int]:
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, listing.read_text().split()):
            found += [child, *descendants(child)]
    return found


@contextlib.contextmanager
def frozen(server: Server, with_children: bool) -> Iterator[None]:
    """Stops the server's process, and maybe all below it, as if its machine had been suspended."""
    assert server.process
    pids = [server.process.pid, *(descendants(server.process.pid) if with_children else [])]

    def send(number: int) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)
