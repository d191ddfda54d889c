"""A Python context: runs cells in one namespace. guest-init's `interpreter.rs` has the protocol.

Only what every cell needs is imported here, so that the first result comes soon.
"""

import _ast
import _thread
import builtins
import importlib
import linecache
import os
import sys
from _signal import SIGINT, signal  # type: ignore[import-not-found]
from types import CodeType, ModuleType

import spacelet_rich as rich

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from collections.abc import Callable, Coroutine
    from importlib.machinery import ModuleSpec
    from typing import Any

FOLDER, WORKING_FOLDER = sys.argv[1:]
ID_FILE = "/run/spacelet/id"
CO_COROUTINE = 0x80


def read(path: str) -> str:
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


class Channel:
    """Writes reports, and defers an interrupt so that it stops the cell and never a report."""

    def __init__(self) -> None:
        self.reports = os.open(f"{FOLDER}/reports", os.O_WRONLY)
        self.lock = _thread.allocate_lock()
        self.pid = os.getpid()
        self.main_thread = _thread.get_ident()
        self.number = 0
        self.is_running = self.is_sending = self.is_interrupted = False

    def on_interrupt(self, *_: object) -> None:
        self.is_interrupted = self.is_sending
        if self.is_running and not self.is_sending:
            raise KeyboardInterrupt

    def send(self, kind: str, fields: "dict[str, bytes] | None" = None) -> None:
        for stream in (sys.stdout, sys.stderr):
            try:  # noqa: SIM105
                stream.flush()
            except Exception:  # The cell may have closed or replaced it.
                pass
        body = b"".join(
            b"%d %b\n%b" % (len(value), name.encode(), value)
            for name, value in (fields or {}).items()
        )
        is_main = _thread.get_ident() == self.main_thread
        with self.lock:
            self.is_sending = is_main
            try:
                rest = memoryview(f"{kind} {self.number} {len(body)}\n".encode() + body)
                while rest:
                    rest = rest[os.write(self.reports, rest) :]
            finally:
                self.is_sending = False
        if is_main and self.is_interrupted:
            self.on_interrupt()

    def display(self, *values: object, raw: bool = False) -> None:
        """Shows each value in every form that it offers. A raw one maps media types to data."""
        for value in values:
            if os.getpid() == self.pid:
                self.send("display", rich.describe_raw(value) if raw else rich.describe(value))
            else:
                print(repr(value))


class ImportHooks:
    """Calls a function with a module, now or as soon as that has been imported."""

    def __init__(self, hooks: "dict[str, Callable[[ModuleType], None]]") -> None:
        self.hooks = hooks
        for name in hooks.keys() & sys.modules.keys():
            hooks.pop(name)(sys.modules[name])
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        if name not in self.hooks:
            return None
        specs = (
            finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self
        )
        spec = next(filter(None, specs), None)
        loader: Any = spec and spec.loader
        if hasattr(loader, "path"):  # A loader with a path serves this module alone.

            def execute(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                self.hooks.pop(name, id)(module)

            loader.exec_module = execute
        return spec


class RandomGenerators:
    """Keeps copies of a sandbox from drawing the same numbers, unless the user chose a seed."""

    def __init__(self) -> None:
        self.unseeded: dict[ModuleType, Callable[[], None]] = {}
        self.copied_at = 0

    def track(self, module: ModuleType) -> None:
        def detect_seeding(function: "Callable[..., object]") -> "Callable[..., object]":
            def seed(*args: object, **options: object) -> object:
                if any(value is not None for value in (*args, *options.values())):
                    self.unseeded.pop(module, None)
                return function(*args, **options)

            return seed

        if hasattr(module, "getrandbits") or hasattr(module, "RandomState"):
            self.unseeded[module] = module.seed
            for name in {"seed", "setstate", "set_state"} & vars(module).keys():
                setattr(module, name, detect_seeding(getattr(module, name)))

    def reseed_if_copied(self) -> None:
        # A resume keeps the id, but writes it again.
        copied_at = os.stat(ID_FILE).st_mtime_ns if os.path.exists(ID_FILE) else 0
        if copied_at != self.copied_at:
            self.copied_at = copied_at
            for seed in self.unseeded.values():
                seed()


def shell(command: str) -> None:
    import subprocess

    subprocess.run(command, shell=True, executable=os.environ.get("SHELL"), check=False)
    importlib.invalidate_caches()


def parse(source: str, name: str) -> "Any":
    """Treats a line with a syntax error as a shell command if it starts with `!` or `%pip`."""
    lines = source.split("\n")
    flags = _ast.PyCF_ONLY_AST | _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    while True:
        try:
            return compile("\n".join(lines), name, "exec", flags, dont_inherit=True)
        except SyntaxError as error:
            index = min(error.lineno or 1, len(lines)) - 1
            text = lines[index].lstrip()
            indent = lines[index].removesuffix(text)
            if text.startswith(("!", "%pip ")):
                lines[index] = f"{indent}__shell__({text[1:]!r})"
            elif text.startswith("%matplotlib"):
                lines[index] = f"{indent}pass"
            else:
                raise


class Context:
    def __init__(self) -> None:
        self.channel = Channel()
        self.generators = RandomGenerators()
        self.charts = rich.Charts(self.channel.display)
        self.loop: AbstractEventLoop | None = None
        self.own_module = sys.modules["__main__"]
        sys.modules["__main__"] = ModuleType("__main__")
        self.namespace = vars(sys.modules["__main__"])
        self.namespace["__builtins__"] = builtins
        vars(builtins).update(display=self.channel.display, __shell__=shell)
        track = self.generators.track
        ImportHooks(
            {"matplotlib.pyplot": self.charts.hook_pyplot, "random": track, "numpy.random": track}
        )
        signal(SIGINT, self.channel.on_interrupt)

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
                self.run(source, f"<cell {number}>")
            finally:
                channel.is_running = False
        except BaseException as error:
            failure = error
        if os.getpid() != channel.pid:  # The cell forked, and the child ran on to its end.
            os._exit(failure is not None)
        if failure is not None:
            self.charts.discard()
            channel.send("error", rich.describe_error(failure, FOLDER))
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(saved_variables)
        channel.send("done")

    def run(self, source: str, name: str) -> None:
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        importlib.invalidate_caches()
        tree = parse(source, name)
        has_value = tree.body and isinstance(tree.body[-1], _ast.Expr)
        trees = [(tree, "exec")]
        if has_value and not source.rstrip().endswith(";"):
            trees.append((vars(_ast)["Expression"](tree.body.pop().value), "eval"))
        flags = _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        codes = [compile(tree, name, mode, flags, dont_inherit=True) for tree, mode in trees]
        value = [self.evaluate(code) for code in codes][-1]
        if os.getpid() != self.channel.pid:
            return
        if value is not None:
            self.namespace["_"] = value
            self.channel.send("value", rich.describe(value))
        self.charts.show(skipping=value)

    def evaluate(self, code: CodeType) -> object:
        value = eval(code, self.namespace)
        return self.run_coroutine(value) if code.co_flags & CO_COROUTINE else value

    def run_coroutine(self, coroutine: "Coroutine[object, object, object]") -> object:
        """One loop serves all cells, so tasks and connections last between them."""
        import asyncio

        if self.loop is None or self.loop.is_closed():
            self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        task = self.loop.create_task(coroutine)
        try:
            return self.loop.run_until_complete(task)
        finally:
            if task.cancel():
                self.loop.run_until_complete(asyncio.wait([task]))


def main() -> None:
    numbers = os.fdopen(os.dup(0))
    with open(os.devnull) as null:
        os.dup2(null.fileno(), 0)
    stdout: Any = sys.stdout
    stdout.reconfigure(line_buffering=True)
    os.chdir(WORKING_FOLDER)
    sys.path[0] = ""
    sys.argv[:] = [""]
    context = Context()
    for line in numbers:
        context.run_cell(int(line))


main()
