"""schemathesis, against the checked-in OpenAPI file."""

import json
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from calls import OPENAPI, create, ok, sh
from harness import TIMEOUT, Server

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "negative_data_rejection",
    "ignored_auth",
]


def fuzz(server: Server, folder: Path, key: str, fixed: dict[str, object], *flags: str) -> None:
    """`fixed` holds ids, with which requests get past the 404."""
    # As overrides, they would also replace the bad ids that schemathesis expects to be refused.
    paths = {}
    for path, item in OPENAPI["paths"].items():
        for name, value in fixed.items():
            path = path.replace(f"{{{name}}}", str(value))
        remaining = [
            parameter for parameter in item.get("parameters", []) if parameter["name"] not in fixed
        ]
        paths[path] = item | {"parameters": remaining}
    # schemathesis can't generate a tar body, and the server accepts any content type.
    text = json.dumps(OPENAPI | {"paths": paths})
    body = '"requestBody": {"content": {"application/'
    (folder / "openapi.json").write_text(text.replace(f"{body}x-tar", f"{body}octet-stream"))
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", "openapi.json"),
        *("--url", server.url, "--header", f"Authorization: Bearer {key}"),
        *("--checks", ",".join(CHECKS), "--seed", "1", "--max-examples", "20"),
        *("--phases", "coverage,fuzzing", "--request-timeout", "120", "--no-color"),
        *("--suppress-health-check", "all", *flags),
    ]
    assert subprocess.run(command, cwd=folder, timeout=TIMEOUT).returncode == 0


@pytest.mark.slow
def test_calls_within_a_sandbox(api: httpx.Client, server: Server, tmp_path: Path) -> None:
    sandbox = create(api, timeout_seconds=3600)
    # The process, the watch and the cell have ended, so that their streams end too.
    process = ok(api.post(f"{sandbox}/processes", json={"command": ["echo"]}))["id"]
    sh(api, sandbox, "mkdir watched")
    watch = ok(api.post(f"{sandbox}/watches", json={"path": "watched"}))["id"]
    ok(api.delete(f"{sandbox}/watches/{watch}"))
    context = ok(api.post(f"{sandbox}/contexts"))["id"]
    cell = ok(api.post(f"{sandbox}/contexts/{context}/cells", json={"code": "1"}))["id"]
    ids = {"sandbox": sandbox.rsplit("/", 1)[1], "process": process, "watch": watch}
    ids |= {"context": context, "cell": cell}
    tags = [f"--include-tag={tag}" for tag in ["processes", "files", "contexts", "network"]]
    key = api.headers["Authorization"].split()[1]
    # Many contexts that all load IPython would starve the others' cells, so they come last.
    last = ["close_context", "create_context"]
    names = [*last, "upload_folder", "download_folder"]
    excluded = [f"--exclude-operation-id={name}" for name in names]
    fuzz(server, tmp_path, key, ids, *tags, *excluded)
    fuzz(server, tmp_path, key, ids, *(f"--include-operation-id={name}" for name in last))


@pytest.mark.slow
def test_calls_on_archives(api: httpx.Client, server: Server, tmp_path: Path) -> None:
    ids: dict[str, object] = {"sandbox": create(api, timeout_seconds=3600).rsplit("/", 1)[1]}
    key = api.headers["Authorization"].split()[1]
    fuzz(server, tmp_path, key, ids, "--include-operation-id=upload_folder")
    # With a path of its own choosing, schemathesis would download the whole system.
    (tmp_path / "schemathesis.toml").write_text('parameters."query.path" = "/etc/skel"')
    only = ["--include-operation-id=download_folder", "--exclude-checks=negative_data_rejection"]
    fuzz(server, tmp_path, key, ids, *only)


@pytest.mark.slow
def test_calls_on_a_sandbox(server: Server, tmp_path: Path) -> None:
    with server.client() as admin:
        key = ok(admin.post("/v1/keys", json={"name": "fuzz", "profile": "fuzzed"}))
        with server.client(key["secret"]) as api:
            sandbox = create(api, timeout_seconds=3600, auto_resume=True)
            snapshot = ok(api.post(f"{sandbox}/snapshots"))
        ids = {"sandbox": snapshot["sandbox"], "snapshot": snapshot["id"]}
        # These can end the sandbox, so they come last.
        last = ["update_sandbox", "remove_sandbox"]
        tags = [f"--include-tag={tag}" for tag in ["run", "sandboxes", "snapshots", "templates"]]
        others = [f"--exclude-operation-id={name}" for name in [*last, "run_batch"]]
        fuzz(server, tmp_path, key["secret"], ids, *tags, *others)
        # A batch refuses a bad run in that run's own line, under the status 200.
        batch = ["--include-operation-id=run_batch", "--exclude-checks=negative_data_rejection"]
        fuzz(server, tmp_path, key["secret"], ids, *batch)
        for name in last:
            fuzz(server, tmp_path, key["secret"], ids, f"--include-operation-id={name}")
        operating = ["--include-tag=admin", "--include-tag=events"]
        fuzz(server, tmp_path, server.key, ids, *operating, "--exclude-operation-id=follow_events")
        ids = {"key": key["id"]}
        purge = "operation-id=purge_key"
        fuzz(server, tmp_path, server.key, ids, "--include-tag=keys", f"--exclude-{purge}")
        fuzz(server, tmp_path, server.key, ids, f"--include-{purge}")
