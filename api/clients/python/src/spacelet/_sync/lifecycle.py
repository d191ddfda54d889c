# Made by generate_sync.py from _async/lifecycle.py. Edit that file.
"""Lifecycle events, as a stream and through webhooks."""

from collections.abc import Generator

from .._request import Request
from ..models import LifecycleEvent, NewWebhook, Webhook
from .session import Session


def follow(
    session: Session, position: int | None, all_keys: bool
) -> Generator[LifecycleEvent, None, None]:
    query = {"position": position, "all_keys": "true" if all_keys else None}
    with session.open_stream(Request("GET /v1/events", query=query)) as response:
        while line := response.read_line():
            yield LifecycleEvent(line)


class Webhooks:
    def __init__(self, session: Session) -> None:
        self._session = session

    def create(self, url: str) -> NewWebhook:
        return NewWebhook(self._session.call(Request("POST /v1/webhooks", json={"url": url})))

    def list(self) -> Generator[Webhook, None, None]:
        return self._session.pages(Request("GET /v1/webhooks"), Webhook)

    def remove(self, id: str) -> None:
        self._session.call(Request("DELETE /v1/webhooks/{webhook}", id))
