"""Sends a batch of any length as consecutive requests."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from .._batching import Packer, Part
from .._request import Request
from ..errors import ConnectionFailedError, InvalidError, ProblemError, error_from
from ..results import BatchItem, RunResult
from . import runtime
from .response import Response
from .session import Session


async def run_all(
    session: Session, packer: Packer, source: runtime.Source[object]
) -> AsyncGenerator[BatchItem, None]:
    index = -1
    async with aclosing(runtime.iterate(source)) as entries:
        async for entry in entries:
            index += 1
            try:
                full_part = packer.add(index, packer.encode_run(entry))
            except InvalidError as problem:
                yield BatchItem(index, problem)
                continue
            if full_part:
                async with aclosing(run_part(session, packer, full_part)) as items:
                    async for item in items:
                        yield item
    if last_part := packer.take():
        async with aclosing(run_part(session, packer, last_part)) as items:
            async for item in items:
                yield item


async def run_part(
    session: Session, packer: Packer, whole: Part
) -> AsyncGenerator[BatchItem, None]:
    """Halves a request that is too large, until the run at fault is alone."""
    parts = [whole]
    while parts:
        part = parts.pop()
        try:
            response = await open_batch(session, packer, part)
        except ProblemError as problem:
            if problem.status != 413:
                raise
            if part is whole:
                # If the batch is refused with no runs too, its own options are at fault.
                (await open_batch(session, packer, [])).close()
            if len(part) == 1:
                yield BatchItem(part[0][0], problem)
            else:
                parts += [part[len(part) // 2 :], part[: len(part) // 2]]
            continue
        with response:
            while item := await next_item(response, part):
                yield item


async def open_batch(session: Session, packer: Packer, part: Part) -> Response:
    return await session.open_stream(Request("POST /v1/batch", content=packer.body(part)))


async def next_item(response: Response, part: Part) -> BatchItem | None:
    while line := await response.read_line():
        kind = line.pop("type")
        index = line.pop("index", None)
        if kind == "result":
            return BatchItem(part[index][0], RunResult(line))
        if kind == "problem":
            if index is None:
                raise error_from(line)
            return BatchItem(part[index][0], error_from(line))
        if kind == "done":
            await response.read()
            return None
    raise ConnectionFailedError("the batch was cut off before its end")
