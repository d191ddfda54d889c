"""Sandboxes whose guest has ended."""

from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import httpx
from calls import crash, create, ok, problem_of, sh
from harness import TIMEOUT, eventually

PRINT_STATE = "echo $(cat /dev/shm/word word)"


def write(api: httpx.Client, sandbox: str, word: str) -> None:
    sh(api, sandbox, f"echo {word} | tee word >/dev/shm/word; sync")


def test_a_lost_sandbox_goes_back_to_its_save_or_boots_on_its_disk(api: httpx.Client) -> None:
    sandbox = create(api, timeout_seconds=3600)
    resume = f"{sandbox}/resume"
    write(api, sandbox, "saved")
    saved_at = ok(api.post(f"{sandbox}/pause"))["saved_at"]
    ok(api.post(resume))
    assert problem_of(api.post(resume, json={"rollback": True})) == (409, "conflict")
    write(api, sandbox, "discarded")
    crash(api, sandbox)

    lost = ok(api.get(sandbox))
    assert saved_at and (lost["state"], lost["saved_at"]) == ("lost", saved_at)
    assert lost["recoverable"] and lost["expires_at"] is None
    refused = api.post(resume)
    assert problem_of(refused) == (410, "lost") and "rollback" in refused.text
    assert ok(api.post(resume, json={"rollback": True}))["state"] == "running"
    assert sh(api, sandbox, PRINT_STATE) == "saved saved\n"

    write(api, sandbox, "last")
    crash(api, sandbox)
    assert ok(api.post(resume, json={"recover": True}))["saved_at"] > saved_at
    assert sh(api, sandbox, PRINT_STATE) == "last\n"

    crash(api, sandbox)
    ok(api.patch(sandbox, json={"retention_seconds": 0.1}))
    eventually(lambda: api.get(sandbox).status_code == 404)


def test_a_sandbox_that_was_never_saved_is_lost_at_once_and_kept_for_a_day(
    api: httpx.Client,
) -> None:
    sandbox = create(api)
    crash(api, sandbox)
    [lost] = ok(api.get("/v1/sandboxes"))["items"]
    assert (lost["state"], lost["saved_at"], lost["recoverable"]) == ("lost", None, True)
    age = datetime.fromisoformat(lost["expires_at"]) - datetime.fromisoformat(lost["created_at"])
    assert timedelta(hours=24) < age < timedelta(hours=25)
    assert problem_of(api.post(f"{sandbox}/resume", json={"rollback": True})) == (410, "lost")


def test_a_request_that_races_a_removal_finds_no_sandbox(api: httpx.Client) -> None:
    sandbox = create(api)
    request = {"command": ["sleep", "600"]}
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(api.post, f"{sandbox}/exec", json=request)
        eventually(lambda: ok(api.get(f"{sandbox}/processes"))["items"])
        racing = [threads.submit(api.post, f"{sandbox}/exec", json=request) for _ in range(4)]
        ok(api.delete(sandbox))
        for reply in [waiting, *racing]:
            assert problem_of(reply.result(TIMEOUT)) == (404, "not_found")
