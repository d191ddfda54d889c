"""The official MCP client, over streamable HTTP and over the standard streams."""

import asyncio
import base64
import contextlib
import json
import os
import re
import struct
import subprocess
import sys
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import httpx
import httpx2
import pytest
from calls import create, ok, sh
from harness import CHECKOUT, TIMEOUT, Server, eventually, output_of, run_async, spacelet
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.types import (
    BlobResourceContents,
    CallToolResult,
    EmbeddedResource,
    ImageContent,
    TextContent,
)

TOOLS = ["run_code", "run_command", "write_file", "read_file", "edit_file", "list_files"]
TOOLS += ["checkpoint", "rollback", "discard_sandbox"]
CHART = "import matplotlib.pyplot as plt; plt.plot([1, 3, 2]); plt.savefig('c.png'); plt.show()"
PAGE = CHECKOUT / "docs/mcp.md"


class Caller:
    """Calls tools in one sandbox."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.sandbox: dict[str, str] = {}

    async def call(self, tool: str, **arguments: Any) -> CallToolResult:
        result = await self.client.call_tool(tool, arguments | self.sandbox)
        if started := re.search(r"Started the sandbox (\w+)", text(result)):
            self.sandbox = {"sandbox": started[1]}
        return result

    async def succeed(self, tool: str, **arguments: Any) -> str:
        result = await self.call(tool, **arguments)
        assert not result.is_error, text(result)
        return text(result)

    async def fail(self, tool: str, **arguments: Any) -> str:
        result = await self.call(tool, **arguments)
        assert result.is_error, text(result)
        return text(result)


def text(result: CallToolResult) -> str:
    return "\n".join(block.text for block in result.content if isinstance(block, TextContent))


def assert_png(result: CallToolResult) -> None:
    [image] = [block for block in result.content if isinstance(block, ImageContent)]
    assert image.mime_type == "image/png"
    assert base64.b64decode(image.data).startswith(b"\x89PNG")


@contextlib.asynccontextmanager
async def connect(
    api: httpx.Client, mode: Literal["auto", "legacy"] = "auto"
) -> AsyncIterator[Caller]:
    headers = {"Authorization": api.headers["Authorization"]}
    async with httpx2.AsyncClient(headers=headers, timeout=900, trust_env=False) as http:
        transport = streamable_http_client(str(api.base_url.join("/mcp")), http_client=http)
        async with Client(transport, mode=mode) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == TOOLS
            yield Caller(client)


async def run_cells(caller: Caller) -> None:
    await caller.succeed("run_code", code="import time; x = 21")
    assert await caller.succeed("run_code", code="print('é'); x * 2") == "é\n\n42"
    assert_png(await caller.call("run_code", code=CHART, timeout_seconds=600))
    assert "ZeroDivisionError" in await caller.fail("run_code", code="1 / 0")
    slow = "time.sleep(600)"
    assert "interrupted after 1s" in await caller.fail("run_code", code=slow, timeout_seconds=1)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(caller.call("run_code", code=slow, timeout_seconds=3600), 1)
    assert await caller.succeed("run_code", code="x") == "21"
    assert "variables are lost" in await caller.fail("run_code", code="kill -9 $$", language="bash")
    assert await caller.succeed("run_code", code="echo again", language="bash") == "again\n"
    assert "`cod`" in await caller.fail("run_code", cod="1")


async def run_commands(caller: Caller) -> None:
    failure = await caller.fail("run_command", command="echo out; echo err >&2; exit 3")
    assert failure == "out\n\nStandard error:\nerr\n\nIt exited with status 3."
    long = await caller.succeed("run_command", command="seq 50000")
    assert long.startswith("1\n") and long.endswith("\n50000\n") and len(long) < 20_000
    assert "killed" in await caller.fail("run_command", command="sleep 600", timeout_seconds=1)
    denied = await caller.fail("run_command", command="curl -sf http://web.test/")
    assert "network policy denied web.test:80" in denied and "operator" in denied


async def move_files(caller: Caller) -> None:
    long = "a" + "é" * 40_000
    await caller.succeed("write_file", path="in/long", content=long)
    first, note = (await caller.succeed("read_file", path="in/long")).split("\n")
    assert note.endswith("offset 65535.")
    assert first + await caller.succeed("read_file", path="in/long", offset=65535) == long
    await caller.succeed("write_file", path="bytes", content="AP8=", encoding="base64")
    [resource] = (await caller.call("read_file", path="bytes")).content
    assert isinstance(resource, EmbeddedResource)
    assert isinstance(resource.resource, BlobResourceContents) and resource.resource.blob == "AP8="
    assert_png(await caller.call("read_file", path="c.png"))
    assert "No such file" in await caller.fail("read_file", path="nowhere")


async def use_the_shell(caller: Caller) -> None:
    await caller.succeed("run_command", command="mkdir sub; cd sub; export A=1; sleep 600 & pid=$!")
    assert "status 4" in await caller.fail("run_command", command="B=2; exit 4")
    slow = "C=3; touch began; sleep 600"
    async with asyncio.TaskGroup() as tasks:
        call = tasks.create_task(caller.call("run_command", command=slow, timeout_seconds=600))
        await caller.succeed("run_command", command="until [ -e began ]; do sleep 0.1; done")
        call.cancel()
    await caller.fail("run_command", command="sleep 600", timeout_seconds=1)
    while await caller.succeed("run_command", command="echo $C") != "3\n":
        await asyncio.sleep(0.1)
    report = "cat; read line; kill $pid && echo $PWD $A$B$C; cd"
    assert await caller.succeed("run_command", command=report) == "/home/user/sub 123\n"


async def edit_and_roll_back(caller: Caller) -> None:
    make = r"printf '\xef\xbb\xbfa\r\nb\r\nb\r\nc\r\n' >sub/f; chmod 750 sub/f; ln -s f sub/link"
    await caller.succeed("run_command", command=f"{make}; mkdir -p sub/.git/x sub/d/e")
    listing = await caller.succeed("list_files", path="sub", depth=2)
    assert listing == ".git/\nbegan (0 bytes)\nd/\nd/e/\nf (15 bytes)\nlink -> f"
    assert "no checkpoint" in await caller.fail("rollback")
    await caller.succeed("checkpoint")

    edit = {"path": "sub/link", "new_text": "1\n2"}
    assert "not in the file" in await caller.fail("edit_file", old_text="z", **edit)
    assert "lines 2, 3" in await caller.fail("edit_file", old_text="b", **edit)
    await asyncio.gather(
        *(caller.succeed("edit_file", old_text=old, **edit) for old in ["a\nb", "c"])
    )
    edited = await caller.succeed("run_command", command="A=2; stat -c %a sub/f; cat sub/f")
    assert edited == "750\n\ufeff1\r\n2\r\nb\r\n1\r\n2\r\n"
    await caller.succeed("run_code", code="x = 0")
    await caller.succeed("rollback")
    assert await caller.succeed("run_command", command="echo $A; wc -c <sub/f") == "1\n15\n"


def test_the_tools_over_http(server: Server, api: httpx.Client) -> None:
    async def main() -> None:
        async with connect(api) as caller:
            await run_cells(caller)
            await run_commands(caller)
            await move_files(caller)
            await use_the_shell(caller)
            await edit_and_roll_back(caller)
            with server.client() as other_key:
                async with connect(other_key) as stranger:
                    assert "not found" in await stranger.fail("discard_sandbox", **caller.sandbox)
                    error = await stranger.fail("run_code", code="x", **caller.sandbox)
                    assert "not found" in error
        async with connect(api, "legacy") as older:
            older.sandbox = caller.sandbox
            assert await older.succeed("run_code", code="x") == "21"
            await older.succeed("discard_sandbox")
            assert "not found" in await older.fail("run_code", code="x")

    run_async(main())
    assert ok(api.get("/v1/snapshots"))["items"] == []
    with server.client("") as nobody:
        assert nobody.post("/mcp", json={}).status_code == 401


NOISE = """
import numpy, PIL.Image
def noise(name, width, height):
    pixels = numpy.random.bytes(width * height)
    PIL.Image.frombytes('L', (width, height), pixels).save(name, compress_level=0)
    return type('Shown', (), {'_repr_png_': lambda self: open(name, 'rb').read()})()
"""


def image_sizes(result: CallToolResult) -> list[tuple[int, ...]]:
    images = [
        base64.b64decode(block.data) for block in result.content if isinstance(block, ImageContent)
    ]
    return [struct.unpack(">II", image[16:24]) for image in images]


def test_images_are_scaled_and_a_long_call_reports_progress(api: httpx.Client) -> None:
    reports = []

    async def note(progress: float, total: float | None, message: str | None) -> None:
        reports.append(progress)

    async def main() -> None:
        async with connect(api) as caller:
            [run_code, *_] = (await caller.client.list_tools()).tools
            assert run_code.input_schema["properties"]["timeout_seconds"]["default"] + 10 < 60
            code = f"{NOISE}\nnoise('wide.png', 16000, 8); large = noise('large.png', 1000, 1000)"
            await caller.succeed("run_code", code=code, timeout_seconds=600)
            assert image_sizes(await caller.call("read_file", path="wide.png")) == [(8000, 4)]
            assert image_sizes(await caller.call("read_file", path="large.png")) == [(1000, 1000)]

            # This result is streamed, and so must be under the client's 1 MiB.
            arguments = {"code": "import time; time.sleep(6); large", "timeout_seconds": 600}
            result = await caller.client.call_tool(
                "run_code", arguments | caller.sandbox, progress_callback=note
            )
            [(width, height)] = image_sizes(result)
            assert 500 < width == height < 1000 and "scaled from 1000x1000" in text(result)

    run_async(main())
    assert reports and reports == sorted(set(reports))


def test_a_notification_cancels_only_its_own_clients_call(api: httpx.Client) -> None:
    def post(session: dict[str, str], **message: Any) -> httpx.Response:
        headers = {"Accept": "application/json, text/event-stream"} | session
        reply = api.post("/mcp", headers=headers, json={"jsonrpc": "2.0"} | message)
        return reply.raise_for_status()

    def open_session() -> dict[str, str]:
        client = {"name": "test", "version": "1"}
        params = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
        headers = post({}, id=0, method="initialize", params=params).headers
        return {name: value for name, value in headers.items() if name == "mcp-session-id"}

    def running() -> int:
        return len(ok(api.get(f"{sandbox}/processes"))["items"])

    sandbox = create(api)
    command = "until [ -e done ]; do sleep 1; done"
    arguments = {"sandbox": sandbox.rsplit("/", 1)[1], "command": command, "timeout_seconds": 100}
    call = {"id": 1, "method": "tools/call"}
    params = {"name": "run_command", "arguments": arguments}
    sessions = [open_session(), open_session()]
    with ThreadPoolExecutor() as threads:
        one, other = (threads.submit(post, session, **call, params=params) for session in sessions)
        eventually(lambda: running() == 2)
        post(sessions[0], method="notifications/cancelled", params={"requestId": 1})
        assert "cancelled" in one.result(TIMEOUT).text
        eventually(lambda: running() == 1)
        sh(api, sandbox, "touch done")
        assert "succeeded" in other.result(TIMEOUT).text


def test_the_command_that_the_page_gives() -> None:
    [settings] = re.findall(r"^```json\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    arguments = json.loads(settings)["mcpServers"]["spacelet"]["args"]
    command = StdioServerParameters(command=spacelet(), args=arguments, env=dict(os.environ))

    async def main() -> None:
        async with Client(command, mode="legacy") as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == TOOLS
            assert "It can reach only: example.com." in (client.instructions or "")
            caller = Caller(client)
            assert (
                await caller.succeed("run_code", code="echo 1 | tee made", language="bash") == "1\n"
            )
            denied = await caller.fail("run_command", command="ls; curl -sf http://web.test/")
            assert "made" in denied and "adding --allow web.test" in denied
            await caller.fail("run_command", command="sync; echo c | sudo tee /proc/sysrq-trigger")
            assert (await caller.succeed("read_file", path="made")).startswith(
                "1\n\nThe sandbox had"
            )
            await caller.succeed("discard_sandbox")
            assert "No such file" in await caller.fail("read_file", path="made")

    run_async(main())


def test_a_failing_test_in_a_mounted_repository_is_fixed(tmp_path: Path) -> None:
    (tmp_path / "shapes.py").write_text("def area(width, height):\n    return width + height\n")
    (tmp_path / "test_shapes.py").write_text(
        "import unittest, shapes\n"
        "class Shapes(unittest.TestCase):\n"
        "    def test_area(self): self.assertEqual(shapes.area(2, 3), 6)\n"
    )
    for git in ["init -q", "add ."]:
        output_of(["git", *git.split()], cwd=tmp_path)
    arguments = ["mcp", "--template", "base", "--mount", ".:rw"]
    command = StdioServerParameters(
        command=spacelet(), args=arguments, env=dict(os.environ), cwd=tmp_path
    )
    test = {"command": "python3 -B -m unittest", "timeout_seconds": 600}

    async def main() -> None:
        async with Client(command, mode="legacy") as client:
            assert "/workspace is a folder of the user's" in (client.instructions or "")
            caller = Caller(client)
            assert "shapes.py (51 bytes)" in await caller.succeed("list_files")
            assert "5 != 6" in await caller.fail("run_command", **test)
            await caller.succeed("checkpoint")
            await caller.succeed("edit_file", path="shapes.py", old_text=" + ", new_text=" * ")
            assert "OK" in await caller.succeed("run_command", **test)
            assert "were not rolled back" in await caller.succeed("rollback")
            cell = {"code": "import shapes; shapes.area(4, 5)", "timeout_seconds": 600}
            assert await caller.succeed("run_code", **cell) == "20"

    run_async(main())
    changes = output_of(["git", "diff", "--unified=0"], cwd=tmp_path)
    assert changes.endswith("-    return width + height\n+    return width * height\n")


def test_a_mount_that_would_expose_too_much_is_refused(tmp_path: Path) -> None:
    def refusal(*flags: str, folder: Path) -> str:
        command = [spacelet(), "mcp", "--mount", ".", *flags]
        ended = subprocess.run(command, cwd=folder, input="", capture_output=True, text=True)
        assert ended.returncode == 2, ended.stderr
        return ended.stderr

    assert "absolute path" in refusal(folder=Path("/"))
    (tmp_path / "token").write_text("secret")
    (tmp_path / "server.toml").write_text("profiles.default.ceiling = 'ceiling.toml'")
    (tmp_path / "ceiling.toml").write_text('secret = [{ host = "web.test", file = "token" }]')
    assert "holds a secret" in refusal("--config", "server.toml", folder=tmp_path)


def test_the_example_prints_what_the_page_says(api: httpx.Client) -> None:
    [code] = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    variables = {
        "SPACELET_URL": str(api.base_url).rstrip("/"),
        "SPACELET_API_KEY": api.headers["Authorization"].removeprefix("Bearer "),
    }
    printed = output_of([sys.executable, "-c", code], env=variables)
    assert printed.splitlines() == re.findall(r"  # (.*)", code)
