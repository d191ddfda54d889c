"""The client for asyncio. Results, events and errors are those of `spacelet`."""

from ._async.client import Client
from ._async.contexts import Cell, Context
from ._async.files import Watch
from ._async.processes import Process
from ._async.runs import default_runs as _runs
from ._async.sandbox import Sandbox

__all__ = ["Cell", "Client", "Context", "Process", "Sandbox", "Watch", "run", "stream"]

run = _runs.run
stream = _runs.stream
map = _runs.map
