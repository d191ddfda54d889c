"""What the client raises. A program that fails is a result, and raises nothing."""

from collections.abc import Mapping
from typing import Any


class SpaceletError(Exception):
    """The base of all the errors here."""


class ConnectionFailedError(SpaceletError):
    """The server can't be reached, or its response broke off."""


class PrivateServerError(SpaceletError):
    """The private server can't start, or has ended."""


class ProblemError(SpaceletError):
    """The server refused a request. Each known `code` has a subclass."""

    def __init__(
        self, detail: str, status: int, code: str, retry_after: float | None = None
    ) -> None:
        super().__init__(detail, status, code, retry_after)
        self.detail = detail
        self.status = status
        self.code = code
        """Empty if the response came from something else, such as a proxy."""
        self.retry_after = retry_after
        """In seconds."""

    def __str__(self) -> str:
        return self.detail


class InvalidError(ProblemError):
    """The request is invalid, or the guest can't carry it out."""


class UnauthorizedError(ProblemError):
    """The key is missing or wrong."""


class ForbiddenError(ProblemError):
    """The key, or the guest's user, lacks permission."""


class NotFoundError(ProblemError):
    """The resource doesn't exist, or belongs to another key."""


class MethodNotAllowedError(ProblemError):
    """The path doesn't support the method."""


class ConflictError(ProblemError):
    """The request conflicts with the current state."""


class PausedError(ProblemError):
    """The sandbox is paused."""


class DiskFullError(ProblemError):
    """The sandbox's disk or the volume has no room."""


class LostError(ProblemError):
    """The sandbox's guest has ended."""


class TooLargeError(ProblemError):
    """The request is over the server's limit."""


class BusyError(ProblemError):
    """A limit or a quota is reached."""


class InternalError(ProblemError):
    """The server failed."""


class PortClosedError(ProblemError):
    """Nothing answers on that port of the guest."""


class UnavailableError(ProblemError):
    """The server is starting or stopping, or part of its cluster is away."""


ERRORS_BY_CODE: dict[str, type[ProblemError]] = {
    "busy": BusyError,
    "conflict": ConflictError,
    "disk_full": DiskFullError,
    "forbidden": ForbiddenError,
    "internal": InternalError,
    "invalid": InvalidError,
    "lost": LostError,
    "method_not_allowed": MethodNotAllowedError,
    "not_found": NotFoundError,
    "paused": PausedError,
    "port_closed": PortClosedError,
    "too_large": TooLargeError,
    "unauthorized": UnauthorizedError,
    "unavailable": UnavailableError,
}


def error_from(problem: Mapping[str, Any], retry_after: float | None = None) -> ProblemError:
    """The exception for a problem document."""
    code = problem["code"]
    kind = ERRORS_BY_CODE.get(code, ProblemError)
    return kind(problem["detail"], problem["status"], code, retry_after)
