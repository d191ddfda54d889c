"""Tells whether destroying a program's objects would have any effect, for the quick exit."""

import gc
import sys
from _stat import S_ISREG
from _weakref import CallableProxyType, ProxyType, ReferenceType
from io import (
    BufferedRandom,
    BufferedReader,
    BufferedWriter,
    BytesIO,
    FileIO,
    StringIO,
    TextIOWrapper,
)
from posix import fstat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

BUFFERED_TYPES = (BufferedRandom, BufferedReader, BufferedWriter)
# Each wraps the later ones.
FILE_TYPES = (TextIOWrapper, *BUFFERED_TYPES, FileIO)
# Modules, then built-in functions, whose weak reference callbacks only prune their own tables.
HARMLESS_CALLBACK_MODULES = frozenset(["_weakrefset", "importlib._bootstrap", "logging", "weakref"])
HARMLESS_BUILT_IN_CALLBACKS = frozenset(["_destroy", "clear_locals"])


def has_handlers(generator: "CodeType") -> bool:
    """Whether it has a `try` or a `with`. Each entry of the table starts with a high bit, and one
    entry is the interpreter's own."""
    return sum(byte >> 7 for byte in generator.co_exceptiontable) > 1


# For the standard classes that define `__del__`, whether it would do nothing to an object.
IS_FINISHED: "dict[str, Callable[[Any], object]]" = {
    "_asyncio.Future": lambda future: not future._log_traceback,
    "_asyncio.Task": lambda task: task.done() and not task._log_traceback,
    "_io._IOBase": lambda file: file.closed,
    "_socket.socket": lambda socket: socket.fileno() == -1,
    "asyncio.base_events.BaseEventLoop": lambda loop: loop.is_closed(),
    "builtins.async_generator": lambda generator: generator.ag_frame is None,
    "builtins.coroutine": lambda coroutine: coroutine.cr_frame is None,
    "builtins.generator": lambda generator: (
        generator.gi_frame is None or not has_handlers(generator.gi_code)
    ),
    "subprocess.Popen": lambda process: process.returncode is not None,
    "tempfile._TemporaryFileCloser": lambda closer: (
        closer.close_called and (closer.cleanup_called or not closer.delete)
    ),
    "zipfile.ZipFile": lambda archive: archive.fp is None,
}


def may_have_finalizer(kind: type) -> bool:
    # The second attribute marks a C library that ctypes has loaded.
    has_finalizer = hasattr(kind, "__del__") or hasattr(kind, "_func_flags_")
    return has_finalizer or issubclass(kind, (ReferenceType, ProxyType, CallableProxyType))


def is_safe_to_skip(value: "Any") -> bool:
    kind = type(value)
    if kind in FILE_TYPES:
        return bool(value.closed)
    if kind in (BytesIO, StringIO):
        return True
    for owner in kind.__mro__:
        if "__del__" in vars(owner):
            is_finished = IS_FINISHED.get(f"{owner.__module__}.{owner.__qualname__}")
            return bool(is_finished and is_finished(value))
    if not issubclass(kind, ReferenceType):
        return False
    callback = value.__callback__
    if isinstance(callback, type(len)):
        return callback.__name__ in HARMLESS_BUILT_IN_CALLBACKS
    return callback is None or getattr(callback, "__module__", None) in HARMLESS_CALLBACK_MODULES


def unfinished(objects: "list[object]") -> "list[Any]":
    """Those of `objects` whose destruction might have an effect."""
    risky_types = set(filter(may_have_finalizer, set(map(type, objects))))
    if not risky_types:
        return []
    return [value for value in objects if type(value) in risky_types and not is_safe_to_skip(value)]


def close_cursors() -> bool:
    """SQLite puts off closing a database while a cursor has unread rows. Returns whether all the
    cursors could be closed, which those of a closed connection can't."""
    sqlite = sys.modules["_sqlite3"]
    try:
        for value in gc.get_objects():
            if issubclass(type(value), sqlite.Cursor):
                sqlite.Cursor.close(value)
    except sqlite.ProgrammingError:
        return False
    return True


def close_all(objects: "list[Any]") -> bool:
    """Does what destroying `objects` would, if they are all plain files and SQLite connections, and
    their order doesn't matter. Returns whether they were. The caller closes the descriptors."""
    connection_type = getattr(sys.modules.get("_sqlite3"), "Connection", None)
    if not all(type(value) in (*FILE_TYPES, connection_type) for value in objects):
        return False
    # A wrapper around a standard stream has to be flushed after that stream.
    inner = {id(file.buffer) for file in objects if type(file) is TextIOWrapper}
    inner |= {id(file.raw) for file in objects if type(file) in BUFFERED_TYPES}
    if not inner <= set(map(id, objects)):
        return False
    if any(type(value) is connection_type for value in objects) and not close_cursors():
        return False
    written = [fstat(raw.fileno()) for raw in objects if type(raw) is FileIO and raw.writable()]
    if len({status.st_ino for status in written if S_ISREG(status.st_mode)}) < len(written):
        return False
    for kind in FILE_TYPES:
        for file in objects:
            if type(file) is kind and file.writable():
                file.flush()
    for connection in objects:
        if type(connection) is connection_type:
            connection.close()
    return True
