"""Hidden modules: standard modules that are imported before the snapshot, and kept out of sight.

When a program imports one, it enters `sys.modules` with all that its import would have loaded.
That happens only if a real import would find the same files, and see the same modules, attributes
and environment variables. Otherwise the real import runs.

The hook is the call by which importlib locks a module's name, just before it looks in `sys.modules`
for the last time. So `sys.meta_path` is as usual, and no frame of ours is below a real import.
"""

import _imp
import _thread
import builtins
import os
import sys
import time
from _frozen_importlib_external import FileFinder, PathFinder

from spacelet_import_log import BOOTSTRAP, Import, ImportLog

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# This file relies on one version's importlib and standard modules. In earlier versions, some C
# modules can't be imported afresh.
VERSION = (3, 13)
SUFFIXES = ("", ".py", ".pyc", *_imp.extension_suffixes())


class WouldDiffer(Exception):
    """A real import might not give the hidden module."""


def change_stamp(path: str) -> "tuple[int, int] | None":
    """The root disk is an overlay, so a folder's stamp changes with the first write to any of its
    files too."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def renew(name: str, module: "Any") -> None:
    """Redoes the part of a module's import that uses randomness, the time or its zone."""
    if name == "random":
        module.seed()
    elif name == "_strptime":
        time.tzset()
    elif name == "logging":
        module._startTime = time.time_ns()


class Hidden:
    """A hidden module, or an import that failed."""

    def __init__(self, name: str, logged: Import) -> None:
        self.parent = name.rpartition(".")[0]
        # Each imported module, with the attributes that this one may have read, and their values.
        self.imports = tuple(used_attributes(other, logged.names) for other in logged.imports)
        self.variables = tuple(logged.variables.items())
        self.registrations = tuple(logged.registrations)
        paths = getattr(logged.module, "__dict__", {}).get("__path__")
        self.folder: str | None = paths[0] if paths else None
        # Whether it was taken out of its package's attributes.
        self.is_detached = False
        # The loggers that it made, which `logging` does not list while it is hidden.
        self.loggers: tuple[Any, ...] = ()


def used_attributes(name: str, used: "set[str]") -> "tuple[str, tuple[str, ...], list[object]]":
    attributes = getattr(sys.modules.get(name), "__dict__", {})
    keys = tuple(
        key
        for key in attributes.keys() & used
        if not key.startswith("__") and type(attributes[key]) is not type(sys)
    )
    return name, keys, [attributes[key] for key in keys]


class HiddenModules:
    def __init__(self, names: "list[str]") -> None:
        """Imports and hides those of `names` that are not loaded yet. Call it once."""
        self.hidden: dict[str, Hidden] = {}
        self.spent: list[Hidden] = []
        self.real_lock = BOOTSTRAP.get("_ModuleLockManager")
        log = ImportLog() if sys.version_info[:2] == VERSION else None
        if log and names and not _thread._count():
            log.run(names)
            self.hidden = {name: Hidden(name, logged) for name, logged in log.imports.items()}
        # Every module that a hidden one may refer to.
        self.modules = dict(sys.modules)
        del self.modules["__main__"]
        # A frozen cycle, which keeps the teardown from freeing the modules until `release`.
        self.cycle = self
        if self.hidden:
            self.note_import_system()
            self.hide()
            self.hide_loggers()
            BOOTSTRAP["_ModuleLockManager"] = self.lock_module

    def release(self) -> None:
        """Drops every module, so that the interpreter's teardown frees them in its usual order."""
        if self.hidden:
            BOOTSTRAP["_ModuleLockManager"] = self.real_lock
        for name in self.hidden.keys() - {"linecache"}:  # The runner may have shown that one.
            attributes = getattr(self.modules.get(name), "__dict__", {})
            # C modules keep some alive, and these would in turn keep the program's objects alive.
            if getattr(attributes.get("__spec__"), "name", None) == name:
                attributes.update(dict.fromkeys(attributes))
        self.hidden = {}
        self.spent = []
        self.modules = {}

    def note_import_system(self) -> None:
        self.owner = os.getpid(), _thread.get_ident()
        self.hooks = builtins.__import__, sys.meta_path[:], sys.path_hooks[:]
        self.path = sys.path[:]
        # Each name that a file or a folder would need to take the place of a hidden module.
        self.stems = {
            stem + suffix: stem
            for stem in {"__init__", *(name.rpartition(".")[2] for name in self.hidden)}
            for suffix in SUFFIXES
        }
        parents = {hidden.parent for hidden in self.hidden.values()}
        packages = [
            folder
            for name in self.modules.keys() & {*self.hidden, *parents}
            for folder in getattr(self.modules[name], "__dict__", {}).get("__path__", ())
        ]
        self.stamps = {folder: change_stamp(folder) for folder in self.path + packages}
        self.listings = {folder: self.list_modules(folder) for folder in self.stamps}

    def list_modules(self, folder: str) -> "dict[str, object]":
        """The entries of `folder` that bear on hidden modules, with a stamp for each file."""
        try:
            entries = self.stems.keys() & os.listdir(folder)
        except FileNotFoundError:
            return {}
        except OSError:
            return {"": change_stamp(folder)}
        return {entry: "." in entry and change_stamp(f"{folder}/{entry}") for entry in entries}

    def hide(self) -> None:
        for name in self.hidden:
            sys.modules.pop(name, None)
        loaded_with: dict[str, dict[str, None]] = {}
        for name, hidden in self.hidden.items():
            attributes = getattr(self.modules.get(hidden.parent), "__dict__", {})
            child = name.rpartition(".")[2]
            if name in self.modules and attributes.get(child) is self.modules[name]:
                if hidden.parent in self.hidden and hidden.parent not in loaded_with:
                    self.plan(hidden.parent, loaded_with.setdefault(hidden.parent, {}))
                if name not in loaded_with.get(hidden.parent, ()):
                    hidden.is_detached = True
                    del attributes[child]

    def hide_loggers(self) -> None:
        if "logging" not in self.hidden:
            return
        logging = self.modules["logging"]
        unclaimed = logging.root.manager.loggerDict
        for name, module in self.modules.items():
            if name in self.hidden and "logging" in (
                other[0] for other in self.hidden[name].imports
            ):
                self.hidden[name].loggers = tuple(
                    unclaimed.pop(value.name)
                    for value in vars(module).values()
                    if type(value) is logging.Logger and value.name in unclaimed
                )
        unclaimed.clear()

    def lock_module(self, name: str) -> object:
        if name in self.hidden and name in self.modules and name not in sys.modules:
            # This keeps other threads from starting an import.
            _imp.acquire_lock()
            try:
                self.reveal(name)
            finally:
                _imp.release_lock()
        return self.real_lock(name)  # type: ignore[misc]

    def reveal(self, name: str) -> None:
        planned: dict[str, None] = {}
        try:
            self.plan(name, planned)
            self.check_import_system(planned)
        except Exception:  # The program may have put anything in `sys`.
            return
        revealed = {name: self.modules[name] for name in planned if name in self.modules}
        for name, module in revealed.items():
            hidden = self.hidden.pop(name)
            renew(name, module)
            for register, arguments, options in hidden.registrations:
                register(*arguments, **options)
            for logger in hidden.loggers:
                logger.manager.loggerDict[logger.name] = logger
                logger.manager._fixupParents(logger)
            if hidden.is_detached:
                setattr(self.modules[hidden.parent], name.rpartition(".")[2], module)
            # Freeing it would write to more of the snapshot's pages.
            self.spent.append(hidden)
        sys.modules.update(revealed)

    def plan(self, name: str, planned: "dict[str, None]") -> None:
        """Adds what importing `name` would load to `planned`, in the order of `sys.modules`."""
        hidden = self.hidden[name]
        loaded = sys.modules
        parent = hidden.parent
        if parent in self.hidden and parent not in loaded and parent not in planned:
            self.plan(parent, planned)
            if name in planned:
                return
        planned[name] = None
        for other, keys, values in hidden.imports:
            if other in planned:
                continue
            if other in self.hidden and other not in loaded:
                self.plan(other, planned)
                continue
            module = loaded.get(other)
            if module is not self.modules.get(other):
                raise WouldDiffer
            if keys and list(map(vars(module).get, keys)) != values:
                raise WouldDiffer
        for variable, value in hidden.variables:
            if os.environ.get(variable) != value:
                raise WouldDiffer
        for logger in hidden.loggers:
            is_usual_class = self.modules["logging"].getLoggerClass() is type(logger)
            if logger.name in logger.manager.loggerDict or not is_usual_class:
                raise WouldDiffer
        planned[name] = planned.pop(name)

    def check_import_system(self, planned: "dict[str, None]") -> None:
        if (
            # `threading` notes the thread that imports it.
            (os.getpid(), _thread.get_ident()) != self.owner
            or (builtins.__import__, sys.meta_path, sys.path_hooks) != self.hooks
            or not planned.keys().isdisjoint(BOOTSTRAP["_module_locks"])
        ):
            raise WouldDiffer
        known = []
        for folder in sys.path:
            if folder in self.path:
                known.append(folder)
                self.check_unchanged(folder)
            else:
                self.check_shadows_none(folder, planned)
        if known != self.path:
            raise WouldDiffer
        for name in planned:
            hidden = self.hidden[name]
            if hidden.folder:
                self.check_unchanged(hidden.folder)
            if hidden.parent and hidden.parent not in planned:
                (folder,) = sys.modules[hidden.parent].__path__
                self.check_unchanged(folder)

    def check_unchanged(self, folder: str) -> None:
        stamp = change_stamp(folder)
        if stamp != self.stamps[folder]:
            if self.list_modules(folder) != self.listings[folder]:
                raise WouldDiffer
            self.stamps[folder] = stamp

    def check_shadows_none(self, folder: str, planned: "dict[str, None]") -> None:
        """Uses importlib's own listing of `folder`, as a real import would."""
        finder: Any = PathFinder._path_importer_cache(folder)  # type: ignore[attr-defined]
        if finder is None:
            return
        if type(finder) is not FileFinder:
            raise WouldDiffer
        finder.find_spec("-")  # Renews the listing.
        for entry in self.stems.keys() & vars(finder)["_path_cache"]:
            if self.stems[entry] in planned:
                raise WouldDiffer
