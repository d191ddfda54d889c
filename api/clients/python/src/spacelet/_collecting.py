"""Gathers a stream's events into a result, within the limits that the server would apply."""

from binascii import b2a_base64
from typing import Any

from . import events
from .results import CellResult, ExecResult

MAX_STREAM_BYTES = 16 << 20
MAX_DISPLAY_BYTES = 64 << 20
# What a display or a form is taken to cost beside its text, so that empty ones count too.
OVERHEAD_BYTES = 256


class Collector:
    def __init__(self) -> None:
        self._streams = {"stdout": bytearray(), "stderr": bytearray()}
        self._display_room = MAX_DISPLAY_BYTES
        self._fields: dict[str, Any] = {"truncated": False}
        self._displays: list[dict[str, str]] = []

    def add(self, event: events.Event) -> None:
        match event:
            case events.Output():
                self._add_output(self._streams[event.type], event.data)
            case events.Missed():
                self._fields["truncated"] = True
            case events.Started():
                self._fields["id"] = event.id
            case events.Began():
                self._fields["number"] = event.number
            case events.Display():
                self._add_display(event.raw["forms"])
            case events.Value():
                self._fields["value"] = event.raw["forms"]
            case events.Error():
                self._fields["error"] = contents_of(event)
            case events.Ended() | events.Finished():
                self._fields |= contents_of(event)

    def _add_output(self, stream: bytearray, data: bytes) -> None:
        room = MAX_STREAM_BYTES - len(stream)
        stream += data[:room]
        self._fields["truncated"] |= len(data) > room

    def _add_display(self, forms: dict[str, str]) -> None:
        sizes = [OVERHEAD_BYTES + len(name) + len(form) for name, form in forms.items()]
        self._display_room -= OVERHEAD_BYTES + sum(sizes)
        if self._display_room < 0:
            self._fields["truncated"] = True
        else:
            self._displays.append(forms)

    def _output(self) -> dict[str, str]:
        fields = {}
        for name, data in self._streams.items():
            try:
                fields[name] = data.decode()
            except UnicodeDecodeError:
                fields[name] = data.decode(errors="replace")
                fields[f"{name}_base64"] = b2a_base64(data, newline=False).decode()
        return fields

    def exec_result(self) -> ExecResult:
        return ExecResult(self._fields | self._output())

    def cell_result(self) -> CellResult:
        return CellResult(self._fields | self._output() | {"displays": self._displays})


def contents_of(event: events.Event) -> dict[str, Any]:
    return {name: value for name, value in event.raw.items() if name not in ("type", "position")}
