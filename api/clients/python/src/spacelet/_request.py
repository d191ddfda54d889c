"""Describes a request, apart from how it is sent."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import IO, Any
from urllib.parse import quote, urlencode

Content = str | bytes | bytearray | memoryview | IO[bytes]


def to_json_type(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Iterable) and not isinstance(value, (bytes, bytearray, memoryview)):
        return list(value)
    raise TypeError(f"a value of the type {type(value).__name__} can't be sent here")


ENCODER = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=to_json_type
)


def encode(value: object) -> bytes:
    return ENCODER.encode(value).encode()


def path_segment(value: str | int) -> str:
    if value in ("", ".", "..") or not isinstance(value, (str, int)):
        raise ValueError(f"{value!r} is not a name or an id")
    return quote(str(value), safe="")


def without_none(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


class Request:
    """`route` is a method and a path as in docs/openapi.json, and `ids` fill the path's gaps."""

    def __init__(
        self,
        route: str,
        *ids: str | int,
        query: Mapping[str, Any] | None = None,
        json: Mapping[str, Any] | None = None,
        content: Content | None = None,
        idempotent: bool = False,
    ) -> None:
        self.method, _, self.path = route.partition(" ")
        if ids:
            segments = map(path_segment, ids)
            self.path = re.sub(r"\{\w+\}", lambda _: next(segments), self.path)
        self.query = without_none(query) if query else {}
        self.headers: dict[str, str] = {}
        self.body: bytes | IO[bytes] | None = None
        if json is not None:
            self.headers["Content-Type"] = "application/json"
            self.body = encode(without_none(json))
        elif isinstance(content, str):
            self.body = content.encode()
        elif isinstance(content, (bytes, bytearray, memoryview)):
            self.body = bytes(content)
        elif content is None or hasattr(content, "read"):
            self.body = content
        else:
            raise TypeError(f"expected str, bytes or a binary file, not {type(content).__name__}")
        if idempotent:
            self.headers["Idempotency-Key"] = os.urandom(16).hex()
        self.is_repeatable = idempotent or self.method == "GET"
        """Whether it may be sent again when its fate is unknown."""
        self.is_for_guest = False
        self._file_start: int | None = None
        if not isinstance(self.body, bytes | None) and getattr(self.body, "seekable", bool)():
            self._file_start = self.body.tell()

    def target(self) -> str:
        return f"{self.path}?{urlencode(self.query, quote_via=quote)}" if self.query else self.path

    def rewind(self) -> bool:
        """Prepares the body to be sent again, if that is possible."""
        if isinstance(self.body, bytes | None):
            return True
        if self._file_start is None:
            return False
        self.body.seek(self._file_start)
        return True
