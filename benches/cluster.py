"""Measures real servers with a real PostgreSQL and S3 server. See `scripts/benchmark-cluster`."""

import json
import os
import re
import shutil
import socket
import statistics
import sys
import time
import zlib
from collections.abc import Callable
from functools import partial

import httpx
import stores
from calls import create, ok, sh
from clusters import Cluster
from harness import Server, eventually, output_of
from in_memory import move_server_to_memory

CONFIG = """
templates.base = {}
limits = { disk = "1T", ready = 0 }
profiles.default = { timeout = "1h", sandboxes = 1000000, requests_per_second = 1000000 }
"""
FORWARDING_SAMPLES = 200
RESUME_SAMPLES = 3
LIST_SAMPLES = 20
SANDBOX_COUNT = 100_000
SERVER_COUNT = 1000
COLUMNS = "id, key, cursor, state, labels, cpu, memory, disk, due_at, body, server, fence"

# What a server asks each second while it does nothing, as in store/cluster/src.
IDLE_SECOND = r"""
\set n random(1, 1000)
UPDATE servers SET expires_at = greatest(expires_at, now() + interval '1 day'), is_draining = false,
  free_count = 50, free_memory = :n, templates = '{base,data}', run_keys = '{}', records_version = 1
  WHERE id = :n::text RETURNING (SELECT value FROM counters WHERE name = 'records'),
  (SELECT value FROM counters WHERE name = 'events'),
  (SELECT value FROM counters WHERE name = 'departures');
SELECT id, address, cpu, free_count, free_memory, templates FROM servers
  WHERE id <> :n::text AND NOT is_draining AND expires_at > now()
  ORDER BY free_count > 0 DESC, free_memory DESC, random() LIMIT 16;
SELECT EXISTS (SELECT FROM servers WHERE expires_at < now());
SELECT id FROM sandboxes WHERE server IS NULL AND due_at <= 1 ORDER BY due_at LIMIT 128;
"""
# A sandbox's row, with its key's quota checked.
CREATION = r"""
\set id random(1, 1000000000000000)
\set key random(1, KEYS)
BEGIN;
INSERT INTO sandboxes (COLUMNS) VALUES (:id::text, :key::text, :id::text, 'running',
  ARRAY[md5('base')], 'cpu', 1, 1, 2000000000000000, (SELECT body FROM example), '1', 1);
SELECT pg_advisory_xact_lock(:key);
SELECT count(*) FROM sandboxes WHERE key = :key::text;
COMMIT;
DELETE FROM sandboxes WHERE id = :id::text;
""".replace("COLUMNS", COLUMNS)
RECORD = r"""
\set id random(1, 1000000000000000)
WITH next AS (UPDATE counters SET value = value + 1 WHERE name = 'records' RETURNING value)
  INSERT INTO records SELECT 'other', :id::text, value, (SELECT body FROM example) FROM next;
"""
# One server reads a hundred new events.
EVENTS = "SELECT position, body FROM events WHERE position > 0 ORDER BY 1 LIMIT 100;"


def milliseconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1000


def clock_of(server: Server) -> str:
    is_emulated = "using the emulated host" in server.log()
    return os.environ.get("SPACELET_CLOCK", "emulated" if is_emulated else "native")


def move_everything_to_memory() -> None:
    folder = move_server_to_memory() / "stores"
    shutil.copytree(stores.programs().parent, folder, symlinks=True)
    os.environ["SPACELET_STORE_PROGRAMS"] = str(folder / "bin")


def raw_request(server: Server, path: str) -> Callable[[], None]:
    """A request as ready-made bytes on an open connection. Its answer is not parsed."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    request = f"GET {path} HTTP/1.1\r\nHost: a\r\nX-API-Key: {server.key}\r\n\r\n".encode()

    def send() -> None:
        connection.sendall(request)
        answer = connection.recv(65536)
        while not answer.endswith(b"}"):
            answer += connection.recv(65536)
        assert answer.startswith(b"HTTP/1.1 200"), answer

    return send


def forwarding() -> None:
    """The same request to the server that holds a sandbox, and to the other."""
    move_everything_to_memory()
    with Cluster.running(CONFIG + 'cluster.lease = "1h"') as cluster:
        sandbox = create(cluster.servers[0].client())
        requests = [raw_request(server, sandbox) for server in cluster.servers]
        first = milliseconds_of(requests[1])
        samples = [list(map(milliseconds_of, requests)) for _ in range(FORWARDING_SAMPLES)]
        direct, forwarded = map(statistics.median, zip(*samples, strict=True))
        print(
            f"forwarding, {clock_of(cluster.servers[0])}: direct {direct:.2f} ms, forwarded"
            f" {forwarded:.2f} ms, added {forwarded - direct:.2f} ms; the first {first:.1f} ms"
        )


def resume() -> None:
    """A sandbox that has written 16 MiB is paused on one server, and resumed on another."""
    with Cluster.running(CONFIG + 'cluster.idle = "1s"') as cluster:
        apis = [server.client() for server in cluster.servers]
        for sample in range(1 + RESUME_SAMPLES):
            sandbox = create(apis[0])
            sh(apis[0], sandbox, "head -c 16M /dev/urandom >/dev/shm/data")
            before = sum(cluster.s3.blobs().values())
            pause = milliseconds_of(lambda: ok(apis[0].post(f"{sandbox}/pause")))  # noqa: B023
            uploaded = sum(cluster.s3.blobs().values()) - before
            times = []
            for _ in range(2):
                eventually(lambda: not cluster.holder(sandbox))  # noqa: B023
                times.append(milliseconds_of(lambda: ok(apis[1].post(f"{sandbox}/resume"))))  # noqa: B023
                assert cluster.holder(sandbox) is cluster.servers[1]
                ok(apis[1].post(f"{sandbox}/pause"))
            print(
                f"resume, {clock_of(cluster.servers[0])}, template {'cached' if sample else 'new'}:"
                f" pause {pause:.0f} ms for {uploaded >> 20} MiB,"
                f" resume elsewhere {times[0]:.0f} ms, with all files cached {times[1]:.0f} ms"
            )
            ok(apis[1].delete(sandbox))


def add_sandboxes(cluster: Cluster) -> None:
    """Copies a real sandbox's row, as paused sandboxes that each have their own id and time."""
    api = cluster.servers[0].client()
    sandbox = create(api, metadata={"team": "a"})
    row = json.loads(cluster.database.query("SELECT to_json(sandboxes) FROM sandboxes"))
    ok(api.delete(sandbox))
    body = json.loads(row["body"])
    del body["crc32"]
    lines = []
    for number in range(SANDBOX_COUNT):
        name = f"{number:016x}"
        created_at = f"2026-01-01T00:00:00.{number:09}Z"
        body["record"] |= {"id": name, "state": "paused", "created_at": created_at}
        text = json.dumps(body, indent=2)[:-2]
        text += f',\n  "crc32": "{zlib.crc32(text.encode()):08x}"\n}}\n'
        # Only every thousandth has the metadata's label.
        labels = ",".join(row["labels"][: 1 if number % 1000 else 2])
        cursor = f"{1767225600 * 10**9 + number:020}-{name}"
        fields = [name, "first", cursor, "paused", f"{{{labels}}}", r"\N", 1, 1, r"\N"]
        lines.append("\t".join(map(str, [*fields, text.replace("\n", r"\n"), r"\N", 1])))
    data = "\n".join(lines)
    cluster.database.query(f"COPY sandboxes ({COLUMNS}) FROM STDIN;\n{data}\n\\.\nVACUUM ANALYZE;")


def listing() -> None:
    with Cluster.running(CONFIG, count=1) as cluster:
        add_sandboxes(cluster)
        api = cluster.servers[0].client()
        deep = f"{1767225600 * 10**9 + SANDBOX_COUNT - 200:020}"
        clock = clock_of(cluster.servers[0])
        for name, path, count in [
            ("the first page", "/v1/sandboxes", 100),
            ("a page near the end", f"/v1/sandboxes?after={deep}", 100),
            ("by a state that none has", "/v1/sandboxes?state=running", 0),
            ("by metadata that 100 have", "/v2/sandboxes?metadata=team%3Da", 100),
        ]:
            page = ok(api.get(path))
            assert len(page if isinstance(page, list) else page["items"]) == count
            times = [milliseconds_of(partial(api.get, path)) for _ in range(LIST_SAMPLES)]
            print(f"listing {SANDBOX_COUNT}, {clock}, {name}: {statistics.median(times):.1f} ms")


def rates() -> None:
    """pgbench sends the servers' statements, to tables with 1,000 servers and 100,000 sandboxes."""
    with Cluster.running(CONFIG, count=1) as cluster:
        add_sandboxes(cluster)
        cluster.servers[0].stop()
        cluster.database.query(f"""
            INSERT INTO servers (id, host_name, address, cpu, expires_at)
                SELECT n, n, n, 'cpu', now() + interval '1 day'
                FROM generate_series(1, {SERVER_COUNT}) n;
            CREATE TABLE example AS SELECT body FROM sandboxes LIMIT 1;
            INSERT INTO events SELECT n, (SELECT max(body) FROM events)
                FROM generate_series(1, 100) n;
            VACUUM ANALYZE;
        """)
        for name, script in [
            ("seconds of an idle server", IDLE_SECOND),
            ("creations and removals, over 100 keys", CREATION.replace("KEYS", "100")),
            ("creations and removals, of one key", CREATION.replace("KEYS", "1")),
            ("changes to shared records", RECORD),
            ("readings of 100 events", EVENTS),
        ]:
            options = ["-n", "-M", "prepared", "-c", "16", "-j", "2", "-T", "10", "-f", "-"]
            command = [str(stores.programs() / "pgbench"), *options, cluster.database.url]
            rate = re.findall(r"tps = (\d+)", output_of(command, input=script))[0]
            print(f"rates, native, {os.cpu_count()} cores: {rate} {name} a second")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (forwarding, resume, listing, rates)}
    parts[sys.argv[1]]()
