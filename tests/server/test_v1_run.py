"""`POST /v1/run`."""

import base64

import httpx
from calls import STREAM, lines, ok, problem_of, stdout
from harness import Server

LEAVE_TRACES = """
import os, random
paths = ["mark", "/dev/shm/mark", "sent"]
print([os.path.exists(path) for path in paths], os.getenv("SENT"))
print(os.urandom(8).hex(), random.random())
for path in paths[:2]:
    os.mknod(path)
"""


def test_a_run_gets_its_input_and_answers_as_the_command_does(api: httpx.Client) -> None:
    request = {
        "language": "bash",
        "code": r'echo "$1 $A $(<in/a.txt) $(</dev/stdin)"; printf "\xff" >&2; exit 3',
        "args": ["one"],
        "env": {"A": "two"},
        "files": {"in/a.txt": "three"},
        "stdin": "fünf",
    }
    result = ok(api.post("/v1/run", json=request))
    timings = result.pop("timings")
    assert result == {
        "status": "exited",
        "exit_code": 3,
        "stdout": "one two three fünf\n",
        "stderr": "\ufffd",
        "stderr_base64": base64.b64encode(b"\xff").decode(),
        "truncated": False,
        "memory_ran_out": False,
        "disk_full": False,
        "denied": [],
    }
    assert 0 < timings["restore_ms"] <= timings["first_reply_ms"] <= timings["first_result_ms"]


def test_a_run_streams_and_times_out(api: httpx.Client) -> None:
    request = {"code": "print('é', flush=True)\nwhile 1: pass", "timeout_seconds": 3}
    events = list(lines(api.post("/v1/run", json=request, headers=STREAM)))
    assert stdout(events) == "é\n"
    assert (events[-1]["type"], events[-1]["status"]) == ("result", "timed_out")


def test_a_guest_that_ends_is_a_failed_run(api: httpx.Client) -> None:
    request = {"language": "bash", "code": "sudo sh -c 'echo c >/proc/sysrq-trigger'; sleep 60"}
    result = ok(api.post("/v1/run", json=request))
    assert (result["status"], result["exit_code"]) == ("failed", 125)


def test_a_rewound_sandbox_is_clean_and_stays_with_its_key(
    api: httpx.Client, server: Server
) -> None:
    def run(client: httpx.Client, **request: object) -> tuple[bool, list[str]]:
        """Whether the run got a rewound sandbox, and its lines."""
        result = ok(client.post("/v1/run", json={"code": LEAVE_TRACES, "rewind": True} | request))
        assert result["exit_code"] == 0, result
        return result["timings"]["restore_ms"] is None, result["stdout"].splitlines()

    runs = server.metric("spacelet_rewound_runs_total")
    is_rewound, first = run(api, files={"sent": ""}, env={"SENT": "1"})
    assert not is_rewound and first[0] == "[False, False, True] 1"
    is_rewound, second = run(api)
    assert is_rewound and second[0] == "[False, False, False] None"
    assert set(first[1].split()).isdisjoint(second[1].split())
    assert server.metric("spacelet_rewound") >= 1
    with server.client() as other_key:
        assert not run(other_key)[0]
    assert not run(api, rewind=False)[0]
    assert run(api)[0]
    assert server.metric("spacelet_rewound_runs_total") == runs + 2


def test_bad_requests_are_refused_with_their_cause(api: httpx.Client) -> None:
    for body, expected, cause in [
        (b"{", (400, "invalid"), "EOF"),
        (b"[]", (400, "invalid"), "object"),
        (b'{"code": "", "gpus": 2}', (400, "invalid"), "unknown field `gpus`"),
        (b'{"code": "", "language": "go"}', (400, "invalid"), "language"),
        (b'{"code": "", "timeout_seconds": 0}', (400, "invalid"), "timeout_seconds"),
        (b'{"code": "", "timeout_seconds": 1e6}', (400, "invalid"), "at most"),
        (b'{"code": "\\u0000"}', (400, "invalid"), "NUL"),
        (b'{"code": "", "template": "none"}', (404, "not_found"), "none"),
        (b'{"code": "", "policy": {"allow": ["a b"]}}', (400, "invalid"), "a b"),
        (b'{"code": "", "policy": {"allow": ["far.test"]}}', (403, "forbidden"), "ceiling"),
    ]:
        reply = api.post("/v1/run", content=body)
        assert problem_of(reply) == expected, body
        assert cause in reply.json()["detail"], body
