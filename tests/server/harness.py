"""Starts a real `spacelet serve` on loopback."""

import asyncio
import contextlib
import os
import re
import signal
import socket
import ssl
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import httpx

T = TypeVar("T")

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent.parent
KEY = "e2b_" + "0123456789" * 4
# In seconds, for any one wait. The emulated host can be very slow on a busy machine.
TIMEOUT = 600
SELF_SIGNED = """
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test
-addext subjectAltName={name} -addext basicConstraints=critical,CA:false
-keyout key.pem -out certificate.pem
"""


def spacelet() -> str:
    return os.environ["SPACELET_BINARY"]


def eventually(probe: Callable[[], T | None], seconds: float = 120) -> T:
    """The first true value that `probe` returns."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"the condition was still false after {seconds} s"
        time.sleep(0.1)
    return value


def run_async(work: Awaitable[T]) -> T:
    """`asyncio.run`, with a deadline."""
    return asyncio.run(asyncio.wait_for(work, TIMEOUT))


def output_of(command: Sequence[str | Path], **options: Any) -> str:
    """The output of a command that must succeed."""
    return str(subprocess.check_output(command, text=True, timeout=TIMEOUT, **options))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def tool(name: str) -> Path:
    """umoci, skopeo, docker-registry or busybox."""
    return Path(output_of([CHECKOUT / "scripts/image-tools"]).strip()) / name


@contextlib.contextmanager
def registry_with(tree: Path, image: str) -> Iterator[str]:
    """The address of a registry on loopback, which has the files in `tree` as `image`."""
    script = f"""
        PATH='{tool("")}':$PATH
        umoci init --layout layout; umoci new --image layout:v1
        umoci insert --rootless --image layout:v1 '{tree}' /
        echo "{{version: 0.1, http: {{addr: '127.0.0.1:0'}}, storage: {{inmemory: {{}}}}}}" >config
        exec docker-registry serve config >log 2>&1
    """
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        with subprocess.Popen(["bash", "-ec", script], cwd=folder) as registry:
            try:
                found = eventually(lambda: re.search(r"listening on ([\d.:]+)", log.read_text()))
                copy = ["--insecure-policy", "copy", "--dest-tls-verify=false", "--dest-no-creds"]
                target = f"docker://{found[1]}/{image}"
                output_of([tool("skopeo"), *copy, "oci:layout:v1", target], cwd=folder)
                yield found[1].replace("127.0.0.1", "localhost")
            finally:
                registry.kill()


def folder_servers(folder: Path) -> list[int]:
    """The processes that `spacelet sandbox create` has left to serve `folder`."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (process / "cmdline").read_bytes().split(b"\0")
            if b"serve-folder" in words and bytes(folder) in words:
                found.append(int(process.name))
    return found


@contextlib.contextmanager
def kill_folder_servers(folder: Path) -> Iterator[None]:
    """If a test fails, they would wait for its server to come back."""
    try:
        yield
    finally:
        for pid in folder_servers(folder):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder beside the cache, so that saves can share its files."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parent = Path(os.environ.get("SPACELET_HOME") or caches / "spacelet") / "tests"
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        yield Path(folder)


def make_certificate(folder: Path, name: str = "IP:127.0.0.1") -> None:
    """Writes certificate.pem and key.pem."""
    subprocess.run(
        SELF_SIGNED.format(name=name).split(),
        cwd=folder,
        check=True,
        capture_output=True,
        timeout=60,
    )


def startup_error(folder: Path, config: str, env: dict[str, str]) -> str:
    """The one line with which a server refuses to start."""
    (folder / "server.toml").write_text(config)
    defaults = {"SPACELET_DATA": str(folder / "data"), "SPACELET_LISTEN": "127.0.0.1:0"}
    command = [spacelet(), "serve", "--config", str(folder / "server.toml")]
    ended = subprocess.run(
        command, env=os.environ | defaults | env, capture_output=True, text=True, timeout=60
    )
    assert ended.returncode == 2 and ended.stderr.count("\n") == 1, ended.stderr
    return ended.stderr


class Server:
    """A server whose data and log are in `folder`. It can be stopped and started again."""

    def __init__(self, folder: Path, config: Path = HERE / "server.toml") -> None:
        self.folder = folder
        self.data = folder / "data"
        self.config = config
        self.binary = spacelet()
        self.key = KEY
        self.listen = "127.0.0.1:0"
        self.url = ""
        self.env = {"SPACELET_API_KEY": KEY, "SPACELET_DATA": str(self.data)}
        # Keeps these templates separate from those of the user who runs the tests.
        self.env["XDG_DATA_HOME"] = str(folder)
        self.tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.process: subprocess.Popen[bytes] | None = None

    def command(self) -> list[str]:
        flags = ["--listen", self.listen, "--config", str(self.config)]
        return [self.binary, "serve", *flags]

    def start(self) -> None:
        """Returns once the server is ready."""
        self.launch()
        self.await_log(r'"message":"(ready)"')

    def launch(self) -> None:
        """Returns once the server listens."""
        inherited = {
            name: value for name, value in os.environ.items() if name != "SPACELET_API_KEY"
        }
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                self.command(), env=inherited | self.env, stdin=subprocess.DEVNULL, stderr=log
            )
        self.url = self.await_log(r"listening on (\S+)")

    def stop(self, stop_signal: signal.Signals = signal.SIGTERM) -> int | None:
        process, self.process = self.process, None
        if process is None:
            return None
        process.send_signal(stop_signal)
        try:
            return process.wait(TIMEOUT)
        finally:
            process.kill()

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def await_log(self, pattern: str) -> str:
        """The first group of `pattern`, once the log holds it."""

        def probe() -> re.Match[str] | None:
            assert self.process and self.process.poll() is None, self.log()
            return re.search(pattern, self.log())

        return eventually(probe, 1800)[1]

    def client(self, key: str | None = None) -> httpx.Client:
        """With the first key, or the one given. An empty key sends none."""
        key = self.key if key is None else key
        return httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=TIMEOUT,
            trust_env=False,
            verify=self.tls_context,
        )

    def add_key(self, profile: str = "default") -> str:
        with self.client() as client:
            reply = client.post("/v1/keys", json={"name": "test", "profile": profile})
        return str(reply.raise_for_status().json()["secret"])

    def metric(self, name: str) -> float:
        with self.client() as client:
            text = client.get("/metrics").raise_for_status().text
        found = re.search(rf"^{re.escape(name)} (\S+)$", text, re.MULTILINE)
        assert found, text
        return float(found[1])


@contextlib.contextmanager
def configured_server(config: str) -> Iterator[Server]:
    """A server in a scratch folder. The caller starts it, and it is killed at the end."""
    with scratch_folder() as folder:
        (folder / "server.toml").write_text(config)
        server = Server(folder, folder / "server.toml")
        try:
            yield server
        finally:
            server.stop(signal.SIGKILL)
