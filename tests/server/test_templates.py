"""Templates that are built through the API."""

import base64
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
import pytest
from calls import create, lines, ok, problem_of, sh
from e2b import Sandbox, SandboxException, Template
from harness import Server, registry_with, tool

PATH = "/v1/templates/from-the-api"


@pytest.fixture
def admin(server: Server) -> Iterator[httpx.Client]:
    with server.client() as client:
        yield client
        client.delete(PATH)


def request(word: str) -> dict[str, Any]:
    content = base64.b64encode(tool("busybox").read_bytes()).decode()
    dockerfile = """
        FROM scratch
        COPY busybox /bin/
        RUN ["/bin/busybox", "--install", "-s", "/bin"]
        ARG WORD
        ENV WORD=$WORD
        WORKDIR /app
    """
    file = {"path": "busybox", "content_base64": content, "executable": True}
    return {"dockerfile": dockerfile, "args": {"WORD": word}, "files": [file]}


def names(api: httpx.Client) -> list[str]:
    return [item["name"] for item in ok(api.get("/v1/templates"))["items"]]


def share(admin: httpx.Client, *keys: str) -> None:
    assert ok(admin.patch(PATH, json={"shared_with": keys}))["shared_with"] == list(keys)


@pytest.mark.usefixtures("e2b_variables")
def test_a_template_is_built_shared_used_and_removed(
    server: Server, admin: httpx.Client, api: httpx.Client
) -> None:
    built = ok(admin.put(PATH, json=request("one")))
    assert any("step 2 of 3" in line for line in built["log"])
    key = ok(admin.post("/v1/keys", json={"name": "friend"}))
    share(admin, key["id"])
    with server.client(key["secret"]) as friend:
        assert names(friend) == names(admin) == ["base", "data", "from-the-api"]
        assert problem_of(friend.patch(PATH, json={"shared_with": ["*"]})) == (403, "forbidden")
    assert names(api) == ["base", "data"]
    for path, body in [("/v1/sandboxes", {}), ("/v1/run", {"code": ""})]:
        reply = api.post(path, json=body | {"template": "from-the-api"})
        assert problem_of(reply) == (404, "not_found")
    with pytest.raises(SandboxException, match="not found"):
        Sandbox.create("from-the-api")
    assert not Template.exists("from-the-api")

    share(admin, "*")
    assert Template.exists("from-the-api")
    sandbox = create(api, template="from-the-api", timeout_seconds=3600)
    with Sandbox.create("from-the-api") as other:
        other.files.write("note", "by the SDK")
        assert other.commands.run("cat /app/note").stdout == "by the SDK"

    ok(admin.delete(PATH))
    assert names(api) == ["base", "data"]
    gone = api.post("/v1/sandboxes", json={"template": "from-the-api"})
    assert problem_of(gone) == (404, "not_found")
    assert sh(api, sandbox, "echo $WORD; pwd; id -u") == "one\n/app\n0\n"
    # The template `data` writes charts there.
    assert sh(api, sandbox, "readlink /run/spacelet/workdir") == "/app\n"
    unrelated = request("one")
    unrelated["dockerfile"] += "COPY busybox /secret"
    assert ok(admin.put(PATH, json=unrelated))["shared_with"] == []
    assert names(api) == ["base", "data"]


@pytest.mark.slow
def test_a_rebuild_changes_only_new_sandboxes(admin: httpx.Client, api: httpx.Client) -> None:
    ok(admin.put(PATH, json=request("one")))
    share(admin, "*")
    old = create(api, template="from-the-api", timeout_seconds=3600)
    ok(admin.put(PATH, json=request("two")))
    new = create(api, template="from-the-api")
    ok(api.post(f"{old}/pause"))
    ok(api.post(f"{old}/resume"))
    assert [sh(api, sandbox, "echo $WORD") for sandbox in (old, new)] == ["one\n", "two\n"]


@pytest.mark.slow
def test_a_build_outlasts_its_source(admin: httpx.Client, api: httpx.Client) -> None:
    ok(admin.put(PATH, json=request("one")))
    share(admin, "*")
    body = {"dockerfile": "FROM from-the-api\nRUN echo waiting; sleep 3; echo $WORD >/word"}
    build = ok(api.post("/v1/templates/derived/builds", json=body))
    with api.stream("GET", f"/v1/builds/{build['id']}/events") as reply:
        events = lines(reply)
        next(line for line in events if line["text"] == "waiting")
        ok(admin.delete(PATH))
        assert list(events)[-1] == {"type": "built"}
    assert sh(api, create(api, template="derived"), "cat /word") == "one\n"


@pytest.mark.slow
def test_the_server_pulls_from_a_registry(
    admin: httpx.Client, api: httpx.Client, tmp_path: Path
) -> None:
    (tmp_path / "tree/bin").mkdir(parents=True)
    shutil.copy(tool("busybox"), tmp_path / "tree/bin/sh")
    with registry_with(tmp_path / "tree", "app:v1") as address:
        ok(admin.put(PATH, json={"from": f"{address}/app:v1"}))
    share(admin, "*")
    assert sh(api, create(api, template="from-the-api"), "echo pulled") == "pulled\n"


def test_a_build_reads_only_what_was_sent(
    admin: httpx.Client, api: httpx.Client, tmp_path: Path
) -> None:
    assert problem_of(api.delete(PATH)) == (404, "not_found")
    for body, words in [
        ({}, "give from"),
        ({"recipe": "", "dockerfile": ""}, "not both"),
        ({"from": str(tmp_path)}, "one of the files sent"),
        ({"from": "oci:../layout"}, "one of the files sent"),
        ({"dockerfile": "FROM scratch\nCOPY a /"}, 'Dockerfile, line 2: "a" is not in the files'),
        ({"dockerfile": "FROM scratch\nCOPY --from=/etc a /"}, "one of the files sent"),
        ({"from": "elsewhere.test/app"}, "denied: no rule allows it"),
        ({"dockerfile": "FROM scratch\nADD http://elsewhere.test/a /"}, "line 2: "),
        ({"from": "scratch", "files": [{"path": "../a", "content_base64": ""}]}, "relative"),
    ]:
        reply = admin.put(PATH, json=body)
        assert problem_of(reply) == (400, "invalid") and words in reply.json()["detail"], reply.text
    assert problem_of(admin.delete(PATH)) == (404, "not_found")
