# Made by generate_sync.py from _async/templates.py. Edit that file.
"""Templates, and their builds."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING

from .. import _bodies
from .._request import Request
from ..events import Built, Event
from ..models import Build, BuiltTemplate, Template
from ..options import BuildOptions
from .session import Session

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Templates:
    def __init__(self, session: Session) -> None:
        self._session = session

    def list(self) -> Generator[Template, None, None]:
        return self._session.pages(Request("GET /v1/templates"), Template)

    def build(self, name: str, **options: Unpack[BuildOptions]) -> BuiltTemplate:
        """Waits for the build, which goes on if the call is interrupted."""
        request = Request("PUT /v1/templates/{template}", name, json=_bodies.build(options))
        return BuiltTemplate(self._session.call(request))

    def share(self, name: str, keys: Sequence[str]) -> Template:
        """Sets the ids of the other keys that may use it. `*` stands for all."""
        request = Request("PATCH /v1/templates/{template}", name, json={"shared_with": keys})
        return Template(self._session.call(request))

    def remove(self, name: str) -> None:
        self._session.call(Request("DELETE /v1/templates/{template}", name))


class Builds:
    def __init__(self, session: Session) -> None:
        self._session = session

    def start(self, template: str, **options: Unpack[BuildOptions]) -> Build:
        body = _bodies.build(options)
        request = Request("POST /v1/templates/{template}/builds", template, json=body)
        return Build(self._session.call(request))

    def list(self) -> Generator[Build, None, None]:
        return self._session.pages(Request("GET /v1/builds"), Build)

    def get(self, id: str) -> Build:
        return Build(self._session.call(Request("GET /v1/builds/{build}", id)))

    def events(self, id: str, position: int | None = None) -> Generator[Event, None, None]:
        """Yields each `Log` line, and then `Built`. It raises if the build fails."""
        request = Request("GET /v1/builds/{build}/events", id, query={"position": position})
        return self._session.events(request, Built)

    def cancel(self, id: str) -> Build:
        """Returns when the build has ended, which may be in success."""
        return Build(self._session.call(Request("DELETE /v1/builds/{build}", id)))
