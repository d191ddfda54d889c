"""Where a server is, and the key for it."""

import re
from urllib.parse import urlsplit


class Endpoint:
    def __init__(self, name: str, key: str | None) -> None:
        if key and not re.fullmatch(r"[!-~]+", key):
            raise ValueError("the API key has a space, a line break or another unusual character")
        self.name = name
        """Its URL or its socket's path."""
        self.headers = [("Authorization", f"Bearer {key}")] if key else []
        self.address: str | tuple[str, int] = name
        self.authority = "localhost"
        self.prefix = ""
        self.tls_host: str | None = None

    @classmethod
    def from_url(cls, url: str, key: str | None) -> "Endpoint":
        parts = urlsplit(url)
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("the server's URL can't have a user, a query or a fragment")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(f"the server's URL must be like https://example.com, not {url!r}")
        endpoint = cls(url.rstrip("/"), key)
        is_tls = parts.scheme == "https"
        endpoint.address = (parts.hostname, parts.port or (443 if is_tls else 80))
        endpoint.authority = parts.netloc
        endpoint.prefix = parts.path.rstrip("/")
        endpoint.tls_host = parts.hostname if is_tls else None
        return endpoint
