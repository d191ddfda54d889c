"""A server of its own: a generated key, TLS, a pool, a small queue, a stop and a kill."""

import os
import signal
import ssl
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from calls import create, ok, problem_of, sh
from harness import (
    TIMEOUT,
    Server,
    configured_server,
    eventually,
    folder_servers,
    kill_folder_servers,
    make_certificate,
    output_of,
    spacelet,
)

CONFIG = """
tls = { certificate = "certificate.pem", key = "key.pem" }
limits = { memory = "1G", disk = "1T", queue = 1 }
templates.base.pool = 1
"""


@pytest.fixture
def own_server() -> Iterator[Server]:
    with configured_server(CONFIG) as server:
        make_certificate(server.folder)
        server.tls_context = ssl.create_default_context(cafile=server.folder / "certificate.pem")
        del server.env["SPACELET_API_KEY"]
        server.start()
        server.key = server.await_log(r"shown only now: (\S+)")
        yield server


def test_a_stop_loses_nothing_and_a_kill_only_what_ran(own_server: Server) -> None:
    assert own_server.url.startswith("https://")
    with own_server.client() as api, ThreadPoolExecutor() as pool:
        paused, live = create(api), create(api, timeout_seconds=3600)
        sh(api, paused, "echo one > /dev/shm/a")
        cat = ok(api.post(f"{live}/processes", json={"command": ["cat"], "open_input": True}))

        # The memory is taken, and the queue has one place.
        waiting = pool.submit(api.post, "/v1/run", json={"code": "print(2)"})
        eventually(lambda: own_server.metric("spacelet_waiting") == 1)
        assert problem_of(api.post("/v1/sandboxes")) == (429, "busy")
        ok(api.post(f"{paused}/pause"))
        assert ok(waiting.result(TIMEOUT))["stdout"] == "2\n"
        before = ok(api.get(live))
    assert own_server.stop(signal.SIGTERM) == 0, own_server.log()

    own_server.start()
    assert "shown only now" not in own_server.log()
    with own_server.client() as api:
        after = ok(api.get(live))
        assert after.pop("saved_at") and not before.pop("saved_at")
        assert after.pop("expires_at") > before.pop("expires_at") and after == before
        assert ok(api.get(f"{live}/processes/{cat['id']}")) == cat
        assert ok(api.get(paused))["state"] == "paused"
        unsaved = create(api)
        key = ok(api.post("/v1/keys", json={"name": "revoked"}))
        ok(api.delete(f"/v1/keys/{key['id']}"))
    own_server.stop(signal.SIGKILL)

    own_server.start()
    with own_server.client() as api:
        assert "was killed" in ok(api.get(live))["reason"]
        assert problem_of(api.post(f"{live}/resume")) == (410, "lost")
        ok(api.post(f"{live}/resume", json={"rollback": True}))
        assert ok(api.get(f"{live}/processes/{cat['id']}")) == cat
        assert ok(api.get(unsaved))["saved_at"] is None
        with own_server.client(key["secret"]) as revoked:
            assert problem_of(revoked.get("/v1/sandboxes")) == (401, "unauthorized")
        ok(api.post(f"{paused}/resume"))
        assert sh(api, paused, "cat /dev/shm/a") == "one\n"
    env = {
        "SPACELET_API_KEY": own_server.key,
        "SSL_CERT_FILE": str(own_server.folder / "certificate.pem"),
    }
    command = [spacelet(), "sandbox", "list", "--url", own_server.url]
    assert " lost " in output_of(command, env=os.environ | env)


def test_mounts_and_a_rollback_outlast_a_stop_and_a_kill(
    own_server: Server, tmp_path: Path
) -> None:
    env = {
        "SPACELET_URL": own_server.url,
        "SPACELET_API_KEY": own_server.key,
        "SSL_CERT_FILE": str(own_server.folder / "certificate.pem"),
    }
    own_server.listen = own_server.url.removeprefix("https://")
    mounts = [f"--mount={tmp_path}:/here:rw", "--mount=data:/data:rw"]
    command = [spacelet(), "sandbox", "create", "--timeout=1h", *mounts]
    with kill_folder_servers(tmp_path):
        with own_server.client() as api:
            ok(api.post("/v1/volumes", json={"name": "data"}))
            sandbox = f"/v1/sandboxes/{output_of(command, env=os.environ | env).strip()}"
            sh(api, sandbox, "echo 1 | tee own /here/log /data/log")
            good = ok(api.post(f"{sandbox}/snapshots"))["id"]
            sh(api, sandbox, "echo 2 >>own")
            damaged = ok(api.post(f"{sandbox}/snapshots"))["id"]
            sh(api, sandbox, "echo 3 >>own")
        assert own_server.stop(signal.SIGTERM) == 0, own_server.log()
        (own_server.data / "saved" / damaged / "manifest").write_text("damaged")

        own_server.start()
        with own_server.client() as api:
            assert not api.post(f"{sandbox}/rollback").is_success
            assert sh(api, sandbox, "echo 2 | tee -a /here/log >>/data/log; cat own") == "1\n2\n3\n"
            ok(api.post(f"{sandbox}/rollback", json={"snapshot": good}))
        own_server.stop(signal.SIGKILL)

        own_server.start()
        with own_server.client() as api:
            ok(api.post(f"{sandbox}/resume", json={"rollback": True}))
            assert sh(api, sandbox, "cat own /here/log /data/log") == "1\n" + "1\n2\n" * 2
            for path in [sandbox, f"/v1/snapshots/{good}", f"/v1/snapshots/{damaged}"]:
                assert folder_servers(tmp_path)
                ok(api.delete(path))
            eventually(lambda: not folder_servers(tmp_path))
