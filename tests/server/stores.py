"""A real PostgreSQL and a real S3 server, on loopback. Each can be stopped and started again."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
from pathlib import Path
from typing import Any

import httpx
from harness import CHECKOUT, TIMEOUT, eventually, free_port, output_of

BUCKET = "spacelet"


def programs() -> Path:
    folder = os.environ.get("SPACELET_STORE_PROGRAMS")
    return Path(folder or output_of([CHECKOUT / "scripts/cluster-stores"]).strip())


class Daemon:
    # It ends the process as a crash would, together with any children.
    crash_signal = signal.SIGKILL

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.folder = folder
        self.port = free_port()
        self.password = secrets.token_hex(16)
        self.process: subprocess.Popen[bytes] | None = None

    def command(self) -> list[Any]:
        raise NotImplementedError

    def is_ready(self) -> bool:
        raise NotImplementedError

    def start(self) -> None:
        log = self.folder / "log"
        with log.open("ab") as output:
            # In a session of its own, so that Ctrl-C leaves it for the servers that are stopping.
            self.process = process = subprocess.Popen(
                self.command(),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

        def probe() -> bool:
            assert process.poll() is None, log.read_text(errors="replace")[-4000:]
            return self.is_ready()

        eventually(probe, TIMEOUT)

    def stop(self, stop_signal: signal.Signals | None = None) -> None:
        process, self.process = self.process, None
        if process:
            process.send_signal(stop_signal or self.crash_signal)
            process.wait(TIMEOUT)


class Postgres(Daemon):
    crash_signal = signal.SIGQUIT

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.url = f"postgres://spacelet:{self.password}@127.0.0.1:{self.port}/postgres"
        (folder / "password").write_text(self.password)
        options = "-D data -U spacelet --pwfile password -A scram-sha-256 -E UTF8 --no-locale -N"
        output_of([*self.program("initdb"), *options.split()], cwd=folder)

    def program(self, name: str) -> list[Any]:
        # PostgreSQL refuses to run as root.
        as_other_user = ["unshare", "--map-user=1", "--map-group=1"] if os.geteuid() == 0 else []
        return [*as_other_user, programs() / name]

    def command(self) -> list[Any]:
        options = f"-D data -h 127.0.0.1 -p {self.port} -c unix_socket_directories="
        return [*self.program("postgres"), *options.split()]

    def is_ready(self) -> bool:
        return subprocess.call([programs() / "pg_isready", "--quiet", "-d", self.url]) == 0

    def query(self, statement: str) -> str:
        command = [str(programs() / "psql"), "-XAtq", "-v", "ON_ERROR_STOP=1", self.url]
        return output_of(command, input=statement).strip()


class S3(Daemon):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.ports = {name: free_port() for name in ["master", "volume", "filer"]}
        self.grpc_ports = {name: free_port() for name in [*self.ports, "s3"]}
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "spacelet",
            "AWS_SECRET_ACCESS_KEY": self.password,
        }
        credentials = [{"accessKey": "spacelet", "secretKey": self.password}]
        identity = {"name": "spacelet", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def command(self) -> list[Any]:
        options = f"""server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
            -master.peers=none -master.volumeSizeLimitMB=2048 -volume.max=64
            -volume.minFreeSpace=1GiB
            -volume.preStopSeconds=0 -filer -filer.localSocket=filer.sock -s3 -s3.port={self.port}
            -s3.port.iceberg=0 -s3.localSocket=s3.sock -s3.config=s3.json""".split()
        options += [f"-{name}.port={port}" for name, port in self.ports.items()]
        options += [f"-{name}.port.grpc={port}" for name, port in self.grpc_ports.items()]
        # It makes sockets in /tmp, which is read-only on the emulated host.
        own_tmp = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs tmp /tmp && exec "$@"', "-"]
        return [*([] if os.access("/tmp", os.W_OK) else own_tmp), programs() / "weed", *options]

    def stop(self, stop_signal: signal.Signals | None = None) -> None:
        super().stop(stop_signal)
        for name, port in self.grpc_ports.items():
            with contextlib.suppress(OSError):
                Path(f"/tmp/seaweedfs-{name}-grpc-{port}.sock").unlink()

    def is_ready(self) -> bool:
        """Makes the bucket, and writes to it."""
        bucket = f"{self.env['AWS_ENDPOINT_URL']}/{BUCKET}"
        command = ["curl", "--silent", "--noproxy", "*", "--max-time", "60", "-X", "PUT"]
        command += ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"spacelet:{self.password}"]
        command += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        subprocess.run([*command, bucket], capture_output=True)
        write = [*command, "--fail", "--data", "probe", f"{bucket}/probe"]
        return subprocess.run(write, capture_output=True).returncode == 0

    def blobs(self) -> dict[str, int]:
        """The sizes of the cluster's objects by name, as the S3 server itself lists them."""
        listing = self.from_filer("?limit=1000000")
        entries = (listing.json()["Entries"] or []) if listing.is_success else []
        return {Path(entry["FullPath"]).name: entry["FileSize"] for entry in entries}

    def from_filer(self, path: str) -> httpx.Response:
        url = f"http://127.0.0.1:{self.ports['filer']}/buckets/{BUCKET}/test/blobs/{path}"
        headers = {"Accept": "application/json"}
        return httpx.get(url, headers=headers, timeout=TIMEOUT, trust_env=False)
