# Made by generate_sync.py from _async/batch.py. Edit that file.
"""Sends a batch of any length as consecutive requests."""

from collections.abc import Generator
from contextlib import closing

from .._batching import Packer, Part
from .._request import Request
from ..errors import ConnectionFailedError, InvalidError, ProblemError, error_from
from ..results import BatchItem, RunResult
from . import runtime
from .response import Response
from .session import Session


def run_all(
    session: Session, packer: Packer, source: runtime.Source[object]
) -> Generator[BatchItem, None, None]:
    index = -1
    with closing(runtime.iterate(source)) as entries:
        for entry in entries:
            index += 1
            try:
                full_part = packer.add(index, packer.encode_run(entry))
            except InvalidError as problem:
                yield BatchItem(index, problem)
                continue
            if full_part:
                with closing(run_part(session, packer, full_part)) as items:
                    for item in items:
                        yield item
    if last_part := packer.take():
        with closing(run_part(session, packer, last_part)) as items:
            for item in items:
                yield item


def run_part(session: Session, packer: Packer, whole: Part) -> Generator[BatchItem, None, None]:
    """Halves a request that is too large, until the run at fault is alone."""
    parts = [whole]
    while parts:
        part = parts.pop()
        try:
            response = open_batch(session, packer, part)
        except ProblemError as problem:
            if problem.status != 413:
                raise
            if part is whole:
                # If the batch is refused with no runs too, its own options are at fault.
                (open_batch(session, packer, [])).close()
            if len(part) == 1:
                yield BatchItem(part[0][0], problem)
            else:
                parts += [part[len(part) // 2 :], part[: len(part) // 2]]
            continue
        with response:
            while item := next_item(response, part):
                yield item


def open_batch(session: Session, packer: Packer, part: Part) -> Response:
    return session.open_stream(Request("POST /v1/batch", content=packer.body(part)))


def next_item(response: Response, part: Part) -> BatchItem | None:
    while line := response.read_line():
        kind = line.pop("type")
        index = line.pop("index", None)
        if kind == "result":
            return BatchItem(part[index][0], RunResult(line))
        if kind == "problem":
            if index is None:
                raise error_from(line)
            return BatchItem(part[index][0], error_from(line))
        if kind == "done":
            response.read()
            return None
    raise ConnectionFailedError("the batch was cut off before its end")
