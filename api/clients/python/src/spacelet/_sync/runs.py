# Made by generate_sync.py from _async/runs.py. Edit that file.
"""Programs that each get a fresh sandbox."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sized
from contextlib import closing
from typing import TYPE_CHECKING

from .. import _bodies, events
from .._batching import Packer
from .._request import Request
from ..options import Run, RunOptions
from ..results import BatchItem, RunResult
from . import batch, runtime
from .session import Session, default_session

if TYPE_CHECKING:
    from typing_extensions import Unpack


def run_request(code: str, options: RunOptions) -> Request:
    if not isinstance(code, str):
        raise TypeError(f"the code must be a str, not {type(code).__name__}")
    return Request("POST /v1/run", json=_bodies.run({**options, "code": code}))


class Runs:
    def __init__(self, get_session: Callable[[], Session]) -> None:
        self._get_session = get_session

    def run(self, code: str, **options: Unpack[RunOptions]) -> RunResult:
        """Runs a program in a fresh sandbox. A program that fails gives a result too."""
        return RunResult(self._get_session().call(run_request(code, options)))

    def stream(
        self, code: str, **options: Unpack[RunOptions]
    ) -> Generator[events.Event, None, None]:
        """Like `run`, but yields the output as it comes, and then a `Result`."""
        return self._get_session().events(run_request(code, options), events.Result)

    def map(
        self,
        code: str | runtime.Source[str | Run],
        inputs: runtime.Source[str | bytes | Run] | None = None,
        *,
        concurrency: int | None = None,
        progress: bool | None = None,
        **options: Unpack[RunOptions],
    ) -> Generator[BatchItem, None, None]:
        """Runs many programs, or one program with many inputs, each from a clean state.

        A program or an input is a string, or a dict of options for that run alone. An input's
        string is its standard input. Items come in the order in which the runs end. Nothing runs
        until you iterate, and closing the iterator stops all the runs.
        """
        source: runtime.Source[object]
        if isinstance(code, str):
            if inputs is None:
                raise TypeError("one program needs inputs; for many programs, give a list")
            source = inputs
            packer = Packer({**options, "code": code}, concurrency)
        elif inputs is None:
            source = code
            packer = Packer(options, concurrency)
        else:
            raise TypeError("inputs go with one program, which must be a str")
        if isinstance(source, (str, bytes, Mapping)):
            raise TypeError(f"expected a list or an iterator, not a {type(source).__name__}")
        items = batch.run_all(self._get_session(), packer, source)
        return with_progress(items, progress, len(source) if isinstance(source, Sized) else None)


def with_progress(
    items: Generator[BatchItem, None, None], is_wanted: bool | None, total: int | None
) -> Generator[BatchItem, None, None]:
    from .._progress import Progress

    progress = Progress(is_wanted, total)
    try:
        with closing(items):
            for item in items:
                progress.count(item.ok)
                yield item
    finally:
        progress.close()


default_runs = Runs(default_session)
