"""Measures each list and transfer at a usual size and at ten times that. See `scripts/scaling`."""

import io
import re
import sys
import tarfile
import time
from collections.abc import Callable
from pathlib import Path

import httpx
from calls import STREAM, create, ok, sh
from harness import Server, scratch_folder

CONFIG = """
templates.base = {}
limits.disk = "1T"
profiles.default = { requests_per_second = 100000, snapshots = 1000, max_timeout = "24h" }
"""
MIB = 1 << 20
REPEATS = 3

Job = Callable[[], object]


class Jobs:
    """Each public method prepares a job of a given size, and returns it."""

    def __init__(self, api: httpx.Client) -> None:
        self.api = api
        self.sandbox = create(api, timeout_seconds=86400)

    def _pages(self, path: str, minimum: int, /, **params: str) -> Job:
        def job() -> None:
            page = ok(self.api.get(path, params=params))
            count = len(page["items"])
            while page["next"]:
                page = ok(self.api.get(path, params=params | {"after": page["next"]}))
                count += len(page["items"])
            assert count >= minimum, count

        return job

    def _fill(self, path: str, count: int, add: Job) -> Job:
        """Calls `add` until the list at `path` has `count` items."""
        for _ in range(count - len(ok(self.api.get(path, params={"limit": 1000}))["items"])):
            add()
        return self._pages(path, count)

    def _download(self, method: str, path: str, minimum: int, **options: object) -> Job:
        def job() -> None:
            with self.api.stream(method, f"{self.sandbox}/{path}", **options) as reply:  # type: ignore[arg-type]
                assert sum(map(len, reply.raise_for_status().iter_raw())) >= minimum

        return job

    def _make_files(self, count: int) -> str:
        sh(self.api, self.sandbox, f"mkdir -p f{count}; cd f{count}; seq {count} | xargs touch")
        return f"f{count}"

    def _make_file(self, mib: int) -> str:
        sh(self.api, self.sandbox, f"yes | head -c {mib}M >file")
        return "file"

    def list_folder(self, files: int) -> Job:
        return self._pages(f"{self.sandbox}/folders", files, path=self._make_files(files))

    def list_keys(self, keys: int) -> Job:
        return self._fill(
            "/v1/keys", keys, lambda: ok(self.api.post("/v1/keys", json={"name": "a"}))
        )

    def list_sandboxes(self, sandboxes: int) -> Job:
        def add() -> None:
            ok(self.api.post(f"{create(self.api)}/pause"))

        return self._fill("/v1/sandboxes", sandboxes, add)

    def list_snapshots(self, snapshots: int) -> Job:
        sandbox = create(self.api, timeout_seconds=86400)
        return self._fill(
            "/v1/snapshots", snapshots, lambda: ok(self.api.post(f"{sandbox}/snapshots"))
        )

    def list_processes(self, processes: int) -> Job:
        path = f"{self.sandbox}/processes"
        request = {"command": ["sleep", "1d"]}
        return self._fill(path, processes, lambda: ok(self.api.post(path, json=request)))

    def upload_file(self, mib: int) -> Job:
        content = b"y" * mib * MIB
        path = f"{self.sandbox}/files"
        return lambda: ok(self.api.put(path, params={"path": "uploaded"}, content=content))

    def download_file(self, mib: int) -> Job:
        return self._download("GET", "files", mib * MIB, params={"path": self._make_file(mib)})

    def upload_archive(self, files: int) -> Job:
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as tar:
            for number in range(files):
                tar.addfile(tarfile.TarInfo(str(number)))
        path = f"{self.sandbox}/folders/archive"
        return lambda: ok(self.api.put(path, params={"path": "in"}, content=packed.getvalue()))

    def download_archive(self, files: int) -> Job:
        params = {"path": self._make_files(files)}
        return self._download("GET", "folders/archive", files * 512, params=params)

    def stream_output(self, mib: int) -> Job:
        request = {"command": ["cat", self._make_file(mib)], "timeout_seconds": 3600}
        return self._download("POST", "exec", mib * MIB, json=request, headers=STREAM)

    def read_end_by_mcp(self, mib: int) -> Job:
        arguments = {
            "sandbox": self.sandbox.rsplit("/", 1)[1],
            "path": self._make_file(mib),
            "offset": mib * MIB - 2,
        }
        params = {"name": "read_file", "arguments": arguments}
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        headers = {"Accept": "application/json, text/event-stream"}

        def job() -> None:
            result = ok(self.api.post("/mcp", json=call, headers=headers))["result"]
            assert result["content"][0]["text"] == "y\n", result

        return job


USUAL_SIZES = {
    "list_folder": (500, "files"),
    "upload_file": (4, "MiB"),
    "download_file": (4, "MiB"),
    "upload_archive": (200, "files"),
    "download_archive": (200, "files"),
    "stream_output": (1, "MiB"),
    "read_end_by_mcp": (4, "MiB"),
    "list_processes": (5, "processes"),
    "list_keys": (100, "keys"),
    "list_sandboxes": (10, "sandboxes"),
    "list_snapshots": (10, "snapshots"),
}


def measure(job: Job, process: Path) -> tuple[float, float]:
    """The shortest time in ms, and by how many MiB the server's memory peaked above its start."""

    def peak_mib() -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())[0]) / 1024

    (process / "clear_refs").write_text("5")
    before = peak_mib()
    times = []
    for _ in range(REPEATS):
        started = time.monotonic()
        job()
        times.append(time.monotonic() - started)
    return min(times) * 1000, peak_mib() - before


def main() -> None:
    with scratch_folder() as folder:
        (folder / "server.toml").write_text(CONFIG)
        server = Server(folder, folder / "server.toml")
        try:
            server.start()
            assert server.process
            process = Path(f"/proc/{server.process.pid}")
            jobs = Jobs(server.client())
            print("| Job | Usual size | ms | At ten times | Ratio | MiB | At ten times |")
            print("|---|---|---:|---:|---:|---:|---:|")
            for name in sys.argv[1:] or USUAL_SIZES:
                size, unit = USUAL_SIZES[name]
                ms, mib = measure(getattr(jobs, name)(size), process)
                more_ms, more_mib = measure(getattr(jobs, name)(size * 10), process)
                times = f"{ms:.1f} | {more_ms:.1f} | {more_ms / ms:.1f}"
                row = f"{name} | {size} {unit} | {times} | {mib:.1f} | {more_mib:.1f}"
                print(f"| {row} |", flush=True)
        finally:
            server.stop()


if __name__ == "__main__":
    main()
