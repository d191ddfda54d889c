"""Keys, their access and their quotas."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import pytest
from calls import OPENAPI, crash, create, ok, problem_of, sh
from harness import TIMEOUT, Server, eventually


def operations() -> Iterator[tuple[str, str]]:
    for path, item in OPENAPI["paths"].items():
        yield from ((method, path) for method in item if method != "parameters")


def test_the_checked_in_openapi_file_is_the_served_one(server: Server) -> None:
    with server.client("") as anyone:
        served = ok(anyone.get("/openapi.json"))
    advice = "fetch /openapi.json, and pass it through `python3 -m json.tool --indent 2`"
    assert served == OPENAPI, advice


def test_every_route_refuses_a_missing_or_wrong_key(server: Server) -> None:
    for key in ["", "spl_" + "0" * 48]:
        with server.client(key) as stranger:
            for method, path in [*operations(), ("get", "/metrics")]:
                reply = stranger.request(method, re.sub(r"\{\w+\}", "1", path))
                assert problem_of(reply) == (401, "unauthorized"), (method, path)


def test_every_route_refuses_what_another_key_owns(api: httpx.Client, server: Server) -> None:
    sandbox = create(api)
    snapshot = ok(api.post(f"{sandbox}/snapshots", json={"name": "mine"}))
    ids = {"sandbox": snapshot["sandbox"], "snapshot": snapshot["id"]}
    with server.client(server.add_key()) as other:
        for method, path in operations():
            if path.startswith(("/v1/keys", "/v1/admin")):
                body = {"admin": True} if method == "patch" else {"name": ""}
                filled = path.format(key="first", **ids)
                reply = other.request(method, filled, json=body)
                assert problem_of(reply) == (403, "forbidden"), (method, path)
            elif "{sandbox}" in path or "{snapshot}" in path:
                reply = other.request(
                    method, re.sub(r"\{(\w+)\}", lambda m: ids.get(m[1], "1"), path)
                )
                assert problem_of(reply) == (404, "not_found"), (method, path)
                assert any(id in reply.text for id in ids.values()), (method, path)
        for name in [snapshot["id"], "mine"]:
            reply = other.post("/v1/run", json={"code": "", "template": name})
            assert problem_of(reply) == (404, "not_found")
        assert ok(other.get("/v1/sandboxes"))["items"] == []
        assert ok(other.get("/v1/snapshots"))["items"] == []
    assert ok(api.get(sandbox))["state"] == "running"


def test_revoking_keeps_a_keys_data_and_only_a_purge_deletes_it(server: Server) -> None:
    with server.client() as admin, server.client("") as anyone:
        key = ok(admin.post("/v1/keys", json={"name": "brief"}))
        path = f"/v1/keys/{key['id']}"
        stored = "".join(file.read_text() for file in server.data.glob("keys/*")) + server.log()
        assert key["secret"] not in stored and server.key not in stored

        def listed() -> list[Any]:
            items = ok(admin.get("/v1/keys?limit=1000"))["items"]
            return [item for item in items if item["id"] == key["id"]]

        def port_status(token: str) -> int:
            headers = {"Spacelet-Token": token}
            return anyone.get(f"{sandbox}/ports/9/", headers=headers).status_code

        with server.client(key["secret"]) as old:
            sandbox = create(old)
            sh(old, sandbox, "echo kept >/dev/shm/a")
            snapshot = ok(old.post(f"{sandbox}/snapshots"))
            token = ok(old.get(sandbox))["token"]
            for _ in range(2):
                ok(admin.delete(path))
            assert problem_of(old.get(sandbox)) == (401, "unauthorized")
            assert port_status(token) == 401
            [revoked] = listed()
            assert revoked["revoked_at"] and revoked["stored_bytes"] > 0
            assert revoked["reserved_disk_bytes"] == 0
            secret = ok(admin.post(f"{path}/rotate"))["secret"]
            assert problem_of(old.get(sandbox)) == (401, "unauthorized")

        with server.client(secret) as new:
            assert ok(new.get("/v1/snapshots"))["items"] == [snapshot]
            assert ok(new.get(sandbox))["state"] == "paused"
            new_token = ok(new.post(f"{sandbox}/resume"))["token"]
            assert (port_status(token), port_status(new_token)) == (401, 502)
            secret = ok(admin.post(f"{path}/rotate"))["secret"]
            assert problem_of(new.get(sandbox)) == (401, "unauthorized")
            assert port_status(new_token) == 401

        with server.client(secret) as newest:
            assert sh(newest, sandbox, "cat /dev/shm/a") == "kept\n"
            ok(admin.post(f"{path}/purge"))
            assert problem_of(newest.get(sandbox)) == (401, "unauthorized")
        assert listed() == []
        for name in [key["id"], snapshot["id"], snapshot["sandbox"]]:
            assert not list(server.data.glob(f"*/{name}*"))
        assert problem_of(admin.post(f"{path}/rotate")) == (404, "not_found")
        assert problem_of(admin.delete("/v1/keys/first")) == (409, "conflict")
        for action in ["rotate", "purge"]:
            assert problem_of(admin.post(f"/v1/keys/first/{action}")) == (409, "conflict")


@pytest.mark.one_server
def test_a_key_cannot_take_more_disk_than_its_quota(server: Server, api: httpx.Client) -> None:
    with server.client(server.add_key("small")) as small:
        sandbox = create(small)
        sh(small, sandbox, "head -c 20M /dev/urandom >big")
        assert problem_of(small.post(f"{sandbox}/fork", json={"count": 2})) == (403, "forbidden")
        ok(small.post(f"{sandbox}/pause"))
        assert server.metric("spacelet_stored_bytes") > 20 << 20
        for reply in [small.post("/v1/sandboxes"), small.post("/v1/run", json={"code": ""})]:
            assert problem_of(reply) == (429, "busy") and "disk" in reply.text
        ok(api.post("/v1/run", json={"code": ""}))
        # The key can still resume the sandbox that it has saved.
        ok(small.post(f"{sandbox}/resume"))
        ok(small.delete(sandbox))
        ok(small.post("/v1/run", json={"code": ""}))


@pytest.mark.one_server
def test_what_a_fork_freezes_counts_until_the_last_copy_has_ended(
    server: Server, api: httpx.Client
) -> None:
    before = server.metric("spacelet_stored_bytes")
    parent = create(api)
    sh(api, parent, "head -c 8M /dev/urandom >big; sync")
    [fork] = ok(api.post(f"{parent}/fork"))["items"]
    for sandbox in [parent, f"/v1/sandboxes/{fork['id']}"]:
        assert 8 << 20 <= server.metric("spacelet_stored_bytes") - before < 16 << 20
        ok(api.delete(sandbox))
    eventually(lambda: server.metric("spacelet_stored_bytes") == before)


def test_a_lost_sandbox_stays_if_its_removal_would_make_no_room(server: Server) -> None:
    with server.client(server.add_key("small")) as small:
        lost = create(small)
        crash(small, lost)
        assert ok(small.get(lost))["recoverable"]
        running = create(small)
        assert problem_of(small.post(f"{running}/fork", json={"count": 2})) == (403, "forbidden")
        assert ok(small.get(lost))["recoverable"]


def test_keys_are_listed_by_age_a_page_at_a_time(server: Server) -> None:
    with server.client() as admin:
        added = [ok(admin.post("/v1/keys", json={"name": "paged"}))["id"] for _ in range(4)]
        ok(admin.post(f"/v1/keys/{added.pop(1)}/purge"))
        pages = [ok(admin.get("/v1/keys?limit=2"))]
        while after := pages[-1]["next"]:
            pages.append(ok(admin.get("/v1/keys", params={"limit": 2, "after": after})))
        ids = [key["id"] for page in pages for key in page["items"]]
        assert (ids[0], ids[-3:]) == ("first", added) and len(ids) == len(set(ids))


def test_revoking_a_key_ends_its_runs(server: Server) -> None:
    with server.client() as admin, ThreadPoolExecutor() as threads:
        key = ok(admin.post("/v1/keys", json={"name": "leaked"}))
        run = {"code": "echo; sleep 600", "language": "bash", "timeout_seconds": 600}
        streaming = {"Accept": "application/x-ndjson"}
        with server.client(key["secret"]) as api:
            waiting = threads.submit(api.post, "/v1/run", json=run)
            with api.stream("POST", "/v1/run", json=run, headers=streaming) as reply:
                lines = reply.iter_lines()
                assert "stdout" in next(lines)
                ok(admin.delete(f"/v1/keys/{key['id']}"))
                assert not any(lines)
            assert problem_of(waiting.result(TIMEOUT)) == (401, "unauthorized")


def test_lost_sandboxes_are_evicted_for_new_ones(server: Server) -> None:
    with server.client(server.add_key("tight")) as api:
        paused = create(api)
        ok(api.post(f"{paused}/pause"))
        lost = create(api)
        crash(api, lost)
        new = create(api)
        assert problem_of(api.get(lost)) == (404, "not_found")
        ok(api.delete(new))
        ok(api.delete(paused))


def test_quotas(server: Server) -> None:
    with server.client(server.add_key("tight")) as api:
        assert problem_of(api.post("/v1/sandboxes", json={"timeout_seconds": 601}))[0] == 400
        first = create(api)
        for reply in [
            api.post("/v1/run", json={"code": ""}),
            api.post(f"{first}/fork"),
            api.post(f"{first}/snapshots"),
        ]:
            assert problem_of(reply) == (429, "busy") and reply.headers["Retry-After"] == "1"
        ok(api.post(f"{first}/pause"))
        second = create(api)
        assert problem_of(api.post(f"{first}/resume")) == (429, "busy")
        assert "may have 2 sandboxes" in api.post("/v1/sandboxes").text
        ok(api.delete(first))
        ok(api.delete(second))
    with server.client(server.add_key("slow")) as api:
        assert [api.get("/v1/templates").status_code for _ in range(20)].count(429) > 0
