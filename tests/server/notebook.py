"""Runs cells in a real Jupyter kernel, and compares their results with a context's."""

import base64
import contextlib
import json
import os
import re
import struct
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness import TIMEOUT
from jupyter_client.blocking.client import BlockingKernelClient
from jupyter_client.connect import write_connection_file

# As /v1 gives it: `stdout`, `stderr`, `displays`, `value` and `error`.
Result = dict[str, Any]

# What differs between any two runs: the name of a cell's file, times and addresses.
VARYING = [
    (r"(/\S*/ipykernel_\d+/)?\b\d{5,}\.py|(~/\S*)?<ipython-input-\d+-\w+>", "CELL"),
    (r"/\S*/(?:site|dist)-packages/(\S+\.py)(:\d+)?", r"\1"),
    (r"\b[\d.e+]+ [nuμµm]?s\b", "TIME"),
    (r"\b0x[0-9a-f]{6,}", "ADDRESS"),
    # Python 3.13 underlines more of a traceback than 3.11 does.
    (r"(?m)^ +\| +[~^]+\n", ""),
]
FRAME_LINES = r"In ?\[(\d+)\], line (\d+)|-> (\d+) +(.*)"
COLOURS = r"\x1b\[[0-9;]*m"


@contextlib.contextmanager
def reference_kernel(python: str, folder: Path) -> Iterator[Callable[[str], Result]]:
    """An ipykernel in `folder`/work, on Unix sockets. Yields a function that runs a cell."""
    (folder / "work").mkdir(parents=True)
    file, _ = write_connection_file(
        str(folder / "kernel.json"), ip=str(folder / "socket"), transport="ipc", key=b"test"
    )
    command = [python, "-m", "ipykernel_launcher", "-f", file, "--log-level=ERROR"]
    variables = {"HOME": str(folder), "PATH": os.defpath, "SHELL": "/bin/bash", "LANG": "C.UTF-8"}
    client = BlockingKernelClient(connection_file=file)
    client.load_connection_file()
    with subprocess.Popen(
        command, cwd=folder / "work", env=variables, stdout=subprocess.DEVNULL
    ) as kernel:
        try:
            client.start_channels(hb=False)
            client.wait_for_ready(TIMEOUT)
            yield lambda code: run_in_kernel(client, code)
        finally:
            client.stop_channels()
            kernel.kill()


def run_in_kernel(client: BlockingKernelClient, code: str) -> Result:
    result: Result = {"stdout": "", "stderr": "", "displays": [], "value": None, "error": None}

    def note_error(content: dict[str, Any]) -> None:
        traceback = "\n".join(content["traceback"])
        result["error"] = {"name": content["ename"], "value": content["evalue"]}
        result["error"]["traceback"] = traceback

    def collect(message: dict[str, Any]) -> None:
        content = message["content"]
        match message["msg_type"]:
            case "stream":
                result[content["name"]] += content["text"]
            case "display_data" | "update_display_data":
                result["displays"].append(content["data"])
            case "execute_result":
                result["displays"] += filter(None, [result["value"]])
                result["value"] = content["data"]
            case "error":
                note_error(content)

    reply = client.execute_interactive(
        code, allow_stdin=False, stop_on_error=False, output_hook=collect, timeout=TIMEOUT
    )["content"]
    if reply["status"] == "error" and not result["error"]:
        note_error(reply)
    # A front end shows help in a pane of its own.
    result["displays"] += [item["data"] for item in reply["payload"] if item["source"] == "page"]
    return result


def comparable(result: Result, working_folder: str) -> Result:
    """Without colours, and without what differs between two runs in the same kernel."""

    def text(original: str) -> str:
        cleaned = re.sub(COLOURS, "", original).replace(working_folder, "WORK")
        for pattern, replacement in VARYING:
            cleaned = re.sub(pattern, replacement, cleaned)
        return cleaned

    def form(media_type: str, data: Any) -> object:
        if media_type.endswith("json"):
            return json.loads(data) if isinstance(data, str) else data
        if media_type == "image/png":  # Its size, since each build of zlib compresses its own way.
            return struct.unpack(">16sII", base64.b64decode(data)[:24])
        if media_type == "image/jpeg":
            return base64.b64decode(data)[:3]
        if media_type == "image/svg+xml":  # It may hold a date and random ids.
            return re.findall(r"<svg[^>]*>", data)
        return text(data)

    def bundle(forms: dict[str, Any]) -> dict[str, object]:
        return {media_type: form(media_type, data) for media_type, data in forms.items()}

    error = result["error"]
    return {
        "stdout": text(result["stdout"]),
        "stderr": text(result["stderr"]),
        "displays": [bundle(forms) for forms in result["displays"]],
        "value": result["value"] and bundle(result["value"]),
        "error": error and (error["name"], text(error["value"])),
        # Which lines of which cells the traceback points at.
        "frames": error and re.findall(FRAME_LINES, cell_frames(error)),
    }


def cell_frames(error: dict[str, str]) -> str:
    """A traceback without its frames in library files, which differ between Python's versions."""
    traceback = re.sub(COLOURS, "", error["traceback"])
    frames = re.split(r"\n\n+", traceback)
    return "\n".join(frame for frame in frames if not re.match(r"(File )?\S*/lib/", frame))


def without_added_json(ours: Result, theirs: Result) -> Result:
    """A context also gives a list or a dict as JSON, and that is all that it adds."""
    pairs = zip(
        *([result["value"], *result["displays"]] for result in (ours, theirs)), strict=False
    )
    for mine, reference in pairs:
        if mine and reference and "application/json" not in reference:
            assert isinstance(mine.pop("application/json", []), list | dict)
    return ours


def assert_same_results(
    cells: list[str], run: Callable[[str], Result], working_folder: str, python: str, folder: Path
) -> None:
    """Compares `run`, a context in `working_folder`, with a kernel of `python` in `folder`."""
    differences = []
    with reference_kernel(python, folder) as run_reference:
        for code in cells:
            theirs = comparable(run_reference(code), str(folder / "work"))
            ours = without_added_json(comparable(run(code), working_folder), theirs)
            differences += [
                f"{code}\n  {part} in Jupyter: {theirs[part]!r}\n  {part} here: {ours[part]!r}"
                for part in theirs
                if ours[part] != theirs[part]
            ]
    assert not differences, "\n\n".join(differences)
