"""Typed views of JSON objects. Dataclasses would make the import several times slower."""

import types
import typing
from collections.abc import Callable
from typing import Any

Decoder = Callable[[Any], Any]


class Record:
    """An object from the server. Its annotations name its fields."""

    raw: dict[str, Any]
    """The object as it came, with any fields that this version doesn't know."""

    def __init__(self, raw: dict[str, Any]) -> None:
        self.raw = raw
        values = self.__dict__
        for name, decode in fields_of(self.__class__).items():
            value = raw.get(name)
            values[name] = decode(value) if decode and value is not None else value

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.raw == self.raw

    def __repr__(self) -> str:
        shown = [
            f"{name}={'...' if name in SECRET_FIELDS else shorten(repr(value))}"
            for name in fields_of(self.__class__)
            if (value := getattr(self, name)) is not None
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


SECRET_FIELDS = ("secret", "token")
MAX_SHOWN_CHARACTERS = 1000


def shorten(text: str) -> str:
    return text if len(text) <= MAX_SHOWN_CHARACTERS else text[:MAX_SHOWN_CHARACTERS] + "..."


_fields: dict[type, dict[str, Decoder | None]] = {}


def fields_of(record: type) -> dict[str, Decoder | None]:
    if record not in _fields:
        hints = typing.get_type_hints(record)
        del hints["raw"]
        _fields[record] = {name: decoder_for(hint) for name, hint in hints.items()}
    return _fields[record]


def decoder_for(hint: Any) -> Decoder | None:
    """None if the JSON value serves as it is."""
    origin = typing.get_origin(hint)
    if origin in (typing.Union, types.UnionType):
        return decoder_for(typing.get_args(hint)[0])
    if origin is list:
        decode = decoder_for(typing.get_args(hint)[0])
        return (lambda items: [decode(item) for item in items]) if decode else None
    if origin is None and issubclass(hint, (Record, dict)):
        return typing.cast(Decoder, hint)
    return None
