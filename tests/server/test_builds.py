"""Builds that belong to a key, through /v1 and through E2B's SDK, and the sizes of sandboxes."""

import base64
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import pytest
from calls import create, lines, ok, problem_of, sh
from e2b import (
    BuildException,
    Sandbox,
    SandboxException,
    Template,
    TemplateBuildStatus,
    TemplateException,
    TemplateNotFoundException,
)
from harness import TIMEOUT, Server, configured_server, eventually, registry_with, tool

MIB = 1 << 20


def request(steps: str) -> dict[str, Any]:
    content = base64.b64encode(tool("busybox").read_bytes()).decode()
    start = 'FROM scratch\nCOPY busybox /bin/\nRUN ["/bin/busybox", "--install", "-s", "/bin"]\n'
    file = {"path": "busybox", "content_base64": content, "executable": True}
    return {"dockerfile": start + steps, "files": [file], "memory_bytes": 128 * MIB}


def start(api: httpx.Client, name: str, steps: str, **more: Any) -> str:
    """Starts a build, and returns its path."""
    build = ok(api.post(f"/v1/templates/{name}/builds", json=request(steps) | more))
    return f"/v1/builds/{build['id']}"


def test_a_keys_builds_are_queued_followed_cancelled_and_private(
    server: Server, api: httpx.Client
) -> None:
    endless = start(api, "endless", "RUN echo waiting; sleep 9999")
    steps = """
        RUN --mount=type=secret,id=token,env=TOKEN echo ${#TOKEN} >/length
        ENTRYPOINT ["sh", "-c", "echo $0 $WORD >/started; sleep 9999"]
        CMD ["given"]
    """
    second = start(api, "mine", steps, secrets={"token": "s3cr3t"})
    with api.stream("GET", f"{endless}/events") as reply:
        position = next(line["position"] for line in lines(reply) if line["text"] == "waiting")
    assert [ok(api.get(path))["state"] for path in (endless, second)] == ["running", "queued"]
    with server.client() as admin:
        assert problem_of(admin.delete(endless)) == (404, "not_found")
    assert ok(api.delete(endless))["state"] == "cancelled"
    with api.stream("GET", f"{endless}/events", params={"position": position}) as reply:
        assert [line["type"] for line in lines(reply)] == ["problem"]
    with api.stream("GET", f"{second}/events") as reply:
        assert list(lines(reply))[-1] == {"type": "built"}

    names = [item["name"] for item in ok(api.get("/v1/templates"))["items"]]
    assert names == ["base", "data", "mine"]
    with server.client() as admin:
        reply = admin.post("/v1/sandboxes", json={"template": "mine"})
        assert problem_of(reply) == (404, "not_found")
    sandbox = create(api, template="mine", entrypoint=True, env={"WORD": "word"})
    eventually(lambda: sh(api, sandbox, "cat /length /started; true") == "6\ngiven word\n")
    assert ok(api.get(sandbox))["memory_bytes"] == 128 * MIB

    larger = create(api, template="mine", cpus=2, memory_bytes=160 * MIB, disk_bytes=64 * MIB)
    assert sh(api, larger, "nproc") == "2\n"
    for size, problem in [(9 << 30, (403, "forbidden")), (MIB, (400, "invalid"))]:
        reply = api.post("/v1/sandboxes", json={"template": "mine", "memory_bytes": size})
        assert problem_of(reply) == problem
    assert problem_of(api.post("/v1/sandboxes", json={"entrypoint": True})) == (400, "invalid")
    ok(api.delete("/v1/templates/mine"))
    assert sh(api, larger, "cat /length") == "6\n"


@pytest.mark.usefixtures("e2b_variables")
def test_the_e2b_sdk_builds_and_tags_a_template(tmp_path: Path) -> None:
    programs = tmp_path / "tree/bin"
    programs.mkdir(parents=True)
    shutil.copy(tool("busybox"), programs)
    for name in ["sh", "cat", "id", "sleep", "stat", "touch"]:
        (programs / name).symlink_to("busybox")
    (tmp_path / "src").mkdir()
    (tmp_path / "src/manifest.json").write_text("[1]")
    log: list[str] = []
    with registry_with(tmp_path / "tree", "app:v1") as address:
        source = Template(file_context_path=tmp_path).from_image(f"{address}/app:v1")
        template = (
            source.copy("src/*.json", "copied/", gzip=False)
            .set_envs({"WORD": "one"})
            .run_cmd("id -u >/root-was-here", user="root")
            .run_cmd("echo $WORD from a step")
            .set_start_cmd("touch started", "stat started")
        )
        assert not Template.exists("by-sdk")
        built = Template.build(
            template,
            "by-sdk",
            cpu_count=1,
            memory_mb=128,
            max_cpu_count=2,
            max_memory_mb=256,
            on_build_logs=lambda entry: log.append(entry.message),
        )
    assert "one from a step" in log and Template.exists("by-sdk")
    Template.assign_tags("by-sdk", ["v1", "by-sdk:v2"])
    for tag in [":v3", "other:v3", "by-sdk:"]:
        with pytest.raises(TemplateException, match="the tag"):
            Template.assign_tags("by-sdk", tag)
    Template.remove_tags("by-sdk", "v2")
    assert [tag.tag for tag in Template.get_tags(built.template_id)] == ["default", "v1"]
    with Sandbox.create("by-sdk:v1") as sandbox:
        script = "cat /root-was-here copied/*; stat -c ' %U' copied/* started; echo $PWD"
        assert sandbox.commands.run(script).stdout == "0\n[1] user\n user\n/home/user\n"
        assert sandbox.get_info().memory_mb == 128
    with pytest.raises(BuildException, match="status 3"):
        Template.build(Template().from_template("by-sdk:v1").run_cmd("exit 3"), "broken")
    assert not Template.exists("broken")
    with pytest.raises(SandboxException, match="template's maximum of 256"):
        Sandbox.create("by-sdk", memory_mb=384)
    check_descriptions(built.template_id, built.build_id)


def check_descriptions(template_id: str, build_id: str) -> None:
    """Of the template by-sdk, which has had one build and one sandbox."""
    rebuild = Template.build_in_background(
        Template().from_template("by-sdk:v1").run_cmd("exit 4"), "by-sdk"
    )
    eventually(lambda: Template.get_build_status(rebuild).status == TemplateBuildStatus.ERROR)
    [listed] = Template.list().next_items()
    assert (listed.names, listed.build_id, listed.memory_mb) == (["by-sdk"], build_id, 128)
    assert (listed.build_count, listed.spawn_count, listed.max_cpu_count) == (1, 1, 2)
    info = Template.get_info(template_id)
    assert info.build_status == TemplateBuildStatus.ERROR and info.default_build
    assert (info.default_build.build_id, info.default_build.max_memory_mb) == (build_id, 256)
    pages = Template.list_builds("by-sdk", limit=1)
    found = [(build.build_id, build.tags) for build in pages.next_items() + pages.next_items()]
    assert found == [(rebuild.build_id, []), (build_id, ["default", "v1"])] and not pages.has_next
    [tagged] = Template.list_builds("by-sdk", tags=["default"]).next_items()
    [failed] = Template.list_builds("by-sdk", statuses=[TemplateBuildStatus.ERROR]).next_items()
    assert (tagged.build_id, failed.build_id) == (build_id, rebuild.build_id)
    assert Template.delete("by-sdk") and Template.list().next_items() == []
    with pytest.raises(TemplateNotFoundException):
        Template.get_info("by-sdk")


def test_a_port_is_public_only_where_the_profile_allows_it(
    server: Server, api: httpx.Client
) -> None:
    assert problem_of(api.post("/v1/sandboxes", json={"public_ports": True})) == (403, "forbidden")
    # The same key, in the form that E2B's clients check for.
    key = server.add_key("public").replace("spl_", "e2b_")
    with server.client(key) as owner, server.client("") as stranger:
        public, private = create(owner, public_ports=True), create(owner)
        assert problem_of(stranger.get(f"{public}/ports/8000/")) == (502, "port_closed")
        assert problem_of(stranger.get(f"{private}/ports/8000/")) == (401, "unauthorized")
        headers = {"E2b-Sandbox-Id": public.rsplit("/", 1)[1]}
        assert stranger.get("/files?path=/etc/passwd", headers=headers).status_code == 401
        ok(owner.delete(public))
        ok(owner.delete(private))


@pytest.mark.slow
def test_a_waiting_start_and_a_waiting_build_outlast_their_template(server: Server) -> None:
    with server.client(server.add_key("small")) as api, ThreadPoolExecutor() as pool:
        source = start(api, "mine", "RUN echo one >/word")
        eventually(lambda: ok(api.get(source))["state"] == "succeeded", TIMEOUT)
        # This takes all the key's disk space, so the next two wait.
        blocker = create(api)
        body = {"dockerfile": "FROM mine\nRUN echo two >>/word", "memory_bytes": 128 * MIB}
        build = ok(api.post("/v1/templates/derived/builds", json=body))
        waiting = pool.submit(create, api, template="mine")
        eventually(lambda: server.metric("spacelet_waiting") == 1)
        ok(api.delete("/v1/templates/mine"))
        ok(api.delete(blocker))
        assert sh(api, waiting.result(), "cat /word") == "one\n"
        ok(api.delete(waiting.result()))
        with api.stream("GET", f"/v1/builds/{build['id']}/events") as reply:
            assert list(lines(reply))[-1] == {"type": "built"}
        eventually(lambda: not (server.data / "template-disks" / Path(source).name).exists())
        derived = create(api, template="derived")
        assert sh(api, derived, "cat /word") == "one\ntwo\n"
        ok(api.delete(derived))


@pytest.mark.slow
def test_an_idle_template_closes_and_a_keys_template_outlasts_the_server() -> None:
    with configured_server("allow_builds = true\nlimits.template_idle = '2s'") as server:
        server.start()
        key = server.add_key()
        with server.client(key) as api:
            ok(api.put("/v1/templates/mine", json=request("") | {"only_allowed": True}))
        server.stop()
        server.start()
        with server.client(key) as api:
            sandbox = create(api, template="mine")
            eventually(lambda: server.metric("spacelet_open_templates") == 1)
            assert sh(api, sandbox, "echo alive") == "alive\n"
            assert sh(api, create(api, template="mine"), "echo again") == "again\n"
