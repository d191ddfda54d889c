# Made by generate_sync.py from _async/keys.py. Edit that file.
"""API keys. Only a server's first key can manage them."""

from collections.abc import Generator

from .._request import Request
from ..models import Key, NewKey
from .session import Session


class Keys:
    def __init__(self, session: Session) -> None:
        self._session = session

    def create(self, name: str, *, profile: str | None = None, admin: bool | None = None) -> NewKey:
        request = Request("POST /v1/keys", json={"name": name, "profile": profile, "admin": admin})
        return NewKey(self._session.call(request))

    def list(self) -> Generator[Key, None, None]:
        return self._session.pages(Request("GET /v1/keys"), Key)

    def own(self) -> Key:
        """The client's own key, with its usage. Any key may ask."""
        return Key(self._session.call(Request("GET /v1/key")))

    def update(self, id: str, *, admin: bool) -> Key:
        return Key(self._session.call(Request("PATCH /v1/keys/{key}", id, json={"admin": admin})))

    def rotate(self, id: str) -> NewKey:
        """Gives it a new secret. A revoked key is valid again."""
        return NewKey(self._session.call(Request("POST /v1/keys/{key}/rotate", id)))

    def revoke(self, id: str) -> None:
        """Ends its access, and keeps what it owns."""
        self._session.call(Request("DELETE /v1/keys/{key}", id))

    def purge(self, id: str) -> None:
        """Deletes it with its sandboxes, snapshots and volumes."""
        self._session.call(Request("POST /v1/keys/{key}/purge", id))
