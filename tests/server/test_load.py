"""Too many clients, and clients that leave."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import httpx
from calls import STREAM, create, lines, ok, problem_of, sh
from harness import Server, eventually


@contextlib.contextmanager
def assert_no_leaks(server: Server) -> Iterator[None]:
    def count_resources() -> dict[str, float]:
        assert server.process
        names = ["spacelet_running", "spacelet_waiting", "spacelet_processes", "process_open_fds"]
        return {name: server.metric(name) for name in names} | {
            # On the emulated host, these are those of the process outside it.
            "descriptors": len(os.listdir(f"/proc/{server.process.pid}/fd")),
            "files": sum(path.parent.name != "usage" for path in server.data.rglob("*")),
        }

    def settled() -> dict[str, float] | None:
        counts = count_resources()
        return counts if counts == count_resources() else None

    before = eventually(settled)
    yield
    with contextlib.suppress(AssertionError):
        eventually(
            lambda: all(count <= before[name] for name, count in count_resources().items()), 30
        )
    after = count_resources()
    print(f"before: {before}\nafter:  {after}")
    assert {name: count for name, count in after.items() if count > before[name]} == {}


def test_a_burst_ends_with_only_results_and_429s(api: httpx.Client, server: Server) -> None:
    together = threading.Barrier(200, timeout=120)

    def run(number: int) -> int:
        code = f"import time; time.sleep(3); print({number})"
        with server.client(api.headers["Authorization"].split()[1]) as client:
            together.wait()
            reply = client.post("/v1/run", json={"code": code})
        if reply.is_success:
            assert reply.json()["stdout"] == f"{number}\n"
        else:
            assert problem_of(reply) == (429, "busy") and reply.headers["Retry-After"] == "1"
        return reply.status_code

    with assert_no_leaks(server), ThreadPoolExecutor(200) as pool:
        statuses = Counter(pool.map(run, range(200)))
    print(statuses)
    assert statuses[200] >= 15 and statuses[429] > 0


def test_clients_that_leave_a_run_leave_nothing(api: httpx.Client, server: Server) -> None:
    with assert_no_leaks(server):
        running = server.metric("spacelet_running")
        for code in [
            "while 1: print('x' * 9999)",
            "print(flush=True); __import__('time').sleep(999)",
        ]:
            request = {"code": code, "timeout_seconds": 900}
            with api.stream("POST", "/v1/run", json=request, headers=STREAM) as reply:
                events = lines(reply)
                assert next(events)["type"] == "stdout"
                assert server.metric("spacelet_running") > running
        for read_timeout in [0.05, 2]:
            with contextlib.suppress(httpx.ReadTimeout):
                api.post("/v1/run", json=request, timeout=httpx.Timeout(60, read=read_timeout))


def test_clients_that_leave_a_sandbox_leave_nothing(api: httpx.Client, server: Server) -> None:
    sandbox = create(api)
    sh(api, sandbox, "truncate -s 1G large")
    with assert_no_leaks(server):
        for command in [["yes"], ["sleep", "999"]]:
            with api.stream(
                "POST", f"{sandbox}/exec", json={"command": command}, headers=STREAM
            ) as reply:
                assert next(lines(reply))["type"] == "started"
        with contextlib.suppress(httpx.ReadTimeout):
            api.post(
                f"{sandbox}/exec", json={"command": command}, timeout=httpx.Timeout(60, read=1)
            )
        with api.stream("GET", f"{sandbox}/files", params={"path": "large"}) as reply:
            assert next(reply.iter_bytes())[0] == 0
        eventually(lambda: ok(api.get(f"{sandbox}/processes"))["items"] == [])
