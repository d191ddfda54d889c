"""Measures the Python client with a private server. See `scripts/benchmark-client`."""

import gzip
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import resources
from pathlib import Path

import spacelet
from in_memory import move_server_to_memory
from spacelet._private import private_server

CLOCK = os.environ.get("SPACELET_CLOCK", "native")
CODE = "print(6 * 7)"
OVERHEAD_SAMPLES = 30
BATCH_SIZE = 10_000
MEMORY_STEP = 2_500
MIB = 1 << 20


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def overhead() -> None:
    """`spacelet.run` beside the same request as ready-made bytes, whose answer is not parsed."""
    move_server_to_memory()
    # The first run waits for the warm snapshot.
    spacelet.run(CODE)
    endpoint = private_server().wait_for_endpoint()
    body = json.dumps({"code": CODE})
    headers = "".join(f"{name}: {value}\r\n" for name, value in endpoint.headers)
    head = f"POST /v1/run HTTP/1.1\r\nHost: a\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
    request = (head + body).encode()
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(endpoint.name)

    def by_socket() -> None:
        connection.sendall(request)
        answer = connection.recv(65536)
        while not answer.endswith(b"}"):
            answer += connection.recv(65536)
        assert b'"stdout":"42' in answer, answer

    def by_client() -> None:
        assert spacelet.run(CODE).stdout == "42\n"

    times: dict[Callable[[], None], list[float]] = {by_socket: [], by_client: []}
    for _ in range(OVERHEAD_SAMPLES):
        for call, samples in times.items():
            # The server ends the last sandbox, and restores the next.
            time.sleep(0.15)
            samples.append(seconds_of(call) * 1000)
    bare, client = map(statistics.median, times.values())
    print(
        f"{CLOCK}: socket {bare:.2f} ms, spacelet.run {client:.2f} ms, added {client - bare:.2f} ms"
    )


def by_subprocess(programs: list[str]) -> list[bool]:
    runs = (subprocess.run([sys.executable, "-c", code], capture_output=True) for code in programs)
    return [run.returncode == 0 for run in runs]


def by_batch(programs: list[str], rewind: bool) -> list[bool]:
    items = spacelet.map(programs, rewind=rewind, progress=False)
    verdicts = {item.index: item.result.ok for item in items}
    return [verdicts[index] for index in range(len(programs))]


def humaneval() -> None:
    """Grades the reference solutions, and then as many empty ones."""
    data = resources.files("human_eval").joinpath("data/HumanEval.jsonl.gz").read_bytes()
    problems = [json.loads(line) for line in gzip.decompress(data).splitlines()]
    graders: dict[str, Callable[[list[str]], list[bool]]] = {
        "subprocess.run": by_subprocess,
        "spacelet.map": partial(by_batch, rewind=False),
        "spacelet.map, rewind": partial(by_batch, rewind=True),
    }
    for kind, empty in [("reference", ""), ("empty", "    pass\n")]:
        programs = [
            f"{problem['prompt']}{empty or problem['canonical_solution']}\n"
            f"{problem['test']}\ncheck({problem['entry_point']})\n"
            for problem in problems
        ]
        expected = None
        for name, grade in graders.items():
            grade(programs[:3])
            start = time.perf_counter()
            verdicts = grade(programs)
            rate = len(programs) / (time.perf_counter() - start)
            expected = expected or verdicts
            assert verdicts == expected, f"{name} gave other verdicts"
            passed = f"{sum(verdicts)} of {len(programs)} pass"
            print(f"{CLOCK}: {kind}, {name}: {passed}, {rate:.1f} runs a second")


def resident_mib(pid: int) -> float:
    """Without pages of files, which the kernel can drop."""
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    assert found
    return int(found[1]) * 1024 / MIB


def memory() -> None:
    """Each run takes and prints 2 KiB, so that keeping either would add 20 MiB."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(private_server().wait_for_endpoint().name)
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    server = int.from_bytes(credentials[:4], sys.byteorder)
    inputs = (f"{index:2048}" for index in range(BATCH_SIZE))
    items = spacelet.map("print(input())", inputs, rewind=True, progress=False)
    for count, item in enumerate(items, 1):
        assert int(item.result.stdout) == item.index
        if count % MEMORY_STEP == 0:
            client_mib, server_mib = resident_mib(os.getpid()), resident_mib(server)
            print(
                f"after {count} runs: client {client_mib:.1f} MiB, server {server_mib:.1f} MiB",
                flush=True,
            )


if __name__ == "__main__":
    {"overhead": overhead, "humaneval": humaneval, "memory": memory}[sys.argv[1]]()
