"""Packs the runs of a batch into requests of a bounded size."""

from collections.abc import Mapping
from typing import Any

from . import _bodies
from ._request import encode, without_none
from .errors import InvalidError

MAX_RUNS = 2000
MAX_BYTES = 4 << 20
# Large defaults must not leave each run alone in its request, with the other CPUs idle.
MIN_BYTES_FOR_RUNS = 256 << 10

# Runs as JSON, each with its index in the whole batch.
Part = list[tuple[int, bytes]]


class Packer:
    def __init__(self, defaults: Mapping[str, Any], concurrency: int | None) -> None:
        body = _bodies.run(defaults)
        self._has_code = "code" in body
        settings = without_none({"defaults": body, "concurrency": concurrency})
        self._head = encode(settings).removesuffix(b"}") + b',"runs":['
        self._room = max(MAX_BYTES - len(self._head), MIN_BYTES_FOR_RUNS)
        self._part: Part = []
        self._size = 0

    def encode_run(self, item: object) -> bytes:
        """Raises `InvalidError` if the item can't be sent."""
        try:
            if isinstance(item, (str, bytes)):
                item = {"stdin" if self._has_code else "code": item}
            if not isinstance(item, Mapping):
                raise TypeError(f"a run must be a string or a dict, not {type(item).__name__}")
            return encode(_bodies.run(item))
        except (TypeError, ValueError) as error:
            raise InvalidError(str(error), 400, "invalid") from None

    def add(self, index: int, run: bytes) -> Part:
        """Returns the runs before this one if it doesn't fit with them, and otherwise none."""
        is_full = len(self._part) == MAX_RUNS or self._size + len(run) > self._room
        full_part = self.take() if is_full else []
        self._part.append((index, run))
        self._size += len(run) + 1
        return full_part

    def take(self) -> Part:
        part, self._part, self._size = self._part, [], 0
        return part

    def body(self, part: Part) -> bytes:
        return self._head + b",".join(run for _, run in part) + b"]}"
