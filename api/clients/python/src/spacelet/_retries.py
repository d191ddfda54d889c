"""Decides whether a failed request is sent again, and when."""

import time

from ._request import Request
from .errors import ConnectionFailedError, ProblemError

DEFAULT_RETRY_SECONDS = 30.0
MAX_FAILURES = 3
FIRST_DELAY_SECONDS = 0.25


class NotConnectedError(ConnectionFailedError):
    """No connection was made, so the server has seen nothing."""


def parse_retry_after(header: str | None) -> float | None:
    """In seconds from now. The header is a number of seconds or a date."""
    if header is None:
        return None
    if header.isdecimal():
        return float(header)
    from email.utils import parsedate_to_datetime

    try:
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    except ValueError:
        return None


class Retries:
    """The retries of one request. All begin within `seconds` of its first failure."""

    def __init__(self, request: Request, seconds: float) -> None:
        self._request = request
        self._seconds = seconds
        self._deadline: float | None = None
        self._failures = 0

    def delay_after(self, error: ProblemError | ConnectionFailedError) -> float | None:
        """How long to wait before the next attempt, or None if there is to be none."""
        import random

        if self._deadline is None:
            self._deadline = time.monotonic() + self._seconds
        delay = self._shortest_delay(error)
        left = self._deadline - time.monotonic()
        if delay is None or delay > left or not self._request.rewind():
            return None
        # Clients that were refused together should not come back together.
        return min(left, delay * (1 + random.SystemRandom().random() / 4))

    def _shortest_delay(self, error: ProblemError | ConnectionFailedError) -> float | None:
        asked = 0.0
        if isinstance(error, ProblemError):
            asked = error.retry_after or 0.0
            if error.status == 429 or error.code == "unavailable":
                # The request was refused, so nothing was done.
                return max(asked, FIRST_DELAY_SECONDS)
            is_from_gateway = not error.code and error.status in (502, 503, 504)
            is_safe = is_from_gateway and self._request.is_repeatable
        else:
            is_safe = isinstance(error, NotConnectedError) or self._request.is_repeatable
        if not is_safe or self._failures == MAX_FAILURES:
            return None
        self._failures += 1
        return max(asked, FIRST_DELAY_SECONDS * 2.0 ** (self._failures - 1))
