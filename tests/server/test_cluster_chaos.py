"""Under a steady load, servers are killed and frozen, and the stores are restarted."""

import contextlib
import itertools
import random
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import httpx
import pytest
from calls import create, ok
from cluster_calls import CONFIG, LEASE_SECONDS, Witness, frozen, witness
from clusters import Cluster
from harness import TIMEOUT, Server, eventually

TABLES = "sandboxes leases folders folder_files files file_blobs blobs garbage"
SANDBOXES = 3


class Load:
    """Clients that ask any server, and ask again while the answer is 503 or 429, or none comes."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.stop = threading.Event()
        self.counts: Counter[str] = Counter()
        self.random = random.Random(19)

    def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            server = self.random.choice(self.cluster.servers)
            with contextlib.suppress(httpx.TransportError), server.client() as api:
                reply = api.request(method, path, **options)
                if reply.status_code not in (429, 503):
                    return reply
            time.sleep(0.3)
        raise TimeoutError(f"{method} {path}")

    def pause_and_resume(self, sandbox: str) -> None:
        """The sandbox has a number in its memory and on its disk, which each round raises."""
        acknowledged = 0
        script = "cat /dev/shm/n n; echo $0 | tee /dev/shm/n >n"
        for number in itertools.takewhile(lambda _: not self.stop.is_set(), itertools.count(1)):
            reply = self.send("POST", f"{sandbox}/resume")
            if reply.status_code == 410:
                self.counts["rollbacks"] += 1
                reply = self.send("POST", f"{sandbox}/resume", json={"rollback": True})
            assert reply.status_code in (200, 409), reply.text
            command = ["sh", "-c", script, str(number)]
            reply = self.send("POST", f"{sandbox}/exec", json={"command": command})
            if reply.status_code in (409, 410):
                continue
            numbers = list(map(int, ok(reply)["stdout"].split()))
            assert len(numbers) == 2 and min(numbers) >= acknowledged, (numbers, acknowledged)
            time.sleep(2)
            reply = self.send("POST", f"{sandbox}/pause")
            if reply.status_code != 410:
                assert ok(reply)["state"] == "paused"
                acknowledged = number
                self.counts["pauses"] += 1
                self.counts[sandbox] += 1

    def create_and_remove(self) -> None:
        for number in itertools.takewhile(lambda _: not self.stop.is_set(), itertools.count()):
            created = self.send("POST", "/v1/sandboxes", headers={"Idempotency-Key": str(number)})
            removed = self.send("DELETE", f"/v1/sandboxes/{ok(created)['id']}")
            assert removed.status_code in (204, 404), removed.text
            assert ok(self.send("POST", "/v1/run", json={"code": "print(1)"}))["stdout"] == "1\n"
            self.counts["creations"] += 1
            time.sleep(2)


def test_the_witness_tells_a_twin_from_a_rollback() -> None:
    seen = Witness()
    saved = seen.report("a", 0)
    old = seen.report("a", saved)
    new = seen.report("a", seen.report("a", saved))
    old = seen.report("a", old)
    assert not seen.twins, "one report may have been on its way"
    seen.report("a", new)
    seen.report("a", old)
    assert seen.twins == {"a"}


def faults(cluster: Cluster, busiest: Callable[[], Server]) -> list[Callable[[], None]]:
    def until_lease_has_ended() -> None:
        eventually(lambda: cluster.database.query("SELECT count(*) FROM servers") == "1", TIMEOUT)
        time.sleep(LEASE_SECONDS)

    def kill() -> None:
        server = busiest()
        server.stop(signal.SIGKILL)
        until_lease_has_ended()
        server.start()

    def freeze(with_children: bool) -> None:
        server = busiest()
        with frozen(server, with_children):
            until_lease_has_ended()

        def is_back() -> bool:
            assert server.process
            if server.process.poll() is not None:
                server.start()
            return cluster.database.query("SELECT count(*) FROM servers") == "2"

        eventually(is_back, TIMEOUT)

    def drain() -> None:
        server = busiest()
        assert server.stop() == 0, server.log()
        server.start()

    def restart(store: Any, seconds: float) -> None:
        store.stop()
        time.sleep(seconds)
        store.start()

    return [
        kill,
        lambda: restart(cluster.database, 1),
        lambda: freeze(with_children=False),
        lambda: restart(cluster.s3, 10),
        lambda: freeze(with_children=True),
        lambda: restart(cluster.database, LEASE_SECONDS + 5),
        drain,
    ]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_no_pause_is_lost_no_sandbox_runs_twice_and_nothing_is_left() -> None:
    with Cluster.running(CONFIG) as cluster, witness() as seen, ThreadPoolExecutor(8) as pool:
        load = Load(cluster)
        with cluster.servers[0].client() as api:
            # The last one is never paused again, so that it is running whenever its server fails.
            *sandboxes, steady = [create(api) for _ in range(SANDBOXES)]
            for sandbox in [*sandboxes, steady]:
                command = ["sh", "-c", "echo 0 | tee /dev/shm/n >n"]
                ok(api.post(f"{sandbox}/exec", json={"command": command}))
                seen.start_reports(api, sandbox)
                ok(api.post(f"{sandbox}/pause"))

        def keep_running() -> None:
            while not load.stop.wait(1):
                if load.send("POST", f"{steady}/resume").status_code == 410:
                    load.counts["rollbacks"] += 1
                    load.send("POST", f"{steady}/resume", json={"rollback": True})

        clients: list[Future[None]] = [pool.submit(load.pause_and_resume, one) for one in sandboxes]
        clients += [pool.submit(load.create_and_remove), pool.submit(keep_running)]

        def until_all_have_progressed() -> None:
            before = load.counts.copy()

            def probe() -> bool:
                for client in clients:
                    assert not client.done(), client.result()
                names = [*sandboxes, "creations"]
                return (
                    all(load.counts[n] > before[n] + 1 for n in names) and seen.silence(steady) < 2
                )

            eventually(probe, TIMEOUT)

        try:
            until_all_have_progressed()
            for fault in faults(cluster, lambda: eventually(lambda: cluster.holder(steady))):
                fault()
                until_all_have_progressed()
        finally:
            load.stop.set()
        for client in clients:
            client.result()
        print({name: load.counts[name] for name in ["pauses", "rollbacks", "creations"]})
        assert load.counts["rollbacks"] >= 3 and not seen.twins

        # A server that dies between a creation and its answer leaves a lost sandbox in the list.
        for item in ok(load.send("GET", "/v1/sandboxes"))["items"]:
            path = f"/v1/sandboxes/{item['id']}"
            assert path in [*sandboxes, steady] or item["state"] == "lost", item
            ok(load.send("DELETE", path))
        for server in cluster.servers:
            eventually(lambda: server.metric("spacelet_running") == 0)  # noqa: B023
            saves = (server.data / "cluster/saved").iterdir()
            assert [save.name for save in saves if save.name != ".parts"] == []
            assert server.stop() == 0, server.log()
        assert cluster.s3.blobs()
        cluster.add_server(SPACELET_CLUSTER_KEEP_UNUSED="1s").start()
        counts = " + ".join(f"(SELECT count(*) FROM {table})" for table in TABLES.split())
        eventually(lambda: cluster.database.query(f"SELECT {counts}") == "0")
        assert cluster.s3.blobs() == {}
