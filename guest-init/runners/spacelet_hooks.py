"""For a Python context: acts on libraries as cells import them."""

import os
import sys
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

ID_FILE = "/run/spacelet/id"


class ImportHooks:
    """Calls a function with a module, now or as soon as that has been imported."""

    def __init__(self) -> None:
        self.hooks: dict[str, Callable[[ModuleType], None]] = {}
        sys.meta_path.insert(0, self)

    def add(self, name: str, hook: "Callable[[ModuleType], None]") -> None:
        if name in sys.modules:
            hook(sys.modules[name])
        else:
            self.hooks[name] = hook

    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "ModuleSpec | None":
        if name not in self.hooks:
            return None
        specs = (
            finder.find_spec(name, path, target)
            for finder in sys.meta_path
            if finder is not self and hasattr(finder, "find_spec")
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
