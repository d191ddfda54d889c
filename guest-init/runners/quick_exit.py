"""Skips the interpreter's teardown after a program has finished, if that has no visible effect.

Teardown costs far more than a short program. So the last `atexit` hook flushes the standard streams
and writes to the exit FIFO. guest-init then reports status 0, and kills the process later. In any
doubtful case the interpreter exits as usual.

Objects from before the snapshot are frozen, so that the collector lists only the program's own.
"""

import _thread
import atexit
import gc
import sys
from _signal import SIG_BLOCK, pause, pthread_sigmask, valid_signals  # type: ignore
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
from posix import O_WRONLY, closerange, getpid, write
from posix import open as open_descriptor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FILE_TYPES = (BufferedRandom, BufferedReader, BufferedWriter, FileIO, TextIOWrapper)
GENERATOR = type(letter for letter in "")
# C modules that have nothing to do at the end of the process.
STATELESS_MODULES = frozenset(
    """_ast _asyncio _bisect _blake2 _bz2 _collections _contextvars _csv _datetime _decimal
    _elementtree _functools _hashlib _heapq _json _locale _lzma _md5 _opcode _operator _pickle
    _posixsubprocess _queue _random _sha1 _sha2 _sha3 _socket _sre _ssl _statistics _string _struct
    _suggestions _sysconfig _tokenize _typing _uuid _zoneinfo array atexit binascii cmath errno
    fcntl gc grp itertools math pwd pyexpat resource select termios unicodedata zlib""".split()  # noqa: SIM905
)
# Modules, then built-in functions, whose weak reference callbacks only prune their own tables.
HARMLESS_CALLBACK_MODULES = frozenset(["_weakrefset", "importlib._bootstrap", "logging", "weakref"])
HARMLESS_BUILT_IN_CALLBACKS = frozenset(["_destroy", "clear_locals"])
# Listing more objects than this could take memory that the program has left no room for.
MAX_BLOCKS = 1_000_000
SIGNALS = tuple(valid_signals())


def any_runs_finalizer(objects: "list[object]") -> bool:
    """Whether destroying any of `objects` would run code."""
    risky_types = set(filter(may_have_finalizer, set(map(type, objects))))
    return bool(risky_types) and not all(
        is_safe_to_skip(value) for value in objects if type(value) in risky_types
    )


def may_have_finalizer(kind: type) -> bool:
    # The second attribute marks a C library that ctypes has loaded.
    has_finalizer = hasattr(kind, "__del__") or hasattr(kind, "_func_flags_")
    return has_finalizer or issubclass(kind, (ReferenceType, ProxyType, CallableProxyType))


def is_safe_to_skip(value: "Any") -> bool:
    kind = type(value)
    if kind in FILE_TYPES:
        return bool(value.closed)
    if kind is GENERATOR:
        return value.gi_frame is None
    if not issubclass(kind, ReferenceType) or hasattr(kind, "__del__"):
        return kind in (BytesIO, StringIO)
    callback = value.__callback__
    if isinstance(callback, type(len)):
        return callback.__name__ in HARMLESS_BUILT_IN_CALLBACKS
    return callback is None or getattr(callback, "__module__", None) in HARMLESS_CALLBACK_MODULES


def needs_no_teardown(module: object) -> bool:
    spec = getattr(module, "__spec__", None)
    if spec is None or spec.name in STATELESS_MODULES:
        return True
    return not (spec.origin == "built-in" or str(spec.origin).endswith(".so"))


class QuickExit:
    """Create it before any other `atexit` hook is registered, so that it runs after them all."""

    def __init__(self, exit_fifo: str) -> None:
        self.exit_fifo = exit_fifo
        self.is_possible = atexit._ncallbacks() == 0
        self.pid = getpid()
        self.streams = sys.stdout, sys.stderr
        self.modules: frozenset[str] = frozenset()
        self.c_library = None
        self.result: dict[int, object] = {}
        atexit.register(self.on_exit)

    def freeze(self) -> None:
        """Call it once everything that the snapshot is to hold has been loaded."""
        self.modules = frozenset(sys.modules)
        if "ctypes" in sys.modules:
            self.c_library = sys.modules["ctypes"].CDLL(None)
        gc.collect()
        writers = [
            value for value in gc.get_objects() if type(value) in (BufferedWriter, BufferedRandom)
        ]
        # Any further writer is a file that the image has opened, and the program may write to it.
        self.is_possible &= sum(not writer.closed for writer in writers) <= len(self.streams)
        del writers
        gc.freeze()
        self.collections = gc.get_stats()
        self.sentinel: list[object] = []

    def watch(self, result: "dict[int, object]") -> None:
        """Call it as the program starts. `result` gets an entry if the program returns."""
        self.result = result
        self.module_count = len(sys.modules)

    def teardown_matters(self) -> bool:
        return bool(
            not self.is_possible
            or getpid() != self.pid
            or _thread._count()
            or gc.callbacks
            or gc.get_debug()
            or sys.stdout is not self.streams[0]
            or sys.stderr is not self.streams[1]
            or self.has_modules_needing_teardown()
            or self.has_too_many_objects()
            # A missing sentinel means that the program has frozen objects too, and so hidden them.
            or id(self.sentinel) not in map(id, objects := gc.get_objects())
            or any_runs_finalizer(objects)
        )

    # In the next two methods, the first test saves a short program many page faults.

    def has_modules_needing_teardown(self) -> bool:
        modules = sys.modules
        return len(modules) != self.module_count and not all(
            needs_no_teardown(modules[name]) for name in modules.keys() - self.modules
        )

    def has_too_many_objects(self) -> bool:
        may_have = gc.get_stats() != self.collections or gc.get_count()[0] > MAX_BLOCKS
        return may_have and sys.getallocatedblocks() > MAX_BLOCKS

    def report_success_and_sleep(self) -> None:
        fifo = open_descriptor(self.exit_fifo, O_WRONLY)
        pthread_sigmask(SIG_BLOCK, SIGNALS)
        closerange(3, fifo)
        closerange(fifo + 1, 2**31 - 1)
        write(fifo, b"0")
        while True:
            pause()

    def on_exit(self) -> None:
        try:
            if self.result and not self.teardown_matters():
                for stream in self.streams:
                    stream.flush()
                if self.c_library:
                    self.c_library.fflush(None)
                self.report_success_and_sleep()
        except Exception:  # The interpreter will hit the same error, and report it.
            pass
        # This holds the program's globals, whose files must be closed in order, not as a cycle.
        self.result = {}
        # Otherwise cycles that hold the program's globals would never be finalized.
        gc.unfreeze()
