"""Imports modules, and logs what each one used and what it registered as it was imported."""

import builtins
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

BOOTSTRAP = vars(sys.modules["_frozen_importlib"])
CO_OPTIMIZED = 0x1


class Import:
    """One import. `module` is None if it failed."""

    def __init__(self, parent: str) -> None:
        self.module: object = None
        # The names of the modules that it imported, or tried to, in order.
        self.imports = dict.fromkeys([parent] if parent else [])
        # The names that its code uses outside functions.
        self.names: set[str] = set()
        # The environment variables that it read.
        self.variables: dict[str, str | None] = {}
        # Its calls that register exit and fork hooks. They have not been made.
        self.registrations: list[tuple[Callable[..., object], Any, Any]] = []


def names_outside_functions(code: "CodeType") -> "set[str]":
    names = set(code.co_names)
    for constant in code.co_consts:
        if type(constant) is type(code) and not constant.co_flags & CO_OPTIMIZED:
            names |= names_outside_functions(constant)
    return names


class ImportLog:
    """No other thread may run while it imports."""

    def __init__(self) -> None:
        self.imports: dict[str, Import] = {}
        self.running = [Import("")]
        self.seen = set(sys.modules)
        self.real_import = builtins.__import__
        self.real_load = BOOTSTRAP["_find_and_load_unlocked"]
        self.real_getitem = type(os.environ).__getitem__

    def run(self, names: "list[str]") -> None:
        """Imports `names`, apart from those that fail."""
        replaced: list[tuple[object, str, object]] = []

        def replace(owner: object, name: str, value: object) -> None:
            replaced.append((owner, name, getattr(owner, name)))
            setattr(owner, name, value)

        try:
            replace(builtins, "__import__", self.on_import)
            replace(sys.modules["_frozen_importlib"], "_find_and_load_unlocked", self.on_load)
            replace(type(os.environ), "__getitem__", lambda *call: self.on_variable(*call))
            for owner, name in (os, "register_at_fork"), (__import__("atexit"), "register"):
                replace(owner, name, self.deferred(getattr(owner, name)))
            for name in names:
                try:  # noqa: SIM105 - contextlib must not be imported yet
                    self.real_import(name)
                except Exception:  # A program that imports it gets the error.
                    pass
        finally:
            for target, name, value in replaced:
                setattr(target, name, value)
            self.running.clear()

    def on_import(
        self,
        name: str,
        globals: "Any" = None,
        locals: "Any" = None,
        fromlist: "Any" = (),
        level: int = 0,
    ) -> object:
        current = self.running[-1]
        caller = sys._getframe(1).f_code
        if not current.names and caller.co_name == "<module>":
            current.names = names_outside_functions(caller)
        target = BOOTSTRAP["_resolve_name"](name, globals["__package__"], level) if level else name
        if next(reversed(sys.modules)) not in self.seen:
            self.note_aliases()
        current.imports[target] = None
        module = self.real_import(name, globals, locals, fromlist, level)
        for child in fromlist or ():
            if f"{target}.{child}" in self.imports:
                current.imports[f"{target}.{child}"] = None
        return module

    def on_load(self, name: str, import_: "Callable[[str], object]") -> object:
        self.note_aliases()
        self.running[-1].imports[name] = None
        parent = name.rpartition(".")[0]
        current = self.imports[name] = Import(parent)
        if parent and parent not in sys.modules:
            import_(parent)
            if name in sys.modules:
                return sys.modules[name]
        self.seen.add(name)
        self.running.append(current)
        try:
            current.module = self.real_load(name, import_)
            return current.module
        finally:
            self.note_aliases()
            self.running.pop()

    def note_aliases(self) -> None:
        """Finds what the running import has itself put in `sys.modules`."""
        for name in sorted(sys.modules.keys() - self.seen):
            self.seen.add(name)
            self.running[-1].imports[name] = None
            self.imports[name] = Import(name.rpartition(".")[0])
            self.imports[name].module = sys.modules[name]

    def on_variable(self, environment: "Any", name: str) -> str:
        variables = self.running[-1].variables
        variables[os.fsdecode(name)] = None
        value = self.real_getitem(environment, name)
        variables[os.fsdecode(name)] = os.fsdecode(value)
        return value

    def deferred(self, register: "Callable[..., object]") -> object:
        def defer(*arguments: object, **options: object) -> object:
            if not self.running:  # A module has kept this function.
                return register(*arguments, **options)
            self.running[-1].registrations.append((register, arguments, options))
            return arguments[0] if arguments else None

        return defer
