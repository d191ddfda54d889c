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
    assert all(value > 0 for value in result.pop("usage").values())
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
        "files": [],
        "skipped_files": [],
    }
    assert 0 < timings["restore_ms"] <= timings["first_reply_ms"] <= timings["first_result_ms"]


def test_a_run_streams_and_times_out(api: httpx.Client) -> None:
    request = {"code": "print('é', flush=True)\nwhile 1: pass", "timeout_seconds": 3}
    events = list(lines(api.post("/v1/run", json=request, headers=STREAM)))
    assert stdout(events) == "é\n"
    assert (events[-1]["type"], events[-1]["status"]) == ("result", "timed_out")


def test_bytes_go_in_and_matching_files_come_back_within_the_limit(api: httpx.Client) -> None:
    data = base64.encodebytes(bytes(range(256))).decode()
    request = {
        "language": "bash",
        "code": """
            mkdir -p out/deep; cat in.bin - >out/deep/both; echo 2 >>changed.txt; : >empty.txt
            head -c 600 /dev/zero >big.txt; truncate -s 1T huge.other; ln -s /etc/passwd link.txt
            mkfifo pipe.txt; : >closed.txt; chmod 0 closed.txt; touch '..\\a.txt' c:.txt; exit 1
        """,
        "files": {"same.txt": "1\n", "changed.txt": "1\n"},
        "files_base64": {"in.bin": data},
        "stdin_base64": data,
        "outputs": ["*.txt", "out"],
        "output_limit_bytes": 516,
        "rewind": True,
    }
    for _ in range(2):
        result = ok(api.post("/v1/run", json=request))
        assert (result["exit_code"], result["stderr"]) == (1, "")
        files = {file["path"]: base64.b64decode(file["content_base64"]) for file in result["files"]}
        both = bytes(range(256)) * 2
        assert files == {"changed.txt": b"1\n2\n", "empty.txt": b"", "out/deep/both": both}
        skipped = ["..\\a", "big", "c:", "closed", "link", "pipe"]
        assert result["skipped_files"] == [f"{name}.txt" for name in skipped]


def test_a_run_reports_its_usage_and_stops_at_its_limits(api: httpx.Client) -> None:
    busy = ok(api.post("/v1/run", json={"code": "while 1: pass", "cpu_timeout_seconds": 0.5}))
    assert (busy["status"], busy["exit_code"]) == ("cpu_timed_out", 124)
    assert busy["usage"]["cpu_seconds"] >= 0.5
    request = {"code": "bytearray(b'1') * (40 << 20); print(123456)", "stream_limit_bytes": 3}
    large = ok(api.post("/v1/run", json=request))
    assert (large["stdout"], large["truncated"]) == ("123", True)
    growth = large["usage"]["peak_memory_bytes"] - busy["usage"]["peak_memory_bytes"]
    assert 30 << 20 < growth < 50 << 20, (busy["usage"], large["usage"])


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
        (b'{"code": "", "files_base64": {"a": "?"}}', (400, "invalid"), "not base64"),
        (b'{"code": "", "stdin": "a", "stdin_base64": ""}', (400, "invalid"), "not both"),
        (b'{"code": "", "outputs": ["/tmp/*"]}', (400, "invalid"), "relative"),
        (b'{"code": "", "output_limit_bytes": 99999999}', (400, "invalid"), "output_limit"),
        (b'{"code": "", "template": "none"}', (404, "not_found"), "none"),
        (b'{"code": "", "policy": {"allow": ["a b"]}}', (400, "invalid"), "a b"),
        (b'{"code": "", "policy": {"allow": ["far.test"]}}', (403, "forbidden"), "ceiling"),
    ]:
        reply = api.post("/v1/run", content=body)
        assert problem_of(reply) == expected, body
        assert cause in reply.json()["detail"], body
