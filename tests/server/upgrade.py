"""What the last release stored opens whole. `scripts/test-upgrade` builds that, and runs this."""

import io
import os
import signal
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx
import pytest
from calls import crash, create, ok, problem_of, sh
from e2b import Sandbox
from harness import Server, eventually, scratch_folder, spacelet
from test_templates import request

CONFIG = """
allow_builds = true
templates.base = {}
"""
PRINT_STATE = "echo $(cat /dev/shm/word word) $NAME"


@dataclass
class Stored:
    """The server of this checkout, on the folder that the release's has left."""

    server: Server
    secret: str
    sandboxes: dict[str, str]
    context: int
    snapshot: Any
    paused_before: Any


def create_marked(api: httpx.Client, name: str, **options: Any) -> str:
    sandbox = create(api, env={"NAME": name}, timeout_seconds=3600, **options)
    sh(api, sandbox, "echo $NAME | tee word >/dev/shm/word")
    return sandbox


def populate(server: Server) -> Stored:
    with server.client() as admin:
        ok(admin.put("/v1/templates/mine", json=request("old")))
    secret = server.add_key()
    with server.client(secret) as api:
        sandboxes = {name: create_marked(api, name) for name in ["paused", "running", "lost"]}
        sandboxes["own"] = create_marked(api, "own", template="mine")
        paused, lost = sandboxes["paused"], sandboxes["lost"]
        context = ok(api.post(f"{paused}/contexts"))["id"]
        ok(api.post(f"{paused}/contexts/{context}/cells", json={"code": "x = 21"}))
        snapshot = ok(api.post(f"{paused}/snapshots", json={"name": "prepared"}))
        for name in ["paused", "lost", "own"]:
            ok(api.post(f"{sandboxes[name]}/pause"))
        ok(api.post(f"{lost}/resume"))
        crash(api, lost)
        eventually(lambda: ok(api.get(lost))["state"] == "lost")
        return Stored(server, secret, sandboxes, context, snapshot, ok(api.get(paused)))


@pytest.fixture(scope="module")
def stored() -> Iterator[Stored]:
    with scratch_folder() as folder:
        (folder / "server.toml").write_text(CONFIG)
        server = Server(folder, folder / "server.toml")
        server.binary = os.environ["SPACELET_RELEASE_BINARY"]
        try:
            server.start()
            stored = populate(server)
            assert server.stop() == 0, server.log()
            server.binary = spacelet()
            server.start()
            yield stored
        finally:
            server.stop(signal.SIGKILL)


@pytest.fixture
def api(stored: Stored) -> Iterator[httpx.Client]:
    with stored.server.client(stored.secret) as client:
        yield client


def test_a_paused_sandbox_resumes_with_all_that_it_had(stored: Stored, api: httpx.Client) -> None:
    sandbox = stored.sandboxes["paused"]
    assert stored.paused_before.items() <= ok(api.get(sandbox)).items()
    ok(api.post(f"{sandbox}/resume"))
    [fork] = ok(api.post(f"{sandbox}/fork"))["items"]
    ok(api.post(f"{sandbox}/pause"))
    ok(api.post(f"{sandbox}/resume"))
    for copy in [sandbox, f"/v1/sandboxes/{fork['id']}"]:
        assert sh(api, copy, PRINT_STATE) == "paused paused paused\n"
        cell = ok(api.post(f"{copy}/contexts/{stored.context}/cells", json={"code": "x * 2"}))
        assert cell["value"] == {"text/plain": "42"}
        ok(api.delete(copy))


def test_a_sandbox_that_ran_at_the_stop_goes_on_and_takes_todays_calls(
    stored: Stored, api: httpx.Client
) -> None:
    sandbox = stored.sandboxes["running"]
    assert sh(api, sandbox, PRINT_STATE) == "running running running\n"
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        tar.addfile(tarfile.TarInfo("empty"))
    ok(api.put(f"{sandbox}/folders/archive", params={"path": "in"}, content=packed.getvalue()))
    assert sh(api, sandbox, "ls in") == "empty\n"
    arguments = {"sandbox": sandbox.rsplit("/", 1)[1], "path": "word", "offset": 3}
    params = {"name": "read_file", "arguments": arguments}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    read = api.post("/mcp", json=call, headers={"Accept": "application/json, text/event-stream"})
    assert ok(read)["result"]["content"][0]["text"] == "ning\n"


def test_an_old_guest_keeps_e2bs_owners_and_metadata(
    stored: Stored, api: httpx.Client, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("E2B_API_KEY", stored.secret)
    monkeypatch.setenv("E2B_VALIDATE_API_KEY", "false")
    monkeypatch.setenv("E2B_API_URL", stored.server.url)
    monkeypatch.setenv("E2B_SANDBOX_URL", stored.server.url)
    monkeypatch.setenv("no_proxy", "*")
    path = stored.sandboxes["running"]
    sandbox = Sandbox.connect(path.rsplit("/", 1)[1], timeout=3600)
    sandbox.files.write("new/file", "text", metadata={"kind": "note"})
    assert sandbox.files.get_info("new/file").metadata == {"kind": "note"}
    assert sh(api, path, "stat -c %U new new/file") == "user\nuser\n"


def test_a_lost_sandbox_goes_back_to_its_save(stored: Stored, api: httpx.Client) -> None:
    sandbox = stored.sandboxes["lost"]
    assert ok(api.get(sandbox))["expires_at"] is None
    ok(api.post(f"{sandbox}/resume", json={"rollback": True}))
    assert sh(api, sandbox, PRINT_STATE) == "lost lost lost\n"
    ok(api.delete(sandbox))


def test_a_snapshot_starts_with_its_memory_or_on_its_files(
    stored: Stored, api: httpx.Client
) -> None:
    assert ok(api.get("/v1/snapshots"))["items"] == [stored.snapshot | {"mounts": []}]
    for recover, expected in [(False, "paused paused paused\n"), (True, "paused paused\n")]:
        sandbox = create(api, template="prepared", recover=recover)
        assert sh(api, sandbox, PRINT_STATE) == expected
        ok(api.delete(sandbox))


def test_a_run_from_an_old_snapshot_has_what_the_host_can_measure(
    stored: Stored, api: httpx.Client
) -> None:
    request = {"template": "prepared", "code": "print(1)"}
    result = ok(api.post("/v1/run", json=request))
    assert result["usage"]["cpu_seconds"] > 0 and result["usage"]["peak_memory_bytes"] is None
    result = ok(api.post("/v1/run", json=request | {"outputs": ["*"]}))
    assert (result["status"], result["stdout"]) == ("failed", "1\n")


def test_a_template_opens_and_belongs_to_the_first_key(stored: Stored, api: httpx.Client) -> None:
    sandbox = stored.sandboxes["own"]
    ok(api.post(f"{sandbox}/resume"))
    assert sh(api, sandbox, f"{PRINT_STATE} $WORD") == "own own own old\n"
    assert problem_of(api.post("/v1/sandboxes", json={"template": "mine"})) == (404, "not_found")
    with stored.server.client() as admin:
        ok(admin.patch("/v1/templates/mine", json={"shared_with": ["*"]}))
    assert sh(api, create(api, template="mine"), "echo $WORD; pwd") == "old\n/app\n"
