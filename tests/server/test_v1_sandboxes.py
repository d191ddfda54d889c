"""Creating, pausing, resuming, forking and removing sandboxes."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from calls import create, lines, ok, problem_of, sh
from harness import Server, eventually


def test_a_pause_a_fork_and_a_snapshot_keep_memory(api: httpx.Client, server: Server) -> None:
    parent = create(api, env={"A": "1"}, metadata={"job": "17"})
    sh(api, parent, "echo kept > /dev/shm/a")
    assert ok(api.get(f"{parent}/usage"))["memory_bytes"] > 0
    started = ok(api.post(f"{parent}/processes", json={"command": ["sleep", "999"]}))
    with api.stream("GET", f"{parent}/processes/{started['id']}/events") as reply:
        assert ok(api.post(f"{parent}/pause"))["state"] == "paused"
        assert [(line["type"], line["code"]) for line in lines(reply)] == [("problem", "paused")]
    assert problem_of(api.get(f"{parent}/processes")) == (409, "paused")
    assert ok(api.post(f"{parent}/resume", json={"timeout_seconds": 600}))["state"] == "running"

    children = ok(api.post(f"{parent}/fork", json={"count": 2}))["items"]
    assert len({sandbox["token"] for sandbox in [*children, ok(api.get(parent))]}) == 3
    assert children[0]["metadata"] == {"job": "17"}
    snapshot = ok(api.post(f"{parent}/snapshots", json={"name": "prepared"}))
    assert ok(api.get("/v1/snapshots"))["items"] == [snapshot]
    ok(api.delete(parent))
    assert problem_of(api.get(parent)) == (404, "not_found")

    copy = create(api, template="prepared")
    ok(api.delete(f"/v1/snapshots/{snapshot['id']}"))
    assert problem_of(api.get("/v1/snapshots/prepared")) == (404, "not_found")
    for sandbox in [copy, *(f"/v1/sandboxes/{child['id']}" for child in children)]:
        assert sh(api, sandbox, "echo $A $(cat /dev/shm/a)") == "1 kept\n"
    for name in [snapshot["id"], snapshot["sandbox"]]:
        assert not list(server.data.glob(f"*/{name}*"))


def test_a_paused_sandbox_is_recovered_with_only_its_files(api: httpx.Client) -> None:
    sandbox = create(api, env={"A": "1"})
    sh(api, sandbox, "echo file > a; echo memory > /dev/shm/a")
    ok(api.post(f"{sandbox}/pause"))
    ok(api.post(f"{sandbox}/resume", json={"recover": True}))
    assert sh(api, sandbox, "echo $A $(cat a /dev/shm/a)") == "1 file\n"
    assert problem_of(api.post("/v1/sandboxes", json={"recover": True})) == (400, "invalid")


@pytest.mark.slow
def test_a_snapshot_is_recovered_with_only_its_files(api: httpx.Client) -> None:
    parent = create(api)
    sh(api, parent, "echo file > a; echo memory > /dev/shm/a")
    copy = create(api, template=ok(api.post(f"{parent}/snapshots"))["id"], recover=True)
    assert sh(api, copy, "echo $(cat a /dev/shm/a)") == "file\n"


def test_timeouts_idleness_and_retention(api: httpx.Client) -> None:
    removed, idle = create(api), create(api, idle_timeout_seconds=0.5)
    ok(api.patch(removed, json={"timeout_seconds": 0.1}))
    # A request that is under way keeps the sandbox from being idle.
    sh(api, idle, "sleep 1.5; echo awake > a")
    kept = create(api, timeout_seconds=0.1, on_timeout="pause")
    eventually(lambda: api.get(removed).status_code == 404)
    eventually(lambda: len(ok(api.get("/v1/sandboxes?state=paused"))["items"]) == 2)
    assert sh(api, idle, "cat a") == "awake\n"
    assert ok(api.get(kept))["expires_at"] is None
    ok(api.patch(kept, json={"retention_seconds": 0.1}))
    eventually(lambda: api.get(kept).status_code == 404)


def test_a_repeated_creation_makes_one_sandbox_and_lists_are_paged(api: httpx.Client) -> None:
    def post(key: str, job: str) -> httpx.Response:
        body = {"metadata": {"job": job}}
        return api.post("/v1/sandboxes", json=body, headers={"Idempotency-Key": key})

    with ThreadPoolExecutor() as pool:
        (first,) = {ok(reply)["id"] for reply in pool.map(post, "aaa", "111")}
    assert problem_of(post("a", "2")) == (409, "conflict")
    second = ok(post("b", "1"))["id"]

    page = ok(api.get("/v1/sandboxes", params={"limit": 1}))
    assert [item["id"] for item in page["items"]] == [first]
    ok(api.delete(f"/v1/sandboxes/{first}"))
    page = ok(api.get("/v1/sandboxes", params={"limit": 1, "after": page["next"]}))
    assert ([item["id"] for item in page["items"]], page["next"]) == ([second], None)
    assert problem_of(api.get("/v1/sandboxes?limit=0")) == (400, "invalid")
