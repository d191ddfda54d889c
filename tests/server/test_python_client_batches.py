"""How the Python client sends a batch, against a scripted server."""

import io
import itertools
import sys
from collections.abc import AsyncIterator
from typing import Any

import pytest
import spacelet
from harness import run_async
from python_client import HANG_UP, RESULT, Received, answer, problem, scripted_server
from spacelet import aio


def result_line(index: int, stdout: str = "") -> dict[str, Any]:
    return RESULT | {"type": "result", "index": index, "stdout": stdout}


def echo_backwards(request: Received) -> bytes:
    """Each run prints its input, and the last one ends first."""
    runs = enumerate(request.json["runs"])
    lines = [result_line(index, run.get("stdin", "")) for index, run in runs]
    return answer({"type": "hologram"}, *reversed(lines), {"type": "done"})


def test_an_endless_input_is_taken_in_parts() -> None:
    numbers = itertools.count()
    with scripted_server(echo_backwards) as server:
        batch = spacelet.Client(server.url).map("code", map(str, numbers), concurrency=3)
        assert server.requests == []
        items = list(itertools.islice(batch, 4000))
    assert sorted(item.index for item in items) == list(range(4000))
    assert all(item.result.stdout == str(item.index) for item in items)
    assert next(numbers) == 4001
    assert server.requests[1].json | {"runs": []} == {
        "defaults": {"code": "code"},
        "concurrency": 3,
        "runs": [],
    }


def test_parts_are_bounded_in_bytes() -> None:
    with scripted_server(echo_backwards) as server:
        assert len(list(spacelet.Client(server.url).map(["é" * 500_000] * 9))) == 9
    assert [len(request.json["runs"]) for request in server.requests] == [4, 4, 1]


def test_a_run_that_cant_be_sent_fails_alone() -> None:
    def refuse_large(request: Received) -> bytes:
        return problem(413, "too_large") if len(request.body) > 500 else echo_backwards(request)

    inputs: list[Any] = ["0", "x" * 500, "2", 3, "\ud800", {"sdtin": ""}, "6"]
    with scripted_server(refuse_large) as server:
        items = {item.index: item for item in spacelet.Client(server.url).map("code", inputs)}
        with pytest.raises(spacelet.TooLargeError):
            next(spacelet.Client(server.url).map("x" * 500, ["0", "1"]))
    assert [items[index].result.stdout for index in (0, 2, 6)] == ["0", "2", "6"]
    assert isinstance(items[1].problem, spacelet.TooLargeError)
    for index, cause in ((3, "not int"), (4, "surrogates"), (5, "no option 'sdtin'")):
        assert cause in str(items[index].problem)


def test_a_batch_that_has_begun_is_not_repeated() -> None:
    stopping = {"type": "problem", "status": 503, "code": "unavailable", "detail": "stopping"}
    with scripted_server(
        answer(result_line(0)), answer(result_line(0), stopping), HANG_UP
    ) as server:
        client = spacelet.Client(server.url)
        for error in (spacelet.ConnectionFailedError, spacelet.UnavailableError):
            batch = client.map(["a", "b"])
            assert next(batch).ok
            with pytest.raises(error):
                next(batch)
        with pytest.raises(spacelet.ConnectionFailedError):
            next(client.map(["a", "b"]))
    assert len(server.requests) == 3


def test_the_async_client_takes_an_async_input() -> None:
    async def inputs() -> AsyncIterator[str]:
        yield "a"
        yield "b"

    async def outputs(url: str) -> dict[int, str]:
        return {item.index: item.result.stdout async for item in aio.Client(url).map("", inputs())}

    with scripted_server(echo_backwards) as server:
        assert run_async(outputs(server.url)) == {0: "a", 1: "b"}


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_progress_bar_needs_a_terminal(
    monkeypatch: pytest.MonkeyPatch, is_terminal: bool
) -> None:
    stderr = io.StringIO()
    monkeypatch.setattr(stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(sys, "stderr", stderr)
    with scripted_server(echo_backwards) as server:
        list(spacelet.Client(server.url).map(["a", "b", "\ud800"]))
    shown = stderr.getvalue()
    assert ("3/3" in shown and "1 failed" in shown) if is_terminal else shown == ""
