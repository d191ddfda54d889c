"""Runs untrusted code in microVMs.

    print(spacelet.run("print(6 * 7)").stdout)

With `SPACELET_URL` and `SPACELET_API_KEY`, it is a client of that server. Without them, it starts
a private server, which ends with the program. `spacelet.aio` has the same calls for asyncio.
"""

import importlib
from typing import TYPE_CHECKING

from . import events, models, options
from ._sync.client import Client
from ._sync.contexts import Cell, Context
from ._sync.files import Watch
from ._sync.processes import Process
from ._sync.runs import default_runs as _runs
from ._sync.sandbox import Sandbox
from .errors import (
    BusyError,
    ConflictError,
    ConnectionFailedError,
    DiskFullError,
    ForbiddenError,
    InternalError,
    InvalidError,
    LostError,
    MethodNotAllowedError,
    NotFoundError,
    PausedError,
    PortClosedError,
    PrivateServerError,
    ProblemError,
    SpaceletError,
    TooLargeError,
    UnauthorizedError,
    UnavailableError,
)
from .options import Run
from .results import (
    BatchItem,
    CellError,
    CellResult,
    Denial,
    Ending,
    ExecResult,
    Forms,
    RunResult,
    RunUsage,
    Timings,
)

__version__ = "0.1.0"
# `map` is left out, so that `import *` doesn't hide the built-in one.
__all__ = [
    "BatchItem",
    "BusyError",
    "Cell",
    "CellError",
    "CellResult",
    "Client",
    "ConflictError",
    "ConnectionFailedError",
    "Context",
    "Denial",
    "DiskFullError",
    "Ending",
    "ExecResult",
    "ForbiddenError",
    "Forms",
    "InternalError",
    "InvalidError",
    "LostError",
    "MethodNotAllowedError",
    "NotFoundError",
    "PausedError",
    "PortClosedError",
    "PrivateServerError",
    "ProblemError",
    "Process",
    "Run",
    "RunResult",
    "RunUsage",
    "Sandbox",
    "SpaceletError",
    "Timings",
    "TooLargeError",
    "UnauthorizedError",
    "UnavailableError",
    "Watch",
    "events",
    "models",
    "options",
    "run",
    "stream",
]

run = _runs.run
stream = _runs.stream
map = _runs.map

if TYPE_CHECKING:
    from . import aio as aio
else:

    def __getattr__(name):
        # asyncio takes longer to import than all the rest.
        if name == "aio":
            return importlib.import_module(".aio", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
