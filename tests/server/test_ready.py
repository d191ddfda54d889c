"""A server of its own, which keeps sandboxes ready as it does by default."""

from collections.abc import Iterator

import pytest
from calls import create, ok, problem_of, sh
from harness import Server, configured_server, eventually

CONFIG = """
limits = { running = 2, disk = "1T", queue = 0 }
profiles.single.running = 1
"""
PROGRAM = """
import os, random, time
print(os.path.exists("mark"), time.time(), os.urandom(8).hex(), random.random())
os.mknod("mark")
"""


@pytest.fixture
def own_server() -> Iterator[Server]:
    with configured_server(CONFIG) as server:
        server.start()
        yield server


def test_ready_sandboxes_follow_demand_and_give_way(own_server: Server) -> None:
    def await_ready(count: int) -> None:
        eventually(lambda: own_server.metric("spacelet_ready") == count)

    with own_server.client(own_server.add_key("single")) as single, own_server.client() as api:
        assert own_server.metric("spacelet_ready") == 0
        first = ok(single.post("/v1/run", json={"code": PROGRAM}))
        await_ready(1)
        assert own_server.metric("spacelet_running") == 0
        second = ok(single.post("/v1/run", json={"code": PROGRAM}))
        assert first["timings"]["restore_ms"] > second["timings"]["restore_ms"] == 0
        before, after = first["stdout"].split(), second["stdout"].split()
        assert after[0] == "False" and float(after[1]) > float(before[1])
        assert after[2] != before[2] and after[3] != before[3]

        eventually(lambda: own_server.metric("spacelet_ready"))
        restoring = own_server.metric("spacelet_restore_seconds_sum")
        sandbox = create(single)
        assert own_server.metric("spacelet_restore_seconds_sum") == restoring
        assert sh(single, sandbox, "ls mark; echo ran") == "ran\n"
        await_ready(1)
        assert problem_of(single.post("/v1/run", json={"code": ""})) == (429, "busy")

        other = create(api)
        await_ready(0)
        assert problem_of(api.post("/v1/sandboxes")) == (429, "busy")
        ok(api.delete(other))
        await_ready(1)
