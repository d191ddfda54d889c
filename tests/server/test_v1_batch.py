"""`POST /v1/batch`, and `spacelet run --batch`."""

import json
import subprocess
from pathlib import Path
from typing import Any

import httpx
import pytest
from calls import BATCH_LINE, create, lines, ok, problem_of
from harness import TIMEOUT, Server, eventually, spacelet

DOUBLE = """
import os
print(os.path.exists("mark"), os.environ["A"], os.environ["B"], int(input()) * 2)
os.mknod("mark")
"""


def by_index(client: httpx.Client, request: dict[str, Any]) -> list[dict[str, Any]]:
    *results, last = lines(client.post("/v1/batch", json=request), BATCH_LINE)
    assert last == {"type": "done"}
    results.sort(key=lambda result: result["index"])
    assert [result["index"] for result in results] == list(range(len(request["runs"])))
    return results


@pytest.mark.parametrize("rewind", [False, True])
def test_each_run_is_clean_and_no_failure_spoils_another(api: httpx.Client, rewind: bool) -> None:
    defaults = {"code": DOUBLE, "env": {"A": "a", "B": "b"}, "rewind": rewind}
    runs = [
        {"stdin": "1"},
        {"code": "while 1: pass", "cpu_timeout_seconds": 0.1},
        {"language": "bash", "code": "sudo sh -c 'echo c >/proc/sysrq-trigger'; sleep 60"},
        {"timeout_seconds": "long"},
        {"template": "none"},
        7,
        {"stdin": "2", "env": {"B": "own"}},
        {"stdin": "3"},
    ]
    results = by_index(api, {"defaults": defaults, "runs": runs, "concurrency": 2})
    outputs = [results[index]["stdout"] for index in [0, 6, 7]]
    assert outputs == ["False a b 2\n", "False a own 4\n", "False a b 6\n"]
    assert [result["status"] for result in results[1:6]] == [
        "cpu_timed_out",
        "failed",
        400,
        404,
        400,
    ]
    assert "timeout_seconds" in results[3]["detail"]
    assert any(results[index]["timings"]["restore_ms"] is None for index in [6, 7]) == rewind


def test_results_come_as_they_end_and_leaving_ends_the_rest(
    api: httpx.Client, server: Server
) -> None:
    running = server.metric("spacelet_running")
    runs = [{"code": "sleep 1000"}, {"code": "echo quick"}, *[{"code": "sleep 1000"}] * 3]
    request = {"defaults": {"language": "bash"}, "runs": runs, "concurrency": 2}
    with api.stream("POST", "/v1/batch", json=request) as response:
        first = json.loads(next(response.iter_lines()))
        assert (first["index"], first["stdout"]) == (1, "quick\n")
    eventually(lambda: server.metric("spacelet_running") == running)


def test_a_batch_waits_for_the_room_that_its_key_has(server: Server) -> None:
    with server.client(server.add_key("single")) as client:
        sandbox = create(client)
        request = {"defaults": {"code": "print(1)"}, "runs": [{}] * 2}
        with client.stream("POST", "/v1/batch", json=request) as response:
            ok(client.delete(sandbox))
            outputs = [line.get("stdout") for line in lines(response, BATCH_LINE)]
        assert outputs == ["1\n", "1\n", None]


def test_a_batch_ends_when_its_key_is_rotated(server: Server) -> None:
    with server.client() as admin:
        key = ok(admin.post("/v1/keys", json={"name": "test", "profile": "single"}))
        with server.client(key["secret"]) as client:
            create(client)
            with client.stream("POST", "/v1/batch", json={"runs": [{"code": ""}]}) as response:
                ok(admin.post(f"/v1/keys/{key['id']}/rotate"))
                [line] = lines(response, BATCH_LINE)
        ok(admin.post(f"/v1/keys/{key['id']}/purge"))
    assert line["code"] == "unauthorized" and "index" not in line


def test_a_batch_that_is_wrong_as_a_whole_is_refused(api: httpx.Client) -> None:
    for request, cause in [
        ({"defaults": {"gpus": 1}, "runs": [{}]}, "the defaults"),
        ({"runs": [], "concurrency": 0}, "concurrency"),
        ({}, "runs"),
        ({"runs": [{}] * 100_001}, "number of runs"),
        ({"defaults": {"env": {str(n): "" for n in range(5000)}}, "runs": []}, "variables"),
    ]:
        response = api.post("/v1/batch", json=request)
        assert problem_of(response) == (400, "invalid") and cause in response.json()["detail"]
    assert by_index(api, {"runs": []}) == []


def test_the_command_runs_each_line_of_a_file(tmp_path: Path) -> None:
    (tmp_path / "double.py").write_text(DOUBLE)
    runs = ['{"stdin": "1"}', "", "not JSON", '{"stdin": "x"}', '{"stdin": "2", "env": {"A": "é"}}']
    (tmp_path / "runs.jsonl").write_text("\r\n".join(runs), encoding="utf-8-sig")
    flags = "--batch runs.jsonl --rewind --env A=a --env B=b double.py"
    ended = subprocess.run(
        [spacelet(), "run", *flags.split()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    results = sorted(map(json.loads, ended.stdout.splitlines()), key=lambda line: line["index"])
    assert [result.get("stdout") for result in results] == [
        "False a b 2\n",
        None,
        "",
        "False é b 4\n",
    ]
    assert results[1]["detail"].startswith("line 3 is not")
    assert ended.returncode == 125
    assert ended.stderr.endswith("2 succeeded, 1 failed, 1 could not be carried out\n")
