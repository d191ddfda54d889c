"""E2B's other clients: Python's async one, JavaScript's, and the examples in the docs."""

import asyncio
import io
import re
import subprocess
import sys

import pytest
from e2b import ALL_TRAFFIC, FilesystemEvent, PtySize, SandboxQuery
from e2b_code_interpreter import AsyncSandbox
from harness import CHECKOUT, HERE, TIMEOUT, output_of, run_async

pytestmark = pytest.mark.usefixtures("e2b_variables")


async def use_processes(sandbox: AsyncSandbox) -> None:
    first = await sandbox.commands.run("cat", background=True, stdin=True)
    await first.send_stdin("one ")
    await first.disconnect()
    assert first.pid in [process.pid for process in await sandbox.commands.list()]
    second = await sandbox.commands.connect(first.pid)
    async with sandbox.commands.stream_input(first.pid) as typing:
        await typing.send("two")
    await second.close_stdin()
    assert (await second.wait()).stdout == "one two"
    assert await (await sandbox.commands.run("sleep 600", background=True)).kill()

    shown = bytearray()
    terminal = await sandbox.pty.create(PtySize(rows=24, cols=80), on_data=shown.extend)
    await sandbox.pty.resize(terminal.pid, PtySize(rows=31, cols=97))
    await sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    await terminal.wait()
    assert b"31 97" in shown


async def use_files(sandbox: AsyncSandbox) -> None:
    files, events = sandbox.files, asyncio.Queue[FilesystemEvent]()
    assert await files.make_dir("in")
    watch = await files.watch_dir("in", on_event=events.put)
    await files.write("in/a", io.BytesIO(b"four"), gzip=True)
    received = [await events.get(), await events.get()]
    assert [(event.type.value, event.name) for event in received] == [
        ("create", "a"),
        ("write", "a"),
    ]
    await watch.stop()
    await files.write_files([{"path": "in/b", "data": "b"}, {"path": "in/c", "data": "c"}])
    await files.rename("in/a", "in/d")
    await files.remove("in/b")
    assert [entry.name for entry in await files.list("in")] == ["c", "d"]
    assert (await files.read("in/d"), (await files.get_info("in/d")).size) == ("four", 4)
    assert not await files.exists("in/a")


async def use_contexts(sandbox: AsyncSandbox) -> None:
    # Each would start the default context.
    await asyncio.gather(sandbox.run_code("a = 6"), sandbox.run_code("b = 7"))
    assert (await sandbox.run_code("a * b")).text == "42"
    context = await sandbox.create_code_context(language="bash")
    await sandbox.restart_code_context(context)
    assert (await sandbox.run_code("echo 1", context=context)).logs.stdout == ["1\n"]
    await sandbox.remove_code_context(context)
    assert context not in await sandbox.list_code_contexts()


async def use_everything() -> None:
    sandbox = await AsyncSandbox.create("base", metadata={"client": "async"})
    await asyncio.gather(use_processes(sandbox), use_files(sandbox), use_contexts(sandbox))
    await sandbox.set_timeout(600)
    await sandbox.set_paused_retention(3600)
    await sandbox.update_network({"allow_out": ["web.test"], "deny_out": [ALL_TRAFFIC]})
    [info] = await AsyncSandbox.list(SandboxQuery(metadata={"client": "async"})).next_items()
    assert info.end_at == (await sandbox.get_info()).end_at
    assert len(await sandbox.get_metrics()) == 1
    assert await sandbox.pause()
    assert not await sandbox.is_running()
    await sandbox.connect()
    snapshot = await sandbox.create_snapshot()
    assert await sandbox.list_snapshots().next_items() == [snapshot]
    assert await AsyncSandbox.delete_snapshot(snapshot.snapshot_id)
    [child] = await sandbox.fork()
    assert isinstance(child, AsyncSandbox)
    assert (await child.run_code("a")).text == "6"
    assert await child.kill() and await sandbox.kill()


def test_the_async_python_sdk() -> None:
    run_async(use_everything())


def test_the_javascript_sdk() -> None:
    subprocess.run(
        ["node", "--test-reporter=spec", HERE / "e2b.test.mjs"], check=True, timeout=TIMEOUT
    )


def test_the_examples_print_what_the_page_says() -> None:
    page = (CHECKOUT / "docs/e2b.md").read_text()
    commands = {"python": [sys.executable, "-c"], "js": ["node", "--input-type=module", "-e"]}
    examples = re.findall(r"^```(python|js)\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert {language for language, _ in examples} == set(commands)
    for language, code in examples:
        printed = output_of([*commands[language], code], cwd=HERE)
        assert printed.splitlines() == re.findall(r"  (?:#|//) (.*)", code)
