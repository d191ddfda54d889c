"""What a cluster keeps in its stores, and what it does while one of them is away."""

import json
import signal
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path

import httpx
import pytest
from calls import Deliveries, create, ok, problem_of, sh
from cluster_calls import CONFIG, LEASE_SECONDS, witness
from clusters import Cluster
from harness import TIMEOUT, Server, eventually, free_port, output_of, spacelet, startup_error
from test_templates import request

UNAVAILABLE = (503, "unavailable")
STORES = {"SPACELET_DATABASE": "postgres://me:hunter2@127.0.0.1:1/a", "SPACELET_BLOBS": "s3://a"}


@pytest.mark.parametrize(
    ("config", "env", "cause"),
    [
        ("database = 'postgres://127.0.0.1/a'", {}, "both `database` and `blobs`"),
        ("", STORES | {"SPACELET_DATABASE": "mysql://me:hunter2@127.0.0.1"}, "`database` must be"),
        ("", STORES | {"SPACELET_BLOBS": "a"}, "`blobs` must be"),
        ("", STORES | {"AWS_ENDPOINT_URL": "127.0.0.1:9000"}, "AWS_ENDPOINT_URL must be"),
        ("cluster.lease = '1s'", STORES, "cluster.lease must be at least"),
        ("cpu_baseline = 'v3'", {}, "x86-64-v3"),
    ],
)
def test_a_bad_setting_is_one_line(
    tmp_path: Path, config: str, env: dict[str, str], cause: str
) -> None:
    # Nothing listens there, should a mistake go unnoticed.
    env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}"} | env
    error = startup_error(tmp_path, config, env)
    assert cause in error and "hunter2" not in error


@pytest.fixture(scope="module")
def cluster() -> Iterator[Cluster]:
    with Cluster.running(CONFIG) as cluster:
        yield cluster


@pytest.fixture
def apis(cluster: Cluster) -> Iterator[list[httpx.Client]]:
    for server in cluster.servers[:2]:
        if not server.process:
            server.start()
    yield [server.client() for server in cluster.servers[:2]]


def until_ok(api: httpx.Client, method: str, path: str) -> None:
    eventually(lambda: api.request(method, path).is_success, TIMEOUT)


@pytest.mark.slow
def test_a_pause_uploads_only_what_is_new_and_never_the_proxys_key(
    cluster: Cluster, apis: list[httpx.Client]
) -> None:
    first, second = create(apis[0]), create(apis[0])
    ok(apis[1].post(f"{first}/pause"))
    before = cluster.s3.blobs()
    sh(apis[1], second, "head -c 4M /dev/urandom >/dev/shm/a")
    ok(apis[1].post(f"{second}/pause"))
    added = sum(size for name, size in cluster.s3.blobs().items() if name not in before)
    assert 4 << 20 < added < 40 << 20 and sum(before.values()) > 400 << 20
    [authority] = (cluster.servers[0].data / "cluster/saved/.parts").glob("authority-*")
    small = [name for name, size in before.items() if size < 1 << 20]
    assert small and b"PRIVATE KEY" in authority.read_bytes()
    assert not any(b"PRIVATE KEY" in cluster.s3.from_filer(name).content for name in small)
    for sandbox in [first, second]:
        ok(apis[1].delete(sandbox))


@pytest.mark.slow
def test_without_the_bucket_a_pause_is_not_acknowledged(
    cluster: Cluster, apis: list[httpx.Client]
) -> None:
    sandbox, other = create(apis[0]), create(apis[0])
    sh(apis[0], sandbox, "echo kept >/dev/shm/a")
    cluster.s3.stop()
    try:
        for _ in range(2):
            assert problem_of(apis[1].post(f"{sandbox}/pause")) == UNAVAILABLE
        assert problem_of(apis[1].post(f"{other}/snapshots")) == UNAVAILABLE
        assert sh(apis[1], other, "echo on") == "on\n"
        ok(apis[1].delete(other))
    finally:
        cluster.s3.start()
    until_ok(apis[1], "POST", f"{sandbox}/pause")
    assert ok(apis[1].get("/v1/snapshots"))["items"] == []
    cluster.servers[0].stop(signal.SIGKILL)
    until_ok(apis[1], "POST", f"{sandbox}/resume")
    assert sh(apis[1], sandbox, "cat /dev/shm/a") == "kept\n"
    ok(apis[1].delete(sandbox))


@pytest.mark.slow
def test_without_the_database_runs_go_on_and_sandboxes_wait(
    cluster: Cluster, apis: list[httpx.Client]
) -> None:
    with witness() as seen:
        sandbox = create(apis[0], timeout_seconds=LEASE_SECONDS * 2)
        seen.start_reports(apis[1], sandbox)
        eventually(lambda: seen.silence(sandbox) < 1)
        cluster.database.stop()
        try:
            assert problem_of(apis[0].delete(sandbox)) == UNAVAILABLE
            eventually(lambda: seen.silence(sandbox) > LEASE_SECONDS + 5)
            for api in apis:
                assert ok(api.post("/v1/run", json={"code": "print(1)"}))["stdout"] == "1\n"
                assert api.get("/readyz").status_code == 200
                for method, path in [
                    ("GET", sandbox),
                    ("POST", "/v1/sandboxes"),
                    ("GET", "/v1/key"),
                ]:
                    assert problem_of(api.request(method, path)) == UNAVAILABLE
        finally:
            cluster.database.start()
        eventually(lambda: seen.silence(sandbox) < 1)
    assert [item["state"] for item in ok(apis[1].get("/v1/sandboxes"))["items"]] == ["running"]
    ok(apis[1].delete(sandbox))


@pytest.mark.slow
def test_the_link_takes_only_the_clusters_own_certificate(
    cluster: Cluster, apis: list[httpx.Client]
) -> None:
    host, port = cluster.database.query("SELECT address FROM servers LIMIT 1").split(":")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    plain = socket.create_connection((host, int(port)), TIMEOUT)
    with (
        pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"),
        context.wrap_socket(plain) as link,
    ):
        link.recv(1)


@pytest.mark.slow
def test_a_server_refuses_another_clusters_bucket(cluster: Cluster, tmp_path: Path) -> None:
    cluster.database.query("CREATE DATABASE other")
    other_database = {"SPACELET_DATABASE": cluster.database.url.removesuffix("postgres") + "other"}
    for env in [other_database, {"SPACELET_BLOBS": "s3://spacelet/other"}]:
        assert "don't belong together" in startup_error(tmp_path, "", cluster.env | env)


@pytest.mark.slow
def test_templates_and_webhooks_outlast_their_server(
    cluster: Cluster, apis: list[httpx.Client], receiver: tuple[int, Deliveries]
) -> None:
    port, deliveries = receiver
    webhook = ok(apis[0].post("/v1/webhooks", json={"url": f"http://web.test:{port}"}))
    before = create(apis[1])
    ok(apis[0].put("/v1/templates/mine", json=request("one")))
    ok(apis[1].patch("/v1/templates/mine", json={"shared_with": ["*"]}))
    assert cluster.servers[0].stop() == 0
    ok(apis[1].delete(before))
    with cluster.servers[1].client(cluster.servers[1].add_key()) as friend:
        sandbox = create(friend, template="mine")
        assert sh(friend, sandbox, "echo $WORD") == "one\n"
        ok(friend.delete(sandbox))
    events = [json.loads(deliveries.get(timeout=TIMEOUT)[1]) for _ in range(3)]
    assert [event["change"] for event in events] == ["created", "created", "removed"]
    ok(apis[1].delete(f"/v1/webhooks/{webhook['id']}"))


@pytest.mark.slow
def test_unused_copies_go_and_a_baseline_decides_where_a_sandbox_resumes(
    cluster: Cluster, apis: list[httpx.Client]
) -> None:
    assert cluster.servers[1].stop() == 0
    limits = {"SPACELET_CLUSTER_IDLE": "2s", "SPACELET_CLUSTER_CACHE": "1M"}
    server = cluster.add_server(SPACELET_CPU_BASELINE="x86-64-v3", **limits)
    server.start()
    flags = "grep -m 1 ^flags /proc/cpuinfo"
    with server.client() as api:
        sandbox, plain = create(api), create(apis[0])
        masked, unmasked = (set(sh(api, one, flags).split()) for one in [sandbox, plain])
        assert "bmi2" in masked and masked < unmasked
        ok(api.post(f"{sandbox}/pause"))

    def local_bytes() -> int:
        return int(output_of(["du", "-sk", server.data / "cluster"]).split()[0]) << 10

    eventually(lambda: not cluster.holder(sandbox) and local_bytes() < 2 << 20)
    ok(apis[0].post(f"{sandbox}/resume"))
    assert cluster.holder(sandbox) is server
    assert sh(apis[0], sandbox, "python3 -c 'print(2 ** 0.5)'") == "1.4142135623730951\n"
    for one in [sandbox, plain]:
        ok(apis[0].delete(one))
    assert server.stop() == 0


@pytest.mark.slow
def test_one_command_moves_a_single_servers_data(
    cluster: Cluster, apis: list[httpx.Client]
) -> None:
    (folder := cluster.folder / "single").mkdir()
    single = Server(folder, cluster.config)
    single.start()
    try:
        with single.client() as admin:
            ok(admin.put("/v1/templates/old", json=request("old")))
        secret = single.add_key()
        with single.client(secret) as api:
            ok(api.post("/v1/volumes", json={"name": "data"}))
            sandbox = create(api, mounts=[{"volume": "data", "path": "/data", "writable": True}])
            sh(api, sandbox, "echo memory >/dev/shm/a; echo volume >/data/a")
            ok(api.post(f"{sandbox}/snapshots", json={"name": "prepared"}))
        assert single.stop() == 0
    finally:
        single.stop(signal.SIGKILL)

    env = single.env | cluster.env
    assert "spacelet cluster import" in startup_error(folder, "", env)
    command = ["env", *(f"{name}={value}" for name, value in env.items()), spacelet()]
    printed = output_of([*command, "cluster", "import", "--config", cluster.config])
    assert printed == "imported keys: 1, sandboxes: 1, snapshots: 1, templates: 1, volumes: 1\n"
    with cluster.servers[0].client(secret) as api:
        for one in [sandbox, create(api, template="prepared")]:
            assert sh(api, one, "cat /dev/shm/a /data/a") == "memory\nvolume\n"
        assert ok(api.get("/v1/key"))["usage"]["sandboxes"] >= 1
    assert sh(apis[0], create(apis[0], template="old"), "echo $WORD") == "old\n"
