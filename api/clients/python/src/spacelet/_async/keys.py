"""API keys. Only a server's first key can manage them."""

from collections.abc import AsyncGenerator

from .._request import Request
from ..models import Key, NewKey
from .session import Session


class Keys:
    def __init__(self, session: Session) -> None:
        self._session = session

    async def create(
        self, name: str, *, profile: str | None = None, admin: bool | None = None
    ) -> NewKey:
        request = Request("POST /v1/keys", json={"name": name, "profile": profile, "admin": admin})
        return NewKey(await self._session.call(request))

    def list(self) -> AsyncGenerator[Key, None]:
        return self._session.pages(Request("GET /v1/keys"), Key)

    async def own(self) -> Key:
        """The client's own key, with its usage. Any key may ask."""
        return Key(await self._session.call(Request("GET /v1/key")))

    async def update(self, id: str, *, admin: bool) -> Key:
        return Key(
            await self._session.call(Request("PATCH /v1/keys/{key}", id, json={"admin": admin}))
        )

    async def rotate(self, id: str) -> NewKey:
        """Gives it a new secret. A revoked key is valid again."""
        return NewKey(await self._session.call(Request("POST /v1/keys/{key}/rotate", id)))

    async def revoke(self, id: str) -> None:
        """Ends its access, and keeps what it owns."""
        await self._session.call(Request("DELETE /v1/keys/{key}", id))

    async def purge(self, id: str) -> None:
        """Deletes it with its sandboxes, snapshots and volumes."""
        await self._session.call(Request("POST /v1/keys/{key}/purge", id))
