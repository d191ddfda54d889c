"""Keeps `import pandas` from loading pyarrow, which is large and which few programs use.

While pandas is imported, it gets proxies for `pyarrow` and `pyarrow.compute`. A proxy imports the
real module when it is first used. A program's own imports get the real modules.
"""

import importlib
import importlib.util
import os
import sys
from types import ModuleType

NAMES = ("pyarrow", "pyarrow.compute")


class Proxy(ModuleType):
    def __getattr__(self, name: str) -> object:
        if self.__name__ == "pyarrow.compute" and is_deferred(self.__name__):
            # pandas only puts these functions in tables.
            return lambda *args, **options: getattr(load(self.__name__), name)(*args, **options)
        value = getattr(load(self.__name__), name)
        setattr(self, name, value)
        return value


def is_deferred(name: str) -> bool:
    return isinstance(sys.modules.get(name), Proxy)


def load(name: str) -> ModuleType:
    stop_deferring()
    return importlib.import_module(name)


def installed_version() -> str | None:
    """Reads it from the name of the package's metadata, since importlib.metadata is large too."""
    spec = importlib.util.find_spec("pyarrow")
    if spec is None or spec.origin is None:
        return None
    for name in os.listdir(os.path.dirname(os.path.dirname(spec.origin))):
        if name.startswith("pyarrow-") and name.endswith(".dist-info"):
            return name.removeprefix("pyarrow-").removesuffix(".dist-info")
    return None


def defer() -> None:
    if "pyarrow" in sys.modules or not (version := installed_version()):
        return
    package, compute = map(Proxy, NAMES)
    vars(package).update(__version__=version, compute=compute)
    sys.modules.update(zip(NAMES, (package, compute), strict=True))


def stop_deferring() -> None:
    for name in filter(is_deferred, NAMES):
        del sys.modules[name]
