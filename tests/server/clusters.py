"""Starts real servers that share a database and a bucket. As a program, this is scripts/cluster."""

import argparse
import contextlib
import copy
import itertools
import os
import secrets
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import KEY, Server, scratch_folder
from stores import BUCKET, S3, Postgres


class Cluster:
    def __init__(self, folder: Path, config: Path | str, key: str) -> None:
        if isinstance(config, str):
            (folder / "server.toml").write_text(config)
            config = folder / "server.toml"
        self.folder = folder
        self.config = config
        self.key = key
        self.database = Postgres(folder / "postgres")
        self.s3 = S3(folder / "s3")
        self.env = {"SPACELET_DATABASE": self.database.url, "SPACELET_BLOBS": f"s3://{BUCKET}/test"}
        self.env |= self.s3.env
        self.servers: list[Server] = []

    @classmethod
    @contextlib.contextmanager
    def running(
        cls, config: Path | str = "", count: int = 2, key: str = KEY
    ) -> Iterator["Cluster"]:
        """`config` is a file, or the text of one."""
        with scratch_folder() as folder, contextlib.ExitStack() as stack:
            cluster = cls(folder, config, key)
            for store in [cluster.database, cluster.s3]:
                stack.callback(store.stop)
                store.start()
            stack.callback(cluster.kill_servers)
            # One after the other, since the first may have to build what they share in the cache.
            for _ in range(count):
                cluster.add_server().start()
            yield cluster
            for server in cluster.servers:
                assert "panicked at" not in server.log(), server.log()

    def add_server(self, **env: str) -> Server:
        """A server with a data folder of its own. The caller starts it."""
        folder = self.folder / f"server-{len(self.servers)}"
        folder.mkdir()
        server = Server(folder, self.config)
        server.key = self.key
        server.env |= self.env | {"SPACELET_API_KEY": self.key} | env
        self.servers.append(server)
        return server

    def kill_servers(self) -> None:
        for server in self.servers:
            server.stop(signal.SIGKILL)

    def holder(self, sandbox: str) -> Server | None:
        """The server that holds the sandbox with this path or id."""
        query = f"SELECT server FROM sandboxes WHERE id = '{sandbox.split('/')[-1]}'"
        name = self.database.query(query)
        joined = f'"joined the cluster","server":"{name}"'
        return next((server for server in self.servers if name and joined in server.log()), None)


@contextlib.contextmanager
def balancer(servers: list[Server]) -> Iterator[Server]:
    """The first server, at an address that gives each new connection to the next in turn."""
    ports = itertools.cycle([int(server.url.split(":")[-1]) for server in servers])

    def pump(source: socket.socket, sink: socket.socket) -> None:
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(("127.0.0.1", next(ports))) as server:
                threading.Thread(target=pump, args=(self.request, server), daemon=True).start()
                pump(server, self.request)

    class Listener(socketserver.ThreadingTCPServer):
        daemon_threads = True
        request_queue_size = socket.SOMAXCONN

    with Listener(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        both = copy.copy(servers[0])
        both.url = f"http://127.0.0.1:{listener.server_address[1]}"
        try:
            yield both
        finally:
            listener.shutdown()


def run(cluster: Cluster, command: list[str]) -> int:
    processes = [server.process for server in cluster.servers if server.process]
    for process in processes:
        # A server that the command stops must not stay behind as a zombie.
        threading.Thread(target=process.wait, daemon=True).start()
    env = {
        "SPACELET_URLS": " ".join(server.url for server in cluster.servers),
        "SPACELET_PIDS": " ".join(str(process.pid) for process in processes),
        "SPACELET_API_KEY": cluster.key,
    }
    print(f"==> The servers' logs are in {cluster.folder}/server-*/log", file=sys.stderr)
    status = subprocess.call(command, env=os.environ | env)
    return 128 - status if status < 0 else status


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/cluster")
    parser.add_argument("--config", type=Path, help="the servers' config, without the stores")
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    if not shutil.which(arguments.command[0]):
        parser.error(f"the program {arguments.command[0]!r} was not found")

    def exit_cleanly(number: int, _: Any) -> None:
        sys.exit(128 + number)

    for stop_signal in [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]:
        signal.signal(stop_signal, exit_cleanly)
    config = arguments.config.resolve() if arguments.config else ""
    with Cluster.running(config, key=f"spl_{secrets.token_hex(24)}") as cluster:
        return run(cluster, arguments.command)


if __name__ == "__main__":
    sys.exit(main())
