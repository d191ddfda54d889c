"""Runs the guest's Python context on this machine, in guest-init's place."""

import base64
import contextlib
import itertools
import os
import select
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from harness import CHECKOUT, TIMEOUT
from notebook import Result


@contextlib.contextmanager
def native_context(python: str, folder: Path) -> Iterator[Callable[[str], Result]]:
    """A context in `folder`/work. Yields a function that runs a cell."""
    scripts = shutil.copytree(CHECKOUT / "guest-init/runners", folder / "context")
    (folder / "work").mkdir()
    (scripts / "scratch").mkdir()
    (scripts / "variables").touch()
    os.mkfifo(scripts / "reports")
    command = [python, f"{scripts}/spacelet_context.py", str(scripts), f"{folder}/work"]
    variables = {"HOME": str(folder), "PATH": os.defpath, "SHELL": "/bin/bash", "LANG": "C.UTF-8"}
    numbers = itertools.count(1)
    with (
        (scripts / "reports").open("r+b", buffering=0) as reports,
        (folder / "stdout").open("a+b") as stdout,
        (folder / "stderr").open("a+b") as stderr,
        subprocess.Popen(
            command, env=variables, stdin=subprocess.PIPE, stdout=stdout, stderr=stderr
        ) as process,
    ):

        def run(code: str) -> Result:
            (scripts / "cell").write_text(code)
            assert process.stdin
            os.write(process.stdin.fileno(), b"%d\n" % next(numbers))
            return read_reports(reports) | {"stdout": take(stdout), "stderr": take(stderr)}

        try:
            yield run
        finally:
            process.kill()


def take(output: IO[bytes]) -> str:
    output.seek(0)
    text = output.read().decode()
    output.truncate(0)
    return text


def read_reports(reports: IO[bytes]) -> Result:
    result: Result = {"displays": [], "value": None, "error": None}
    while True:
        assert select.select([reports], [], [], TIMEOUT)[0], "the context is silent"
        kind, _, length = reports.readline().decode().split()
        body = b""
        while len(body) < int(length):
            body += reports.read(int(length) - len(body))
        if kind == "done":
            return result
        if kind == "display":
            result["displays"].append(parse_bundle(body))
        elif kind == "value":
            result["displays"] += filter(None, [result["value"]])
            result["value"] = parse_bundle(body)
        elif kind == "error":
            result["error"] = parse_bundle(body)


def parse_bundle(body: bytes) -> dict[str, str]:
    fields = {}
    while body:
        header, body = body.split(b"\n", 1)
        length, name = header.decode().split(" ", 1)
        data, body = body[: int(length)], body[int(length) :]
        is_binary = name in ("image/png", "image/jpeg")
        fields[name] = (base64.b64encode(data) if is_binary else data).decode()
    return fields
