"""A Python context: runs cells in one namespace. guest-init's `interpreter.rs` has the protocol.

Every module of the context has the prefix `spacelet_`, so that it hides none of the user's.
"""

import importlib
import os
import sys
from _signal import SIGINT, signal  # type: ignore[import-not-found]

import spacelet_rich as rich
from spacelet_channel import Channel, flush_streams
from spacelet_hooks import ImportHooks, RandomGenerators
from spacelet_loop import EventLoop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from spacelet_ipython import IPythonShell
    from spacelet_plain import PlainShell

FOLDER = os.path.dirname(__file__)
# A cell with this variable prepares the context for an adapter. It gets a namespace of its own, and
# IPython neither counts nor records it.
SETUP_VARIABLE = "SPACELET_SETUP_CELL"


def read(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def exit_status(failure: "BaseException | None") -> int:
    if isinstance(failure, SystemExit) and isinstance(failure.code or 0, int):
        return int(failure.code or 0) & 0xFF
    return int(failure is not None)


class Context:
    def __init__(self) -> None:
        self.channel = Channel()
        self.loop = EventLoop()
        self.hooks = ImportHooks()
        self.generators = RandomGenerators()
        # The shell replaces it.
        self.own_module = sys.modules["__main__"]
        self.numbers = os.dup(0)
        with open(os.devnull) as null:
            os.dup2(null.fileno(), 0)
        streams: Any = sys.stdout, sys.stderr
        for stream in streams:
            stream.reconfigure(line_buffering=True)
        sys.argv[:] = [""]
        script_folder = sys.path[0]
        self.shell = self.start_shell()
        sys.path.remove(script_folder)

    def start_shell(self) -> "IPythonShell | PlainShell":
        try:
            from spacelet_ipython import IPythonShell

            return IPythonShell(self.channel, self.loop, self.hooks, f"{FOLDER}/scratch")
        except Exception as error:  # It is missing, too old or broken.
            from spacelet_plain import PlainShell

            return PlainShell(self.channel, self.loop, self.hooks, str(error))

    def serve(self, working_folder: str) -> None:
        os.chdir(working_folder)
        self.shell.enter_working_folder()
        for name in ("random", "numpy.random"):
            self.hooks.add(name, self.generators.track)
        self.channel.open(f"{FOLDER}/reports")
        signal(SIGINT, self.channel.on_interrupt)
        # guest-init writes a number only after the last cell is done, so a read gets one line.
        while line := os.read(self.numbers, 64):
            self.run_cell(int(line))
            self.loop.run_until_readable(self.numbers)

    def run_cell(self, number: int) -> None:
        channel = self.channel
        channel.number = number
        self.generators.reseed_if_copied()
        variables = dict(
            pair.split("=", 1) for pair in read(f"{FOLDER}/variables").split("\0")[:-1]
        )
        saved_variables = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        source = read(f"{FOLDER}/cell")
        failure = None
        try:
            try:
                channel.is_running = True
                channel.send("began")
                if SETUP_VARIABLE in variables:
                    exec(source, {})
                else:
                    importlib.invalidate_caches()
                    self.shell.run(source)
            finally:
                channel.is_running = False
        except BaseException as error:
            failure = error
        if channel.is_in_child():  # The cell forked, and the child ran on to its end.
            flush_streams()
            os._exit(exit_status(failure))
        if failure is not None:
            channel.send("error", rich.describe_error(failure))
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(saved_variables)
        channel.send("done")


if __name__ == "__main__":
    working_folder = sys.argv[-1]
    Context().serve(working_folder)
