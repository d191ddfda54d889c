"""Rolling a sandbox back to one of its snapshots."""

import httpx
from calls import crash, create, ok, problem_of, sh
from harness import Server, eventually

COUNTER = """
import socket
listener = socket.create_server(("", 8000))
for count in range(1, 100):
    with listener.accept()[0] as client:
        client.recv(9999)
        client.send(b"HTTP/1.0 200 OK\\r\\n\\r\\n%d" % count)
"""


def test_a_rollback_keeps_the_id_the_token_and_the_ports(server: Server) -> None:
    # This key may run one sandbox, so the rollback must do without a second place.
    with server.client() as admin:
        key = ok(admin.post("/v1/keys", json={"name": "test", "profile": "single"}))
        with server.client(key["secret"]) as api, server.client("") as visitor:
            check_rollbacks(api, visitor)
        ok(admin.post(f"/v1/keys/{key['id']}/purge"))


def check_rollbacks(api: httpx.Client, visitor: httpx.Client) -> None:
    def count() -> str | None:
        reply = visitor.get(f"{sandbox}/ports/8000/", headers={"Spacelet-Token": before["token"]})
        return reply.text if reply.is_success else None

    sandbox = create(api, timeout_seconds=3600)
    before = ok(api.get(sandbox))
    assert problem_of(api.post(f"{sandbox}/rollback")) == (404, "not_found")
    ok(api.post(f"{sandbox}/processes", json={"command": ["python3", "-c", COUNTER]}))
    assert eventually(count) == "1"
    sh(api, sandbox, "echo first >file")
    ok(api.post(f"{sandbox}/snapshots", json={"name": "first"}))
    sh(api, sandbox, "echo second >file")
    assert count() == "2"
    ok(api.post(f"{sandbox}/snapshots"))

    after = ok(api.post(f"{sandbox}/rollback", json={"snapshot": "first"}))
    assert after == before | {"saved_at": after["saved_at"]}
    assert sh(api, sandbox, "cat file /run/spacelet/id").split() == ["first", before["id"]]
    assert count() == "2"

    crash(api, sandbox)
    assert ok(api.post(f"{sandbox}/rollback"))["state"] == "running"
    assert (count(), sh(api, sandbox, "cat file")) == ("3", "second\n")

    ok(api.post(f"{sandbox}/pause"))
    other = create(api)
    refusal = api.post(f"{other}/rollback", json={"snapshot": "first"})
    assert problem_of(refusal) == (409, "conflict")
    assert problem_of(api.post(f"{sandbox}/rollback")) == (429, "busy")
    ok(api.delete(other))
    ok(api.post(f"{sandbox}/rollback", json={"snapshot": "first"}))
    assert count() == "2"


def test_a_lock_in_a_mount_is_held_again_after_a_rollback(api: httpx.Client) -> None:
    ok(api.post("/v1/volumes", json={"name": "data"}))
    mounts = [{"volume": "data", "path": "/data", "writable": True}]
    sandbox = create(api, mounts=mounts, timeout_seconds=3600)
    hold = ["flock", "/data/lock", "-c", "touch held; sleep 1000"]
    ok(api.post(f"{sandbox}/processes", json={"command": hold}))
    sh(api, sandbox, "until [ -e held ]; do sleep 0.1; done")
    ok(api.post(f"{sandbox}/snapshots"))
    ok(api.post(f"{sandbox}/rollback"))
    assert sh(api, sandbox, "flock --nonblock /data/lock true || echo held") == "held\n"
