# Made by generate_sync.py from _async/client.py. Edit that file.
"""All of one server's API."""

from __future__ import annotations

import os
from collections.abc import Generator
from typing import TYPE_CHECKING

from .._retries import DEFAULT_RETRY_SECONDS
from ..models import LifecycleEvent
from .admin import AllSandboxes
from .keys import Keys
from .lifecycle import Webhooks, follow
from .runs import Runs
from .sandbox import Sandboxes
from .session import Session
from .snapshots import Snapshots
from .templates import Builds, Templates
from .volumes import Volumes

if TYPE_CHECKING:
    from ssl import SSLContext


class Client(Runs):
    """`url` and `api_key` default to `SPACELET_URL` and `SPACELET_API_KEY`.

    With no URL, it uses the program's private server. Retries of a request begin within
    `retry_seconds` of its first failure, and 0 turns them off. `tls` replaces the system's trust.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        retry_seconds: float = DEFAULT_RETRY_SECONDS,
        tls: SSLContext | None = None,
    ) -> None:
        url = url or os.environ.get("SPACELET_URL")
        if api_key and not url:
            raise ValueError("an API key needs its server: give url, or set SPACELET_URL")
        key = os.environ.get("SPACELET_API_KEY") if api_key is None else api_key
        session = Session(url, key, retry_seconds, tls)
        super().__init__(lambda: session)
        self.sandboxes = Sandboxes(session)
        self.snapshots = Snapshots(session)
        self.templates = Templates(session)
        self.builds = Builds(session)
        self.volumes = Volumes(session)
        self.keys = Keys(session)
        self.all_sandboxes = AllSandboxes(session)
        self.webhooks = Webhooks(session)

    def events(
        self, position: int | None = None, *, all_keys: bool = False
    ) -> Generator[LifecycleEvent, None, None]:
        """The changes in sandboxes' lives after `position`, or else from the first iteration on."""
        return follow(self._get_session(), position, all_keys)

    def close(self) -> None:
        """Closes its idle connections. Its sandboxes go on."""
        self._get_session().close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
