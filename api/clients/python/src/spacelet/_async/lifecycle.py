"""Lifecycle events, as a stream and through webhooks."""

from collections.abc import AsyncGenerator

from .._request import Request
from ..models import LifecycleEvent, NewWebhook, Webhook
from .session import Session


async def follow(
    session: Session, position: int | None, all_keys: bool
) -> AsyncGenerator[LifecycleEvent, None]:
    query = {"position": position, "all_keys": "true" if all_keys else None}
    with await session.open_stream(Request("GET /v1/events", query=query)) as response:
        while line := await response.read_line():
            yield LifecycleEvent(line)


class Webhooks:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def create(self, url: str) -> NewWebhook:
        return NewWebhook(await self._session.call(Request("POST /v1/webhooks", json={"url": url})))

    def list(self) -> AsyncGenerator[Webhook, None]:
        return self._session.pages(Request("GET /v1/webhooks"), Webhook)

    async def remove(self, id: str) -> None:
        await self._session.call(Request("DELETE /v1/webhooks/{webhook}", id))
