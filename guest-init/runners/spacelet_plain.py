"""For a Python context in an image without IPython: runs cells as plain Python."""

import _ast
import builtins
import linecache
import sys
from types import CodeType, ModuleType

import spacelet_rich as rich
from spacelet_channel import Channel
from spacelet_hooks import ImportHooks
from spacelet_loop import EventLoop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

CO_COROUTINE = 0x80


class PlainShell:
    def __init__(self, channel: Channel, loop: EventLoop, hooks: ImportHooks, cause: str) -> None:
        """`cause` says why IPython could not be loaded."""
        self.channel = channel
        self.loop = loop
        self.cause = cause
        self.charts = rich.Charts(self.display)
        sys.modules["__main__"] = ModuleType("__main__")
        self.namespace = vars(sys.modules["__main__"])
        self.namespace["__builtins__"] = builtins
        vars(builtins)["display"] = self.display
        hooks.add("matplotlib.pyplot", self.charts.hook_pyplot)

    def warm_up(self, load_template: "Callable[[], object]") -> None:
        """First uses import modules and fill caches."""
        load_template()
        for source in ("print(1); [1]", "1 / 0"):
            try:
                self.run(source)
            except ZeroDivisionError as error:
                rich.describe_error(error)
        del self.namespace["_"]

    def enter_working_folder(self) -> None:
        sys.path.insert(0, "")

    def display(self, *values: object, raw: bool = False) -> None:
        """Shows each value in every form that it offers. A raw one maps media types to data."""
        for value in values:
            self.channel.send("display", rich.describe_raw(value) if raw else rich.describe(value))

    def run(self, source: str) -> None:
        """Raises what the cell raises."""
        try:
            value = [self.evaluate(code) for code in self.compile(source)][-1]
        except BaseException:
            self.charts.discard()
            raise
        if self.channel.is_in_child():
            return
        if value is not None:
            self.namespace["_"] = value
            self.channel.send("value", rich.describe(value))
        self.charts.show(skipping=value)

    def compile(self, source: str) -> "list[CodeType]":
        """The cell's statements, and then its last expression if that gives it a value."""
        name = f"<cell {self.channel.number}>"
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
        flags = _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        try:
            tree: Any = compile(source, name, "exec", flags | _ast.PyCF_ONLY_AST, dont_inherit=True)
        except SyntaxError as error:
            if (error.text or "")[(error.offset or 1) - 1 :].startswith(("!", "%")):
                error.msg += f"; `!` and `%` need IPython in the template ({self.cause})"
            raise
        has_value = tree.body and isinstance(tree.body[-1], _ast.Expr)
        trees = [(tree, "exec")]
        if has_value and not source.rstrip().endswith(";"):
            trees.append((vars(_ast)["Expression"](tree.body.pop().value), "eval"))
        return [compile(tree, name, mode, flags, dont_inherit=True) for tree, mode in trees]

    def evaluate(self, code: CodeType) -> object:
        value = eval(code, self.namespace)
        return self.loop.run(value) if code.co_flags & CO_COROUTINE else value
