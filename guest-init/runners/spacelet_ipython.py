"""For a Python context: runs cells in the image's IPython, 7 or later, as a Jupyter kernel does."""

import ast
import contextlib
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from types import ModuleType, SimpleNamespace, TracebackType

import IPython
import spacelet_rich as rich
import spacelet_terminal
from IPython.core.autocall import ExitAutocall
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.error import StdinNotImplementedError, UsageError
from IPython.core.interactiveshell import InteractiveShell
from spacelet_channel import Channel
from spacelet_hooks import ImportHooks
from spacelet_loop import EventLoop
from traitlets.config import Config

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

if IPython.version_info < (7,):
    raise ImportError(f"IPython {IPython.__version__} is older than 7")

INLINE_BACKEND = "module://matplotlib_inline.backend_inline"
KERNEL_MODULE = "ipykernel.zmqshell"
# Functions of asyncio that fail unless a loop is running, as one always is in Jupyter.
NEED_A_RUNNING_LOOP = ("create_task", "get_running_loop")
# `!` runs its command on a terminal, which nobody can page and which shows no colours.
TERMINAL_VARIABLES = {"TERM": "dumb", "PAGER": "cat", "GIT_PAGER": "cat"}
WARM_UP_CELLS = [
    "print(1); display({'a': [1.5]}); 'text'",
    "(lambda: 1 / 0)()",
    "%env HOME",
]


class ValueHook(DisplayHook):  # type: ignore[misc]
    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: "Any", md_dict: object = None) -> None:
        self.shell.channel.send("value", rich.describe_raw(format_dict))

    def finish_displayhook(self) -> None:
        pass


class Publisher(DisplayPublisher):  # type: ignore[misc]
    """A result can't be taken back, so an update is one more result, and clearing does nothing."""

    def publish(self, data: "Any", metadata: object = None, *_: object, **__: object) -> None:
        self._validate_data(data, metadata)
        self.shell.channel.send("display", rich.describe_raw(data))

    def clear_output(self, wait: bool = False) -> None:
        pass


class Exit(ExitAutocall):  # type: ignore[misc]
    """`exit` and `quit` end the cell, and keep the context."""

    def __call__(self, *code: object) -> None:
        raise SystemExit(*code)


class ZMQInteractiveShell(InteractiveShell):  # type: ignore[misc]
    """Libraries recognize a notebook by the name and the module of ipykernel's class."""

    __module__ = KERNEL_MODULE

    channel: Channel
    event_loop: EventLoop
    has_shown_error = False

    def init_environment(self) -> None:
        for name, value in TERMINAL_VARIABLES.items():
            os.environ.setdefault(name, value)

    def init_virtualenv(self) -> None:
        """The image's `PATH` has chosen the interpreter, and with it the packages."""

    def enable_gui(self, gui: object = None) -> None:
        """There is no screen."""

    def ask_yes_no(self, *_: object, **__: object) -> bool:
        raise StdinNotImplementedError("a cell has no standard input")

    def _tee(self, channel: str) -> "contextlib.nullcontext[None]":
        """IPython 9 would keep all that cells print in memory."""
        return contextlib.nullcontext()

    def should_run_async(self, raw_cell: str, **options: "Any") -> bool:
        if super().should_run_async(raw_cell, **options):
            return True
        return bool(self.autoawait) and needs_a_running_loop(options.get("transformed_cell") or "")

    def system(self, cmd: str) -> None:
        status = spacelet_terminal.run(self.var_expand(cmd, depth=1))
        self.user_ns["_exit_code"] = status
        if status and getattr(self, "system_raise_on_error", False):
            raise subprocess.CalledProcessError(status, cmd)

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> object:
        """IPython stops the command at an interrupt, but would go on with the rest of the cell."""
        interrupts = self.channel.interrupts
        output = super().getoutput(cmd, split=split, depth=depth + 1)
        if self.channel.interrupts != interrupts:
            raise KeyboardInterrupt
        return output

    def showtraceback(self, exc_tuple: "Any" = None, *others: object, **options: object) -> None:
        error, traceback = (exc_tuple or sys.exc_info())[1:]
        hide_own_frames(traceback)
        if self.event_loop.is_cancelling and type(error).__name__ == "CancelledError":
            exc_tuple = KeyboardInterrupt, KeyboardInterrupt().with_traceback(traceback), traceback
        super().showtraceback(exc_tuple, *others, **options)

    def _showtraceback(self, etype: type, evalue: BaseException, stb: "list[str]") -> None:
        self.has_shown_error = True
        self.channel.send("error", rich.error_fields(evalue, self.InteractiveTB.stb2text(stb)))


def hide_own_frames(traceback: "TracebackType | None") -> None:
    while traceback and (following := traceback.tb_next):
        if following.tb_frame.f_code.co_filename.startswith(rich.OWN_FOLDER):
            traceback.tb_next = following.tb_next
        else:
            traceback = following


def needs_a_running_loop(source: str) -> bool:
    """Whether the cell calls one of `NEED_A_RUNNING_LOOP` outside any function."""
    if not any(name in source for name in NEED_A_RUNNING_LOOP):
        return False
    try:
        nodes: list[ast.AST] = [ast.parse(source)]
    except (SyntaxError, ValueError):
        return False
    for node in nodes:
        is_of_asyncio = getattr(getattr(node, "value", None), "id", None) == "asyncio"
        if is_of_asyncio and getattr(node, "attr", None) in NEED_A_RUNNING_LOOP:
            return True
        if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
            nodes.extend(ast.iter_child_nodes(node))
    return False


def configuration() -> "Any":
    config = Config()
    config.HistoryManager.hist_file = ":memory:"
    config.InteractiveShell.colors = "nocolor" if IPython.version_info >= (9,) else "NoColor"
    config.InteractiveShell.display_page = True
    # Libraries look for this section too.
    config.IPKernelApp = Config()
    return config


def announce_kernel(shell: "Any", hooks: ImportHooks) -> None:
    """Adds the other signs of a notebook that libraries look for."""
    module = sys.modules[KERNEL_MODULE] = ModuleType(KERNEL_MODULE)
    vars(module)["ZMQInteractiveShell"] = ZMQInteractiveShell
    hooks.add("ipykernel", lambda package: vars(package).update(zmqshell=module))
    # No front end opens a widget's channel, so there is nothing to register.
    comm_manager = SimpleNamespace(register_target=lambda name, handler: None)
    shell.kernel = SimpleNamespace(shell=shell, comm_manager=comm_manager, get_parent=dict)


def add_json_form(formatter: "Any") -> None:
    """Lists and dicts come as JSON too."""
    original_format = formatter.format

    def format_value(value: object, include: object = None, exclude: object = None) -> "Any":
        forms, metadata = original_format(value, include=include, exclude=exclude)
        if forms and not include and not exclude:
            rich.add_json(forms, value)
        return forms, metadata

    formatter.format = format_value


class IPythonShell:
    def __init__(self, channel: Channel, loop: EventLoop, hooks: ImportHooks, folder: str) -> None:
        """IPython keeps its own files in `folder`."""
        self.channel = channel
        self.shell = shell = ZMQInteractiveShell.instance(
            config=configuration(),
            ipython_dir=folder,
            displayhook_class=ValueHook,
            display_pub_class=Publisher,
            exiter=Exit(),
        )
        shell.channel = channel
        shell.event_loop = loop
        shell.loop_runner = loop.run
        shell.loop_runner_map["asyncio"] = loop.run, True
        announce_kernel(shell, hooks)
        add_json_form(shell.display_formatter)
        shell.magics_manager.register_alias("more", "pycat")
        shell.magics_manager.register_alias("less", "pycat")
        shell.extension_manager.load_extension("storemagic")
        # `%cd` would warn that its history can't be stored.
        warnings.filterwarnings("ignore", r".*\b(dhist|bookmarks)\b.*pickleshare", UserWarning)
        hooks.add("matplotlib", self.use_inline_backend)
        if "pandas" in sys.modules:  # It was preloaded, and took this for a terminal.
            sys.modules["pandas"].set_option("display.max_columns", 20)

    def use_inline_backend(self, matplotlib: "Any") -> None:
        """Jupyter sets `MPLBACKEND` instead, which breaks the charts of child processes."""
        if os.environ.get("MPLBACKEND"):
            return
        backend = INLINE_BACKEND
        if IPython.version_info < (7, 23):  # The back end was a part of ipykernel.
            backend = self.make_own_backend()
        matplotlib.rcParams["backend"] = backend
        if "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].switch_backend(backend)

    def make_own_backend(self) -> str:
        from IPython.core.pylabtools import print_figure
        from IPython.display import display

        charts = rich.Charts(display)
        png_formatter = self.shell.display_formatter.formatters["image/png"]
        png_formatter.for_type_by_name("matplotlib.figure", "Figure", print_figure)
        self.shell.events.register("post_execute", charts.show)
        return charts.make_backend()

    def warm_up(self, load_template: "Callable[[], object]") -> None:
        """First uses import modules and fill caches. They leave nothing in the history."""
        with self.shell.builtin_trap:  # It provides `get_ipython`.
            load_template()
        for source in WARM_UP_CELLS:
            self.shell.run_cell(source)
        self.shell.displayhook.flush()
        self.shell.history_manager.output_hist_reprs.clear()
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)

    def enter_working_folder(self) -> None:
        """As in Jupyter, the user's modules come after the standard ones and before packages."""
        is_for_packages = [path.endswith(("site-packages", "dist-packages")) for path in sys.path]
        sys.path.insert([*is_for_packages, True].index(True), "")
        self.shell.starting_dir = os.getcwd()
        history = self.shell.history_manager.dir_hist
        history[:] = [type(path)(os.getcwd()) for path in history]

    def run(self, source: str) -> None:
        """Raises only an error that IPython has not reported."""
        self.shell.has_shown_error = False
        result = self.shell.run_cell(source, store_history=True)
        error = result.error_in_exec
        if error is None:
            error = result.error_before_exec
        if isinstance(error, UsageError) and not self.channel.is_in_child():
            self.channel.send("error", rich.error_fields(error, f"UsageError: {error}"))
        elif error is not None and (self.channel.is_in_child() or not self.shell.has_shown_error):
            raise error
